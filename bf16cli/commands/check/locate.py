"""One test of structure on the indexes that fail, in the words of a kernel's author."""

import math
from collections.abc import Iterator

import numpy as np

from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.formats.arrays import Array
from bf16cli.formats.printing import brief
from bf16cli.report.records import FailureMap, Where
from bf16cli.stats.locations import COMMON_PERIOD, AxisPlaces, Places
from bf16cli.text import counted, index_text, joined

# In an unwritten part, the elements whose right value is zero pass: half of them, for a ReLU.
_MIN_DENSITY = 0.3
# At the density inside it, this many failures would have been seen outside. None is 1 in 20,000.
_MISSED_OUTSIDE = 10
# Fewer failures in a run, or repeats of a period, come about by chance.
_MIN_REPEATS = 4
_MOST_RUNS = 4
# A pattern is named only if chance would make one as simple in under 1 of 100 outputs.
_LOG_CHANCE = math.log(0.01)
_PERIODS = [period for period in range(2, 257) if COMMON_PERIOD % period == 0]


@fast_dataclass
class _Indexes:
    """Those of one axis: the ones in `runs` that leave one of `remainders` by `period`."""

    size: int
    runs: list[tuple[int, int]]
    period: int = 1
    remainders: tuple[int, ...] = (0,)

    @property
    def span(self) -> int:
        return sum(high - low + 1 for low, high in self.runs)

    @property
    def count(self) -> float:
        return -(-self.span // self.period) * len(self.remainders)

    @property
    def log_choices(self) -> float:
        """The log of how many sets there are that are as simple as this one."""
        ends = [end for run in self.runs for end in run]
        inner = sum(self.period <= end < self.size - self.period for end in ends)
        lanes = len(_runs(np.array(self.remainders)))
        return inner * math.log(self.size) + 2 * lanes * math.log(self.period)

    def hold(self, indexes: Array) -> Array:
        inside = np.logical_or.reduce(
            [(low <= indexes) & (indexes <= high) for low, high in self.runs]
        )
        return np.logical_and(inside, np.isin(indexes % self.period, self.remainders))

    def words(self, noun: str) -> Iterator[str]:
        if self.period == 2:
            lanes = "lane" if noun in ("element", "column") else noun
            yield f"every second {lanes} (the {'odd' if self.remainders[0] else 'even'} ones)"
        elif self.period > 1:
            runs = _runs(np.array(self.remainders))
            lane = "lane" if noun == "element" else noun
            yield f"{_runs_text(runs, lane)} of every {self.period}"
        (_, high), *others = self.runs
        # A few elements at the ends may pass by luck.
        if self.span + 2 * (self.period - 1) >= 0.9 * self.size:
            return
        is_alone = not others and self.period == 1
        if is_alone and high == self.size - 1 and not noun.startswith("index"):
            yield f"the last {counted(self.span, noun).removeprefix('1 ')}"
        else:
            yield _runs_text(self.runs, noun)


def _runs(members: Array) -> list[tuple[int, int]]:
    parts = np.split(members, np.flatnonzero(np.diff(members) > 1) + 1)
    return [(int(part[0]), int(part[-1])) for part in parts]


def _runs_text(runs: list[tuple[int, int]], noun: str) -> str:
    is_one = len(runs) == 1 and runs[0][0] == runs[0][1]
    plural = noun.replace("index", "indexes") if noun.startswith("index") else noun + "s"
    parts = [str(low) if low == high else f"{low} to {high}" for low, high in runs]
    return f"{noun if is_one else plural} {joined(parts)}"


def _indexes(axis: AxisPlaces, size: int) -> _Indexes:
    """The smallest simple set that holds them: a few runs, or one run with a period."""
    best = _Indexes(size, [(axis.low, axis.high)])
    sets = []
    if axis.members is not None and len(runs := _runs(axis.members)) <= _MOST_RUNS:
        sets.append(_Indexes(size, runs))
    for period in (period for period in _PERIODS if best.span > (_MIN_REPEATS - 1) * period):
        remainders = np.flatnonzero(axis.remainders.reshape(-1, period).any(axis=0))
        if len(_runs(remainders)) <= 2:
            sets.append(_Indexes(size, best.runs, period, tuple(remainders.tolist())))
    for candidate in sorted(sets, key=lambda indexes: len(indexes.runs) > 1):
        # Some holes in a range are elements that pass by luck.
        best = candidate if candidate.count <= 0.55 * best.count else best
    return best


def _log_ways(among: float, count: int) -> float:
    """The log of the number of ways to place so many failures, less a term in their count alone."""
    return math.lgamma(among + 1) - math.lgamma(among - count + 1)


@fast_dataclass
class Structure:
    """The elements whose index lies in a simple set on every axis."""

    axes: list[_Indexes]

    @property
    def cells(self) -> float:
        return math.prod(axis.count for axis in self.axes)

    def holds(self, flat: Array) -> Array:
        indexes = np.unravel_index(flat, [axis.size for axis in self.axes])
        inside: Array = np.logical_and.reduce(list(map(_Indexes.hold, self.axes, indexes)))
        return inside

    @property
    def text(self) -> str:
        rank = len(self.axes)
        nouns = [*["index"] * (rank - 2), "row", "column"] if rank > 1 else ["element"]
        return ", ".join(
            words + f" of axis {number}" * (noun == "index")
            for number, (axis, noun) in enumerate(zip(self.axes, nouns, strict=True))
            for words in axis.words(noun)
        )

    def is_filled_by(self, count: int) -> bool:
        total, density = math.prod(axis.size for axis in self.axes), count / self.cells
        is_tail = count == self.cells and all(
            a.runs == [(a.size - count, a.size - 1)] for a in self.axes
        )
        is_large = count >= _MIN_REPEATS * math.prod(len(axis.runs) for axis in self.axes)
        is_sure = (total - self.cells) * min(density, 1) >= _MISSED_OUTSIDE
        # Among many simple sets, one holds a few scattered failures by chance.
        log_chance = _log_ways(max(count, self.cells), count) - _log_ways(total, count)
        is_unlikely = log_chance + sum(axis.log_choices for axis in self.axes) < _LOG_CHANCE
        is_pattern = is_tail or (is_large and is_unlikely)
        return density >= _MIN_DENSITY and is_pattern and is_sure and bool(self.text)


def structure_of(places: Places) -> Structure | None:
    flat = Structure([_indexes(places.axes[-1], math.prod(places.shape))])
    views = [flat]
    if len(places.shape) > 1:
        shaped = Structure([_indexes(places.axes[n], size) for n, size in enumerate(places.shape)])
        # A tail that is no whole number of rows is one of the flat buffer.
        is_ragged_tail = flat.text.startswith("the last") and flat.cells % places.shape[-1]
        views = (
            [flat, shaped] if is_ragged_tail or flat.cells < 0.55 * shaped.cells else [shaped, flat]
        )
    return next((view for view in views if view.is_filled_by(places.count)), None)


def _contents(places: Places) -> str:
    if places.count == 1:
        return ""
    if places.nans == places.count:
        return ", all NaN"
    is_constant = not places.nans and places.least == places.most
    return f", all {brief(places.least) if places.least else 'zero'}" * is_constant


def where_of(places: Places, structure: Structure | None, instead: str | None = None) -> Where:
    """`instead` describes the output better than its indexes can."""
    axes = (
        [places.axes[-1]]
        if len(places.shape) < 2
        else [places.axes[n] for n in range(len(places.shape))]
    )
    box = [(axis.low, axis.high) for axis in axes][: len(places.shape)]
    if structure:
        text = structure.text
    elif places.count == math.prod(places.shape):
        text = "every element" if places.count > 1 else "the only element"
    elif places.count == 1:
        text = f"the element {index_text([low for low, _ in box])}"
    else:
        inside = Structure([_Indexes(n, [ends]) for n, ends in zip(places.shape, box, strict=True)])
        text = f"scattered over {inside.text or 'the output'}"
        text = "nearly every element" if places.count > 0.9 * math.prod(places.shape) else text
    grid = None if places.grid is None else FailureMap(places.grid, places.shape)
    return Where(box, instead or text + _contents(places), grid)
