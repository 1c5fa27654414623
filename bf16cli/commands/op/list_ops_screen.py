"""The screens and the JSON of `ops`."""

from collections.abc import Iterable
from typing import Any

from bf16cli.formats.printing import brief
from bf16cli.ops import catalogue
from bf16cli.ops.contractions import OPTIONS
from bf16cli.ops.op import Family, Forms, Op
from bf16cli.report.screen import FAINT, Screen, styled

_HEADINGS = {
    Family.LOSS: "Losses",
    Family.ACTIVATION: "Activations",
    Family.ARITHMETIC: "Arithmetic",
    Family.COMPARISON: "Comparisons",
    Family.MATH: "Math functions",
    Family.REDUCTION: "Reductions",
}


def _usual(forms: Forms | None) -> str | None:
    return forms.usual if forms else None


def op_entry(op: Op) -> dict[str, Any]:
    with_pos_weight = op.with_pos_weight or (None, None)
    return {
        "name": op.name,
        "family": op.family.value,
        "summary": op.summary,
        "inputs": [i.name for i in op.inputs],
        "parameters": dict(op.parameters),
        "aliases": [*catalogue.aliases_of(op), *catalogue.onednn_names(op)],
        "system": op.system,
        "compute": op.default_compute.value,
        "forward": _usual(op.forward),
        "accurate": op.forward.accurate or op.forward.usual,
        "backward": _usual(op.backward),
        "backward_from_output": _usual(op.from_output),
        "forward_pos_weight": _usual(with_pos_weight[0]),
        "backward_pos_weight": _usual(with_pos_weight[1]),
    }


def show_catalogue(screen: Screen, ops: Iterable[Op]) -> None:
    everything = list(ops)
    for family, heading in _HEADINGS.items():
        screen.title(heading)
        for op in (op for op in everything if op.family is family):
            aliases = catalogue.aliases_of(op)
            also = f" (also {', '.join(aliases)})" if aliases else ""
            screen.paragraph(op.summary + also, styled(op.name.ljust(17), "bold"))
        screen.gap()
    screen.paragraph("`bf16 ops NAME` shows an op's formulas and parameters.", style=FAINT)


def show_op_entry(screen: Screen, op: Op) -> None:
    entry = op_entry(op)
    screen.title(op.name, op.summary)
    screen.gap()
    facts = {
        "inputs": ", ".join(entry["inputs"]),
        "parameters": ", ".join(
            f"`{name}={brief(value)}`" for name, value in op.parameters.items()
        ),
        "options": ", ".join(f"`{option}`" for option in OPTIONS.get(op.name, ())),
        "forward": entry["forward"],
        "backward": entry["backward"],
        "from output": entry["backward_from_output"],
        "with pos_weight q": entry["forward_pos_weight"],
        "its backward": entry["backward_pos_weight"],
        "accurate form": entry["accurate"] if entry["accurate"] != entry["forward"] else None,
        "default": f'`compute="{op.default_compute}"`, as {op.system}',
        "also named": ", ".join(entry["aliases"]),
    }
    screen.facts((label, text) for label, text in facts.items() if text)
