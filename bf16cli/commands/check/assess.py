"""Runs the tests that the rule rests on: of each error's size, of bias, and of the rms error."""

import copy
from functools import reduce

import numpy as np

from bf16cli.commands.check import thresholds
from bf16cli.commands.check.bias import Bias, mean_bias, one_sided_bias
from bf16cli.commands.check.rms_ratio import has_excess_rms
from bf16cli.commands.check.sample import Sample
from bf16cli.commands.check.statistics import Failures, VerdictStats
from bf16cli.commands.check.visible_rounding import shows_rounding
from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.formats.arrays import Array
from bf16cli.reference.base import ErrorClass, ReferenceSample
from bf16cli.stats.mergeable import Stats
from bf16cli.stats.sums import how_many, ratio


@fast_dataclass(kw_only=True, eq=False)
class Assessment:
    """What the errors of an output show by themselves, before any fault model is tried."""

    sample: Sample[ReferenceSample]
    stats: VerdictStats
    # The elements that each fail the output: those more than one ULP outside their error bound, or
    # outside it at all if the bound is certain.
    beyond_bound: Failures | None
    # The other elements that are more than one ULP off, and further than f32 noise explains.
    like_frameworks: Failures | None
    bias: Bias | None
    # Whether the rms error is too large. It is tested only if neither distance nor bias fails.
    has_excess_rms: bool
    # Whether the output would fail, were the frameworks' known behaviours not accepted.
    needs_framework_behaviour: bool
    # The frameworks' behaviour that accounts for nearly every error, if any. An output may show one
    # without needing it to pass. None for a faulty output.
    framework_behaviour: ErrorClass | None
    # A mask of the sampled elements whose errors a cause must explain.
    to_explain: Array
    # The share of the mismatches that the noise of f32 arithmetic accounts for.
    noise_share: float

    @property
    def has_tolerance(self) -> bool:
        return self.stats.figures.tolerance is not None

    @property
    def beyond_tolerance(self) -> Failures | None:
        return self.stats.beyond_tolerance

    @property
    def is_faulty(self) -> bool:
        """Whether no correct kernel has such errors, whatever tolerance the user gives."""
        return bool(self.beyond_bound or self.bias or self.has_excess_rms)

    @property
    def is_mostly_noise(self) -> bool:
        return self.noise_share >= thresholds.MOSTLY_NOISE


def assess(sample: Sample[ReferenceSample], stats: VerdictStats) -> Assessment:
    # Is the output faulty, even if all that the frameworks' own kernels do is accepted?
    accepted = _accepted_class(sample, stats)
    beyond_bound, like_frameworks = _split_failures(stats, accepted)
    bias = one_sided_bias(sample, accepted) or mean_bias(sample)
    is_rms_excessive = not (beyond_bound or bias) and has_excess_rms(sample, accepted)
    is_faulty = bool(beyond_bound or bias or is_rms_excessive)

    # Would it fail without that leniency? This tells `usual` from `close`. The classes above
    # FLUSHED are the frameworks' roundings. A tolerance replaces every test but that of bias.
    if stats.figures.tolerance:
        needs_behaviour = one_sided_bias(sample, ErrorClass.FLUSHED) is not None
    else:
        needs_behaviour = not is_faulty and bool(
            like_frameworks
            or one_sided_bias(sample, ErrorClass.FLUSHED)
            or has_excess_rms(sample, ErrorClass.FLUSHED)
        )
    behaviour = None if is_faulty else framework_behaviour(sample, stats, accepted, needs_behaviour)

    # Which errors must a cause explain?
    if bias and bias.among is not None and not beyond_bound:
        to_explain = bias.among
    else:
        to_explain = _worst_errors(sample, accepted, fail_together=bool(bias or is_rms_excessive))
    beyond_noise = how_many(sample.error_classes > ErrorClass.NOISE)
    return Assessment(
        sample=sample,
        stats=stats,
        beyond_bound=beyond_bound,
        like_frameworks=like_frameworks,
        bias=bias,
        has_excess_rms=is_rms_excessive,
        needs_framework_behaviour=needs_behaviour,
        framework_behaviour=behaviour,
        to_explain=to_explain,
        noise_share=1 - ratio(beyond_noise, how_many(sample.differs)),
    )


def _accepted_class(sample: Sample[ReferenceSample], stats: VerdictStats) -> ErrorClass:
    """The worst class of error that counts as inside the error bound, for this output.

    Rounded constants and intermediate results excuse a large error only if the rest of the output
    shows such rounding too.
    """
    relies_on_rounding = any(
        ErrorClass.FLUSHED < error_class < ErrorClass.ONE_ULP_OUTSIDE for error_class in stats.far
    )
    if relies_on_rounding and not shows_rounding(sample):
        return ErrorClass.FLUSHED
    return ErrorClass.ROUNDED_STEPS


def _split_failures(
    stats: VerdictStats, accepted: ErrorClass
) -> tuple[Failures | None, Failures | None]:
    """Of the elements that are more than one ULP off, those that fail and those that do not."""
    failing: list[Failures] = []
    passing: list[Failures] = []
    for error_class in sorted(stats.far):
        passes = error_class <= accepted or error_class is ErrorClass.ONE_ULP_OUTSIDE
        # A copy, since merging changes the first of the two.
        (passing if passes else failing).append(copy.deepcopy(stats.far[error_class]))
    return (
        reduce(Stats.merge, failing) if failing else None,
        reduce(Stats.merge, passing) if passing else None,
    )


def framework_behaviour(
    sample: Sample[ReferenceSample], stats: VerdictStats, accepted: ErrorClass, is_needed: bool
) -> ErrorClass | None:
    """The worst accepted class of error that the output has, if it accounts for the errors.

    `is_needed` says that the output would fail without such a behaviour.
    """
    error_classes = sample.error_classes
    beyond_noise = how_many(error_classes > ErrorClass.NOISE)
    outside = how_many(error_classes == ErrorClass.ONE_ULP_OUTSIDE)
    # The classes of the large errors always count. Those of the sample's small errors do not if
    # many errors fit no behaviour, since the others may then fit one by luck.
    seen = set(stats.far)
    if is_needed or outside <= thresholds.MAX_SHARE_OUTSIDE_BEHAVIOUR * beyond_noise:
        seen.update(map(ErrorClass, np.flatnonzero(np.bincount(error_classes)).tolist()))
    return max((each for each in seen if ErrorClass.NOISE < each <= accepted), default=None)


def _worst_errors(
    sample: Sample[ReferenceSample], accepted: ErrorClass, fail_together: bool
) -> Array:
    """A mask of the sampled elements that fail, or else of the worst that there are.

    `fail_together` says that a bias or the rms error fails, so that errors of one ULP count too.
    """
    error_classes = sample.error_classes
    one_ulp_outside = error_classes == ErrorClass.ONE_ULP_OUTSIDE
    failing = (error_classes > accepted) & ~one_ulp_outside
    if fail_together and how_many(one_ulp_outside) > how_many(failing):
        failing |= one_ulp_outside
    for mask in (failing, error_classes > ErrorClass.FLUSHED, error_classes > ErrorClass.NOISE):
        if mask.any():
            return mask
    return sample.differs
