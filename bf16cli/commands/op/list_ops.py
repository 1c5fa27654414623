"""`list_ops`: the catalogue. It loads no NumPy."""

from typing import Any

from bf16cli.commands.op.list_ops_screen import op_entry, show_catalogue, show_op_entry
from bf16cli.ops import catalogue
from bf16cli.ops.contractions import CONTRACTIONS, find_contraction
from bf16cli.ops.op import Op
from bf16cli.report.base import Report
from bf16cli.report.json import plain
from bf16cli.report.screen import Screen


class OpsReport(Report):
    def __init__(self, ops: list[Op]) -> None:
        self.ops = ops

    def to_dict(self) -> Any:
        return plain([op_entry(op) for op in self.ops])

    def draw(self, screen: Screen) -> None:
        if len(self.ops) == 1:
            show_op_entry(screen, self.ops[0])
        else:
            show_catalogue(screen, self.ops)


def list_ops(name: str | None = None) -> OpsReport:
    """Which ops are there? Given a name, that op with its formulas and parameters."""
    if name is None:
        return OpsReport([*catalogue.OPS.values(), *CONTRACTIONS.values()])
    return OpsReport([find_contraction(str(name)) or catalogue.lookup(str(name))])
