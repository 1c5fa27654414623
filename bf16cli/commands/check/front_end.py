"""From an op or a formula, its inputs and a kernel's output to the record of `check`.

`judge` in run.py holds an output to one reference. This is what comes before and after: it finds
out which reference the kernel should be held to, and adds what only the computation can tell.
"""

from collections.abc import Sequence
from dataclasses import replace

from bf16cli.commands.check import input_casts, remarks, rounded_constants
from bf16cli.commands.check.guesses import Guess, best_guess
from bf16cli.commands.check.record import CheckRecord, PassesWith
from bf16cli.commands.check.statistics import FigureStats
from bf16cli.errors import ShapeError
from bf16cli.files.outputs import write_output
from bf16cli.ops.op import Compute
from bf16cli.options.call import CallSettings
from bf16cli.options.keywords import Data
from bf16cli.reference.bind import bind
from bf16cli.reference.computation import Computation
from bf16cli.report.records import Subject
from bf16cli.session import Session
from bf16cli.stats.report_options import ReportOptions
from bf16cli.tensors.pairing import describe
from bf16cli.tensors.tensor import Source, Tensor


def run_check(
    name: str,
    inputs: Sequence[Data],
    got: Tensor,
    report_options: ReportOptions,
    session: Session[CallSettings],
) -> CheckRecord:
    # `asked` is the computation as the user's call states it. A guess holds a variant of it.
    asked = bind(name, inputs, session, is_checked=True)
    if not got.count:
        return _check_empty(asked, got, report_options)
    asked = asked.for_output(got, report_options.wants_equal_shapes)
    out_file, workers = session.results_output(), asked.suitable(session.workers)

    guess = best_guess(Guess(asked, got, report_options, workers))
    record = remarks.with_remarks(_verdict_with_departures(guess), guess, asked)

    if session.settings.steps:
        # Most checks have no use for it, so it is loaded on demand.
        from bf16cli.commands.op.steps import follow_steps

        record = replace(record, **vars(follow_steps(guess.computation, workers)))
    if out_file:
        expected = guess.computation.expected_results(workers)
        write_output(out_file, Source([expected]), session.inputs)
    return record


def _verdict_with_departures(guess: Guess) -> CheckRecord:
    """The guess's own verdict, corrected for a kernel that casts inputs or rounds constants.

    Each `verdict_if_...` returns None if the kernel shows no such departure from the call.
    """
    if record := input_casts.verdict_if_cast_to_other_format(guess):
        return record
    record = (
        rounded_constants.verdict_if_parameter_is_rounded(guess)
        or rounded_constants.verdict_if_constant_is_magnified(guess)
        or guess.record
    )
    return input_casts.with_cost_of_own_cast(record, guess)


def _check_empty(asked: Computation, got: Tensor, report_options: ReportOptions) -> CheckRecord:
    """An output without elements has nothing to compute, so only its shape can be wrong."""
    if got.shape not in asked.shapes_of_empty_result():
        raise ShapeError(
            f"Shapes do not match: {describe(got)}, which {asked.op.name} does not give here."
        )
    subject = Subject(
        op=asked.op.name,
        dtype=asked.fmt.name,
        compute=Compute.IDEAL.value,
        rounding=asked.method.rounding.mode.value,
        ftz=asked.method.rounding.ftz,
        count=0,
        shape=got.shape,
        result_shape=got.shape,
        input_names=tuple(asked.inputs),
    )
    figures = FigureStats.empty(asked.fmt, report_options).record(lambda at: (at,), "reference")
    return CheckRecord(
        **vars(subject), **vars(figures), verdict="exact", passes_with=PassesWith(), findings=[]
    )
