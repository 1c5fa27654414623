"""`compare`: a tensor or a checkpoint against its reference, rounded to the format."""

import math
from dataclasses import replace
from functools import reduce

import numpy as np

from bf16cli.analysis.engine import CHUNK, Span, Workers, spans
from bf16cli.analysis.gate import Wishes
from bf16cli.analysis.pairing import describe, fits
from bf16cli.analysis.problem import expression_problem
from bf16cli.analysis.profile import ErrorProfile
from bf16cli.analysis.trial import Trial
from bf16cli.analysis.verdict import CheckReport
from bf16cli.errors import InputError
from bf16cli.files.storage import once
from bf16cli.files.tensor import Tensor
from bf16cli.floats.arrays import Array
from bf16cli.floats.formats import Format
from bf16cli.floats.rounding import Rounding
from bf16cli.ops.records import Compute

# Sums cancel, so an error under this share of the spacing at the median |reference| is forgiven.
FORGIVEN_SHARE = 1 / 16
_F64_EXPONENTS = 2048


def _median_size(reference: Tensor, workers: Workers) -> float:
    """The power of two at or below the median non-zero |reference|: all that its spacing needs."""

    def count_exponents(span: Span) -> Array:
        counts = np.zeros(_F64_EXPONENTS, np.int64)
        for start, stop in spans(*span, CHUNK):
            sizes = np.abs(reference.values(start, stop), dtype=np.float64)
            counts += np.bincount(sizes.view(np.int64) >> 52, minlength=_F64_EXPONENTS)
        return counts

    tasks = spans(0, reference.count, 32 * CHUNK)
    # The first exponent holds the zeros, and the last one NaN and infinity.
    below = reduce(np.add, workers.map("median", count_exponents, tasks))[1:-1].cumsum()
    return (
        math.ldexp(1, int(np.searchsorted(below, below[-1] // 2, "right")) - 1022)
        if below[-1]
        else 0
    )


def cast_trial(
    got: Tensor,
    reference: Tensor,
    fmt: Format,
    rounding: Rounding,
    wishes: Wishes,
    workers: Workers,
) -> Trial:
    problem = expression_problem(
        "x", {"x": replace(reference, shape=got.shape)}, fmt, rounding, Compute.IDEAL
    )
    problem = replace(
        problem,
        name="compare",
        usual=replace(problem.usual, input_rounding=None),
        exact=replace(problem.exact, input_rounding=None),
    )
    # Most comparisons never need the median, so it is found at the first element that does.
    limit = once(
        lambda: FORGIVEN_SHARE * fmt.spacing(_median_size(reference, Workers(workers.threads)))
    )
    return Trial(problem, got, wishes, limit)


def compare_tensors(
    got: Tensor,
    reference: Tensor,
    fmt: Format,
    rounding: Rounding,
    wishes: Wishes,
    workers: Workers,
) -> tuple[CheckReport, ErrorProfile | None]:
    if not fits(got, reference.shape, reference.has_shape):
        raise InputError(f"Shapes do not match: {describe(got)}, but {describe(reference)}.")
    trial = cast_trial(got, reference, fmt, rounding, wishes, workers)
    judgement, tally = trial.run(workers)
    profile = tally.profile.record("reference") if tally.profile else None
    return CheckReport(replace(trial.problem.subject(), input_names=()), judgement), profile
