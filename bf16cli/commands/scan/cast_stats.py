"""Counts what a cast does to the values of one tensor."""

import math
from dataclasses import field

import numpy as np

from bf16cli.commands.scan.cast import Cast
from bf16cli.commands.scan.pattern_counts import PatternCounts
from bf16cli.fast_dataclass import mutable_dataclass
from bf16cli.formats.arrays import Array, is_beyond_range, round_array
from bf16cli.formats.elements import F32, Format
from bf16cli.formats.encoding import all_values, table_index
from bf16cli.formats.rounding import Rounding
from bf16cli.stats.mergeable import Stats, first, merged_by
from bf16cli.stats.sums import how_many, largest, norm
from bf16cli.tensors.tensor import LONG_CHUNK, Span, Tensor, spans


@mutable_dataclass
class CastStats(Stats):
    fmt: Format = merged_by(first)
    count: int = 0
    low: float = merged_by(min, math.inf)
    high: float = merged_by(max, -math.inf)
    nan: int = 0
    inf: int = 0
    overflow: int = 0
    clipped: int = 0
    underflow: int = 0
    # L2 norms over the values that are finite before and after.
    error: float = merged_by(math.hypot, 0.0)
    signal: float = merged_by(math.hypot, 0.0)
    # Infinities that become NaN, and those that are clipped.
    inf_to_nan: int = 0
    clips_infinity: bool = merged_by(max, False)
    has_fractions: bool = merged_by(max, False)
    # Counts by power of two, of the values that overflow, are clipped or become zero. In a format
    # that has too many bit patterns to count, it also has the results.
    exponents: dict[int, int] = field(default_factory=dict)
    # These two are counted only in such a format. Otherwise they follow from `patterns`.
    subnormal: int = 0
    stuck: int = 0
    # How often each bit pattern is the result. It is empty if the format has too many.
    patterns: PatternCounts = field(init=False)

    def __post_init__(self) -> None:
        self.patterns = PatternCounts(self.fmt.width)

    def _count_exponents(self, values: Array, weights: Array | None, which: Array) -> int:
        """Adds the selected values to `exponents`, and returns how many they are."""
        chosen = values.compress(which)
        counts = np.ones(chosen.size, np.int64) if weights is None else weights.compress(which)
        is_finite = np.isfinite(chosen)
        found = by_exponent(chosen.compress(is_finite), counts.compress(is_finite))
        for exponent, count in found.items():
            self.exponents[exponent] = self.exponents.get(exponent, 0) + count
        return int(counts.sum())

    def add(
        self, values: Array, rounded: Array, rounding: Rounding, weights: Array | None = None
    ) -> None:
        """`weights` tells how often each value occurs, where that is not once."""
        error = norm(rounded - values) if weights is None else math.nan
        low, high = float(values.min()), largest(values)
        if math.isfinite(error) and max(-low, high) <= self.fmt.max_value:
            self.add_finite(low, high, error, norm(values))
        else:
            self._add_with_special_values(values, rounded, rounding, weights)
        if (zeros := rounded == 0).any() and (vanished := zeros & (values != 0)).any():
            self.underflow += self._count_exponents(values, weights, vanished)
        self.has_fractions = self.has_fractions or bool(
            (np.abs(values - np.rint(values)) > 0).any()
        )

    def add_results(self, rounded: Array, step: float | None, weights: Array | None = None) -> None:
        """Counts the results' bit patterns. If there are too many, counts the figures."""
        if self.fmt.has_table:
            self.patterns.add(table_index(rounded, self.fmt), weights)
            return
        counts = np.broadcast_to(1, rounded.size) if weights is None else weights
        if self.fmt is not F32:
            self._count_exponents(rounded, weights, rounded != 0)
            self.subnormal += int(counts[is_subnormal(rounded, self.fmt)].sum())
        if step is not None:
            self.stuck += int(counts[is_stuck(rounded, self.fmt, step)].sum())

    def add_finite(self, low: float, high: float, error: float, signal: float) -> None:
        self.low, self.high = min(self.low, low), max(self.high, high)
        self.error, self.signal = math.hypot(self.error, error), math.hypot(self.signal, signal)

    def _add_with_special_values(
        self, values: Array, rounded: Array, rounding: Rounding, weights: Array | None
    ) -> None:
        def counted(which: Array) -> int:
            return how_many(which) if weights is None else int(weights.compress(which).sum())

        # On a random mask, `compress` takes a fifth of the time of indexing.
        finite, is_nan = np.isfinite(values), np.isnan(values)
        kept, numbers = finite & np.isfinite(rounded), values.compress(finite)
        wide = values.compress(kept).astype(np.float64)
        roots = 1.0 if weights is None else np.sqrt(weights.compress(kept))
        self.add_finite(
            float(numbers.min(initial=math.inf)),
            float(numbers.max(initial=-math.inf)),
            norm((rounded.compress(kept) - wide) * roots),
            norm(wide * roots),
        )
        self.nan += counted(is_nan)
        self.inf += counted(~finite & ~is_nan)
        self.inf_to_nan += counted(np.isinf(values) & np.isnan(rounded))
        overflows = finite & ~kept
        clipped = np.isfinite(rounded) & is_beyond_range(values, self.fmt, rounding)
        self.overflow += self._count_exponents(values, weights, overflows & (values != 0))
        # A format that has no zero, such as e8m0, turns a zero into NaN.
        self.overflow += counted(overflows & (values == 0))
        self.clipped += self._count_exponents(values, weights, clipped)
        self.clips_infinity |= bool((clipped & ~finite).any())


def by_exponent(values: Array, counts: Array) -> dict[int, int]:
    exponents = np.frexp(values)[1] - 1
    lowest = int(exponents.min(initial=0))
    totals = np.bincount(exponents - lowest, counts).tolist()
    return {exponent: int(total) for exponent, total in enumerate(totals, lowest) if total}


def is_subnormal(values: Array, fmt: Format) -> Array:
    found: Array = (values != 0) & (np.abs(values) < fmt.min_normal)
    return found


def is_stuck(values: Array, fmt: Format, step: float | Array) -> Array:
    """Which of the format's values neither +step nor -step changes."""
    is_finite = np.isfinite(values)
    wide = np.where(is_finite, values, 0).astype(np.float64)
    up, down = (round_array(wide + signed, fmt) == wide for signed in (step, -step))
    stuck: Array = up & down & is_finite
    return stuck


def _stored_patterns(tensor: Tensor, span: Span, width: int) -> PatternCounts:
    counts = PatternCounts(width)
    # Each count also passes over the whole table, so it is given a long chunk.
    for part in spans(*span, 2 * LONG_CHUNK):
        counts.add(tensor.read(*part).astype(np.intp))
    return counts


def cast_stats(tensor: Tensor, span: Span, cast: Cast, step: float | None) -> CastStats:
    stats, stored = CastStats(cast.result_format, span[1] - span[0]), tensor.narrow_format

    def add(values: Array, start: int, weights: Array | None = None) -> None:
        rounded = cast.apply(tensor, values, start)
        stats.add(values, rounded, cast.rounding, weights)
        stats.add_results(rounded, step, weights)

    if stored and stored.has_table and stats.count and not cast.rounding.is_random:
        # One count of the stored patterns gives every statistic exactly.
        present, counts = _stored_patterns(tensor, span, stored.width).present()
        add(all_values(stored)[present], 0, counts)
    else:
        for start, stop in spans(*span, LONG_CHUNK):
            add(tensor.values(start, stop), start)
    return stats
