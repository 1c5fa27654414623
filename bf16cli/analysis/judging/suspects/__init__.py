"""The one table of the mistakes that kernels make. Each suspect predicts the output."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from bf16cli.analysis.judging.check import OpExcerpt
from bf16cli.analysis.judging.contraction import AttentionExcerpt, ContractionExcerpt, MatmulExcerpt
from bf16cli.analysis.judging.standard import Excerpt
from bf16cli.analysis.judging.suspects import (
    attentions,
    casts,
    chains,
    formulas,
    layouts,
    matmuls,
    replays,
)
from bf16cli.analysis.judging.suspects.prediction import Case, Prediction
from bf16cli.formats.elements import BF16, F16, TF32
from bf16cli.formats.rounding import Mode


@dataclass(frozen=True)
class Suspect:
    id: str
    predict: Callable[[Case[Any]], Iterator[Prediction]]
    # The kind of standard that it applies to.
    needs: type = Excerpt
    # Whether a close fit fails an output whose every element is within the allowance.
    convicts: bool = True
    # Whether it is tried even where every error could be the noise of f32.
    sees_through_noise: bool = False


def _of_op(name: str, predict: Callable[[Case[OpExcerpt]], Iterator[Prediction]]) -> Suspect:
    return Suspect(name, predict, OpExcerpt)


def _replayed(needs: type, name: str, mistakes: Callable[..., Any], *arguments: Any) -> Suspect:
    predict = partial(replays.best_of, partial(mistakes, *arguments))
    return Suspect(name, predict, needs, sees_through_noise=True)


_of_matmul, _of_attention = partial(_replayed, MatmulExcerpt), partial(_replayed, AttentionExcerpt)

# Simplest first: a later one is named only if it explains clearly more.
SUSPECTS = (
    Suspect("via-f32", casts.via_f32, convicts=False),
    Suspect("truncation", partial(casts.other_mode, Mode.TRUNCATE)),
    Suspect("ties-away", partial(casts.other_mode, Mode.NEAREST_AWAY)),
    Suspect("round-down", partial(casts.other_mode, Mode.DOWN)),
    Suspect("round-up", partial(casts.other_mode, Mode.UP)),
    Suspect("flush-to-zero", casts.flush_to_zero, convicts=False),
    Suspect("saturation", casts.saturation),
    _of_op("overflow", formulas.overflow),
    _of_op("other-op", formulas.other_op),
    _of_op("other-op", chains.other_call),
    _of_op("unbiased-variance", partial(formulas.known_slip, "unbiased-variance")),
    _of_op("wrong-axis", formulas.wrong_axis),
    _of_op("bf16-accumulator", partial(formulas.narrow_accumulator, [BF16])),
    _of_op("f16-accumulator", partial(formulas.narrow_accumulator, [F16])),
    _of_op("short-accumulator", partial(formulas.narrow_accumulator, formulas.SHORT_FORMATS)),
    Suspect("truncation", replays.truncation, ContractionExcerpt, sees_through_noise=True),
    _of_matmul("bias-missing", matmuls.bias_missing),
    _of_matmul("bias-twice", matmuls.bias_twice),
    _of_matmul("transposed-b", matmuls.transposed_b),
    _of_matmul("dropped-k-tail", matmuls.dropped_k_tail),
    _of_matmul("stale-k-tail", matmuls.stale_k_tail),
    _of_matmul("tf32-inputs", matmuls.narrow_inputs, TF32),
    _of_matmul("bf16-inputs", matmuls.narrow_inputs, BF16),
    _of_matmul("split-k-rounded", matmuls.split_k_rounded),
    _of_matmul("bf16-accumulator", matmuls.narrow_accumulator, BF16),
    _of_matmul("f16-accumulator", matmuls.narrow_accumulator, F16),
    _of_matmul("short-accumulator", matmuls.short_accumulator),
    Suspect("special-values", attentions.special_values, AttentionExcerpt, convicts=False),
    _of_attention("gqa-mapping", attentions.gqa_mapping),
    _of_attention("causal-off-by-one", attentions.causal_off_by_one),
    _of_attention("wrong-mask", attentions.wrong_mask),
    _of_attention("dropped-key-block", attentions.dropped_key_block),
    _of_attention("missing-rescale", attentions.missing_rescale),
    _of_attention("scores-rounded", attentions.scores_rounded),
    _of_attention("bf16-accumulator", attentions.narrow_accumulator, BF16),
    _of_attention("f16-accumulator", attentions.narrow_accumulator, F16),
    Suspect("wrong-parameter", attentions.wrong_scale, AttentionExcerpt, sees_through_noise=True),
    Suspect("layout", layouts.layout),
    _of_op("wrong-parameter", formulas.wrong_parameter),
    Suspect("scale-factor", casts.scale_factor),
    Suspect("scale-factor", replays.scale_factor, ContractionExcerpt),
    Suspect("truncation", attentions.truncation, AttentionExcerpt, sees_through_noise=True),
    Suspect("stepwise", formulas.stepwise, OpExcerpt, convicts=False),
    Suspect("special-values", layouts.special_values, convicts=False),
    Suspect("f32-formula", formulas.f32_formula, OpExcerpt, convicts=False),
    Suspect("region", layouts.region, convicts=False),
)
