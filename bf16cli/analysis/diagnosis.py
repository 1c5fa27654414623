"""Weighs the suspects against the output. A wrong cause is worse than none."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from bf16cli.analysis.engine import Span
from bf16cli.analysis.job import Recipe
from bf16cli.analysis.problem import Problem
from bf16cli.analysis.sums import how_many
from bf16cli.analysis.suspects import SUSPECTS, Envelope, Prediction, Scene, f32_formula
from bf16cli.files.tensor import Tensor
from bf16cli.floats.arrays import Array
from bf16cli.floats.encoding import same_values, steps_between
from bf16cli.text import percent

# A suspect must account for this share of the mismatches, together with f32's own errors.
MIN_COVERAGE = 0.7
# Where the mistake would change the output, it must be borne out this often.
MIN_BORNE_OUT = 0.75
# One-step matches count as proof only if luck would give them less often than this.
MAX_LUCK = 0.05
# A more involved suspect must score this much better than a simpler one.
_SIMPLICITY = 1.02
SAMPLED_BATCHES = 3


@dataclass(frozen=True)
class Cause:
    id: str
    explained: float
    message: str
    usual_in: str | None = None


@dataclass(frozen=True)
class Suspicious:
    """A batch with mismatches, and what a diagnosis needs of it."""

    span: Span
    start: int
    stop: int
    has_failures: bool


def choose_sample(batches: Sequence[Suspicious]) -> list[Suspicious]:
    pool = [batch for batch in batches if batch.has_failures] or batches
    places = np.linspace(0, len(pool) - 1, SAMPLED_BATCHES).round().astype(int)
    return [pool[place] for place in dict.fromkeys(places.tolist())]


def stage(problem: Problem, got: Tensor, sample: Sequence[Suspicious], expected: Array) -> Scene:
    # Few recipes are asked for twice, and those soon after each other.
    @lru_cache(8)
    def run(recipe: Recipe) -> Array:
        stream = problem.job.stream([recipe])
        parts = [
            next(batch.outputs[0] for batch in stream(part.span) if batch.start == part.start)
            for part in sample
        ]
        return np.concatenate(parts)

    outputs = np.concatenate([got.values(part.start, part.stop) for part in sample])
    return Scene(problem, run, outputs.astype(np.float32), expected)


class _Court:
    def __init__(self, scene: Scene, judged: Array, failing: Array) -> None:
        self.scene, self.judged, self.failing = scene, judged, failing
        self.wrong = judged & ~same_values(scene.got, scene.expected)
        self.right = judged & ~self.wrong
        self.far = self.wrong.copy()
        sides = scene.got[self.wrong], scene.expected[self.wrong]
        self.far[self.wrong] = steps_between(*sides, scene.problem.fmt) > 1
        envelopes = [(self._envelope_score(envelope), envelope) for envelope in f32_formula(scene)]
        self.envelope = None
        self.by_f32 = np.zeros_like(judged)
        if envelopes:
            best = max(score for score, _ in envelopes)
            self.envelope = next(
                e for score, e in envelopes if score >= min(best, best / _SIMPLICITY)
            )
            self.by_f32 = self.wrong & self.envelope.holds(scene.got)

    def _envelope_score(self, envelope: Envelope) -> int:
        explained = self.wrong & envelope.holds(self.scene.got)
        refuted = self.right & ~envelope.holds(self.scene.got)
        return how_many(explained) - how_many(refuted)

    def share(self, explained: Array) -> float:
        return how_many(explained) / how_many(self.wrong)

    def accounts_for(self, explained: Array) -> bool:
        """Most mismatches, and most of those that fail: harmless ones must not hide a fault."""
        covers_failures = 2 * how_many(explained & self.failing) >= how_many(self.failing)
        return covers_failures and self.share(explained) >= MIN_COVERAGE

    def score(self, prediction: Prediction) -> int:
        """The mismatches that it explains, less those that it predicts in vain; 0 if refuted."""
        got = self.scene.got
        matches = same_values(prediction.values, got)
        telling = self.judged & ~same_values(prediction.values, prediction.otherwise)
        borne_out = telling & matches & self.wrong
        in_vain = telling & ~matches & ~self.by_f32
        hits, misses = how_many(borne_out), how_many(in_vain)
        if not hits or hits < MIN_BORNE_OUT * (hits + misses):
            return 0
        luck = (how_many(telling) / (2 * how_many(self.judged))) ** hits
        is_proof = luck < MAX_LUCK or (borne_out & self.far & ~self.by_f32).any()
        explained = self.wrong & matches
        return (
            how_many(explained) - misses
            if is_proof and self.accounts_for(explained | self.by_f32)
            else 0
        )

    def f32_cause(self) -> Cause | None:
        call = self.scene.problem.call
        if not call or not self.envelope or not self.accounts_for(self.by_f32):
            return None
        share, form = self.share(self.by_f32), self.envelope.formula
        if not (self.by_f32 & self.far).any():
            return Cause(
                "f32-formula",
                share,
                "f32 arithmetic lands just across a rounding boundary. That is normal.",
            )
        unbounded = ~np.isfinite(self.scene.got) & self.by_f32
        fault = "overflows" if unbounded.any() else "cancels"
        if form is None:
            advice = "Other math libraries differ there too, so allow for it with a tolerance."
            system = call.op.system if call.op.system != "oneDNN" else "PyTorch and oneDNN"
            return Cause(
                "f32-formula",
                share,
                f"The usual f32 formula {fault} on these inputs. {advice}",
                system,
            )
        message = (
            f"The output is that of {form.formula}, which {fault} in f32."
            f" `bf16 ops {call.op.name}` shows a form that does not."
        )
        return Cause("f32-formula", share, message)


def diagnose(scene: Scene, judged: Array, failing: Array) -> Cause:
    """`judged` marks the elements that count, and `failing` those that fail the gate."""
    court = _Court(scene, judged, failing)
    best: tuple[int, str, Prediction] | None = None
    for name, suspect in SUSPECTS.items():
        for prediction in suspect(scene):
            score = court.score(prediction)
            if score > (best[0] * _SIMPLICITY if best else 0):
                best = score, name, prediction
    by_f32 = court.f32_cause()
    if best:
        _, name, prediction = best
        explained = court.wrong & same_values(prediction.values, scene.got)
        rest = court.by_f32 & ~explained
        # Rounding through f32 is part of any f32 formula, so it is no cause beside one.
        if not (name == "via-f32" and by_f32 and rest.any()):
            also = (
                f" The f32 formula explains {percent(court.share(rest))} more."
                if court.share(rest) > 0.05
                else ""
            )
            return Cause(
                name, court.share(explained), prediction.message + also, prediction.usual_in
            )
    return by_f32 or Cause("unexplained", 0.0, "No known mistake predicts these mismatches.")
