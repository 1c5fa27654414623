"""The parts that the reports of `op`, `eval`, `check` and `compare` share."""

from collections.abc import Sequence

from rich.text import Text

from bf16cli.formats.printing import brief, rough
from bf16cli.records.common import Bin, Errors, GateResult, Subject
from bf16cli.render.screen import Cell, Screen, spark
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
    how = "partly rounded" if subject.is_partly_rounded else _WAYS[subject.compute]
    return f"{subject.dtype}, {how}" + (f" (as {subject.system})" if subject.system else "")


def modes(rounding: str, ftz: bool = False) -> str:
    return ", ".join([rounding] * (rounding != "nearest-even") + ["flush to zero"] * ftz)


def error_rows(errors: Errors) -> list[list[Cell]]:
    kinds = {"absolute": errors.abs_error, "relative": errors.rel_error, "ULP": errors.ulp_error}
    return [[name, *map(rough, (e.max, e.mean, e.rms))] for name, e in kinds.items()]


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
        f"bias {errors.ulp_error.bias:+z.2f} steps",
    ]
    return " · ".join(parts + [counted(count, *names) for names, count in counts.items() if count])


def bin_label(part: Bin) -> str:
    return (
        "0"
        if not part.high
        else f">{part.low:g}"
        if part.high == float("inf")
        else f"≤{part.high:g}"
    )


def show_histogram(screen: Screen, bins: Sequence[Bin]) -> None:
    most = max(part.count for part in bins)

    def count(part: Bin) -> Text:
        size = (
            f"{part.count:,}"
            if part.count < 100_000
            else f"{part.count / 1e3:.0f}k"
            if part.count < 1e7
            else f"{part.count / 1e6:.0f}M"
        )
        return Text.assemble(spark(part.count, most), " " * bool(part.count), size)

    screen.table(["ULP error", *map(bin_label, bins)], [["elements", *map(count, bins)]])


def input_cells(subject: Subject, values: Sequence[str]) -> list[str]:
    """Of the inputs' names or values, those that are worth a column."""
    named = zip(subject.input_names, values, strict=False)
    return [value for name, value in named if name not in subject.implied_inputs]


def gate_message(gate: GateResult, count: int) -> str:
    limits = {"max_ulp": gate.max_ulp, "rtol": gate.rtol, "atol": gate.atol}
    asked = " ".join(f"`{name}={value:g}`" for name, value in limits.items() if value is not None)
    if gate.passed:
        return f"Every element is within {asked}."
    message = f"{gate.failures:,} of {count:,} fail{'s' * (gate.failures == 1)} {asked}."
    if gate.floor_failures:
        message += (
            f" So would {gate.floor_failures:,} if correctly rounded (the floor):"
            " no kernel can meet this tolerance."
        )
    return message
