"""What no single element shows: whether errors of one step lean one way, or are too many."""

import math

import numpy as np

from bf16cli.commands.check import thresholds
from bf16cli.commands.check.bias import Bias, directions
from bf16cli.commands.check.sample import Sample
from bf16cli.formats.arrays import Array, spacing
from bf16cli.reference.base import EPSILONS_OF_FEW, FEW_RESULTS, ErrorClass, ReferenceSample
from bf16cli.stats.sums import how_many, norm

_ONE_SIDED = 0.95
# A mean error of this many ULP is a bias, whatever noise hides it. Truncation gives 0.5.
_BIAS = 0.1
# How many standard deviations rule out chance.
_SIGMAS = 3
# The rms error over that of rounding to nearest. Stochastic rounding gives 1.41, flash attention
# up to 1.75, tanh.approx in f16 up to 2.24, and a lowest bit that is random 2.65.
_MOST_SPREAD = 2.4
# "About as accurate" as a baseline, in rms error. A bias counts if it exceeds the baseline's by
# that whole rms, as truncation's does by 1.7 times.
_TIMES_THE_BASELINE = 2
# Rounded steps move at least a tenth of the elements that they can. Of this many elements that
# they can move, none moves once in 1,000 outputs.
_ENOUGH_TO_SHOW, _LEAST_SHOWN = 64, 0.005
# The share of a framework's error that its replay may miss, since exp and log differ in a last bit.
_UNREPLAYED = 1 / 8
# Of 16 normal values, this many make up the norm.
_FEW_WEIGHTY = FEW_RESULTS / 3


