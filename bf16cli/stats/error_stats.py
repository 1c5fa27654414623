"""Error statistics that are gathered batch by batch and merged in order."""

import math
from bisect import bisect_left
from collections.abc import Callable, Mapping
from dataclasses import field
from typing import Self

import numpy as np

from bf16cli.fast_dataclass import fast_dataclass, mutable_dataclass
from bf16cli.formats.arrays import Array
from bf16cli.formats.elements import Format
from bf16cli.formats.encoding import to_bits
from bf16cli.report.records import Bin, ElementError, Errors, ErrorSize, RelativeError, UlpError
from bf16cli.stats.deviation import Deviation, Distances
from bf16cli.stats.mergeable import Stats, merged_by
from bf16cli.stats.positions import Positions, positions_at
from bf16cli.stats.sums import how_many, largest, norm, ratio, total

HISTOGRAM_EDGES = (0.0, 0.5, 1.0, 4.0, 16.0, 64.0, 256.0)

# If under this share of the elements matter, picking them out is faster than a pass over all.
_SPARSE = 1 / 32

Indexer = Callable[[int], tuple[int, ...]]


@fast_dataclass
class Example:
    """One element, kept for a report."""

    position: int
    inputs: tuple[float, ...]
    reference: float
    got: float
    expected: float
    abs_error: float
    ulp_error: float

    @classmethod
    def of(cls, d: Deviation, at: int, positions: Positions, inputs: Mapping[str, Array]) -> Self:
        is_unbounded = d.unbounded.size and at in d.unbounded
        return cls(
            int(positions_at(positions, at)),
            tuple(float(values[at % values.size]) for values in inputs.values()),
            float(d.reference[at]),
            float(d.got[at]),
            float(d.expected[at]),
            math.inf if is_unbounded else float(d.absolute[at]),
            math.inf if is_unbounded else float(d.ulp[at]),
        )

    def record(self, fmt: Format, index: Indexer) -> ElementError:
        got, expected = to_bits(np.array([self.got, self.expected], np.float32), fmt).tolist()
        return ElementError(
            index(self.position),
            self.inputs,
            self.reference,
            self.got,
            self.abs_error,
            self.ulp_error,
            fmt.hex(got),
            self.expected,
            fmt.hex(expected),
        )


@mutable_dataclass
class Worst(Stats):
    """The elements with the largest ULP error; among equals, the first."""

    limit: int
    examples: list[Example] = field(default_factory=list)

    @property
    def error_to_beat(self) -> float:
        """The ULP error that a later element must exceed to be listed."""
        if len(self.examples) < self.limit:
            return -1
        return self.examples[-1].ulp_error if self.limit else math.inf

    def add(self, d: Deviation, positions: Positions, inputs: Mapping[str, Array]) -> None:
        bar = self.error_to_beat
        if bar == math.inf or (d.max_ulp <= bar and not d.unbounded.size):
            return
        errors = d.ulp
        if d.unmeasured is not None:
            errors = errors.copy()
            errors[d.unbounded] = np.inf
        if bar < 0 and errors.size > 64 * self.limit:
            # The worst n errors are all at least as large as the least of n blocks' maxima.
            usable = errors[: errors.size - errors.size % self.limit]
            places = np.flatnonzero(errors >= usable.reshape(self.limit, -1).max(axis=1).min())
        else:
            places = np.flatnonzero(errors > bar)
        chosen = places[np.argsort(-errors[places], kind="stable")[: self.limit]].tolist()
        self.merge(Worst(self.limit, [Example.of(d, at, positions, inputs) for at in chosen]))

    def merge(self, later: Self) -> Self:
        both = self.examples + later.examples
        self.examples = sorted(both, key=lambda example: -example.ulp_error)[: self.limit]
        return self


@mutable_dataclass
class Largest(Stats):
    """Of some elements, those with the largest absolute error; among equals, the first."""

    limit: int
    examples: list[Example] = field(default_factory=list)

    def add(
        self, d: Deviation, places: Array, positions: Positions, inputs: Mapping[str, Array]
    ) -> None:
        if not self.limit:
            return
        errors = d.absolute[places]
        if len(self.examples) == self.limit:
            is_large = errors > self.examples[-1].abs_error
        else:
            is_large = errors >= np.sort(errors)[-self.limit :].min(initial=np.inf)
        falling = places[is_large][np.argsort(-errors[is_large], kind="stable")]
        chosen = dict.fromkeys(d.unbounded[: self.limit].tolist() + falling[: self.limit].tolist())
        self.merge(Largest(self.limit, [Example.of(d, at, positions, inputs) for at in chosen]))

    def merge(self, later: Self) -> Self:
        both = self.examples + later.examples
        self.examples = sorted(both, key=lambda example: -example.abs_error)[: self.limit]
        return self


