"""The picture of a quantised trace: each format's error against its size, and along the model."""

from collections.abc import Sequence
from itertools import accumulate
from typing import TYPE_CHECKING

from bf16cli.commands.trace.quantising.record import QuantisedRecord
from bf16cli.text import printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def quantised_figure(records: Sequence[QuantisedRecord]) -> "Figure":
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator, PercentFormatter

    figure, first = Figure((11, 4.6), 130, layout="constrained"), records[0]
    costs, along = figure.subplots(1, 2)
    figure.suptitle(printable(f"{first.model}, quantised"), parse_math=False)
    for record in records:
        bits, error = record.bits_per_weight, record.error.value
        (point,) = costs.plot(bits, error, "o", label=record.dtype)
        colour = point.get_color()
        if remedy := record.remedy:
            line = [bits, remedy.bits_per_weight], [error, remedy.error_left]
            costs.plot(*line, ":o", color=colour, markerfacecolor="white", markevery=[1])
        shares = {module.name: module.share for module in record.modules}
        sums = list(accumulate(shares[name] for name in record.order))
        along.step(range(1, len(sums) + 1), sums, where="post", color=colour)
    metric = "KL" if first.error.metric == "kl" else "relative L2 error"
    costs.set(xlabel="bits a weight (hollow: with layers kept wide)", ylabel=metric)
    if all(0 < record.error.value < float("inf") for record in records):
        costs.set_yscale("log")
    costs.legend()
    along.set(xlabel="cast layers, in the model's order", ylabel="share of the error so far")
    along.xaxis.set_major_locator(MaxNLocator(integer=True))
    along.yaxis.set_major_formatter(PercentFormatter(1))
    for axes in (costs, along):
        axes.grid(alpha=0.25)
    return figure
