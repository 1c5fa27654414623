"""Tries mistakes on a contraction: many on a few results, and the best on the whole sample."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from bf16cli.analysis.judging.contraction import ContractionExcerpt, excess
from bf16cli.analysis.judging.fit import fit
from bf16cli.analysis.judging.sample import Sample
from bf16cli.analysis.judging.standard import Grade
from bf16cli.analysis.judging.suspects.prediction import REMAINDER, Case, Prediction
from bf16cli.analysis.judging.trends import MIN_WITNESSES
from bf16cli.engine.contraction import BLOCK, Piece, replayed
from bf16cli.engine.matmul import Matmul
from bf16cli.formats.arrays import Array, spacing
from bf16cli.formats.elements import F32
from bf16cli.formats.encoding import same_values
from bf16cli.formats.printing import brief
from bf16cli.measures.sums import how_many

# What a kernel with the mistake holds before it rounds, and what to say of it.
Mistake = tuple[Callable[[Piece], Array], str]
_Sample = Sample[ContractionExcerpt[Any]]

TRUNCATED = "The cast drops the low bits, which shrinks every value. Round to nearest-even."
_TRIED_FIRST = 64
# How much better than the reference a mistake must fit, to explain a failure, to make one, and to
# spare the slower replays that come after it.
_EXPLAINS, _PROVES, _SETTLES = 2, 4, 100
# Of some hundred variants that are tried, one then matches by luck in a few outputs of 100.
_LEAST_BITS = 12


def is_outside(case: Case[ContractionExcerpt[Any]]) -> bool:
    return bool((case.sample.grades == Grade.OUTSIDE).any())


def _is_worth_trying(case: Case[ContractionExcerpt[Any]]) -> bool:
    sample = case.sample
    return is_outside(case) or how_many(sample.differs & sample.is_witness) >= MIN_WITNESSES


def _misfit(sample: _Sample, values: Array, at: Array) -> float:
    """The log keeps a few gross errors from deciding."""
    used = excess(sample.got[at], values, sample.fmt) / sample.excerpt.reach.room[at]
    return float(np.log1p(np.fmin(np.nan_to_num(used), 2.0**30)).sum())


def _misfit_with_drift(sample: _Sample, at: Array) -> float:
    """The reference's, given the drift of a truncating adder that suits it best."""
    got, exact, room = sample.got[at], sample.exact[at], sample.excerpt.reach.room[at]
    misfits = []
    for way in (room, room * np.sign(exact), exact * np.nanmedian(room / np.abs(exact))):

        def drifted(by: float, way: Array = way) -> Array:
            return exact + max(-1, min(by, 1)) * way

        guesses = [0, *(sign * 2.0**-power for sign in (1, -1) for power in range(10))]
        misfits.append(_misfit(sample, drifted(fit(drifted, got, sample.fmt, guesses)), at))
    return min(misfits)


def _is_evident(sample: _Sample, values: Array, rival: Array) -> bool:
    """Whether enough distinct results are as the mistake predicts, and not as the rival does."""
    remaining, error = (excess(sample.got, v, sample.fmt) for v in (values, rival))
    at = sample.is_witness & (remaining * _EXPLAINS < error)
    # A match says more, the further it lies from the rival: one step says about a bit.
    blur = spacing(sample.got, sample.fmt) + np.fmin(remaining, sample.excerpt.reach.room)
    bits = np.log2(1 + np.fmin(np.abs(sample.got - rival) / blur, 2.0**30))
    return how_many(at) > 1 and float(bits[at].sum()) >= _LEAST_BITS


def _beats_the_frameworks(sample: _Sample, values: Array, misfit: float) -> bool:
    """On some data, such as sparse or whole numbers, a mistake does just what they do."""
    witnesses = np.flatnonzero(sample.is_witness)
    return all(
        misfit * _EXPLAINS < _misfit(sample, sound[witnesses], witnesses)
        and _is_evident(sample, values, sound)
        for sound in sample.excerpt.sound_results()
    )


