"""The errors that a formula makes in f32. They match by region: each libm cancels its own way."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from bf16cli.analysis.judging.scene import Scene, stores_midway
from bf16cli.engine.job import Ending
from bf16cli.formats.arrays import Array, spacing
from bf16cli.formats.encoding import same_values
from bf16cli.measures.sums import how_many
from bf16cli.ops.compiler import JITTER_PATTERNS
from bf16cli.ops.expression import name

# A formula that cancels must be wrong at least this often where it predicts a gross error.
MIN_BORNE_OUT = 0.75
# From here up, exp(4*x) overflows f32.
_OVERFLOW_ONSET = 22.0
# A few f32 steps of terms as large as 1 or as the input.
_CANCELLED_TERMS = 2.0**-21
_MIN_REGION = 5


@dataclass(frozen=True)
class F32Errors:
    # The mismatches that it accounts for, and among them those that it gives to the bit.
    explained: Array
    predicted: Array
    # Where its noise decides between just two neighbouring values.
    toss_up: Array
    # None is the op's usual formula.
    form: str | None = None


def _by_form(scene: Scene) -> Iterator[tuple[int, F32Errors]]:
    textbook = scene.problem.call.forms.textbook if scene.problem.call else ()
    for form, recipe in zip((None, *textbook), scene.forms, strict=True):
        if stores_midway(recipe):
            continue
        raw = replace(recipe, ending=Ending.RAW)
        centre = scene.run(raw)
        nudged = [scene.run(raw.under(jitter=n)) for n in JITTER_PATTERNS]
        distances = np.abs(np.array(nudged) - centre)
        radius = np.max(distances, axis=0, initial=0, where=np.isfinite(distances))
        low, values, high = (scene.stored(centre + side * radius) for side in (-1, 0, 1))
        predicted = scene.wrong & same_values(scene.got, values)
        explained = predicted | (scene.wrong & (low <= scene.got) & (scene.got <= high))
        gross = scene.judged & scene.is_far(values)
        refuted = how_many(gross & ~scene.wrong)
        if refuted > (1 - MIN_BORNE_OUT) * how_many(gross):
            # The kernel is better than this formula, which then only stands for f32's noise.
            explained, refuted = explained & ~scene.far & (form is None), 0
        toss_up = explained & (high - low <= 2 * spacing(values, scene.fmt))
        yield (
            how_many(explained) - refuted,
            F32Errors(explained, predicted & explained, toss_up, form),
        )


def known_formula(scene: Scene) -> F32Errors:
    """The formula that explains the most; the usual one, unless another does clearly better."""
    if scene.problem is None or scene.problem.call.ends_reduced:
        return F32Errors(*np.zeros((3, scene.got.size), bool))
    candidates = list(_by_form(scene))
    best = max(score for score, _ in candidates)
    return next(errors for score, errors in candidates if score >= min(best, 0.98 * best))


def unknown_formula(scene: Scene) -> Array:
    """The mismatches that bear the marks of some f32 formula that is not on record.

    Those are a whole range of large inputs without a finite result, or a whole range of small
    results whose absolute error is that of f32 on terms near 1.
    """
    problem, explained = scene.problem, np.zeros(scene.got.size, bool)
    if not problem or not problem.call.forms.textbook or problem.rows:
        return explained
    if problem.job.result_shape != problem.job.shape:
        return explained
    x = scene.run(replace(problem.fused, root=name(problem.call.inputs[0].name)))
    exact = scene.run(problem.exact)
    allowed = _CANCELLED_TERMS * np.abs(x).clip(1, 128) + spacing(exact, problem.fmt)
    cancels = scene.wrong & (np.abs(scene.got - exact) <= allowed)
    overflows = scene.wrong & ~np.isfinite(scene.got) & (np.abs(x) > _OVERFLOW_ONSET)
    for side in (x < 0, x > 0):
        for marked in (cancels & side, overflows & side):
            gross = x[marked & scene.far]
            if gross.size >= _MIN_REGION:
                region = scene.judged & (gross.min() <= x) & (x <= gross.max())
                explained |= marked & (2 * how_many(region & marked) > how_many(region))
    return explained
