"""The picture of two dumps: the error of each layer beside the baseline's."""

from typing import TYPE_CHECKING

from bf16cli.commands.compare.record import CheckpointRecord
from bf16cli.commands.compare.screen import growth_text
from bf16cli.report.plot_along import figure_along

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def layer_figure(record: CheckpointRecord) -> "Figure":
    rows = [(row, row.baseline) for row in record.tensors if row.baseline]
    names, first = [row.name for row, _ in rows], record.first_outgrowing
    return figure_along(
        f"compare: {record.verdict}\n{growth_text(record)}",
        ("tensors, in the order in which they were saved", "relative L2 error"),
        names,
        [row.rel_l2 or 0 for row, _ in rows],
        ("the baseline's error", [baseline.rel_l2 for _, baseline in rows]),
        None if first is None else names.index(first),
    )
