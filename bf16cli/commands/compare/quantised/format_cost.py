"""Measures a quantised weight against a plain cast of its original to the same format.

Each row, column and block is judged by itself, by the rule of parts.py, so that a few bad ones
cannot hide in the tensor's average.
"""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from bf16cli.commands.compare import thresholds
from bf16cli.commands.compare.quantised.misplaced_columns import misplaced_share
from bf16cli.commands.compare.quantised.parts import (
    ERROR,
    GRID_ERROR,
    PLAIN_ERROR,
    SIGN_FLIPS,
    SIGNAL,
    Damage,
    PartKind,
    Parts,
    Quantiser,
    terms_of,
    worse_part,
)
from bf16cli.commands.compare.quantised.plain_cast import PlainCast
from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.formats.arrays import Array
from bf16cli.stats.mergeable import Stats
from bf16cli.stats.sums import how_many
from bf16cli.tensors.tensor import CHUNK, Quantised, Span, Tensor
from bf16cli.tensors.tiling import Tiling


@dataclass
class CostStats(Stats):
    # The sums of parts.py, over the tensor and over each column.
    whole: Array | None = None
    columns: Array | None = None
    rows: int = 0
    rows_with_flips: int = 0
    # The bad rows and blocks.
    damage: dict[Quantiser, Damage] = field(default_factory=dict)


@fast_dataclass
class Cost:
    """What `FormatCost` concludes."""

    damage: dict[Quantiser, Damage]
    looks_calibrated: bool
    # It is about as near as a plain cast, in every part.
    is_plain: bool
    # The relative L2 error of the plain cast, for a format that this package can cast to.
    plain_error: float | None
    # The relative L2 error that the format explains.
    explained: float


def _run_sums(terms: Array, width: int) -> Array:
    """The sums over each run of `width` elements along the rows."""
    if width == 1:
        return terms
    if padding := -terms.shape[2] % width:
        terms = np.concatenate([terms, np.zeros((*terms.shape[:2], padding), terms.dtype)], axis=2)
    sums: Array = terms.reshape(-1, width) @ np.ones(width, terms.dtype)
    return sums.reshape(*terms.shape[:2], -1)


def _has_sign_flips_throughout(stats: CostStats) -> bool:
    """Rounding changes no sign, and damage changes them only in places."""
    in_columns = 0.0 if stats.columns is None else float(np.mean(stats.columns[SIGN_FLIPS] > 0))
    in_rows = stats.rows_with_flips / stats.rows
    return min(in_rows, in_columns) > thresholds.CALIBRATED_SIGN_FLIP_SHARE


