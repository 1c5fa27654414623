"""The picture of a report: the error against the input, and its histogram."""

import math
import textwrap
from typing import TYPE_CHECKING

import numpy as np

from bf16cli.formats.printing import rough
from bf16cli.report.error_lines import bin_label
from bf16cli.report.records import ErrorProfile, Errors, Subject
from bf16cli.text import printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from bf16cli.report.records import FailureMap, Where

_GUIDE = "#555555"
# The errors up to each number of ULP, with their colour and their name.
_BANDS = (
    (0.5, "#2a6fbb", "within 0.5 ULP"),
    (1.0, "#e39a1c", "within 1 ULP"),
    (math.inf, "#d1452b", "beyond 1 ULP"),
)
# Inputs that reach past this, or that span this factor, take a logarithmic axis.
_WIDE_RANGE = 1000
# The axis of absolute errors ends at this share of the largest.
_FAINTEST = 1e-12


def _band_of(ulps: "np.ndarray | list[float]") -> np.ndarray:
    return np.searchsorted([limit for limit, _, _ in _BANDS[:-1]], ulps)


def _scatter(axes: "Axes", profile: ErrorProfile, errors: np.ndarray, label: str) -> None:
    bands, drawn = _band_of(profile.ulp), np.isfinite(errors)
    size = 4 if errors.size > 2000 else 12
    for band, (_, colour, name) in enumerate(_BANDS):
        points = (bands == band) & drawn
        if points.any():
            axes.scatter(
                profile.inputs[points],
                errors[points],
                size,
                colour,
                linewidths=0,
                label=name,
                rasterized=True,
            )
    if not drawn.all():
        # These have no height, so they are marked just under the top of the panel.
        top = np.full(np.count_nonzero(~drawn), 0.97)
        axes.plot(
            profile.inputs[~drawn],
            top,
            "x",
            color="black",
            transform=axes.get_xaxis_transform(),
            label="NaN or inf",
            rasterized=True,
        )
    if 0 < _WIDE_RANGE * profile.inputs.min(initial=math.inf) < profile.inputs.max(initial=0):
        axes.set_xscale("log")
    elif np.abs(profile.inputs).max(initial=0) > _WIDE_RANGE:
        axes.set_xscale(
            "symlog", linthresh=10, linscale=max(1, np.log10(np.abs(profile.inputs).max()) / 3)
        )
        axes.xaxis.get_major_locator().set_params(numticks=7)  # type: ignore[call-arg]
    axes.set_ylabel(label)
    axes.grid(alpha=0.25)


def _draw_map(axes: "Axes", failures: "FailureMap", message: str, matrix: str) -> None:
    """The output's matrices are drawn one below the other. `matrix` is the word for one."""
    rows, columns = math.prod(failures.shape[:-1]), failures.shape[-1]
    shares = failures.counts * failures.counts.size / (rows * columns)
    extent = (-0.5, columns - 0.5, rows - 0.5, -0.5)
    # The palest colour is still dark enough for a lone failure to show.
    image = np.ma.masked_equal(shares.clip(0, 1), 0)
    axes.imshow(image, "Reds", vmin=-1, vmax=1, extent=extent, aspect="auto", interpolation="none")
    title = textwrap.wrap(f"fails: {message}", 48)
    stacked = math.prod(failures.shape[:-2])
    if stacked > 1:
        title.append(f"(rows are of each {matrix}, which has {failures.shape[-2]:,})")
    axes.set_title("\n".join(title), fontsize=10, parse_math=False)
    axes.set(xlabel="column", ylabel=f"row, {matrix} after {matrix}" if stacked > 1 else "row")
    axes.locator_params(integer=True)
    # A margin, so that a failing edge is not hidden under the frame.
    axes.set(xlim=(-0.03 * columns - 0.5, 1.03 * columns), ylim=(1.03 * rows, -0.03 * rows - 0.5))


def error_figure(
    title: str, errors: Errors, profile: ErrorProfile | None, where: "Where | None" = None
) -> "Figure":
    from matplotlib.figure import Figure

    assert profile
    failures = where.map if where else None
    figure = Figure((11, 6.2), 130, layout="constrained")
    grid = figure.add_gridspec(
        2, 2, width_ratios=(1.6 if failures else 2.6, 1), height_ratios=(1.5, 1)
    )
    ulp = figure.add_subplot(grid[0, 0])
    absolute = figure.add_subplot(grid[1, 0], sharex=ulp)
    histogram = figure.add_subplot(grid[1, 1] if failures else grid[:, 1])
    if where and failures:
        matrix = "head" if isinstance(errors, Subject) and errors.op == "attention" else "matrix"
        _draw_map(figure.add_subplot(grid[0, 1]), failures, where.message, matrix)
    summary = (
        f"max {rough(errors.ulp_error.max)} ULP · max absolute {rough(errors.abs_error.max)}"
        f" · relative L2 {rough(errors.rel_error.l2)} · bias {errors.ulp_error.bias:+z.2f} ULP"
    )
    figure.suptitle(f"{printable(title)}\n{summary}", parse_math=False)

    _scatter(ulp, profile, profile.ulp, "largest error at each input (ULP)")
    ulp.axhline(0.5, color=_GUIDE, linestyle="--", linewidth=1, label="correct rounding")
    ulp.set_yscale("symlog", linthresh=1)
    ulp.set_ylim(0, max(1.3, 3 * errors.ulp_error.max if errors.ulp_error.max > 1 else 0))
    ulp.legend(
        loc="lower left", bbox_to_anchor=(0, 1), ncols=5, markerscale=2, fontsize=8, frameon=False
    )

    _scatter(absolute, profile, profile.absolute, "largest absolute error")
    if largest := errors.abs_error.max:
        smallest = profile.absolute.min(initial=largest, where=profile.absolute > 0)
        absolute.set_yscale("log")
        absolute.set_ylim(max(smallest / 10, largest * _FAINTEST), largest * 10)
    absolute.set_xlabel(printable(profile.axis), parse_math=False)

    counts = [part.count for part in errors.histogram]
    colours = [_BANDS[band][1] for band in _band_of([part.high for part in errors.histogram])]
    bars = histogram.barh([bin_label(part) for part in errors.histogram], counts, color=colours)
    histogram.bar_label(bars, [f"{count:,}" if count else "" for count in counts], padding=3)
    histogram.set_xlim(0.5, 30 * max(1, *counts))
    histogram.set(xscale="log", xlabel="elements", ylabel="error (ULP)")
    return figure
