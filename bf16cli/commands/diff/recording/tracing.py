"""Hands a call that loses too much to the tracer."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch.nn import Module

from bf16cli.commands.diff.recorded import Blame, Location
from bf16cli.commands.trace.measurement.traced_call import TracedCall
from bf16cli.commands.trace.run import explain
from bf16cli.reporter import Reporter
from bf16cli.text import listed


def blame_for(
    model: Module, args: Sequence[Any], kwargs: Mapping[str, Any], method: Any, reporter: Reporter
) -> Blame | None:
    try:
        record = explain(TracedCall(model, args, kwargs, method), None, "l2", reporter)
    except Exception:  # The graph can still say where the error grows.
        return None
    if (culprit := record.culprit) is None:
        return None
    place = Location(culprit.op, culprit.module or "", culprit.file, culprit.line).place
    remedy = None
    if record.remedy and record.remedy.error_after is not None and any(record.remedy.keep_f32):
        remedy = (
            f"Keep {listed(record.remedy.keep_f32, 3)} in f32. A run with that change has an error"
            f" of {100 * record.remedy.error_after:.3g}%."
        )
    return Blame(place, culprit.message, remedy)
