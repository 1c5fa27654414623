"""The picture of an error along a model, beside the limit that it should stay under."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from bf16cli.text import printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FINE, _OFF, _GUIDE = "#2a6fbb", "#d1452b", "#555555"
# How many names fit along the axis, and how many characters of each.
_NAMES, _NAME_LENGTH = 48, 44
# A zero is drawn at this height, which is below one rounding of f32.
_FLOOR = 1e-8


def figure_along(
    title: str,
    axis_labels: tuple[str, str],
    names: Sequence[str],
    errors: Sequence[float],
    guide: tuple[str, Sequence[float]],
    first: int | None,
) -> "Figure":
    """`guide` is a line with its label. From the place `first` on, the errors are too large."""
    from matplotlib.figure import Figure

    figure = Figure((11, 6.2), 130, layout="constrained")
    figure.suptitle("\n".join(map(printable, title.splitlines())), parse_math=False)
    axes, places, heights = figure.add_subplot(), np.arange(len(names)), np.maximum(errors, _FLOOR)
    colours = [_OFF if first is not None and place >= first else _FINE for place in places]
    axes.scatter(places, heights, 14, colours, linewidths=0, zorder=3)
    axes.plot(places, np.maximum(guide[1], _FLOOR), "--", color=_GUIDE, lw=1, label=guide[0])
    if (is_lost := ~np.isfinite(heights)).any():
        top, transform = np.full(is_lost.sum(), 0.97), axes.get_xaxis_transform()
        axes.plot(places[is_lost], top, "x", color="black", transform=transform, label="NaN or inf")
    ticks = [] if first is None else [first]
    for place in ticks:
        axes.axvline(place, color=_OFF, lw=1)
    for place, name in enumerate(names):
        is_new = not place or name != names[place - 1]
        if is_new and all(abs(place - other) >= len(names) / _NAMES for other in ticks):
            ticks.append(place)
    labels = [printable(names[place])[-_NAME_LENGTH:] for place in ticks]
    axes.set_xticks(ticks, labels, rotation=90, fontsize=8, parse_math=False)
    axes.set(xlabel=axis_labels[0], ylabel=axis_labels[1], yscale="log" if names else "linear")
    axes.grid(axis="y", alpha=0.25)
    axes.legend(loc="upper left")
    return figure
