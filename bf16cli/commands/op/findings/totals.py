"""The findings of a matmul or an attention, which need no more than the totals of a run."""

from collections.abc import Iterator

from bf16cli.commands.op import thresholds
from bf16cli.commands.op.findings.detector import Outcome
from bf16cli.formats.printing import brief
from bf16cli.reference.computation import Computation
from bf16cli.report.ids import Id
from bf16cli.report.records import Finding
from bf16cli.text import counted, joined, percent


def findings_from_totals(outcome: Outcome, computation: Computation) -> Iterator[Finding]:
    fmt, errors, input_share = computation.fmt, outcome.errors, outcome.budget.inputs
    if lost := errors.new_inf + errors.new_nan:
        message = (
            f"{counted(lost, 'result')} became inf or NaN: an input, a sum or the result passes"
            f" {brief(fmt.max_value)}, where {fmt.name} ends. Scale the data down."
        )
        yield Finding(Id.OVERFLOW, lost, message)
    is_large = errors.rel_error.l2_finite > thresholds.MAGNIFIED_PRODUCTS_EPSILONS * fmt.epsilon
    if is_large and input_share > thresholds.MIN_INPUT_SHARE:
        message = (
            f"{percent(input_share)} of the error comes from the cast of"
            f" {joined(list(computation.cast_inputs))} to {fmt.name}, which this data magnifies."
            " No accumulator helps: keep them wider, or scale or centre them first."
        )
        yield Finding(Id.CANCELLATION, errors.measured, message)
