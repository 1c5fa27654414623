"""The picture of a trace: the shares along the model, or the errors along a run of training."""

import math
from itertools import accumulate, cycle
from typing import TYPE_CHECKING

from bf16cli.commands.trace.record import TraceRecord
from bf16cli.commands.trace.screen import error_text, module_label, verdict
from bf16cli.text import printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MODULE_COLOUR, _CULPRIT_COLOUR, _SUM_COLOUR = "#2a6fbb", "#d1452b", "#555555"
# How many names fit along the axis, and how many characters of each.
_NAMES, _NAME_LENGTH = 54, 44


def trace_figure(record: TraceRecord) -> "Figure":
    is_about_run = record.is_about_run or bool(record.history)
    return _run_figure(record) if is_about_run else _share_figure(record)


def _run_figure(record: TraceRecord) -> "Figure":
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    history = record.history or []
    kept = [(each.step, each.update_kept) for each in history if each.update_kept is not None]
    errors = {
        "gradients": [(each.step, each.gradient_error) for each in history],
        "loss": [(each.step, each.loss_error) for each in history],
    }
    if not history:
        errors = {}
        for error in record.call_errors:
            errors.setdefault(f"{error.name} ({error.metric})", []).append(
                (error.call, error.value)
            )
    figure = Figure((11, 6.2), 130, layout="constrained")
    figure.suptitle(
        f"{printable(verdict(record))}\n{printable(record.model)} in {record.dtype}",
        parse_math=False,
    )
    panels = figure.subplots(1 + bool(kept), sharex=True, squeeze=False)[:, 0]
    # The markers are hollow and unlike, so that equal errors both show.
    for (name, points), marker in zip(errors.items(), cycle("oxs^"), strict=False):
        if shown := [(at, value) for at, value in points if value and math.isfinite(value)]:
            panels[0].semilogy(
                *zip(*shown, strict=True), marker=marker, mfc="none", label=printable(name)
            )
    panels[0].set_ylabel("error against f32")
    if kept:
        panels[1].plot(*zip(*kept, strict=True), marker="o", color=_SUM_COLOUR)
        panels[1].set(ylabel="part of the update that arrives", ylim=(-0.05, 1.1))
        panels[1].yaxis.set_major_formatter(PercentFormatter(1))
    if found := record.not_finite:
        at = found.step if history and found.step else found.call
        panels[0].axvline(at, color=_CULPRIT_COLOUR, label="first NaN or inf")
    for panel in panels:
        panel.grid(alpha=0.25)
    panels[-1].set_xlabel("step" if history else "model call")
    panels[-1].set_xscale("log", base=2)
    panels[-1].xaxis.set_major_formatter("{x:,.0f}")
    if panels[0].get_legend_handles_labels()[0]:
        panels[0].legend()
    return figure


def _share_figure(record: TraceRecord) -> "Figure":
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    by_name = {module.name: module.share for module in record.modules}
    names, places = record.order, range(len(record.order))
    shares = [by_name[name] for name in names]
    culprit = record.culprit.module if record.culprit else None
    figure = Figure((11, 6.2), 130, layout="constrained")
    axes = figure.add_subplot()
    summary = f"{record.model} in {record.dtype} · error {error_text(record, record.error.value)}"
    if record.remedy and record.remedy.error_after is not None:
        summary += f" · {error_text(record, record.remedy.error_after)} with the remedy"
    figure.suptitle(f"{printable(verdict(record))}\n{printable(summary)}", parse_math=False)

    colours = [_CULPRIT_COLOUR if name == culprit else _MODULE_COLOUR for name in names]
    # The edge keeps a bar visible among hundreds.
    axes.bar(places, shares, color=colours, edgecolor=colours, linewidth=0.8)
    axes.step(places, list(accumulate(shares)), where="mid", color=_SUM_COLOUR, label="sum so far")
    # The largest shares are named first, and then whichever others still fit.
    ticks: list[int] = []
    for place in sorted(places, key=lambda place: (names[place] != culprit, -shares[place])):
        if all(abs(place - other) >= len(names) / _NAMES for other in ticks):
            ticks.append(place)
    labels = [printable(module_label(record, names[place]))[-_NAME_LENGTH:] for place in ticks]
    axes.set_xticks(ticks, labels, rotation=90, fontsize=8, parse_math=False)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set(xlabel="modules, in the order in which they run", ylabel="share of the error")
    axes.grid(axis="y", alpha=0.25)
    axes.legend(loc="upper left")
    return figure
