"""The picture of a trace: the shares along the model."""

from itertools import accumulate
from typing import TYPE_CHECKING

from bf16cli.commands.trace.record import TraceRecord
from bf16cli.commands.trace.screen import error_text, module_label, verdict
from bf16cli.text import printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MODULE_COLOUR, _CULPRIT_COLOUR, _SUM_COLOUR = "#2a6fbb", "#d1452b", "#555555"
# How many names fit along the axis, and how many characters of each.
_NAMES, _NAME_LENGTH = 54, 44


def share_figure(record: TraceRecord) -> "Figure":
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    by_name = {module.name: module.share for module in record.modules}
    names, places = record.order, range(len(record.order))
    shares = [by_name[name] for name in names]
    culprit = record.culprit.module if record.culprit else None
    figure = Figure((11, 6.2), 130, layout="constrained")
    axes = figure.add_subplot()
    summary = f"{record.model} in {record.dtype} · error {error_text(record, record.error.value)}"
    if record.remedy:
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
