"""`compare --allow`: judges a tensor against a kernel that has a known behaviour.

Another rounding of the results can be repeated from the reference. What happens inside a kernel
cannot, since the computation is not known. So such a behaviour is modelled as noise of its size,
and a reference with that noise serves as a baseline.
"""

from collections.abc import Callable, Set
from dataclasses import replace

import numpy as np

from bf16cli.commands.check.allowed import (
    ROUNDINGS,
    as_meant,
    is_better,
    names,
    with_advice_to_allow,
    with_allowed_rounding,
)
from bf16cli.commands.check.departures import AnyJudgement, has_no_fault, is_explained
from bf16cli.commands.compare import thresholds
from bf16cli.formats.arrays import Array, round_array
from bf16cli.formats.rounding import Rounding, uniform_draw
from bf16cli.reference.baseline import BaselineReference
from bf16cli.reference.tensor import TensorReference
from bf16cli.report.ids import Id
from bf16cli.stats.report_options import ReportOptions
from bf16cli.tensors.tensor import Tensor, computed_from

_DESCRIPTION = (
    "The errors are noise, and no larger than those of {cause}. Two tensors cannot tell that from"
    " a fault of the same size, but `bf16 check` can."
)


def allowing(
    plain: AnyJudgement,
    reference: TensorReference,
    judged: Callable[[TensorReference], AnyJudgement],
    options: ReportOptions,
) -> AnyJudgement:
    """The verdict with what the user allows. `plain` is the verdict without it."""

    def with_rounding(rounding: Rounding) -> AnyJudgement:
        if rounding == reference.rounding:
            return _with_allowed_noise(plain, reference, judged, options.allowed)
        rounded = reference.with_rounding(rounding)
        return _with_allowed_noise(judged(rounded), rounded, judged, options.allowed)

    record = with_allowed_rounding(with_rounding, reference.rounding, options.allowed)
    return with_advice_to_allow(record, ROUNDINGS.keys() - options.allowed)


def _with_allowed_noise(
    record: AnyJudgement,
    reference: TensorReference,
    judged: Callable[[TensorReference], AnyJudgement],
    allowed: Set[str],
) -> AnyJudgement:
    causes = [Id(cause) for cause in thresholds.MAX_NOISE_OF if cause in allowed]
    # A real baseline says more of the kernel than a model does.
    if record.verdict != "fail" or not causes or isinstance(reference, BaselineReference):
        return record
    may_shrink = Id.TF32_INPUTS in causes
    # Noise is no excuse for a mistake that has been named. Truncated inputs look like a factor.
    noisy = {Id.STEPWISE, Id.F32_FORMULA} | ({Id.SCALE_FACTOR} if may_shrink else set())
    if is_explained(record) and not names(record, noisy):
        return record
    cause = max(causes, key=thresholds.MAX_NOISE_OF.__getitem__)
    baseline = _noisy_result(reference, thresholds.MAX_NOISE_OF[cause], may_shrink)
    got, fmt, rounding = reference.output, reference.fmt, reference.rounding
    other = judged(BaselineReference(got, reference.tensor, baseline, fmt, rounding))
    if not is_better(other, record):
        return record
    # The model is no baseline of the user's, so nothing is said of it, and `strict` has no say.
    other = replace(other, findings=[each for each in other.findings if each.id != Id.BASELINE])
    if not has_no_fault(other):
        return other
    other = replace(other, verdict="usual", reason=None, failures=0, where=None)
    return as_meant(other, cause, _DESCRIPTION.format(cause=cause), is_allowed=True)


def _noisy_result(reference: TensorReference, max_noise: float, may_shrink: bool) -> Tensor:
    """The reference with as much noise as the output shows, up to `max_noise` of each size.

    No more is added, since a bias would hide in it.
    """
    sample = reference.random_sample
    got = reference.output.take(sample.positions)
    usable = np.isfinite(got + sample.exact) & (sample.sizes > 0)
    exact, errors = ((x / sample.sizes)[usable] for x in (sample.exact, got - sample.exact))
    slope = float(errors @ exact / (exact @ exact or 1))
    noise = min(
        max_noise, float(np.sqrt(np.square(errors - slope * exact).sum() / max(1, exact.size)))
    )
    factor = 1 + min(0, max(slope, -thresholds.TF32_SHRINKAGE)) * may_shrink

    def values(start: int, stop: int) -> Array:
        part = reference.at(np.arange(start, stop))
        # Box and Muller's normal values, from draws that depend on the position alone.
        radius, angle = (
            uniform_draw(0, stream, part.positions.astype(np.uint64)) for stream in (0, 1)
        )
        normal = np.sqrt(-2 * np.log1p(-radius)) * np.cos(2 * np.pi * angle)
        noisy = factor * part.exact + np.nan_to_num(noise * part.sizes, posinf=0) * normal
        return round_array(noisy, reference.fmt, reference.rounding, start)

    return computed_from(reference.tensor, values, is_forkable=False)
