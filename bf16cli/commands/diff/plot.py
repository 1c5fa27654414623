"""The picture of a diff: the gap along the model."""

from typing import TYPE_CHECKING

from bf16cli.commands.diff.record import DiffRecord
from bf16cli.commands.diff.screen import answer
from bf16cli.report.plot_along import figure_along

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# How many calls' numbers fit along the top.
_NAMED_CALLS = 12


def gap_figure(record: DiffRecord) -> "Figure":
    along = record.along
    first = next((place for place, each in enumerate(along) if each.has_parted), len(along))
    figure = figure_along(
        f"{answer(record)}\nA is {record.model.a} · B is {record.model.b}",
        ("B's tensors that have a counterpart in A, in order", "relative gap in f32, worst row"),
        [each.module or "(the model)" for each in along],
        [each.gap for each in along],
        ("what rounding allows", [each.tolerance for each in along]),
        ("from the first that differs", range(first, len(along))),
    )
    starts = [n for n, each in enumerate(along) if not n or each.call != along[n - 1].call]
    if len(starts) > 1:
        axes, named = figure.axes[0], starts[:: -(-len(starts) // _NAMED_CALLS)]
        for start in starts[1:]:
            axes.axvline(start - 0.5, color="#999999", lw=0.6, ls=":")
        top = axes.secondary_xaxis("top")
        top.set_xticks(
            [n - 0.5 for n in named], [f"call {along[n].call:,}" for n in named], ha="left"
        )
    return figure
