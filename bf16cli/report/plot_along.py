"""The picture of an error along a model, beside the limit that it should stay under."""

import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from bf16cli.text import printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FINE, _OFF, _GUIDE = "#2a6fbb", "#d1452b", "#555555"
# How many names fit along the axis, and how many characters of each.
_NAMES, _NAME_LENGTH = 48, 36
_TITLE_LENGTH = 100
# A zero is drawn at this height, which is below one rounding of f32.
_FLOOR = 1e-8


def figure_along(
    title: str,
    axis_labels: tuple[str, str],
    names: Sequence[str],
    errors: Sequence[float],
    guide: tuple[str, Sequence[float]],
    marked: tuple[str, Sequence[int]],
) -> "Figure":
    """`guide` is a line, and `marked` the places to draw in red. Each comes with its label."""
    from matplotlib.figure import Figure

    figure = Figure((11, 6.2), 130, layout="constrained")
    lines = (textwrap.fill(printable(line), _TITLE_LENGTH) for line in title.splitlines())
    figure.suptitle("\n".join(lines), parse_math=False)
    axes, places, heights = figure.add_subplot(), np.arange(len(names)), np.maximum(errors, _FLOOR)
    axes.scatter(places, heights, 14, _FINE, linewidths=0, zorder=3)
    if red := list(marked[1]):
        axes.scatter(red, heights[red], 20, _OFF, linewidths=0, zorder=4, label=marked[0])
    axes.plot(places, np.maximum(guide[1], _FLOOR), "--", color=_GUIDE, lw=1, label=guide[0])
    if (is_lost := ~np.isfinite(heights)).any():
        top, transform = np.full(is_lost.sum(), 0.97), axes.get_xaxis_transform()
        axes.plot(places[is_lost], top, "x", color="black", transform=transform, label="NaN or inf")
    ticks = red[:1]
    for place in ticks:
        axes.axvline(place, color=_OFF, lw=1)
    for place, name in enumerate(names):
        is_new = not place or name != names[place - 1]
        if is_new and all(abs(place - other) >= len(names) / _NAMES for other in ticks):
            ticks.append(place)
    labels = [printable(names[place])[-_NAME_LENGTH:] for place in ticks]
    axes.set_xticks(ticks, labels, rotation=90, fontsize=8, parse_math=False)
    floor = f"\n(0 is drawn at {_FLOOR:.0e})" if (heights == _FLOOR).any() else ""
    axes.set(
        xlabel=axis_labels[0], ylabel=axis_labels[1] + floor, yscale="log" if names else "linear"
    )
    axes.grid(axis="y", alpha=0.25)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    return figure
