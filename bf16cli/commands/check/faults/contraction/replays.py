"""Tries mistakes on a matmul or an attention, whose noise keeps a replay from matching every bit.

Many variants of a mistake are tried on a few results, and the best one on the whole sample.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

import numpy as np

from bf16cli.commands.check import thresholds
from bf16cli.commands.check.faults.fit import HUGE, excess, fit, total_misfit
from bf16cli.commands.check.faults.model import Observation
from bf16cli.commands.check.faults.prediction import REMAINDER, Prediction
from bf16cli.commands.check.sample import Sample
from bf16cli.formats.arrays import Array, spacing
from bf16cli.formats.encoding import same_values
from bf16cli.reference.blocked import BLOCK, Piece, Placed, replayed
from bf16cli.reference.contraction import ContractionSample
from bf16cli.stats.sums import how_many, norm

# What a kernel with the mistake holds before it rounds, and what to say of it.
Variant = tuple[Callable[[Piece], Array], str]
ContractionObservation = Observation[ContractionSample[Any]]
ContractionOutputSample = Sample[ContractionSample[Any]]
_Case = TypeVar("_Case", bound=ContractionObservation)

_TRIED_FIRST = 64
# How many times better than the reference a mistake must fit: to explain a failure; to fail an
# output that is within the room; and to spare the slower replays that come after it.
_EXPLAINS, _PROVES, _SETTLES = 2, 4, 100
# The evidence that a mistake needs. Some hundred variants are tried, so one of them then matches
# by luck in a few outputs of 100.
_LEAST_BITS = 12
# A sound attention rounds its weights and its result. A third rounding, as of the parts of split
# keys, makes its rms error 1.22 times as large.
_NOISIER = 1.35


@dataclass
class Trial(Generic[Piece]):
    """The few blamed elements on which every variant is tried."""

    # Their places in the sample.
    at: Array
    pieces: list[Placed[Piece]]
    # Whether a mistake fits so well that no other needs to be tried.
    is_settled: bool = False

    def run(self, way: Callable[[Piece], Array]) -> Array:
        return replayed(way, self.pieces, self.at.size)


def _choose_trial(observed: ContractionObservation) -> Trial[Any]:
    """From the matrices with the most failures. Few matrices mean few reads."""
    contraction, positions = (
        observed.reference_sample.contraction,
        observed.reference_sample.positions,
    )
    at = np.flatnonzero(observed.to_explain)
    matrix_of = positions[at] // (contraction.height * contraction.width)
    matrices, failures = np.unique(matrix_of, return_counts=True)
    affordable = max(1, BLOCK // 8 // contraction.costs.per_matrix)
    at = at[np.isin(matrix_of, matrices[np.argsort(-failures)[:affordable]])]
    wanted = max(4, min(_TRIED_FIRST, BLOCK // contraction.depth))
    at = at[:: 1 + at.size // wanted]
    return Trial(at, list(contraction.pieces(positions[at])))


def trial_of(observed: ContractionObservation) -> Trial[Any]:
    return observed.cached(_choose_trial)


def _sound_results(observed: ContractionObservation) -> list[Array]:
    return list(observed.reference_sample.framework_values())


def framework_values(observed: ContractionObservation) -> list[Array]:
    return observed.cached(_sound_results)


def is_noisier(observed: ContractionObservation) -> bool:
    """Whether the output errs clearly more than each of the frameworks' kernels would."""
    sample = observed.sample
    units = sample.reference_sample.error_units(sample.fmt)

    def error(values: Array) -> float:
        return norm(np.nan_to_num((values - sample.exact) / units, posinf=0, neginf=0))

    usual = max((error(sample.stored(values)) for values in framework_values(observed)), default=0)
    return 0 < _NOISIER * usual < error(sample.got)


def _is_worth_trying(observed: ContractionObservation) -> bool:
    sample = observed.sample
    return (
        observed.fails_by_distance
        or how_many(sample.differs & sample.is_distinct) >= thresholds.MIN_SAMPLES
    )


def _misfit_at(sample: ContractionOutputSample, values: Array, at: Array) -> float:
    in_bounds = (
        excess(sample.got[at], values, sample.fmt) / sample.reference_sample.bounded.error_bound[at]
    )
    return total_misfit(np.nan_to_num(in_bounds))


