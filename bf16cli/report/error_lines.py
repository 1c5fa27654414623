"""The parts that the reports of `op`, `eval`, `check` and `compare` share."""

import math
from collections.abc import Sequence

from bf16cli.formats.printing import brief, rough
from bf16cli.report.records import Bin, ElementError, Errors, GateResult, Subject
from bf16cli.report.screen import Column
from bf16cli.text import counted

_WAYS = {
    "fused": "f32 inside, rounded once",
    "stepwise": "every step rounded",
    "ideal": "correctly rounded",
}


def op_name(subject: Subject) -> str:
    parameters = ", ".join(
        f"{name}={brief(value, 4)}" for name, value in subject.parameters.items()
    )
    direction = "" if subject.direction == "forward" else f" {subject.direction}"
    return subject.op + (f"({parameters})" if parameters else "") + direction


def way(subject: Subject) -> str:
    """The format and the way of computing, for a title."""
    how = "partly rounded" if subject.is_partly_rounded else _WAYS[subject.compute]
    return f"{subject.dtype}, {how}" + (f" (as {subject.system})" if subject.system else "")


def modes(rounding: str, ftz: bool = False) -> str:
    """Only what differs from the default."""
    parts = ["" if rounding == "nearest-even" else rounding, "flush to zero" if ftz else ""]
    return ", ".join(filter(None, parts))


def l2_text(errors: Errors) -> str:
    l2, finite = errors.rel_error.l2, errors.rel_error.l2_finite
    if not errors.measured:
        return "inf" if errors.nonfinite_mismatches else "undefined"
    return rough(l2) if l2 == finite else f"inf ({rough(finite)} where finite)"


def counts_line(errors: Errors) -> str:
    others = errors.nonfinite_mismatches - errors.new_nan - errors.new_inf
    counts = {
        ("new NaN", "new NaNs"): errors.new_nan,
        ("new inf", "new infs"): errors.new_inf,
        ("new zero", "new zeros"): errors.new_zero,
        ("lost NaN or inf", "lost NaNs or infs"): others,
        ("non-finite input", "non-finite inputs"): errors.nonfinite_inputs,
    }
    parts = [
        f"relative L2 {l2_text(errors)}",
        f"bias {errors.ulp_error.bias:+z.2f} ULP",
    ]
    return " · ".join(parts + [counted(count, *names) for names, count in counts.items() if count])


def bin_label(part: Bin) -> str:
    if not part.high:
        return "0"
    return f">{part.low:g}" if part.high == math.inf else f"≤{part.high:g}"


def input_columns(subject: Subject, elements: Sequence[ElementError]) -> list[Column]:
    names = subject.input_names[: len(elements[0].inputs)]
    return [
        (name, [brief(element.inputs[number]) for element in elements])
        for number, name in enumerate(names)
        if name not in subject.implied_inputs
    ]


def gate_message(gate: GateResult, count: int) -> str:
    limits = {"max_ulp": gate.max_ulp, "rtol": gate.rtol, "atol": gate.atol}
    asked = " ".join(f"`{name}={value:g}`" for name, value in limits.items() if value is not None)
    if not asked:
        return ""
    if not gate.failures:
        return f"Every element is within {asked}."
    message = f"{gate.failures:,} of {count:,} {'fails' if gate.failures == 1 else 'fail'} {asked}."
    if gate.floor_failures:
        message += (
            f" A correctly rounded result fails in {gate.floor_failures:,}, so no kernel can meet"
            " this tolerance."
        )
    return message
