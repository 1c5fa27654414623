"""`check`: a kernel's output against what the op should give."""

from dataclasses import replace

from bf16cli.analysis.engine import Workers
from bf16cli.analysis.jobs.elementwise import ElementwiseJob
from bf16cli.analysis.jobs.problem import Problem
from bf16cli.analysis.jobs.reduced_loss import ReducedLossJob
from bf16cli.analysis.judging.records import CheckReport
from bf16cli.analysis.judging.trial import Trial
from bf16cli.analysis.measures.gate import Wishes
from bf16cli.analysis.measures.profile import ErrorProfile
from bf16cli.errors import InputError
from bf16cli.tensors.pairing import describe, fits
from bf16cli.tensors.tensor import Tensor
from bf16cli.text import shape_text


def _with_reduced_loss(problem: Problem, got: Tensor) -> Problem:
    """A loss is judged per element, unless the output is one value."""
    job, call = problem.job, problem.call
    if not call or not call.reduction or not isinstance(job, ElementwiseJob):
        return problem
    if got.count == 1 < job.result_count:
        return replace(problem, job=ReducedLossJob.of(job, call.reduction))
    return replace(problem, call=replace(call, reduction=None))


def run_check(
    problem: Problem, got: Tensor, wishes: Wishes, workers: Workers
) -> tuple[CheckReport, ErrorProfile | None]:
    problem = _with_reduced_loss(problem, got)
    job = problem.job
    if isinstance(job, ElementwiseJob) and job.result_count == 1:
        # Scalar inputs pair with an output of any shape.
        job = replace(job, shape=got.shape, result_shape=got.shape)
        problem = replace(problem, job=job)
    if not fits(got, job.result_shape, job.has_shape):
        raise InputError(
            f"Shapes do not match: {describe(got)}, but {problem.name} gives"
            f" {shape_text(job.result_shape)} here. An output is never broadcast."
        )
    trial = Trial(problem, job.in_batch_order(got), wishes)
    tally = trial.tally(workers)
    judgement = trial.judge(tally)
    if judgement.errors.nonfinite_inputs == job.result_count:
        raise InputError(f"No input is finite in {problem.fmt.name}, so there is nothing to judge.")
    profile = tally.profile.record(judgement.axis) if tally.profile else None
    return CheckReport(problem.subject(), judgement), profile
