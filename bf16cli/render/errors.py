"""The parts that the reports of `op`, `eval`, `check` and `compare` share."""

from collections.abc import Sequence

from rich.text import Text

from bf16cli.analysis.records import Bin, ElementError, Errors, GateResult, Subject
from bf16cli.formats.printing import brief, rough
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
    how = (
        "partly rounded"
        if (subject.op, subject.compute) == ("log_softmax", "stepwise")
        else _WAYS[subject.compute]
    )
    return f"{subject.dtype}, {how}" + (f" (as {subject.system})" if subject.system else "")


def modes(rounding: str, ftz: bool = False) -> str:
    return ", ".join([rounding] * (rounding != "nearest-even") + ["flush to zero"] * ftz)


def error_rows(errors: Errors) -> list[list[Cell]]:
    kinds = {"absolute": errors.abs_error, "relative": errors.rel_error, "ULP": errors.ulp_error}
    return [[name, *map(rough, (e.max, e.mean, e.rms))] for name, e in kinds.items()]  # type: ignore[attr-defined]


def counts_line(errors: Errors) -> str:
    others = errors.nonfinite_mismatches - errors.new_nan - errors.new_inf
    counts = {
        ("new NaN", "new NaNs"): errors.new_nan,
        ("new inf", "new infs"): errors.new_inf,
        ("new zero", "new zeros"): errors.new_zero,
        ("lost NaN or inf", "lost NaNs or infs"): others,
        ("non-finite input set apart", "non-finite inputs set apart"): errors.nonfinite_inputs,
    }
    parts = [
        f"relative L2 {rough(errors.rel_error.l2)}",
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


def input_cells(element: ElementError, shown: Sequence[int]) -> list[str]:
    return [brief(element.inputs[place]) for place in shown]


def telling_inputs(names: Sequence[str], elements: Sequence[ElementError]) -> list[int]:
    """The places of the inputs to show. A gradient of 1 says nothing."""
    count = len(elements[0].inputs) if names else 0
    return [n for n in range(count) if names[n] != "g" or any(e.inputs[n] != 1 for e in elements)]


def gate_message(gate: GateResult, count: int) -> str:
    limits = {"--max-ulp": gate.max_ulp, "--rtol": gate.rtol, "--atol": gate.atol}
    asked = " ".join(f"{name} {value:g}" for name, value in limits.items() if value is not None)
    if gate.passed:
        return f"Every element is within {asked}."
    message = f"{gate.failures:,} of {count:,} fail{'s' * (gate.failures == 1)} {asked}."
    if gate.floor_failures:
        message += (
            f" So would {gate.floor_failures:,} if correctly rounded (the floor):"
            " no kernel can meet this tolerance."
        )
    return message
