"""The pictures of many tensors: the error of each, beside a baseline's or a plain cast's."""

import math
from typing import TYPE_CHECKING

from bf16cli.commands.compare.record import CheckpointRecord
from bf16cli.commands.compare.screen import growth_text
from bf16cli.report.plot_along import figure_along
from bf16cli.text import in_layer_order, joined

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def layer_figure(record: CheckpointRecord) -> "Figure":
    rows = [(row, row.baseline) for row in record.tensors if row.baseline]
    names, first = [row.name for row, _ in rows], record.first_outgrowing
    start = len(names) if first is None else names.index(first)
    return figure_along(
        f"compare: {record.verdict}\n{growth_text(record)}",
        ("tensors, in the order in which they were saved", "relative L2 error"),
        names,
        [row.rel_l2 or 0 for row, _ in rows],
        ("the baseline's error", [baseline.rel_l2 for _, baseline in rows]),
        ("from the first that outgrows it", range(start, len(names))),
    )


def quantised_figure(record: CheckpointRecord) -> "Figure":
    shown = (row for row in record.tensors if row.verdict != "exact" and row.rel_l2 is not None)
    verdict = "fail" if record.verdict == "fail" else "pass"
    rows = sorted(shown, key=lambda row: in_layer_order(row.name))
    return figure_along(
        f"compare, {joined(record.quantised or [])}: {verdict}",
        ("tensors that differ from the original, in the order of the names", "relative L2 error"),
        [row.name for row in rows],
        [row.rel_l2 or 0 for row in rows],
        ("a plain cast's error", [row.plain_cast_rel_l2 or math.nan for row in rows]),
        ("fails", [place for place, row in enumerate(rows) if row.verdict == "fail"]),
    )