@mutable_dataclass
class Moments(Stats):
    total: float = 0.0
    norm: float = merged_by(math.hypot, 0.0)
    largest: float = merged_by(max, 0.0)

    def add(self, sizes: Array, most: float) -> float:
        """Adds errors whose maximum is `most`, and returns the L2 norm of these alone."""
        own = norm(sizes)
        self.total += total(sizes)
        self.norm, self.largest = math.hypot(self.norm, own), max(self.largest, most)
        return own

    def over(self, count: int) -> tuple[float, float, float]:
        """The maximum, the mean and the root of the mean square."""
        return self.largest, ratio(self.total, count), ratio(self.norm, math.sqrt(count))


@mutable_dataclass
class ErrorStats(Stats):
    worst: Worst
    measured: int = 0
    nonzero_references: int = 0
    reference_norm: float = merged_by(math.hypot, 0.0)
    absolute: Moments = field(default_factory=Moments)
    relative: Moments = field(default_factory=Moments)
    ulp: Moments = field(default_factory=Moments)
    # How many errors lie above each of HISTOGRAM_EDGES.
    above: Array = field(default_factory=lambda: np.zeros(len(HISTOGRAM_EDGES), np.int64))
    toward_zero: int = 0
    away_from_zero: int = 0
    unbounded: int = 0
    new_nan: int = 0
    new_inf: int = 0
    new_zero: int = 0
    nan_references: int = 0
    nonfinite_inputs: int = 0

    def add(self, d: Deviation, positions: Positions, inputs: Mapping[str, Array]) -> float:
        """Returns the L2 norm of these errors."""
        if d.mismatches:
            is_outward = np.abs(d.got) > np.abs(d.expected)
            outward = how_many(is_outward if d.unmeasured is None else is_outward & d.differs)
            self.away_from_zero += outward
            self.toward_zero += d.mismatches - outward
        if d.unmeasured is not None:
            self.unbounded += d.unbounded.size
            self.new_nan += how_many(np.isnan(d.got[d.unbounded]))
            self.new_inf += how_many(np.isinf(d.got[d.unbounded]))
            self.nan_references += how_many(np.isnan(d.reference))
        self.worst.add(d, positions, inputs)
        return self.add_distances(d)

    def add_distances(self, d: Distances) -> float:
        """Adds the sizes of the errors, and returns their L2 norm.

        For results that are all correctly rounded, `add` would add nothing else but examples.
        """
        self.measured += d.measured
        self.nonzero_references += d.nonzero_references
        self.reference_norm = math.hypot(self.reference_norm, norm(d.size))
        if d.max_relative >= 1 or d.unbounded.size:
            self.new_zero += how_many(d.got[d.damaged()] == 0)
        if not d.max_ulp:
            return 0.0
        self.relative.add(d.relative, d.max_relative)
        self.ulp.add(d.ulp, d.max_ulp)
        errors, reached = d.ulp, bisect_left(HISTOGRAM_EDGES, d.max_ulp)
        for place, edge in enumerate(HISTOGRAM_EDGES[:reached]):
            is_above = errors > edge
            count = how_many(is_above)
            self.above[place] += count
            if count < _SPARSE * errors.size and place + 1 < reached:
                errors = errors.compress(is_above)
        return self.absolute.add(d.absolute, largest(d.absolute))

    def record(self, fmt: Format, index: Indexer) -> Errors:
        count, error, signal = self.measured, self.absolute.norm, self.reference_norm
        l2 = math.inf if error and not signal else ratio(error, signal)
        bounds, above = (0.0, *HISTOGRAM_EDGES, math.inf), (count, *self.above.tolist(), 0)
        return Errors(
            measured=count,
            abs_error=ErrorSize(*self.absolute.over(count)),
            rel_error=RelativeError(
                *self.relative.over(self.nonzero_references), math.inf if self.unbounded else l2, l2
            ),
            ulp_error=UlpError(
                *self.ulp.over(count), ratio(self.away_from_zero - self.toward_zero, count)
            ),
            histogram=[
                Bin(bounds[n], bounds[n + 1], above[n] - above[n + 1])
                for n in range(len(bounds) - 1)
            ],
            new_nan=self.new_nan,
            new_inf=self.new_inf,
            new_zero=self.new_zero,
            nonfinite_mismatches=self.unbounded,
            nonfinite_inputs=self.nonfinite_inputs,
            worst=[example.record(fmt, index) for example in self.worst.examples],
        )
