"""Counts what a cast to a scaled format does to the values of one tensor.

The tensor comes in pieces, as arrays whose columns are strips: the values of one row of one block.
"""

import math
from dataclasses import field
from typing import TYPE_CHECKING

import numpy as np

from bf16cli.commands.scan.cast_stats import CastStats, is_stuck
from bf16cli.fast_dataclass import mutable_dataclass
from bf16cli.formats.arrays import Array
from bf16cli.formats.blocks import ScaledBlocks, clipped_values
from bf16cli.formats.elements import F32
from bf16cli.stats import thresholds
from bf16cli.stats.mergeable import merged_by
from bf16cli.stats.sums import how_many, norm
from bf16cli.tensors.tensor import Span

if TYPE_CHECKING:
    from bf16cli.tensors.scaling import Scaling

# `norm` is quick on a multiple of this many values.
_ROUND_SIZE = 1024
# The median magnitude, which tells the outliers, is estimated from about this many values.
_MEDIAN_SAMPLE = 500


def _norm(strips: Array) -> float:
    flat = strips.ravel("K")
    cut = flat.size - flat.size % _ROUND_SIZE
    return math.hypot(norm(flat[:cut]), norm(flat[cut:])) if cut < flat.size else norm(flat)


def _outlier_limit(sizes: Array) -> float:
    flat = sizes.ravel("K")
    # An odd stride does not keep meeting the same few columns.
    sample = np.sort(flat[:: flat.size // _MEDIAN_SAMPLE | 1])
    sample = sample[sample > 0]
    median = float(sample[sample.size // 2]) if sample.size else math.inf
    return thresholds.OUTLIER_FACTOR * median


def _per_strip(flags: Array) -> Array:
    counts: Array = flags.view(np.uint8).sum(axis=0, dtype=np.min_scalar_type(len(flags)))
    return counts


@mutable_dataclass
class BlockCastStats(CastStats):
    blocks: int = 0
    bits: int = 0
    clipped_blocks: int = 0
    # The numbers of the clipped blocks that span several strips, so that each is counted once.
    shared_blocks: set[int] = field(default_factory=set, metadata={"merge": set.union})
    # The L2 norm of the clipped values' errors.
    clipping_error: float = merged_by(math.hypot, 0.0)
    # How many values become zero in strips that are mostly zeroed, and those blocks' largest value.
    crushed: int = 0
    outlier: float = merged_by(max, 0.0)
    # Like `error` and `signal`, but without the outliers of the pieces that they dominate.
    ordinary_error: float = merged_by(math.hypot, 0.0)
    ordinary_signal: float = merged_by(math.hypot, 0.0)

    def completed(self, scaling: "Scaling") -> "BlockCastStats":
        """Adds the figures of the tensor as a whole. Call it once all parts are merged."""
        self.blocks = scaling.tiling.blocks
        self.bits = scaling.fmt.bits(self.count, self.blocks)
        self.clipped_blocks += len(self.shared_blocks)
        self.shared_blocks = set()
        return self

    def add_piece(
        self, values: Array, strips: Array, errors: Array, error: float, maxima: Array | None
    ) -> None:
        """For a finite piece. `maxima` are those of its blocks, if it holds whole blocks."""
        low, high, signal = float(values.min()), float(values.max()), _norm(strips)
        self.add_finite(low, high, error, signal)
        peaks = max(-low, high) if maxima is None else norm(maxima)
        # Outliers are sought only if the largest values make up half of the squared norm. That is
        # rare, so most pieces are spared the cost.
        if math.sqrt(2) * peaks > signal:
            sizes = np.abs(strips)
            is_outlier = sizes > _outlier_limit(sizes)
            errors = errors.copy("K")
            np.copyto(errors, 0, where=is_outlier)
            np.copyto(sizes, 0, where=is_outlier)
            error, signal = _norm(errors), _norm(sizes)
        self.ordinary_error = math.hypot(self.ordinary_error, error)
        self.ordinary_signal = math.hypot(self.ordinary_signal, signal)

    def add_nonfinite(self, values: Array, rounded: Array, errors: Array) -> None:
        """For a piece that holds NaN or inf, before the cast or after it."""
        finite, is_kept = np.isfinite(values), np.isfinite(rounded)
        low = float(np.min(values, initial=math.inf, where=finite))
        high = float(np.max(values, initial=-math.inf, where=finite))
        self.add_finite(low, high, _norm(errors), norm(values[finite & is_kept]))
        self.nan += how_many(np.isnan(values))
        self.inf += how_many(np.isinf(values))
        self.inf_to_nan += how_many(np.isinf(values) & np.isnan(rounded))
        self.overflow += how_many(finite & ~is_kept)
        self.clips_infinity |= bool((np.isinf(values) & is_kept).any())

    def add_zeros(self, strips: Array, cast: ScaledBlocks, maxima: Array) -> None:
        is_nonzero = strips != 0
        lost = _per_strip((cast.values == 0) & is_nonzero)
        self.underflow += int(lost.sum())
        # Where the scale itself underflows, no outlier is to blame.
        if (is_crushed := (lost > _per_strip(is_nonzero) // 2) & (cast.scales != 0)).any():
            self.crushed += int(lost[is_crushed].sum())
            self.outlier = max(self.outlier, float(maxima[is_crushed].max()))


def block_cast_stats(
    scaling: "Scaling", span: Span, first_pass: Array, step: float | None
) -> BlockCastStats:
    """`first_pass` holds the maxima that were found in advance. `step` is an update's size."""
    stats, tiling = BlockCastStats(F32, span[1] - span[0]), scaling.tiling
    for piece in tiling.pieces(*span):
        values = scaling.tensor.values(*piece)
        strips = tiling.strips(values)
        maxima, cast = scaling.cast(strips, piece, first_pass)
        errors = cast.values - strips
        is_clipped = clipped_values(cast.quotients, scaling.fmt)
        if math.isfinite(error := _norm(errors)):
            stats.add_piece(
                values, strips, errors, error, maxima if tiling.strips_are_blocks else None
            )
        else:
            errors[~np.isfinite(errors)] = 0
            is_clipped &= np.isfinite(cast.values)
            stats.add_nonfinite(values, tiling.joined(cast.values, piece), errors)
        if clipped := how_many(is_clipped):
            stats.clipped += clipped
            errors *= is_clipped
            stats.clipping_error = math.hypot(stats.clipping_error, _norm(errors))
            clips = _per_strip(is_clipped) > 0
            if tiling.strips_are_blocks:
                stats.clipped_blocks += how_many(clips)
            else:
                stats.shared_blocks.update(tiling.block_numbers(piece)[clips].tolist())
        stats.add_zeros(strips, cast, maxima)
        # Only a tensor of integers pays for this test beyond its first piece.
        stats.has_fractions = stats.has_fractions or bool((values != np.rint(values)).any())
        if step is not None:
            steps = step / np.nan_to_num(cast.scales.astype(np.float64), nan=1)
            stuck = is_stuck(cast.elements, scaling.fmt.element, steps) & np.isfinite(cast.values)
            stats.stuck += how_many(tiling.joined(stuck, piece))
    return stats
