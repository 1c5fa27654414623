"""The findings and causes of `check` and `compare` that come from no fault model."""

from collections.abc import Mapping
from dataclasses import replace

from bf16cli.commands.check import thresholds
from bf16cli.commands.check.record import Cause, CheckRecord, Direction
from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.formats.elements import Format
from bf16cli.formats.printing import brief, rough
from bf16cli.reference.base import ErrorClass
from bf16cli.report.ids import Id
from bf16cli.report.records import Finding, Region
from bf16cli.tensors.tensor import Tensor
from bf16cli.text import counted, joined


@fast_dataclass
class FrameworkBehaviour:
    """A way in which the frameworks' own kernels lose accuracy. An output that does so passes."""

    id: Id
    # `{fmt}` stands for the output's format.
    description: str
    remedy: str


FRAMEWORK_BEHAVIOURS = {
    ErrorClass.AS_BASELINE: FrameworkBehaviour(
        Id.BASELINE,
        "The computation loses digits, in the baseline too",
        "If that matters, widen its steps.",
    ),
    ErrorClass.CONVENTION: FrameworkBehaviour(
        Id.CONVENTION,
        "At a kink, a NaN or an infinity, the kernel takes another of the values in use",
        "The frameworks disagree there.",
    ),
    ErrorClass.F32_FORMULA: FrameworkBehaviour(
        Id.F32_FORMULA,
        "The usual formula loses digits even in f32, where it cancels or overflows",
        "If such values matter, use the op's accurate form.",
    ),
    ErrorClass.FLUSHED: FrameworkBehaviour(
        Id.FLUSH_TO_ZERO,
        "Values under 1.18e-38 become 0",
        "To expect that, add `ftz=True`.",
    ),
    ErrorClass.ROUNDED_CONSTANT: FrameworkBehaviour(
        Id.ROUNDED_CONSTANT,
        "A constant is rounded to {fmt}",
        "If that matters, keep the constants in f32.",
    ),
    ErrorClass.ROUNDED_STEPS: FrameworkBehaviour(
        Id.STEPWISE,
        "Intermediate results are rounded to {fmt}",
        "If that matters, compute in f32 and round once.",
    ),
}
CANNOT_TELL = (
    "Two tensors cannot tell that from a small bug. `bf16 check` can, from the op and its inputs."
)


def f32_noise(explained: float, exceeds_one_ulp: bool, message: str = "") -> Cause:
    """The cause of errors that any f32 kernel has. `message` replaces the usual one."""
    if exceeds_one_ulp:
        usual = "The errors are within what f32 arithmetic loses on this data. That is normal."
    else:
        usual = "f32 arithmetic lands across a rounding boundary. That is normal."
    return Cause(Id.F32_FORMULA, explained, message or usual)


def unexplained() -> Cause:
    return Cause(Id.UNEXPLAINED, 0.0, "No known mistake predicts these mismatches.")


def may_be_rounding() -> Cause:
    """No cause is known, but the reference is only a tensor, and the errors look like noise."""
    message = (
        "Two tensors cannot tell the rounding of many steps from a bug. To tell, give a trusted"
        " narrow result as `baseline`, beside a reference in f32 or f64. If the kernel gives up"
        " precision on purpose, as with TF32, name that in `allow`."
    )
    return Cause(Id.UNEXPLAINED, 0.0, message)


def with_hint(record: CheckRecord, hint: str) -> CheckRecord:
    """Adds a hint if most of an output is wrong and nothing explains it.

    The user may then have asked to check another computation than the kernel's.
    """
    cause, is_mostly_wrong = record.cause, record.failures > thresholds.HINT_SHARE * record.count
    if not cause or cause.id != Id.UNEXPLAINED or not is_mostly_wrong:
        return record
    return replace(record, cause=replace(cause, message=f"{cause.message} {hint}"))


def framework_cause(
    error_class: ErrorClass, fmt: Format, explained: float, usual_in: str | None
) -> Cause:
    behaviour = FRAMEWORK_BEHAVIOURS[error_class]
    message = f"{behaviour.description.format(fmt=fmt.name)}. {behaviour.remedy}"
    return Cause(behaviour.id, explained, message, usual_in)


def framework_finding(
    error_class: ErrorClass, fmt: Format, usual_in: str | None, loss: str, count: int
) -> Finding:
    """`loss` is a sentence that says how far off the results are."""
    behaviour = FRAMEWORK_BEHAVIOURS[error_class]
    if error_class is ErrorClass.ROUNDED_STEPS and not usual_in:
        # Without the op, only the errors' size is known.
        what = f"The errors fit intermediate results that are rounded to {fmt.name}"
        return Finding(behaviour.id, count, f"{what}. {loss} {CANNOT_TELL}")
    what = behaviour.description.format(fmt=fmt.name) + (f", as in {usual_in}" if usual_in else "")
    return Finding(behaviour.id, count, f"{what}. {loss} {behaviour.remedy}")


def far_off_text(count: int, regions: list[Region], axis: str, most: float, unbounded: int) -> str:
    place = ""
    if regions:
        low, high = brief(regions[0].low, 4), brief(regions[-1].high, 4)
        place = f" at {axis} = {low}" if low == high else f" for {axis} from {low} to {high}"
    finite = f"by at most {rough(most)}" if count > unbounded else ""
    lost = f"{unbounded:,} of them with NaN or inf on one side" if unbounded else ""
    off = counted(count, "result is", "results are")
    return f"{off} more than a ULP off{place}: {', and '.join(filter(None, (finite, lost)))}."


def one_ulp_off_text(count: int, direction: Direction | None) -> str:
    mostly = f", mostly {direction}" if direction else ""
    return f"{counted(count, 'result is', 'results are')} one ULP off{mostly}."


def right_overflows(count: int, fmt: Format) -> list[Finding]:
    """Counts the finite references that correctly round to infinity, if there are any."""
    message = (
        f"{counted(count, 'finite reference')} became {fmt.overflow_name}, as {fmt.name} ends at"
        f" {brief(fmt.max_value)}. That is correct rounding, yet the values are lost."
        " Scale the data down, or use a wider format."
    )
    return [Finding(Id.OVERFLOW, count, message)] if count else []


def wide_inputs(inputs: Mapping[str, Tensor], fmt: Format) -> Finding:
    message = (
        f"The kernel seems not to cast {joined(list(inputs))} to {fmt.name}, so the reference does"
        " not either. That is only more accurate."
    )
    return Finding(Id.WIDE_INPUTS, sum(tensor.count for tensor in inputs.values()), message)


def other_default(name: str, value: float, usual: float, count: int) -> Finding:
    message = (
        f"No `{name}` was given, and the output fits PyTorch's default, {brief(value, 3)}, and not"
        f" {brief(usual)}. So it is judged with that. To hold the kernel to a value, give `{name}`."
    )
    # eps is the only parameter whose default differs.
    return Finding(Id.DEFAULT_EPS, count, message)