def has_enough_samples(sample: Sample[ReferenceSample], accepted: ErrorClass) -> bool:
    """Whether enough errors lie beyond `granted` to show a trend, or to prove a mistake."""
    return how_many(sample.error_classes > accepted) >= min(
        thresholds.MIN_SAMPLES, max(4, sample.got.size // 8)
    )


def lean_of(sample: Sample[ReferenceSample], accepted: ErrorClass) -> Bias | None:
    """The way that the errors beyond `granted` go, if they go one way."""
    if sample.reference_sample.baseline is not None:
        return _lean_beside(sample, sample.reference_sample.baseline)
    # Without the op, nothing says that rounded steps would move the results one way.
    accepted = accepted if sample.reference.knows_the_op else ErrorClass.FLUSHED
    if not has_enough_samples(sample, accepted):
        return None
    usable = sample.is_distinct & np.isfinite(sample.got) & np.isfinite(sample.expected)
    strays = usable & (sample.error_classes > accepted)
    if how_many(strays) < thresholds.MIN_SAMPLES:
        return None
    # An allowance may cover one side only, so the errors that it covers must lean that way too.
    beyond_f32 = usable & (sample.error_classes > ErrorClass.FLUSHED)
    plain = usable & sample.is_random & ((sample.error_classes <= ErrorClass.NOISE) | beyond_f32)
    # A part that is all zero must not give the rest a bias.
    plain &= (sample.error_classes < ErrorClass.OUTSIDE) | (sample.got != 0)
    error = ((sample.got - sample.exact) / spacing(sample.exact, sample.fmt)).clip(-1, 1)
    upward = np.sign(sample.got - sample.expected)
    leans = []
    for direction, signs in directions(sample.exact):
        share = how_many(upward[strays] * signs[strays] > 0) / how_many(strays)
        surplus = float((upward * signs)[beyond_f32].sum())
        is_sure = surplus >= _SIGMAS * math.sqrt(how_many(beyond_f32))
        mean = float((error * signs)[plain].sum()) / max(1, how_many(plain))
        is_large = mean > _BIAS + _SIGMAS * 0.5 / math.sqrt(max(1, how_many(plain)))
        leans_so = share >= _ONE_SIDED or (is_large and share >= 0.6)
        if is_sure and leans_so and not _is_dither(sample, signs):
            leans.append(Bias(direction, share))
    return max(leans, key=lambda lean: lean.share, default=None)


def _is_dither(sample: Sample[ReferenceSample], signs: Array) -> bool:
    """Whether stochastic rounding would lean so, as where references lie just under values."""
    usable = sample.is_random & np.isfinite(sample.got - sample.expected)
    chances = ((sample.exact - sample.expected) * signs / spacing(sample.exact, sample.fmt))[usable]
    along, against = float(chances.clip(0).sum()), -float(chances.clip(max=0).sum())
    is_as_many = how_many(usable & sample.differs) <= along + against + _SIGMAS * math.sqrt(along)
    return is_as_many and along > 4 * against


def excess_spread(sample: Sample[ReferenceSample], accepted: ErrorClass) -> float | None:
    """How many times the floor the errors are, if that is more than any sound kernel's."""
    if sample.reference_sample.baseline is not None:
        return _spread_beside(sample, sample.reference_sample.baseline)
    if not has_enough_samples(sample, accepted):
        return None
    usable = sample.is_distinct & sample.is_random & np.isfinite(sample.got - sample.exact)
    if how_many(usable & (sample.error_classes > accepted)) < thresholds.MIN_SAMPLES:
        return None
    usable &= (sample.error_classes <= ErrorClass.NOISE) | (
        sample.error_classes > ErrorClass.FLUSHED
    )
    units = sample.reference_sample.error_units(sample.fmt)[usable]
    # Beyond two units an error is judged by itself, and must not decide this too.
    errors = ((sample.got - sample.exact)[usable] / units).clip(-2, 2)
    spread = norm(errors) / norm(spacing(sample.exact[usable], sample.fmt) / units / math.sqrt(12))
    return spread if spread > _MOST_SPREAD * (1 + 1 / math.sqrt(errors.size)) else None


def _errors_beside(sample: Sample[ReferenceSample], baseline: Array) -> tuple[Array, Array, Array]:
    """The references, and the output's and the baseline's errors over the rms of a sound one."""
    usable = (
        sample.is_distinct & sample.is_random & np.isfinite(sample.got + sample.exact + baseline)
    )
    exact, units = sample.exact[usable], sample.reference_sample.bias_units(sample.fmt)[usable]
    errors, trusted = ((values[usable] - exact) / units for values in (sample.got, baseline))
    floor = norm(spacing(exact, sample.fmt) / units) / math.sqrt(12)
    rms = max(norm(trusted), floor) / math.sqrt(max(1, exact.size))
    return exact, errors / rms, trusted / rms


def _spread_beside(sample: Sample[ReferenceSample], baseline: Array) -> float | None:
    _, errors, _ = _errors_beside(sample, baseline)
    root = math.sqrt(max(1, errors.size))
    return norm(errors) / root if norm(errors) > _TIMES_THE_BASELINE * (root + _SIGMAS) else None


def _lean_beside(sample: Sample[ReferenceSample], baseline: Array) -> Bias | None:
    exact, errors, trusted = _errors_beside(sample, baseline)
    leans = [
        Bias(direction, float((errors * signs > 0).mean()))
        for direction, signs in directions(exact)
        if (errors @ signs - abs(trusted @ signs)) > exact.size + _SIGMAS * norm(errors)
        and (errors * signs > 0).mean() > 0.75
    ]
    return max(leans, key=lambda lean: lean.share, default=None)


def _weighty_results(sample: Sample[ReferenceSample]) -> float:
    """About how many results make up the output's norm. A peaked softmax has one in each row."""
    finite = sample.exact[np.isfinite(sample.exact)]
    shares = np.square(finite / (norm(finite) or 1))
    return 1 / (float(shares @ shares) or 1)


def _is_like_a_framework(sample: Sample[ReferenceSample]) -> bool:
    """A few results show no noise, so a large error must be the very one that a framework makes."""
    at = np.isfinite(sample.got + sample.exact)
    got, exact = sample.got[at], sample.exact[at]
    error, steps = norm(got - exact), norm(spacing(got, sample.fmt))
    if error <= max(EPSILONS_OF_FEW * sample.fmt.epsilon * norm(exact), 1.5 * steps):
        return True
    replays = sample.reference_sample.framework_results()
    return any(norm(got - values[at]) <= max(steps, _UNREPLAYED * error) for values in replays)


def shows_rounding(sample: Sample[ReferenceSample]) -> bool:
    """Whether the kernel errs wherever rounded steps or constants would make it err.

    If it is exact everywhere else, they are no excuse for a few large errors.
    """
    if not sample.reference.knows_the_op:
        # Its allowance is made of the noise that shows.
        return True
    if sample.reference.order.count < FEW_RESULTS:
        return _is_like_a_framework(sample)
    if _weighty_results(sample) < _FEW_WEIGHTY and not _is_like_a_framework(sample):
        return False
    near = sample.is_distinct & sample.is_random & ~sample.far & np.isfinite(sample.expected)
    shown = how_many(near & (sample.error_classes > ErrorClass.FLUSHED))
    if shown > _LEAST_SHOWN * how_many(near) or how_many(near) < _ENOUGH_TO_SHOW:
        return True
    reference_sample, expected = (
        sample.reference.at(sample.reference_sample.positions[near]),
        sample.expected[near],
    )
    # An allowance that reaches two steps is one that the kernel would be seen to use.
    step = 2 * spacing(expected, sample.fmt)
    error_classes = np.minimum(
        *(reference_sample.error_classes(sample.stored(expected + by)) for by in (step, -step))
    )
    could = how_many(
        (error_classes > ErrorClass.FLUSHED) & (error_classes < ErrorClass.ONE_STEP_OUTSIDE)
    )
    return could < _ENOUGH_TO_SHOW or shown > _LEAST_SHOWN * could
