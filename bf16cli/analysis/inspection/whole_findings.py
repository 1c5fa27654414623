"""Findings that come from the result as a whole, not from single elements."""

from collections.abc import Iterator

import numpy as np

from bf16cli.analysis.jobs.problem import Problem
from bf16cli.analysis.records import Errors, Finding
from bf16cli.formats.elements import INTEGER_FORMATS, Format
from bf16cli.formats.printing import brief, rough
from bf16cli.ops.accumulators import Stall
from bf16cli.text import counted, percent

# A relative L2 error of this many epsilons, if the cast causes most of it, is ill-conditioning.
AMPLIFIED_EPSILONS = 8
ROW_SUM_TOLERANCE = 0.02


def amplified_input(problem: Problem, errors: Errors, input_share: float) -> Iterator[Finding]:
    fmt, l2 = problem.fmt, errors.rel_error.l2
    if input_share <= 0.5 or l2 <= AMPLIFIED_EPSILONS * fmt.epsilon or fmt in INTEGER_FORMATS:
        return
    why = "as the cancellation of near-equal values does. No kernel can undo that: keep"
    if problem.call and "saturated-probability" in problem.call.op.findings:
        why = "as predictions near 1 saturate. Use bce_with_logits, or keep"
    yield Finding(
        "input-rounding",
        errors.measured,
        f"Casting the inputs causes {percent(input_share)} of the error, and the op magnifies it"
        f" (relative L2 {rough(l2)}), {why} the inputs in f32.",
    )


def stalled_sum(rows: int, stall: Stall, accumulator: Format, has_rows: bool) -> Finding:
    where = f"in {counted(rows, 'row')}. Row {stall.row} stops" if has_rows else "early. It stops"
    return Finding(
        "stalled-sum",
        rows,
        f"With a {accumulator.name} accumulator the sum stops growing {where} at"
        f" {brief(stall.value)}, where the spacing is {brief(accumulator.spacing(stall.value))}:"
        f" from element {stall.column} on, terms worth {brief(stall.lost)} are lost."
        " Accumulate in f32, or round stochastically.",
    )


def row_sum(total: float, rows: int) -> Iterator[Finding]:
    if abs(total / rows - 1) > ROW_SUM_TOLERANCE:
        subject = "The row adds" if rows == 1 else "On average a row adds"
        message = f"{subject} up to {total / rows:.4g}, not 1. Take the softmax in f32."
        yield Finding("row-sum", rows, message)


def overflowing_total(reference: float, result: float, fmt: Format) -> Iterator[Finding]:
    if np.isfinite(reference) and not np.isfinite(result):
        yield Finding(
            "overflow",
            1,
            f"The total, {brief(reference)}, overflows: {fmt.name} ends at {brief(fmt.max_value)}."
            " Use the mean, or keep the total in f32.",
        )
