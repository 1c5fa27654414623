"""Puts the place of the failures into the words of a kernel's author."""

import math
from collections.abc import Iterator

from bf16cli.commands.check import thresholds
from bf16cli.commands.check.index_patterns import AxisPattern, AxisRole, IndexPattern
from bf16cli.commands.check.locate import Location
from bf16cli.commands.check.value_classes import ValueClass
from bf16cli.formats.printing import brief
from bf16cli.report.records import FailureMap, Where
from bf16cli.stats.locations import Places
from bf16cli.text import index_text, joined

_NOUNS = {
    AxisRole.ELEMENTS: ("element", "elements"),
    AxisRole.COLUMNS: ("column", "columns"),
    AxisRole.ROWS: ("row", "rows"),
    AxisRole.OUTER: ("index", "indexes"),
}
# `{values}` stands for the inputs, or for the references.
_VALUE_CLASSES = {
    ValueClass.ZERO: "the {values} that are zero",
    ValueClass.SUBNORMAL: "the subnormal {values}",
    ValueClass.SUBNORMAL_RESULT: "the subnormal results",
    ValueClass.SUBNORMAL_IN_F16: "the {values} that are subnormal in f16",
    ValueClass.SUBNORMAL_IN_E4M3: "the {values} that are subnormal in e4m3",
    ValueClass.TIED_RESULT: "the ties, whose reference lies halfway between two values",
    ValueClass.DOUBLE_OVERFLOWS: "the huge {values}, whose double overflows",
    ValueClass.SQUARE_OVERFLOWS: "the huge {values}, whose square overflows",
    ValueClass.OVERFLOWS_F16: "the huge {values}, which overflow f16",
    ValueClass.NEGATIVE: "the negative {values}",
    ValueClass.POSITIVE: "the positive {values}",
}


def where_of(location: Location, input_name: str, description: str | None = None) -> Where:
    """`description` comes from a fault model, and says more than the location can."""
    places, pattern = location.places, location.pattern
    rank = len(places.shape)
    axes = [places.axes[number if rank > 1 else -1] for number in range(rank)]
    box = [(axis.low, axis.high) for axis in axes]
    grid = None if places.grid is None else FailureMap(places.grid, places.shape)
    if description:
        return Where(box, description, grid)
    if location.value_class is not None:
        values = "references" if input_name == "reference" else f"values of {input_name}"
        text = _VALUE_CLASSES[location.value_class].format(values=values)
        return Where(box, f"only at {text}", grid)
    if pattern:
        return Where(box, _pattern_text(pattern) + _contents(places), grid, pattern.is_by_rows)
    return Where(box, _unpatterned_text(places, box) + _contents(places), grid)


def _unpatterned_text(places: Places, box: list[tuple[int, int]]) -> str:
    total = math.prod(places.shape)
    if places.count == total:
        return "every element" if total > 1 else "the only element"
    if places.count == 1:
        return f"the element {index_text([low for low, _ in box])}"
    if places.count > thresholds.NEARLY_ALL * total:
        return "nearly every element"
    return f"scattered over {_pattern_text(IndexPattern.of_box(places.shape, box)) or 'the output'}"


def _pattern_text(pattern: IndexPattern) -> str:
    return ", ".join(
        f"{phrase} of axis {number}" if axis.role is AxisRole.OUTER else phrase
        for number, axis in enumerate(pattern.axes)
        for phrase in _axis_phrases(axis)
    )


def _axis_phrases(axis: AxisPattern) -> Iterator[str]:
    nouns = one, many = _NOUNS[axis.role]
    if axis.period == 2:
        lane = "lane" if axis.role in (AxisRole.ELEMENTS, AxisRole.COLUMNS) else one
        yield f"every second {lane} (the {'odd' if axis.lanes[0] else 'even'} ones)"
    elif axis.has_lanes:
        lane_nouns = ("lane", "lanes") if axis.role is AxisRole.ELEMENTS else nouns
        yield f"{_runs_text(axis.lane_runs, *lane_nouns)} of every {axis.period}"
    if axis.is_tail:
        yield f"the last {axis.span:,} {many}" if axis.span > 1 else f"the last {one}"
    elif not axis.spans_the_axis:
        yield _runs_text(axis.runs, one, many)


def _runs_text(runs: list[tuple[int, int]], one: str, many: str) -> str:
    is_one = len(runs) == 1 and runs[0][0] == runs[0][1]
    parts = [str(low) if low == high else f"{low} to {high}" for low, high in runs]
    return f"{one if is_one else many} {joined(parts)}"


def _contents(places: Places) -> str:
    """What the failing elements hold, if they all hold the same."""
    if places.count == 1:
        return ""
    if places.nans == places.count:
        return ", all NaN"
    if places.nans or places.least != places.most:
        return ""
    return f", all {brief(places.least) if places.least else 'zero'}"
