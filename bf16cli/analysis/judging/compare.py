"""`compare`: a tensor or a checkpoint against its reference, rounded to the format."""

import math
from dataclasses import replace
from functools import reduce

import numpy as np

from bf16cli.analysis.engine import Workers
from bf16cli.analysis.jobs.problem import expression_problem
from bf16cli.analysis.judging.records import CheckReport
from bf16cli.analysis.judging.trial import Trial
from bf16cli.analysis.judging.verdict import VerdictTally
from bf16cli.analysis.measures.gate import Wishes
from bf16cli.analysis.measures.profile import ErrorProfile
from bf16cli.errors import InputError
from bf16cli.formats.arrays import Array
from bf16cli.formats.elements import Format
from bf16cli.formats.rounding import Rounding
from bf16cli.ops.records import Compute
from bf16cli.tensors.pairing import describe, fits
from bf16cli.tensors.tensor import CHUNK, Span, Tensor, spans
from bf16cli.tensors.views import broadcast

# Sums cancel, so an error under this share of the spacing at the median |reference| is forgiven.
FORGIVEN_SHARE = 1 / 16
_F64_EXPONENTS = 2048
_SAMPLED_CHUNKS = 8


def _forgiven_below(reference: Tensor, fmt: Format, parts: list[Span], workers: Workers) -> float:
    """The spacing at the median needs only the median's power of two, which a count gives."""

    def count_exponents(span: Span) -> Array:
        counts = np.zeros(_F64_EXPONENTS, np.int64)
        for start, stop in spans(*span, CHUNK):
            sizes = np.abs(reference.values(start, stop), dtype=np.float64)
            counts += np.bincount(sizes.view(np.int64) >> 52, minlength=_F64_EXPONENTS)
        return counts

    # The first exponent holds the zeros, and the last one NaN and infinity.
    below = reduce(np.add, workers.map("median", count_exponents, parts))[1:-1].cumsum()
    power = int(np.searchsorted(below, below[-1] // 2, "right")) - 1022
    return FORGIVEN_SHARE * fmt.spacing(math.ldexp(1, power) if below[-1] else 0)


def judge_cast(
    got: Tensor,
    reference: Tensor,
    fmt: Format,
    rounding: Rounding,
    wishes: Wishes,
    workers: Workers,
) -> tuple[CheckReport, VerdictTally]:
    problem = expression_problem(
        "x", {"x": replace(reference, shape=got.shape)}, fmt, rounding, Compute.IDEAL
    )
    problem = replace(
        problem,
        name="compare",
        usual=replace(problem.usual, input_rounding=None),
        exact=replace(problem.exact, input_rounding=None),
    )
    # A few chunks nearly always give the median's power of two. It is verified only if it matters.
    chunks = spans(0, reference.count, CHUNK)
    sample = chunks[:: 1 + len(chunks) // _SAMPLED_CHUNKS]
    trial = Trial(problem, got, wishes, _forgiven_below(reference, fmt, sample, Workers(1)))
    tally = trial.tally(workers)
    if tally.max_steps > 1 and sample != chunks and not wishes.gate:
        limit = _forgiven_below(reference, fmt, problem.job.tasks(), workers.reading([reference]))
        if limit != trial.forgiven_below:
            trial = replace(trial, forgiven_below=limit)
            tally = trial.tally(workers)
    return CheckReport(replace(problem.subject(), input_names=()), trial.judge(tally)), tally


def compare_tensors(
    got: Tensor,
    reference: Tensor,
    fmt: Format,
    rounding: Rounding,
    wishes: Wishes,
    workers: Workers,
) -> tuple[CheckReport, ErrorProfile | None]:
    if reference.count == 1:
        reference = broadcast(replace(reference, shape=()), got.shape)
    if not fits(got, reference.shape, reference.has_shape):
        raise InputError(f"Shapes do not match: {describe(got)}, but {describe(reference)}.")
    report, tally = judge_cast(got, reference, fmt, rounding, wishes, workers)
    return report, tally.profile.record("reference") if tally.profile else None
