"""The mistakes of attention kernels. Each gives its variants, of which the best is weighed."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from bf16cli.analysis.judging.contraction import AttentionExcerpt, excess
from bf16cli.analysis.judging.fit import fit
from bf16cli.analysis.judging.suspects.prediction import Case, Prediction, marking, predicting
from bf16cli.analysis.judging.suspects.replays import TRUNCATED, Mistake, best_of, is_outside, trial
from bf16cli.analysis.judging.trends import MIN_WITNESSES
from bf16cli.engine.attention import Scene, exponentials, softmax, totals
from bf16cli.engine.contraction import replayed
from bf16cli.formats.arrays import Array, round_array, spacing
from bf16cli.formats.elements import BF16, F16, F32, Format
from bf16cli.formats.printing import brief
from bf16cli.formats.rounding import Mode, Rounding
from bf16cli.measures.sums import how_many
from bf16cli.tensors.tensor import spans

_Mistakes = Iterator[Mistake[Scene]]

_BLOCKS = (16, 32, 64, 128, 256, 512)
# With more room than this, a result is too noisy to show a loss of half a step.
_CLEAR_STEPS = 8
# The share of results that a replay must match where another mistake would match most of them.
_NEARLY_ALL = 0.97
# A fit to a sound kernel's f32 scores moves the scale by less than this share.
_SAME_SCALE = 2.0**-16


def gqa_mapping(case: Case[AttentionExcerpt]) -> _Mistakes:
    attention = case.sample.excerpt.contraction
    keys = attention.given["k"].shape
    if is_outside(case) and len(keys) > 2 and 1 < keys[-3] < (heads := attention.shape[-3]):
        message = f"Query head h reads key head h % {keys[-3]}, not h // {heads // keys[-3]}."
        yield lambda scene: attention.interleaved.scene(scene.block).output(), message


def _with_diagonal(diagonal: int | None, scene: Scene) -> Array:
    return replace(scene, diagonal=diagonal).output()


def causal_off_by_one(case: Case[AttentionExcerpt]) -> _Mistakes:
    if case.sample.excerpt.contraction.is_causal:
        advice = "The test should be key <= query."
        yield partial(_with_diagonal, 1), f"Each query sees the next key too. {advice}"
        yield partial(_with_diagonal, -1), f"No query sees its own key. {advice}"


def _with_padding(count: int, scene: Scene) -> Array:
    weights = softmax(np.pad(scene.masked(), ((0, 0), (0, 0), (0, count))))
    return scene.mixed(weights[..., :-count])


def _fits_nearly_all(case: Case[AttentionExcerpt], way: Callable[[Scene], Array]) -> bool:
    sample, (at, pieces) = case.sample, trial(case)

    def share(values: Array, at: Array) -> float:
        fits = excess(sample.got[at], values, sample.fmt) <= sample.excerpt.reach.room[at]
        return float(fits.mean())

    if share(replayed(way, pieces, at.size), at) < 0.5:
        return False
    return share(sample.excerpt.run(way)[case.blamed], case.blamed) >= _NEARLY_ALL


def _with_window(reach: int, scene: Scene) -> Array:
    scores, first = scene.masked(), scene.block[..., None] % scene.attention.height - reach
    return scene.mixed(softmax(np.where(np.arange(scores.shape[2]) < first, -np.inf, scores)))


def wrong_mask(case: Case[AttentionExcerpt]) -> _Mistakes:
    attention = case.sample.excerpt.contraction
    if attention.is_causal:
        yield partial(_with_diagonal, None), "The kernel is not causal: queries see later keys."
    else:
        yield (
            partial(_with_diagonal, 0),
            "The kernel is causal. If that is meant, add `causal=True`.",
        )
    if attention.depth != attention.height:
        message = (
            "The causal mask is aligned with the last key, as in FlashAttention 2, and not with the"
            " first, as in PyTorch. If that is meant, give it as `mask`."
        )
        yield partial(_with_diagonal, attention.depth - attention.height), message
    if "mask" in attention.operands:
        yield lambda scene: replace(scene, mask=None).output(), "The mask is not applied."
    for count in sorted({-attention.depth % block for block in _BLOCKS} - {0}):
        message = (
            f"The {count} keys that pad the last block count as zeros. Set their scores to -inf."
        )
        # Anything else that swells the denominator looks much the same.
        if _fits_nearly_all(case, padded := partial(_with_padding, count)):
            yield padded, message
    for window in (2**power for power in range(4, (attention.height - 1).bit_length())):
        for reach in (window, window - 1):
            yield partial(_with_window, reach), f"A query sees no more than {reach:,} keys back."


def _without_keys_from(first: int, scene: Scene) -> Array:
    scores = scene.masked()
    scores[..., first:] = -np.inf
    return scene.mixed(softmax(scores))


def dropped_key_block(case: Case[AttentionExcerpt]) -> _Mistakes:
    keys = case.sample.excerpt.contraction.depth
    for first in sorted({(keys - 1) // block * block for block in (1, *_BLOCKS)} - {0}):
        message = (
            f"The keys from {first:,} on, of {keys:,}, are left out. Check the loop over them."
        )
        yield partial(_without_keys_from, first), message


def _not_rescaled(block: int, stale: tuple[bool, bool], scene: Scene) -> Array:
    scores = scene.masked()
    keys = scores.shape[2]
    ends = np.minimum(np.arange(keys) // block * block + block, keys) - 1
    so_far = np.maximum.accumulate(scores, axis=2)[..., ends]
    choices = exponentials(scores), np.exp(scores - np.where(so_far == -np.inf, 0, so_far))
    output: Array = scene.mixed(choices[stale[0]]) / totals(choices[stale[1]])
    return output


def missing_rescale(case: Case[AttentionExcerpt]) -> _Mistakes:
    parts = {
        "output is": (True, False),
        "sum is": (False, True),
        "output and sum are": (True, True),
    }
    keys = case.sample.excerpt.contraction.depth
    for block in (block for block in _BLOCKS if block < keys and is_outside(case)):
        for what, stale in parts.items():
            message = (
                f"The running {what} not rescaled when a block of {block} keys raises the maximum."
                " Multiply by exp(old maximum - new maximum)."
            )
            yield partial(_not_rescaled, block, stale), message


def _summed_in(fmt: Format, block: int, weights_fmt: Format, scene: Scene) -> Array:
    """Flash attention whose running output is rounded after each block of keys."""
    scores = scene.masked()
    top, output = np.full((*scores.shape[:2], 1), -F32.max_value), np.zeros(1)
    for start, stop in spans(0, scores.shape[2], block):
        new = np.maximum(top, scores[..., start:stop].max(axis=2, keepdims=True))
        weights = round_array(np.exp(scores[..., start:stop] - new), weights_fmt)
        output = round_array(output * np.exp(top - new) + weights @ scene.v[:, start:stop], fmt)
        top = new
    return output / totals(exponentials(scores))


def narrow_accumulator(fmt: Format, case: Case[AttentionExcerpt]) -> _Mistakes:
    keys = case.sample.excerpt.contraction.depth
    for block in (block for block in _BLOCKS if block < keys and is_outside(case)):
        message = (
            f"The output is rounded to {fmt.name} after every {block} keys. Accumulate in f32."
        )
        for weights_fmt in dict.fromkeys([case.sample.fmt, F32]):
            yield partial(_summed_in, fmt, block, weights_fmt), message


def _from_rounded_scores(fmt: Format, before: bool, after: bool, scene: Scene) -> Array:
    products = round_array(scene.products, fmt) if before else scene.products
    scores = products.astype(np.float64) * scene.attention.scale
    return scene.output(round_array(scores, fmt).astype(np.float64) if after else scores)


def _from_rounded_queries(fmt: Format, base: float, scene: Scene) -> Array:
    queries = round_array(scene.q * (scene.attention.scale * base), fmt)
    return scene.output(queries @ scene.k.mT / base)


def scores_rounded(case: Case[AttentionExcerpt]) -> _Mistakes:
    for fmt in (BF16, F16):
        message = (
            f"The scores are rounded to {fmt.name} before the softmax, as in eager attention, and"
            " exp magnifies that. Keep them in f32."
        )
        for before, after in ((False, True), (True, False), (True, True)):
            yield partial(_from_rounded_scores, fmt, before, after), message
        message = f"The scaled queries are rounded to {fmt.name}. Scale the f32 scores instead."
        for base in (1, math.log2(math.e)):
            yield partial(_from_rounded_queries, fmt, base), message


def _with_scale(scale: float, scene: Scene) -> Array:
    return scene.output(scene.products * scale)


def _fitted_scale(case: Case[AttentionExcerpt]) -> _Mistakes:
    sample, (at, pieces) = case.sample, trial(case)
    meant = sample.excerpt.contraction.scale

    def predict(scale: float) -> Array:
        return replayed(partial(_with_scale, scale), pieces, at.size)

    guesses = [meant * 2 ** (power / 2) for power in range(-12, 13) if is_outside(case)]
    scale = fit(predict, sample.got[at], sample.fmt, [meant, 1, *guesses])
    message = (
        f"The scores are scaled by {brief(scale, 4)}, not {brief(meant, 4)}. Change the kernel, or"
        " give its `scale`."
    )
    if not math.isclose(scale, meant, rel_tol=_SAME_SCALE):
        yield partial(_with_scale, scale), message


def wrong_scale(case: Case[AttentionExcerpt]) -> Iterator[Prediction]:
    return (replace(prediction, is_fitted=True) for prediction in best_of(_fitted_scale, case))


def _truncated_to_the_bit(case: Case[AttentionExcerpt]) -> Iterator[Prediction]:
    """A few rows are enough, if they are a sound kernel's results with the low bits dropped."""
    sample, excerpt, at = case.sample, case.sample.excerpt, case.sample.is_witness
    growth = (np.abs(sample.got) - np.abs(sample.exact))[at & sample.differs]
    if how_many(growth < 0) < max(MIN_WITNESSES, 2 * how_many(growth > 0)):
        return
    narrow, keys = excerpt.contraction.weights_format(sample.fmt), excerpt.contraction.depth
    in_blocks = (partial(_summed_in, F32, block, narrow) for block in _BLOCKS if block < keys)
    sound = [sample.exact, *excerpt.sound_results(), *map(excerpt.run, in_blocks)]
    if any((sample.stored(values) == sample.got)[at].mean() >= _NEARLY_ALL for values in sound):
        return
    for values in sound:
        truncated = sample.stored(values, Rounding(Mode.TRUNCATE))
        found = predicting(sample, truncated, TRUNCATED, sample.stored(values))
        witnesses = how_many(at & found.exact & found.shows)
        if witnesses >= MIN_WITNESSES and found.exact[at].mean() >= _NEARLY_ALL:
            yield replace(found, is_proof=True)


