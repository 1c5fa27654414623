"""The picture of a diff: the gap along the model."""

from typing import TYPE_CHECKING

from bf16cli.commands.diff.record import DiffRecord
from bf16cli.commands.diff.screen import answer
from bf16cli.report.plot_along import figure_along

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def gap_figure(record: DiffRecord) -> "Figure":
    along = record.along
    return figure_along(
        f"{answer(record)}\nA is {record.model.a} · B is {record.model.b}",
        ("B's tensors that have a counterpart in A, in order", "relative gap in f32, worst row"),
        [each.module or "(the model)" for each in along],
        [each.gap for each in along],
        ("what rounding allows", [each.tolerance for each in along]),
        next((place for place, each in enumerate(along) if each.has_parted), None),
    )