def misfit(sample: ContractionOutputSample, values: Array) -> float:
    """How badly the values fit the output, over its distinct results."""
    return _misfit_at(sample, values[sample.is_distinct], sample.is_distinct)


def _misfit_with_drift(observed: ContractionObservation) -> float:
    """That of the reference, once it is moved as a sound kernel's truncating adder may move it."""
    sample, at = observed.sample, observed.sample.is_distinct
    got, exact, error_bound = (
        sample.got[at],
        sample.exact[at],
        sample.reference_sample.bounded.error_bound[at],
    )

    def drifted(most: Array, share: float) -> Array:
        return exact + max(-1, min(share, 1)) * most

    guesses = [0, *(sign * 2.0**-power for sign in (1, -1) for power in range(10))]
    outward, in_proportion = (
        error_bound * np.sign(exact),
        exact * np.nanmedian(error_bound / np.abs(exact)),
    )
    misfits = []
    for most in (error_bound, outward, in_proportion):
        share = fit(partial(drifted, most), got, sample.fmt, guesses)
        misfits.append(_misfit_at(sample, drifted(most, share), at))
    return min(misfits)


def _beats(sample: ContractionOutputSample, values: Array, rival: Array) -> bool:
    """Whether the values fit clearly better than the rival, in enough distinct results."""
    if misfit(sample, values) * _EXPLAINS >= misfit(sample, rival):
        return False
    remaining, error = (excess(sample.got, v, sample.fmt) for v in (values, rival))
    is_better = sample.is_distinct & (remaining * _EXPLAINS < error)
    # A match says more, the further it lies from the rival: one step says about a bit.
    blur = spacing(sample.got, sample.fmt) + np.fmin(
        remaining, sample.reference_sample.bounded.error_bound
    )
    bits = np.log2(1 + np.fmin(np.abs(sample.got - rival) / blur, HUGE))
    return how_many(is_better) > 1 and float(bits[is_better].sum()) >= _LEAST_BITS


def if_it_fits(
    observed: ContractionObservation, values: Array, message: str
) -> Iterator[Prediction]:
    """That the kernel holds `values` before it rounds, and is otherwise sound."""
    sample = observed.sample
    if not _is_worth_trying(observed) or not _beats(sample, values, sample.exact):
        return
    own_misfit = misfit(sample, values)
    is_decisive = (
        not observed.fails_by_distance
        and sample.reference_sample.has_loose_bound
        and (
            own_misfit * _PROVES < observed.cached(_misfit_with_drift)
            or observed.cached(is_noisier)
        )
    )
    if not is_decisive and not observed.fails_by_distance:
        return
    # On some data, such as sparse or whole numbers, a mistake does just what the frameworks do.
    if not all(_beats(sample, values, sound) for sound in framework_values(observed)):
        return
    remaining, error = (excess(sample.got, v, sample.fmt) for v in (values, sample.exact))
    # A mistake that makes the results larger makes their noise larger too.
    ratios = np.abs(values / sample.exact)
    growth = max(1, np.median(np.append(ratios[np.isfinite(ratios)], 1)))
    fits = (remaining <= growth * sample.reference_sample.bounded.error_bound) | (remaining == 0)
    exact = fits & (remaining <= REMAINDER * error)
    shows = ~same_values(sample.stored(values), sample.expected)
    trial_of(observed).is_settled |= own_misfit * _SETTLES < misfit(sample, sample.exact)
    yield Prediction(message, exact, fits, shows, is_decisive=is_decisive)


def best_of(
    variants: Callable[[_Case], Iterable[Variant[Any]]],
) -> Callable[[_Case], Iterator[Prediction]]:
    """Makes a suspect of a function that lists the variants of a mistake."""

    def predict(observed: _Case) -> Iterator[Prediction]:
        if not _is_worth_trying(observed) or (trial := trial_of(observed)).is_settled:
            return
        sample, best = observed.sample, None
        least = _misfit_at(sample, sample.exact[trial.at], trial.at) / _EXPLAINS
        for way, message in variants(observed):
            if (own := _misfit_at(sample, trial.run(way), trial.at)) < least:
                best, least = (way, message), own
        if best:
            way, message = best
            yield from if_it_fits(observed, sample.reference_sample.run(way), message)

    return predict
