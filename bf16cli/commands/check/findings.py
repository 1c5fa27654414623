"""What `check` and `compare` say beside the verdict: the frameworks' habits, and lost values."""

from collections.abc import Mapping
from dataclasses import replace

from bf16cli.commands.check.record import Cause, CheckRecord
from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.formats.elements import Format
from bf16cli.formats.printing import brief, rough
from bf16cli.reference.base import ErrorClass
from bf16cli.report.records import Finding, Region
from bf16cli.tensors.tensor import Tensor
from bf16cli.text import counted, joined


@fast_dataclass
class Habit:
    id: str
    # Both may name the format in braces.
    what: str
    remedy: str


HABITS = {
    ErrorClass.AS_BASELINE: Habit(
        "baseline",
        "The computation loses digits in {fmt}, in the baseline too",
        "If that matters, widen its steps.",
    ),
    ErrorClass.CONVENTION: Habit(
        "convention",
        "At a kink, a NaN or an infinity, the kernel takes another of the values in use",
        "The frameworks disagree there.",
    ),
    ErrorClass.F32_FORMULA: Habit(
        "f32-formula",
        "The formula cancels or overflows in f32",
        "If such values matter, use the op's accurate form.",
    ),
    ErrorClass.FLUSHED: Habit(
        "flush-to-zero",
        "Values under 1.18e-38 become 0",
        "To expect that, add `ftz=True`.",
    ),
    ErrorClass.ROUNDED_CONSTANT: Habit(
        "rounded-constant",
        "A constant is rounded to {fmt}",
        "If that matters, keep the constants in f32.",
    ),
    ErrorClass.ROUNDED_STEPS: Habit(
        "stepwise",
        "Intermediate results are rounded to {fmt}",
        "If that matters, compute in f32 and round once.",
    ),
}
# The causes that a sound output may have beside those.
HARMLESS = ("via-f32", "flush-to-zero")
NOISE = Cause(
    "f32-formula", 1.0, "f32 arithmetic lands across a rounding boundary. That is normal."
)
# The same noise, where it spans several steps.
WIDE_NOISE = "The errors are within what f32 arithmetic loses on this data. That is normal."
CANNOT_TELL = (
    "Two tensors cannot tell that from a small bug. `bf16 check` can, from the op and its inputs."
)
UNEXPLAINED = Cause("unexplained", 0.0, "No known mistake predicts these mismatches.")
MAY_BE_ROUNDING = Cause(
    UNEXPLAINED.id,
    0.0,
    "Two tensors cannot tell the rounding of many steps from a bug. To tell, give a trusted"
    " narrow result as `baseline`, beside a reference in f32 or f64.",
)


def with_hint(record: CheckRecord, hint: str) -> CheckRecord:
    """If most of an output is wrong and nothing explains it, the check may be of another thing."""
    if record.cause != UNEXPLAINED or record.failures <= record.count / 2:
        return record
    return replace(record, cause=replace(UNEXPLAINED, message=f"{UNEXPLAINED.message} {hint}"))


def habit_cause(
    error_class: ErrorClass, fmt: Format, explained: float, usual_in: str | None
) -> Cause:
    habit = HABITS[error_class]
    return Cause(
        habit.id, explained, f"{habit.what.format(fmt=fmt.name)}. {habit.remedy}", usual_in
    )


def habit_finding(
    error_class: ErrorClass, fmt: Format, usual_in: str | None, loss: str, count: int
) -> Finding:
    habit = HABITS[error_class]
    what = habit.what.format(fmt=fmt.name) + (f", as in {usual_in}" if usual_in else "")
    if error_class is ErrorClass.ROUNDED_STEPS and not usual_in:
        # Without the op, only the errors' size is known.
        what = f"The errors fit intermediate results that are rounded to {fmt.name}"
        return Finding(habit.id, count, f"{what}. {loss} {CANNOT_TELL}")
    return Finding(habit.id, count, f"{what}. {loss} {habit.remedy}")


def loss_of_far(count: int, regions: list[Region], axis: str, most: float, unbounded: int) -> str:
    place = ""
    if regions:
        low, high = brief(regions[0].low, 4), brief(regions[-1].high, 4)
        place = f" at {axis} = {low}" if low == high else f" for {axis} from {low} to {high}"
    finite = f"by at most {rough(most)}" if count > unbounded else ""
    lost = f"{unbounded:,} of them with NaN or inf on one side" if unbounded else ""
    off = counted(count, "result is", "results are")
    return f"{off} more than a step off{place}: {', and '.join(filter(None, (finite, lost)))}."


def loss_of_near(count: int, direction: str | None) -> str:
    lean = f", mostly {direction}" if direction else ""
    return f"{counted(count, 'result is', 'results are')} one step off{lean}."


def right_overflows(count: int, fmt: Format) -> list[Finding]:
    message = (
        f"{counted(count, 'finite reference')} became {fmt.overflow_name}, as {fmt.name} ends at"
        f" {brief(fmt.max_value)}. That is correct rounding, yet the values are lost."
        " Scale the data down, or use a wider format."
    )
    return [Finding("overflow", count, message)] if count else []


def wide_inputs(inputs: Mapping[str, Tensor], fmt: Format) -> Finding:
    message = (
        f"The kernel seems not to cast {joined(list(inputs))} to {fmt.name}, so the reference does"
        " not either. That is only more accurate."
    )
    return Finding("wide-inputs", sum(tensor.count for tensor in inputs.values()), message)


def other_default(name: str, value: float, usual: float, count: int) -> Finding:
    message = (
        f"No `{name}` was given, and the output fits PyTorch's default, {brief(value, 3)}, and not"
        f" {brief(usual)}. So it is judged with that. To hold the kernel to a value, give `{name}`."
    )
    return Finding(f"default-{name}", count, message)
