"""Finds the pattern that the indexes of failures form: a tail, a tile, some rows, some lanes."""

import math
from enum import Enum, auto

import numpy as np

from bf16cli.commands.check import thresholds
from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.formats.arrays import Array
from bf16cli.stats.locations import COMMON_PERIOD, AxisPlaces, Places

# The widths that vectors and tiles have.
_PERIODS = [period for period in range(2, 257) if COMMON_PERIOD % period == 0]


class AxisRole(Enum):
    # The only axis of a vector, or of an output that is seen as a flat buffer.
    ELEMENTS = auto()
    COLUMNS = auto()
    ROWS = auto()
    # Any axis before the rows, such as batches or heads.
    OUTER = auto()


def _roles(rank: int) -> list[AxisRole]:
    if rank < 2:
        return [AxisRole.ELEMENTS] * rank
    return [*[AxisRole.OUTER] * (rank - 2), AxisRole.ROWS, AxisRole.COLUMNS]


@fast_dataclass
class AxisPattern:
    """The indexes of one axis that lie in `runs`, and whose remainder by `period` is a lane."""

    role: AxisRole
    size: int
    # The first and the last index of each run of neighbours.
    runs: list[tuple[int, int]]
    period: int = 1
    lanes: tuple[int, ...] = (0,)

    @property
    def span(self) -> int:
        """How many indexes the runs hold, in any lane."""
        return sum(high - low + 1 for low, high in self.runs)

    @property
    def count(self) -> int:
        return -(-self.span // self.period) * len(self.lanes)

    @property
    def lane_runs(self) -> list[tuple[int, int]]:
        return _runs(np.array(self.lanes))

    @property
    def has_lanes(self) -> bool:
        return self.period > 1

    @property
    def spans_the_axis(self) -> bool:
        """Whether the runs cover the axis, but for a few elements that may pass by luck."""
        return self.span + 2 * (self.period - 1) >= thresholds.NEARLY_ALL * self.size

    @property
    def is_tail(self) -> bool:
        """Whether it is the last few elements, rows or columns."""
        if self.has_lanes or self.spans_the_axis or self.role is AxisRole.OUTER:
            return False
        return len(self.runs) == 1 and self.runs[0][1] == self.size - 1

    @property
    def log_choices(self) -> float:
        """The log of the number of patterns that are as simple as this one."""
        ends = [end for run in self.runs for end in run]
        inner_ends = sum(self.period <= end < self.size - self.period for end in ends)
        return inner_ends * math.log(self.size) + 2 * len(self.lane_runs) * math.log(self.period)

    def holds(self, indexes: Array) -> Array:
        in_runs = np.logical_or.reduce(
            [(low <= indexes) & (indexes <= high) for low, high in self.runs]
        )
        return np.logical_and(in_runs, np.isin(indexes % self.period, self.lanes))


@fast_dataclass
class IndexPattern:
    """The elements whose index fits the pattern of every axis."""

    axes: list[AxisPattern]

    @classmethod
    def of_box(cls, shape: tuple[int, ...], box: list[tuple[int, int]]) -> "IndexPattern":
        """`box` has the first and the last index on each axis."""
        return cls(list(map(AxisPattern, _roles(len(shape)), shape, ([ends] for ends in box))))

    @property
    def count(self) -> int:
        return math.prod(axis.count for axis in self.axes)

    @property
    def outermost(self) -> AxisPattern | None:
        """The first axis on which only some indexes fail. None if it is the whole output."""
        return next((a for a in self.axes if a.has_lanes or not a.spans_the_axis), None)

    @property
    def is_by_rows(self) -> bool:
        """Whether it singles out rows, and the same ones in every batch or head."""
        return self.outermost is not None and self.outermost.role is AxisRole.ROWS

    @property
    def is_tail_or_lanes(self) -> bool:
        """Whether it has a shape that an indexing bug gives, and a range of sorted values not."""
        axis = self.outermost
        if axis is None:
            return False
        return axis.is_tail or axis.period == 2 or (axis.has_lanes and len(self.axes) == 1)

    def holds(self, flat: Array) -> Array:
        """Which of those positions, counted in C order, lie inside it."""
        indexes = np.unravel_index(flat, [axis.size for axis in self.axes])
        inside: Array = np.logical_and.reduce(list(map(AxisPattern.holds, self.axes, indexes)))
        return inside


def pattern_of(places: Places) -> IndexPattern | None:
    """The pattern that the failures fill, unless chance could have formed it."""
    shape = places.shape
    flat = IndexPattern([_axis_pattern(AxisRole.ELEMENTS, math.prod(shape), places.axes[-1])])
    candidates = [flat]
    if len(shape) > 1:
        axes = (places.axes[number] for number in range(len(shape)))
        shaped = IndexPattern(list(map(_axis_pattern, _roles(len(shape)), shape, axes)))
        # A tail that is no whole number of rows comes from a loop over the flat buffer.
        is_ragged_tail = flat.axes[0].is_tail and flat.count % shape[-1] > 0
        is_narrower = flat.count < thresholds.MAX_NARROWER_SHARE * shaped.count
        candidates = [flat, shaped] if is_ragged_tail or is_narrower else [shaped, flat]
    return next((pattern for pattern in candidates if _is_filled(pattern, places.count)), None)


def _runs(indexes: Array) -> list[tuple[int, int]]:
    parts = np.split(indexes, np.flatnonzero(np.diff(indexes) > 1) + 1)
    return [(int(part[0]), int(part[-1])) for part in parts]


def _axis_pattern(role: AxisRole, size: int, failing: AxisPlaces) -> AxisPattern:
    """The smallest simple pattern that holds the indexes: a few runs, or one run with lanes."""
    best = AxisPattern(role, size, [(failing.low, failing.high)])
    candidates = []
    for period in _PERIODS:
        if best.span > (thresholds.MIN_REPEATS - 1) * period:
            lanes = np.flatnonzero(failing.remainders.reshape(-1, period).any(axis=0))
            if len(_runs(lanes)) <= thresholds.MAX_LANE_RUNS:
                candidates.append(AxisPattern(role, size, best.runs, period, tuple(lanes.tolist())))
    if failing.members is not None and len(runs := _runs(failing.members)) <= thresholds.MAX_RUNS:
        candidates.append(AxisPattern(role, size, runs))
    for candidate in candidates:
        # A few holes in a range are only elements that pass by luck.
        if candidate.count <= thresholds.MAX_NARROWER_SHARE * best.count:
            best = candidate
    return best


def _is_filled(pattern: IndexPattern, failures: int) -> bool:
    """Whether so many failures, all inside the pattern, show that they go by it."""
    total, density = math.prod(axis.size for axis in pattern.axes), failures / pattern.count
    if pattern.outermost is None or density < thresholds.MIN_FAILING_SHARE:
        return False
    if (total - pattern.count) * min(density, 1) < thresholds.MIN_EXPECTED_OUTSIDE:
        return False
    # A full tail counts however short it is, since that is where kernels go wrong.
    if failures == pattern.count and all(
        axis.runs == [(axis.size - failures, axis.size - 1)] for axis in pattern.axes
    ):
        return True
    if failures < thresholds.MIN_REPEATS * math.prod(len(axis.runs) for axis in pattern.axes):
        return False
    # There are many simple patterns, so one of them may hold a few scattered failures by chance.
    log_chance = _log_ways(max(failures, pattern.count), failures) - _log_ways(total, failures)
    log_patterns = sum(axis.log_choices for axis in pattern.axes)
    return log_chance + log_patterns < math.log(thresholds.MAX_PATTERN_CHANCE)


def _log_ways(elements: int, failures: int) -> float:
    """The log of the number of ways to pick so many failures, in order, from the elements."""
    return math.lgamma(elements + 1) - math.lgamma(elements - failures + 1)