def truncation(case: Case[AttentionExcerpt]) -> Iterator[Prediction]:
    if case.sample.fmt is not F32 and case.sample.standard.rounding.is_nearest:
        yield from list(_truncated_on_average(case)) or _truncated_to_the_bit(case)


def _truncated_on_average(case: Case[AttentionExcerpt]) -> Iterator[Prediction]:
    """Rounded weights hide it in each result, but not in their mean."""
    sample, excerpt = case.sample, case.sample.excerpt
    step = spacing(sample.exact, sample.fmt)
    at = sample.is_fair & sample.is_witness & (excerpt.reach.room < _CLEAR_STEPS * step)
    rows = np.unique(excerpt.positions[at] // excerpt.contraction.width).size
    if rows < MIN_WITNESSES:
        return

    def loss(values: Array) -> Array:
        steps: Array = ((values - sample.got) * np.sign(sample.exact) / step)[at]
        return steps

    def is_half_a_step(steps: Array) -> bool:
        return bool(abs(steps.mean() - 0.5) + 3 * steps.std() / math.sqrt(steps.size) < 0.2)

    # Weights that are nearly equal round one way, which also shrinks a sound kernel's results.
    sound = excerpt.sound_results()
    if is_half_a_step(loss(sample.exact)) and all(loss(values).mean() > 0.25 for values in sound):
        shifted = sample.exact - np.sign(sample.exact) * step / 2
        fits = excess(sample.got, shifted, sample.fmt) <= excerpt.reach.room
        yield Prediction(TRUNCATED, np.zeros_like(fits), fits, sample.differs, is_proof=True)


def special_values(case: Case[AttentionExcerpt]) -> Iterator[Prediction]:
    reach = case.sample.excerpt.reach
    message = (
        "It is wrong only in the rows whose keys are all masked, which should be zero. Look for"
        " 0/0, and for inf - inf in the running maximum."
    )
    yield marking((reach.exact == 0) & (reach.other != 0), message)