def as_prediction(
    case: Case[ContractionExcerpt[Any]], values: Array, message: str
) -> Iterator[Prediction]:
    """Yields it if it fits well enough. The kernel is taken to be sound apart from the mistake."""
    sample, witnesses = case.sample, np.flatnonzero(case.sample.is_witness)
    left = _misfit(sample, values[witnesses], witnesses)
    before = _misfit(sample, sample.exact[witnesses], witnesses)
    if not _is_worth_trying(case) or left * _EXPLAINS >= before:
        return
    if not _is_evident(sample, values, sample.exact):
        return
    is_proof = not is_outside(case) and sample.excerpt.has_spare_room
    is_proof = is_proof and left * _PROVES < _misfit_with_drift(sample, witnesses)
    if (is_proof or is_outside(case)) and _beats_the_frameworks(sample, values, left):
        remaining, error = (excess(sample.got, v, sample.fmt) for v in (values, sample.exact))
        # A mistake that makes the results larger makes their noise larger too.
        growth = np.fmax(1, np.nanmedian(np.abs(np.append(values / sample.exact, 1))))
        fits = (remaining <= growth * sample.excerpt.reach.room) | (remaining == 0)
        exact = fits & (remaining <= REMAINDER * error)
        shows = ~same_values(sample.stored(values), sample.expected)
        sample.excerpt.is_explained |= left * _SETTLES < before
        yield Prediction(message, exact, fits, shows, is_proof=is_proof)


def trial(case: Case[ContractionExcerpt[Piece]]) -> tuple[Array, list[tuple[Array, Piece, Array]]]:
    """Some blamed elements of the sample, and their pieces. Few matrices mean few reads."""
    excerpt, key = case.sample.excerpt, case.blamed.tobytes()
    if key not in excerpt.trials:
        contraction, at = excerpt.contraction, np.flatnonzero(case.blamed)
        matrix_of = excerpt.positions[at] // (contraction.height * contraction.width)
        matrices, counts = np.unique(matrix_of, return_counts=True)
        worst = matrices[np.argsort(-counts)[: max(1, BLOCK // 8 // contraction.costs[1])]]
        at = at[np.isin(matrix_of, worst)]
        at = at[:: 1 + at.size // max(4, min(_TRIED_FIRST, BLOCK // contraction.depth))]
        excerpt.trials[key] = at, list(contraction.pieces(excerpt.positions[at]))
    return excerpt.trials[key]


def best_of(
    mistakes: Callable[[Case[Any]], Iterable[Mistake[Piece]]], case: Case[ContractionExcerpt[Piece]]
) -> Iterator[Prediction]:
    if not _is_worth_trying(case):
        return
    sample, (at, pieces) = case.sample, trial(case)
    best, least = None, _misfit(sample, sample.exact[at], at) / _EXPLAINS
    for mistake in mistakes(case) if not sample.excerpt.is_explained else ():
        if (misfit := _misfit(sample, replayed(mistake[0], pieces, at.size), at)) < least:
            best, least = mistake, misfit
    if best:
        yield from as_prediction(case, sample.excerpt.run(best[0]), best[1])


def _half_a_step_lower(sample: _Sample) -> Array:
    shifted: Array = sample.exact - np.sign(sample.exact) * spacing(sample.exact, sample.fmt) / 2
    return shifted


def truncation(case: Case[ContractionExcerpt[Any]]) -> Iterator[Prediction]:
    """Under the noise of a long sum, it is a shift by half a step."""
    sample = case.sample
    # A tensor core's own last step truncates to f32.
    if sample.fmt is not F32 and sample.standard.rounding.is_nearest:
        yield from as_prediction(case, _half_a_step_lower(sample), TRUNCATED)


def scale_factor(case: Case[ContractionExcerpt[Any]]) -> Iterator[Prediction]:
    """On the product before the bias is added, or on all of it."""
    sample, contraction = case.sample, case.sample.excerpt.contraction
    kept = {"output": np.zeros(sample.got.size)}
    if isinstance(contraction, Matmul) and "bias" in contraction.operands:
        kept["product"] = contraction.bias_at(sample.excerpt.positions)
    for what, bias in kept.items() if is_outside(case) else ():
        scaled = sample.exact - bias
        guess = float(np.nanmedian(np.nan_to_num((sample.got - bias) / scaled, nan=1)))
        predict = partial(lambda scaled, bias, factor: factor * scaled + bias, scaled, bias)
        factor = fit(predict, sample.got, sample.fmt, [guess])
        message = (
            f"The {what} is {brief(factor, 4)} times the expected one. Look for a scale that is"
            " missing, wrong or applied twice."
        )
        # Where the room is wide, a factor just under 1 also fits a truncation.
        at, values = np.flatnonzero(sample.is_witness), predict(factor)
        own, rival = (_misfit(sample, v[at], at) for v in (values, _half_a_step_lower(sample)))
        for prediction in as_prediction(case, values, message) if factor and own < rival else ():
            yield replace(prediction, is_fitted=True)