@fast_dataclass
class FormatCost:
    original: Tensor
    stored_as: Quantised

    @cached_property
    def plain(self) -> PlainCast:
        return PlainCast(self.original, self.stored_as)

    def _clipped_like(self, got: Array, original: Array, steps: Array) -> Array:
        """The original, with each block cut to the range of its weights, if that explains them."""
        if not self.stored_as.may_be_clipped or self.stored_as.block[0] > 1:
            return original
        tiling = Tiling.of(got.shape, self.stored_as.block)
        mine, theirs = tiling.strips(got.ravel()), tiling.strips(original.ravel())
        least = thresholds.MIN_SHARE_LEFT_BY_CLIPPING * np.abs(theirs).max(axis=0)
        low, high = np.fmin(mine.min(axis=0), -least), np.fmax(mine.max(axis=0), least)
        clipped = np.minimum(np.maximum(theirs, low), high)
        # Or else a block with too small a scale would no longer look like a multiple.
        usual = np.square(tiling.strips(steps.ravel())).sum(axis=0) / 12
        is_clipped = np.square(mine - clipped).sum(axis=0) <= thresholds.MAX_CLOSE_RATIO**2 * usual
        return tiling.joined(np.where(is_clipped, clipped, theirs), (0, got.size)).reshape(
            got.shape
        )

    def _explained(self, sums: Array, least: Array | float = 0.0) -> Array:
        """The squared error that the format explains, even where a plain cast was lucky."""
        fmt = self.plain.fmt
        rounding = thresholds.ROUNDING_COST * fmt.element.epsilon if fmt else 0
        usual = sums[GRID_ERROR] if self.plain.has_integers else rounding**2 * sums[SIGNAL]
        explained: Array = np.maximum(np.maximum(sums[PLAIN_ERROR], usual), least)
        return explained

    def stats(self, got: Array, original: Array, piece: Span) -> CostStats:
        """Judges the rows and blocks of one piece, and adds up its columns."""
        start, length = piece[0], min(self.plain.rows.length, got.size)
        got, original = got.reshape(-1, length), original.reshape(-1, length)
        steps = self.plain.steps(piece, got.shape)
        meant = original if steps is None else self._clipped_like(got, original, steps)
        terms = terms_of(got, meant, self.plain.error(original, piece), steps)
        # The whole is held to the plain cast alone. A part may also have the error of its scale.
        plain_error = terms[PLAIN_ERROR].sum(dtype=float) if self.stored_as.scale_error else None
        self._allow_for_quantised_scales(terms, piece)
        runs = _run_sums(terms, self.plain.block[1])
        sums = runs.sum(axis=2).astype(np.float64)
        least = self._least_row_error(sums)
        rows = Parts(PartKind.ROW, sums, self._explained(sums, least), lambda n: start + n * length)
        blocks, heights = self._blocks(runs, np.maximum(sums[PLAIN_ERROR], least), start, length)
        columns = np.ones(len(got), terms.dtype) @ terms
        whole = sums.sum(axis=1, keepdims=True)
        if plain_error is not None:
            whole[PLAIN_ERROR] = plain_error
        if meant is not original:
            # Clipping excuses a part, but the whole must still be near.
            whole[ERROR] = np.square(
                np.where(np.isfinite(original), got - original, 0), dtype=float
            ).sum()
        return CostStats(
            whole=whole,
            columns=columns.astype(np.float64) if self.plain.rows.length <= CHUNK else None,
            rows=len(got),
            rows_with_flips=how_many(sums[SIGN_FLIPS]),
            damage={q: self._local_damage(rows, blocks, heights, length, q) for q in Quantiser},
        )

    def _allow_for_quantised_scales(self, terms: Array, piece: Span) -> None:
        """A scale that is quantised beside a far larger one may be far off."""
        if self.stored_as.scale_error and self.plain.scales:
            share = self.stored_as.scale_error.values(*piece) / self.plain.scales.values(*piece)
            squares = terms[SIGNAL] * share.reshape(terms.shape[1:]) ** 2
            terms[PLAIN_ERROR] += np.nan_to_num(squares, posinf=0)

    def _least_row_error(self, sums: Array) -> float:
        """The squared error that any row may have, however small it is beside the median row."""
        fmt = self.plain.fmt
        has_outer_scale = self.stored_as.scale_error or (fmt and fmt.has_tensor_scale)
        shares_scale = self.stored_as.block[0] > 1 or has_outer_scale
        share = (
            thresholds.MIN_SHARE_WITH_SHARED_SCALE
            if shares_scale
            else thresholds.MIN_SHARE_WITH_OWN_SCALE
        )
        explained = np.sort(self._explained(sums))
        return share * float(explained[(explained.size - 1) // 2])

    def _blocks(
        self, runs: Array, row_errors: Array, start: int, length: int
    ) -> tuple[Parts, Array]:
        """The piece's blocks, and how many of its rows each band of blocks has."""
        (height, width), numbers = self.plain.block, np.arange(row_errors.size)
        in_matrix = (start // self.plain.rows.length + numbers) % self.plain.rows.rows
        tops = np.flatnonzero((in_matrix % height == 0) | (numbers == 0))
        sums = np.add.reduceat(runs, tops, axis=1) if height > 1 else runs
        # A block of small weights may share a scale with the rest of its row, and so its error.
        inherited = np.add.reduceat(row_errors, tops) * width / length
        across = sums.shape[2]
        blocks = Parts(
            PartKind.BLOCK,
            sums,
            self._explained(sums, inherited[:, None].astype(sums.dtype)),
            lambda at: start + int(tops[at // across]) * length + at % across * width,
            is_weighted=self.stored_as.is_weighted,
        )
        return blocks, np.diff(tops, append=numbers.size)

    def _local_damage(
        self, rows: Parts, blocks: Parts, heights: Array, length: int, quantiser: Quantiser
    ) -> Damage:
        bad_rows, bad_blocks = rows.are_bad[quantiser], blocks.are_bad[quantiser]
        if not bad_rows.any() and not bad_blocks.any():
            return Damage()
        spoiled = (bad_blocks.sum(axis=1) * self.plain.block[1]).repeat(heights)
        # A row that is bad only in some of its blocks is named by the worst of those.
        is_whole = bad_rows & ((spoiled == 0) | (spoiled > thresholds.MAJORITY * length))
        count = np.where(is_whole, length, np.minimum(spoiled, length)).sum()
        return Damage(int(count), worse_part(rows.worst(is_whole), blocks.worst(bad_blocks)))

    def _damage(self, stats: CostStats, whole: Parts, quantiser: Quantiser) -> Damage:
        """The damage as rows and blocks, as columns or as the whole, whichever fits it best."""
        found, count, length = stats.damage[quantiser], self.original.count, self.plain.rows.length
        if stats.columns is not None and count >= thresholds.RUN_LENGTH * length:
            # A column of small weights shares its scales, and so may have the usual one's error.
            least = whole.sums[PLAIN_ERROR] / length * thresholds.MIN_SHARE_WITH_SHARED_SCALE
            explained = self._explained(stats.columns, least)
            columns = Parts(
                PartKind.COLUMN, stats.columns, explained, is_weighted=self.stored_as.is_weighted
            )
            is_bad = columns.are_bad[quantiser]
            # A few bad rows or blocks spoil every column that they cross, and the reverse.
            if 0 < (spoiled := how_many(is_bad) * count // length) <= (found.count or count):
                found = Damage(spoiled, columns.worst(is_bad))
        bad_tensor = whole.worst(whole.are_bad[quantiser])
        if bad_tensor and (
            bad_tensor.factor is not None or not 0 < found.count <= thresholds.MAJORITY * count
        ):
            return Damage(count, bad_tensor)
        return found

    def _are_most_near(self, columns: Array | None) -> bool:
        """Whether most columns of integers are as near as calibration leaves a whole weight."""
        if columns is None or not self.plain.has_integers:
            return False
        limits = thresholds.MAX_CALIBRATED_TENSOR_RATIO**2 * self._explained(columns)
        return bool(np.mean(columns[ERROR] <= limits) > thresholds.MAJORITY)

    def conclusion(self, stats: CostStats) -> Cost:
        assert stats.whole is not None
        explained, is_uneven = self._explained(stats.whole), self._are_most_near(stats.columns)
        whole = Parts(PartKind.TENSOR, stats.whole, explained, is_uneven=is_uneven)
        damage = {quantiser: self._damage(stats, whole, quantiser) for quantiser in Quantiser}
        most = thresholds.MAX_CLOSE_RATIO**2 * whole.explained
        is_near = whole.sums[ERROR] <= most or not self.plain.fmt
        is_plain = bool(is_near and not damage[Quantiser.ROUNDING].worst)
        misplaced = 0 if is_plain else misplaced_share(self.stored_as, self.original)
        if misplaced > thresholds.MAX_MISPLACED_SHARE and (part := whole.worst(np.ones(1, bool))):
            found = Damage(self.original.count, replace(part, misplaced=misplaced))
            damage = dict.fromkeys(Quantiser, found)
        signal, plain = whole.sums[SIGNAL].item(), whole.sums[PLAIN_ERROR].item()
        # Where the grid is not known, its zero may not be 0, and that changes signs too.
        has_flips = self.plain.fmt is not None and _has_sign_flips_throughout(stats)
        is_calibrated = has_flips and not damage[Quantiser.CALIBRATED].worst
        return Cost(
            damage,
            looks_calibrated=self.stored_as.is_weighted or is_calibrated,
            is_plain=is_plain,
            plain_error=math.sqrt(plain / (signal or 1)) if self.plain.fmt else None,
            explained=math.sqrt(whole.explained.item() / (signal or 1)),
        )
