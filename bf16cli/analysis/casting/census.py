"""Counts what a cast does to the values of one tensor."""

import math
import zlib
from dataclasses import dataclass

import numpy as np

from bf16cli.analysis.measures.statistics import Sums
from bf16cli.analysis.measures.sums import how_many, largest, total_of_squares
from bf16cli.formats.arrays import Array, round_array
from bf16cli.formats.elements import F32, Format
from bf16cli.formats.encoding import all_values, table_index, to_bits
from bf16cli.formats.rounding import Rounding
from bf16cli.tensors.tensor import CHUNK, Span, Tensor, spans

# Counting costs a pass over all 65,536 bins, so it takes several chunks at a time.
_COUNTED_AT_ONCE = 4 * CHUNK


@dataclass(frozen=True)
class Cast:
    fmt: Format
    rounding: Rounding
    saturate: bool = False
    # In a checkpoint each tensor takes stochastic draws of its own.
    by_name: bool = False

    def apply(self, tensor: Tensor, values: Array, start: int) -> Array:
        if tensor.element.fmt is self.fmt and not self.rounding.ftz:
            return values
        if self.saturate:
            limit = self.fmt.max_value
            values = np.where(np.isfinite(values), values.clip(-limit, limit), values)
        stream = zlib.crc32(tensor.name.encode(errors="replace")) if self.by_name else 0
        return round_array(values, self.fmt, self.rounding, start, stream)


class Census:
    def __init__(self, fmt: Format) -> None:
        self.fmt, self.sums = fmt, Sums()
        self.low, self.high = math.inf, -math.inf
        # How often each pattern of the format results. f32 has too many to count.
        self.patterns: Array = np.zeros(0 if fmt is F32 else 1 << fmt.width, np.int64)
        # The values that overflow or become zero, by their power of two.
        self.lost = Sums()

    def merge(self, later: "Census") -> "Census":
        self.sums.update(later.sums)
        self.lost.update(later.lost)
        self.low, self.high = min(self.low, later.low), max(self.high, later.high)
        self.patterns += later.patterns
        return self

    def _lose(self, kind: str, values: Array, weights: Array | None, which: Array) -> None:
        exponents, groups = np.unique(np.frexp(values[which])[1] - 1, return_inverse=True)
        counts = np.bincount(groups, None if weights is None else weights[which]).astype(np.int64)
        self.lost.update(dict(zip(exponents.tolist(), counts.tolist(), strict=True)))
        self.sums.add(**{kind: int(counts.sum())})

    def add(self, values: Array, rounded: Array, weights: Array | None = None) -> None:
        """`weights` tells how often each value occurs, where that is not once."""
        error = total_of_squares(rounded - values) if weights is None else math.nan
        if math.isfinite(error):
            self.low, self.high = (
                min(self.low, float(values.min())),
                max(self.high, largest(values)),
            )
            self.sums.add(error=error, signal=total_of_squares(values))
        else:
            self._add_slowly(values, rounded, weights)
        if (zeros := rounded == 0).any() and (vanished := zeros & (values != 0)).any():
            self._lose("underflow", values, weights, vanished)
        if not self.sums["fractions"]:
            self.sums.add(fractions=how_many(np.abs(values - np.rint(values)) > 0))

    def _add_slowly(self, values: Array, rounded: Array, weights: Array | None) -> None:
        counts = np.ones(values.size, np.int64) if weights is None else weights
        finite, kept = np.isfinite(values), np.isfinite(rounded)
        self.low = float(np.min(values, initial=self.low, where=finite))
        self.high = float(np.max(values, initial=self.high, where=finite))
        wide = values[kept].astype(np.float64)
        self.sums.add(
            nan=counts[np.isnan(values)].sum(),
            inf=counts[np.isinf(values)].sum(),
            error=(np.square(rounded[kept] - wide) * counts[kept]).sum(),
            signal=(np.square(wide) * counts[kept]).sum(),
        )
        if (finite & ~kept).any():
            self._lose("overflow", values, weights, finite & ~kept)


def take_census(tensor: Tensor, span: Span, cast: Cast) -> Census:
    census, fmt, stored = Census(cast.fmt), cast.fmt, tensor.narrow_format
    size = census.patterns.size
    census.sums.add(count=span[1] - span[0])
    if stored and not cast.rounding.is_random:
        # One count of the stored patterns gives every statistic exactly.
        weights = np.zeros(1 << stored.width, np.int64)
        for part in spans(*span, _COUNTED_AT_ONCE):
            weights += np.bincount(tensor.read(*part).astype(np.intp), minlength=weights.size)
        present = np.flatnonzero(weights)
        values = all_values(stored)[present]
        rounded = cast.apply(tensor, values, 0)
        census.add(values, rounded, weights[present])
        if size:
            np.add.at(census.patterns, table_index(rounded, fmt), weights[present])
        return census
    for first, last in spans(*span, _COUNTED_AT_ONCE):
        indexes = []
        for start, stop in spans(first, last, CHUNK):
            values = tensor.values(start, stop)
            rounded = cast.apply(tensor, values, start)
            census.add(values, rounded)
            indexes.append(to_bits(rounded, fmt))
        if size:
            census.patterns += np.bincount(np.concatenate(indexes, dtype=np.intp), minlength=size)
    return census
