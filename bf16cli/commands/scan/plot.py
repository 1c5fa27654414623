"""The picture of a scan: error against size for each format, and each tensor's error."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from bf16cli.commands.scan.ranking import (
    headline_error,
    leaves_out_vectors,
    median_error,
    ranked_tensors,
)
from bf16cli.commands.scan.record import Effect, ScanRecord
from bf16cli.text import counted, in_layer_order, printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Up to this many tensors have their names on the axis.
_NAMED = 16
_LABEL_LENGTH = 28
# They are drawn hollow, so that formats with the same error all show.
_MARKERS = "os^Dv<>ph"


def _error(effect: Effect) -> float:
    """A logarithmic axis has no place for an exact tensor."""
    return headline_error(effect) or math.nan


def _as_percent(error: float, tick: int) -> str:
    return f"{100 * error:g}%"


def _short(name: str, most: int = 36) -> str:
    return printable(name if len(name) <= most else "…" + name[1 - most :])


def _labels(names: list[str]) -> list[str]:
    """The names without the words that most of them have, such as `model` and `weight`."""
    uses = Counter(word for name in names for word in set(name.split(".")))
    common = {word for word, n in uses.items() if 2 * n > len(names) and not word.isdigit()}
    labels = [".".join(word for word in name.split(".") if word not in common) for name in names]
    are_clear = all(labels) and len(set(labels)) == len(names)
    return [_short(label, _LABEL_LENGTH) for label in (labels if are_clear else names)]


def _draw_format(
    costs: "Axes", tensors: "Axes", report: ScanRecord, names: list[str], number: int, shift: float
) -> None:
    """Draws the format of this number on both panels. `shift` moves its dots off the others'."""
    colour = f"C{number}"
    dots: dict[str, Any] = {
        "marker": _MARKERS[number % len(_MARKERS)],
        "color": colour,
        "ls": "",
        "mfc": "none",
    }
    places = [place + shift for place in range(len(names))]
    by_name = {row.name: _error(row) for row in report.tensors}
    errors, bits = [by_name[name] for name in names], report.total.bits_per_weight or 0
    total, finite = _error(report.total), [error for error in errors if error < math.inf]
    state = ": exact" if math.isnan(total) else ": NaN or inf" if math.isinf(total) else ""
    label = f"{report.dtype}, {bits:.3g} bits{state}"
    if len(names) > _NAMED and (inexact := [error for error in errors if error > 0]):
        # The axis has no names, and beside their dots those of close formats would overlap.
        worst = errors.index(max(inexact))
        label += f"\nworst: {_short(names[worst])} (at {worst})"
    tensors.plot(places, errors, markersize=3 if len(names) > _NAMED else 6, label=label, **dots)
    if overflows := [
        place for place, error in zip(places, errors, strict=True) if error == math.inf
    ]:
        top = tensors.get_xaxis_transform()
        tensors.plot(overflows, [0.97] * len(overflows), "x", color=colour, transform=top)
    for row in ranked_tensors(report):
        if row.rel_l2_ordinary and row.update_error is None and row.name in names:
            at, both = places[names.index(row.name)], (_error(row), row.rel_l2_ordinary)
            tensors.plot((at, at), both, ":", color=colour, marker="_", markevery=[1], ms=10)
            tensors.set_title("each tensor (dotted: up to its error without a few outliers)")
    if not finite:
        return
    middle = total if report.total.update_error else median_error(report) or math.nan
    costs.vlines(bits, min(finite), max(finite), colour, alpha=0.5)
    costs.plot(bits, middle, markersize=10, markeredgewidth=1.5, **dots)


def scan_figure(reports: Mapping[str, ScanRecord]) -> "Figure":
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator

    figure = Figure((11, 5.6), 130, layout="constrained")
    costs, tensors = figure.subplots(1, 2, sharey=True, width_ratios=(1, 2.6))
    kind = "matrix" if any(map(leaves_out_vectors, reports.values())) else "tensor"
    tensors.set(xlabel=f"{kind}, in the order of the names", title="each tensor")
    fewest = min((ranked_tensors(report) for report in reports.values()), key=len)
    names = sorted((row.name for row in fewest), key=in_layer_order)
    for number, report in enumerate(reports.values()):
        shift = 0.6 * ((number + 0.5) / len(reports) - 0.5)
        _draw_format(costs, tensors, report, names, number, shift)
    first = next(iter(reports.values())).total
    what = "relative L2 error" + ("" if first.update_error is None else " of the update")
    errors = [_error(row) for report in reports.values() for row in ranked_tensors(report)]
    if errors := [error for error in errors if error < math.inf]:
        low, high = min(errors), max(errors)
        is_close = high < 1000 * low
        costs.set_yscale("log")
        costs.yaxis.set_major_locator(LogLocator(subs=(1, 2, 3, 5) if is_close else (1,)))
        costs.yaxis.set_major_formatter(_as_percent)
        # So narrow a range may hold no major tick.
        costs.yaxis.set_minor_formatter(_as_percent if high < 3 * low else "")
    else:
        costs.set(ylim=(0, 1), yticks=[])
        nothing = "No error to draw: each tensor is exact, or has NaN or inf (x)."
        tensors.text(0.5, 0.5, nothing, ha="center", transform=tensors.transAxes)
    costs.set(xlabel="bits per weight, with scales", ylabel=what, title="median and range")
    bits = [report.total.bits_per_weight or 0 for report in reports.values()]
    margin = max(1, 0.2 * (max(bits) - min(bits)))
    costs.set_xlim(max(0, min(bits) - margin), max(bits) + margin)
    if 0 < len(names) <= _NAMED:
        tensors.set_xlim(-0.5, len(names) - 0.5)
        style: dict[str, Any] = {
            "rotation": 25,
            "rotation_mode": "anchor",
            "ha": "right",
            "size": 8,
        }
        tensors.set_xticks(range(len(names)), _labels(names), parse_math=False, **style)
    for axes in (costs, tensors):
        axes.grid(alpha=0.25, which="both")
    columns, size = (3, 8.5) if len(names) > _NAMED else (5, 10)
    legend = figure.legend(loc="outside lower center", ncols=columns, fontsize=size, markerscale=2)
    for text in legend.get_texts():
        text.set_parse_math(False)
    figure.suptitle(f"scan · {counted(first.tensors, 'tensor')} · {counted(first.count, 'value')}")
    return figure
