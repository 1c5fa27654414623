"""Weighs the suspects against the output. A wrong cause is worse than none."""

import numpy as np

from bf16cli.analysis.judging.f32_errors import F32Errors, known_formula, unknown_formula
from bf16cli.analysis.judging.scene import Scene
from bf16cli.analysis.judging.suspects import SUSPECTS, Prediction
from bf16cli.formats.arrays import Array
from bf16cli.formats.encoding import same_values
from bf16cli.measures.sums import how_many
from bf16cli.records.verdict import Cause
from bf16cli.text import percent

# A suspect must account for this share of the mismatches, together with f32's own errors.
MIN_COVERAGE = 0.7
# One that by itself explains under this share needs nearly all the rest to be accounted for.
MINOR_SHARE = 0.1
# Where the mistake would change the output, it must be borne out this often.
MIN_BORNE_OUT = 0.75
# One-step matches count as proof only if luck would give them less often than this.
MAX_LUCK = 0.05
# About how often f32 noise alone moves a tie in a given direction, and off the expected value.
_NOISY_TIE = 0.2
# A more involved suspect must score this much better than a simpler one.
_SIMPLICITY = 1.02


def _share(scene: Scene, explained: Array) -> float:
    return how_many(explained) / how_many(scene.wrong)


def _accounts_for(scene: Scene, explained: Array, coverage: float = MIN_COVERAGE) -> bool:
    """Most mismatches, and most of those that fail: harmless ones must not hide a fault."""
    covers_failures = 2 * how_many(explained & scene.failing) >= how_many(scene.failing)
    return covers_failures and _share(scene, explained) >= coverage


def _luck(scene: Scene, telling: Array, borne_out: Array, f32: F32Errors) -> float:
    """The chance that one-step differences which have another cause match this well."""
    chance = how_many(telling) / (2 * how_many(scene.judged))
    # A kernel whose f32 noise is not our formula's goes either way at a tie, and a repeated
    # input repeats its luck.
    noise = f32.explained & ~scene.far & ~telling
    is_foreign = how_many(noise & ~f32.predicted) > how_many(noise & f32.predicted)
    if is_foreign and f32.toss_up[borne_out].all():
        return float(_NOISY_TIE ** np.unique(scene.got[borne_out]).size)
    return chance ** how_many(borne_out)


def _score(scene: Scene, prediction: Prediction, f32: F32Errors, is_part_of_f32: bool) -> int:
    """The mismatches that it explains, less those that it predicts in vain; 0 if it is refuted."""
    matches = same_values(prediction.values, scene.got)
    telling = scene.judged & ~same_values(prediction.values, prediction.otherwise)
    explained = scene.wrong & matches
    # An error that the f32 formula makes anyway proves nothing more.
    anyway = f32.explained & (scene.far | (f32.predicted & (not is_part_of_f32)))
    borne_out = telling & explained & ~anyway
    is_sound = same_values(prediction.otherwise, scene.got)
    hits, misses = how_many(borne_out), how_many(telling & ~matches & (is_sound | ~f32.explained))
    if not hits or hits < MIN_BORNE_OUT * (hits + misses):
        return 0
    if _luck(scene, telling, borne_out, f32) >= MAX_LUCK and not (borne_out & scene.far).any():
        return 0
    if is_part_of_f32:
        return how_many(explained) * _accounts_for(scene, explained, 1)
    coverage = MIN_COVERAGE if _share(scene, explained) >= MINOR_SHARE else 0.95
    return (how_many(explained) - misses) * _accounts_for(
        scene, explained | f32.explained, coverage
    )


def _f32_cause(scene: Scene, f32: F32Errors) -> Cause | None:
    call = scene.problem and scene.problem.call
    is_known = _accounts_for(scene, f32.explained)
    explained = f32.explained if is_known else f32.explained | unknown_formula(scene)
    if not call or not _accounts_for(scene, explained):
        return None
    fault = "overflows" if (explained & ~np.isfinite(scene.got)).any() else "cancels"
    cure = f"`bf16 ops {call.op.name}` shows a form that does not."
    usual_in = None
    if not (explained & scene.far).any():
        message = "f32 arithmetic lands just across a rounding boundary. That is normal."
    elif not is_known:
        message = f"The errors are those of some formula that {fault} in f32. {cure}"
    elif f32.form:
        message = f"The errors are like those of {f32.form}, which {fault} in f32. {cure}"
    else:
        message = f"The usual f32 formula {fault} on these inputs. Allow for it with a tolerance."
        usual_in = "PyTorch and oneDNN" if call.op.system == "oneDNN" else call.op.system
    return Cause("f32-formula", _share(scene, explained), message, usual_in)


def diagnose(scene: Scene) -> Cause:
    f32 = known_formula(scene)
    best: tuple[int, str, Prediction] | None = None
    for name, suspect in SUSPECTS.items():
        for prediction in suspect(scene):
            score = _score(scene, prediction, f32, name == "via-f32" and bool(scene.problem))
            if score > (best[0] * _SIMPLICITY if best else 0):
                best = score, name, prediction
    if best is None:
        unexplained = Cause("unexplained", 0.0, "No known mistake predicts these mismatches.")
        return _f32_cause(scene, f32) or unexplained
    _, name, prediction = best
    explained = scene.wrong & same_values(prediction.values, scene.got)
    rest = _share(scene, f32.explained & ~explained)
    also = f" The f32 formula explains {percent(rest)} more." * (rest > 0.05)
    return Cause(name, _share(scene, explained), prediction.message + also, prediction.usual_in)
