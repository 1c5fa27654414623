"""Weighs the suspects against the output. A wrong cause is worse than none."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from bf16cli.analysis.judging.standard import Excerpt, Grade
from bf16cli.analysis.judging.suspects import SUSPECTS, Suspect
from bf16cli.analysis.judging.suspects.prediction import Case, Prediction
from bf16cli.analysis.judging.trends import MIN_WITNESSES
from bf16cli.measures.sums import how_many, ratio
from bf16cli.records.verdict import Cause

# A suspect must account for this share of the blamed elements, and be borne out this often where
# it would show. "Always one step low" matches truncation in half, and the best factor in 82%.
_MOST, _NEARLY_ALL = 0.75, 0.97
# Matches count as proof only if luck would give them less often than this.
_MAX_LUCK = 0.01


@dataclass(frozen=True)
class Diagnosis:
    prediction: Prediction
    cause: Cause
    # It fits so well that the output is wrong, even if each element is within the allowance.
    is_proof: bool


def _weigh(case: Case[Excerpt], suspect: Suspect, prediction: Prediction) -> Diagnosis | None:
    sample, fits = case.sample, prediction.fits
    blamed, shows = case.blamed & sample.is_witness, prediction.shows & sample.is_witness
    # Where the formula's own f32 errors are at work, a replay need not match.
    is_excused = (sample.grades > Grade.EXPECTED) & (sample.grades <= Grade.FLUSHED) & ~fits
    hits, misses = shows & fits & sample.differs, how_many(shows & ~fits & ~is_excused)
    covered = ratio(how_many(blamed & fits), how_many(blamed))
    borne_out = ratio(how_many(shows & fits), how_many(shows & fits) + misses)
    needed = _NEARLY_ALL if prediction.is_fitted else _MOST
    if prediction.refutations > (1 - _NEARLY_ALL) * how_many(shows):
        return None
    if not prediction.shows.any():
        # It only marks elements, so it must mark them all, and claims nothing of values.
        if covered < _NEARLY_ALL or prediction.exact.any():
            return None
    elif min(covered, borne_out) < needed or _luck(case, prediction, hits & blamed) > _MAX_LUCK:
        return None
    # A rounded constant is itself a factor or a parameter that is a little off.
    excused = Grade.ROUNDED_CONSTANT if prediction.is_fitted else Grade.FLUSHED
    witnesses = hits & prediction.exact & (sample.grades > excused)
    # A rounded total is a factor for its row, so a proof needs a few rows.
    rows = np.unique(sample.excerpt.positions[witnesses] // sample.standard.stretch).size
    is_spread = rows >= 3 or not prediction.is_fitted
    is_exact = how_many(shows & prediction.exact) >= _NEARLY_ALL * how_many(shows & ~is_excused)
    is_proof = (
        how_many(witnesses) >= MIN_WITNESSES and is_spread and is_exact and covered >= _NEARLY_ALL
    )
    # On narrow data, such as tiny inputs, a framework's own rounding can look like a mistake.
    is_proof = is_proof and not any(
        how_many(witnesses & (values == sample.got)) >= _NEARLY_ALL * how_many(witnesses)
        for values in sample.excerpt.as_the_frameworks()
    )
    # Mismatches that any sound kernel may have are not for the mistake to explain.
    explained = ratio(
        how_many(sample.differs & fits), how_many(sample.differs & (fits | case.blamed))
    )
    cause = Cause(suspect.id, explained, prediction.message, prediction.usual_in)
    return Diagnosis(prediction, cause, prediction.is_proof or (is_proof and suspect.convicts))


def _luck(case: Case[Excerpt], prediction: Prediction, hits: np.ndarray) -> float:
    """The chance that errors which have another cause match this well."""
    sample = case.sample
    # An error of one step matches if it falls where the mistake shows, and goes its way.
    one_step = how_many(prediction.shows) / (2 * prediction.shows.size)
    far, exactly_far = how_many(hits & sample.far), how_many(hits & sample.far & prediction.exact)
    chance = (
        one_step ** how_many(hits & ~sample.far) * 0.005**exactly_far * 0.2 ** (far - exactly_far)
    )
    # A fitted value matches the first few elements whatever they are.
    return 1.0 if prediction.is_fitted and how_many(hits) < 4 else float(chance)


def _is_clearly_better(later: Prediction, earlier: Prediction, witnesses: np.ndarray) -> bool:
    # Where noise keeps both from matching every bit, a fit would win by matching the noise.
    is_noisy = later.is_fitted and later.exact.mean() < _NEARLY_ALL
    if is_noisy and earlier.exact.mean() >= _NEARLY_ALL:
        return False
    new, old = (p.fits if is_noisy else p.exact for p in (later, earlier))
    gained, lost = how_many(new & ~old & witnesses), how_many(old & ~new & witnesses)
    return gained - lost > 2 * math.sqrt(gained + lost)


def diagnose(case: Case[Excerpt], suspects: Iterable[Suspect] = SUSPECTS) -> Diagnosis | None:
    best: Diagnosis | None = None
    for suspect in (s for s in suspects if isinstance(case.sample.excerpt, s.needs)):
        for prediction in suspect.predict(case):
            if best and not _is_clearly_better(prediction, best.prediction, case.sample.is_witness):
                continue
            best = _weigh(case, suspect, prediction) or best
        # Nothing can do better than to match every bit.
        if best and best.prediction.exact.all():
            break
    return best
