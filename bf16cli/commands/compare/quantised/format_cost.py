"""Measures a quantised weight against a plain cast of its original to the same format.

Each row, column and block is judged by itself, by the rule of parts.py, so that a few bad ones
cannot hide in the tensor's average.
"""

import math
from collections.abc import Iterator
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
from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.formats.arrays import Array
from bf16cli.formats.elements import IntegerFormat
from bf16cli.formats.rounding import NEAREST
from bf16cli.formats.scaled import PER_ROW, PER_TENSOR, ScaledFormat
from bf16cli.formats.scaling import cast_blocks
from bf16cli.stats.mergeable import Stats
from bf16cli.stats.sums import how_many
from bf16cli.tensors.scaling import Scaling
from bf16cli.tensors.tensor import CHUNK, Quantised, Span, Tensor, spans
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


@fast_dataclass
class FormatCost:
    original: Tensor
    stored_as: Quantised

    @property
    def fmt(self) -> ScaledFormat | None:
        return self.stored_as.fmt

    @cached_property
    def _rows(self) -> Tiling:
        return Tiling.of(self.original.shape, PER_ROW)

    @cached_property
    def _block(self) -> tuple[int, int]:
        """The shape of the blocks that are judged."""
        block = self.stored_as.block
        return block if block[1] <= thresholds.MAX_BLOCK_WIDTH else (1, thresholds.RUN_LENGTH)

    @property
    def _runs_down_columns(self) -> bool:
        """Whether the blocks are parts of columns, as in a weight that is stored transposed."""
        return bool(self.fmt and self.fmt.is_mx and self._block[1] == 1)

    @cached_property
    def _scaling(self) -> Scaling | None:
        if not self.fmt or self._runs_down_columns:
            return None
        shape = (self.original.count,) if self.stored_as.is_flat else self.original.shape
        return Scaling(replace(self.original, shape=shape), self.fmt, NEAREST)

    @cached_property
    def _plain_scales(self) -> Tensor | None:
        return self._scaling.scales() if self._scaling else None

    @cached_property
    def plain_cast(self) -> Tensor | None:
        return self._scaling.result() if self._scaling else None

    @property
    def _has_integers(self) -> bool:
        return self.fmt is not None and isinstance(self.fmt.element, IntegerFormat)

    @cached_property
    def _largest(self) -> float:
        finite = (part[np.isfinite(part)] for part in self.original.chunks())
        return max(float(np.abs(part).max(initial=0)) for part in finite)

    def tasks(self, size: int) -> list[Span]:
        """The weight in runs of whole pieces, each of about `size` elements."""
        if not self._runs_down_columns:
            return self._rows.spans(size)
        band = self._block[0] * self._rows.length
        return spans(0, self.original.count, max(size // band, 1) * band)

    def pieces(self, task: Span) -> Iterator[Span]:
        """Whole rows, or a part of a very long one."""
        if not self._runs_down_columns:
            return self._rows.pieces(*task)
        band = self._block[0] * self._rows.length
        return iter(spans(*task, max(CHUNK // band, 1) * band))

    def _plain_error(self, original: Array, piece: Span) -> Array:
        error: Array
        if self.plain_cast:
            error = self.plain_cast.values(*piece).reshape(original.shape) - original
        elif self.fmt:
            bands = original.reshape(-1, self._block[0], original.shape[1])
            blocks = np.concatenate(list(bands), axis=1)
            cast = cast_blocks(blocks, np.abs(blocks).max(axis=0), 0, self.fmt).values
            error = np.concatenate(np.split(cast, len(bands), axis=1)) - original
        else:
            # The rms error of an even grid is its spacing over the square root of 12. Counting the
            # scales' bits too, that is within a fifth of what GGUF's Q4_0 to Q8_0 cost.
            # One scale may serve a whole tensor of ONNX, and its quantiser may leave a bit unused.
            bits = self.stored_as.bits / self.original.count
            largest = np.fmax.reduce(np.abs(original), axis=1, keepdims=True)
            if self.stored_as.block == PER_TENSOR:
                largest, bits = (
                    np.full_like(largest, self._largest),
                    min(bits, 8) - thresholds.UNUSED_INTEGER_BITS,
                )
            error = np.broadcast_to(largest / (2**bits * math.sqrt(3)), original.shape)
        return error

    def _steps(self, piece: Span, shape: tuple[int, ...]) -> Array | None:
        """The gap between the integers of a plain cast, at each weight."""
        if not self.fmt or not self._has_integers or not self._plain_scales:
            return None
        steps = self._plain_scales.values(*piece).reshape(shape)
        # A rounded bias moves the whole grid, which for 8 bits costs as much again.
        shift = thresholds.SCALE_ROUNDING * self.fmt.element.max_value / 2
        return steps * np.float32(math.hypot(1, shift)) if self.stored_as.has_bias else steps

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
        rounding = thresholds.ROUNDING_COST * self.fmt.element.epsilon if self.fmt else 0
        usual = sums[GRID_ERROR] if self._has_integers else rounding**2 * sums[SIGNAL]
        explained: Array = np.maximum(np.maximum(sums[PLAIN_ERROR], usual), least)
        return explained

    def stats(self, got: Array, original: Array, piece: Span) -> CostStats:
        """Judges the rows and blocks of one piece, and adds up its columns."""
        start, length = piece[0], min(self._rows.length, got.size)
        got, original = got.reshape(-1, length), original.reshape(-1, length)
        steps = self._steps(piece, got.shape)
        meant = original if steps is None else self._clipped_like(got, original, steps)
        terms = terms_of(got, meant, self._plain_error(original, piece), steps)
        plain_error = terms[PLAIN_ERROR].sum(dtype=float) if self.stored_as.scale_error else None
        if self.stored_as.scale_error and self._plain_scales:
            # A scale that is quantised beside a far larger one may be far off.
            share = self.stored_as.scale_error.values(*piece) / self._plain_scales.values(*piece)
            terms[PLAIN_ERROR] += np.nan_to_num(
                terms[SIGNAL] * share.reshape(got.shape) ** 2, posinf=0
            )
        runs = _run_sums(terms, self._block[1])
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
            columns=columns.astype(np.float64) if self._rows.length <= CHUNK else None,
            rows=len(got),
            rows_with_flips=how_many(sums[SIGN_FLIPS]),
            damage={q: self._local_damage(rows, blocks, heights, length, q) for q in Quantiser},
        )

    def _least_row_error(self, sums: Array) -> float:
        """The squared error that any row may have, however small it is beside the median row."""
        has_outer_scale = self.stored_as.scale_error or (self.fmt and self.fmt.has_tensor_scale)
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
        (height, width), numbers = self._block, np.arange(row_errors.size)
        in_matrix = (start // self._rows.length + numbers) % self._rows.rows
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
        spoiled = (bad_blocks.sum(axis=1) * self._block[1]).repeat(heights)
        # A row that is bad only in some of its blocks is named by the worst of those.
        is_whole = bad_rows & ((spoiled == 0) | (spoiled > thresholds.MAJORITY * length))
        count = np.where(is_whole, length, np.minimum(spoiled, length)).sum()
        return Damage(int(count), worse_part(rows.worst(is_whole), blocks.worst(bad_blocks)))

    def _damage(self, stats: CostStats, whole: Parts, quantiser: Quantiser) -> Damage:
        """The damage as rows and blocks, as columns or as the whole, whichever fits it best."""
        found, count, length = stats.damage[quantiser], self.original.count, self._rows.length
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
        if columns is None or not self._has_integers:
            return False
        limits = thresholds.MAX_CALIBRATED_TENSOR_RATIO**2 * self._explained(columns)
        return bool(np.mean(columns[ERROR] <= limits) > thresholds.MAJORITY)

    def conclusion(self, stats: CostStats) -> Cost:
        assert stats.whole is not None
        explained, is_uneven = self._explained(stats.whole), self._are_most_near(stats.columns)
        whole = Parts(PartKind.TENSOR, stats.whole, explained, is_uneven=is_uneven)
        damage = {quantiser: self._damage(stats, whole, quantiser) for quantiser in Quantiser}
        is_near = (
            whole.sums[ERROR] <= thresholds.MAX_CLOSE_RATIO**2 * whole.explained or not self.fmt
        )
        is_plain = bool(is_near and not damage[Quantiser.ROUNDING].worst)
        misplaced = 0 if is_plain else misplaced_share(self.stored_as, self.original)
        if misplaced > thresholds.MAX_MISPLACED_SHARE and (part := whole.worst(np.ones(1, bool))):
            found = Damage(self.original.count, replace(part, misplaced=misplaced))
            damage = dict.fromkeys(Quantiser, found)
        in_columns = 0 if stats.columns is None else np.mean(stats.columns[SIGN_FLIPS] > 0)
        flips_widely = (
            min(stats.rows_with_flips / stats.rows, float(in_columns))
            > thresholds.CALIBRATED_SIGN_FLIP_SHARE
        )
        signal, plain = whole.sums[SIGNAL].item(), whole.sums[PLAIN_ERROR].item()
        return Cost(
            damage,
            # Where the grid is not known, its zero may not be 0, and that changes signs too.
            looks_calibrated=self.stored_as.is_weighted
            or bool(self.fmt and flips_widely and not damage[Quantiser.CALIBRATED].worst),
            is_plain=is_plain,
            plain_error=math.sqrt(plain / (signal or 1)) if self.fmt else None,
            explained=math.sqrt(whole.explained.item() / (signal or 1)),
        )
