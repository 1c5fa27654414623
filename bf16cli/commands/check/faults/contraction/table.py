"""The fault models that are tried on the output of a matmul or an attention."""

from functools import partial
from typing import Any

from bf16cli.commands.check.faults.contraction import (
    attention_keys,
    attention_softmax,
    matmul,
    scale,
    truncation,
)
from bf16cli.commands.check.faults.model import FaultModel
from bf16cli.reference.contraction import AttentionSample, ContractionSample, MatmulSample
from bf16cli.report.ids import Id

# The error bound of a long sum is wide enough to hide a fault, so each is tried within it too.
_Model = partial(FaultModel, is_tried_within_noise=True)

CONTRACTION_MODELS: tuple[FaultModel[Any], ...] = (
    _Model(Id.TRUNCATION, truncation.in_each_result, ContractionSample),
    _Model(Id.SCALE_FACTOR, scale.scaled_output, ContractionSample),
    _Model(Id.BIAS_MISSING, matmul.bias_missing, MatmulSample),
    _Model(Id.BIAS_TWICE, matmul.bias_twice, MatmulSample),
    _Model(Id.TRANSPOSED_B, matmul.transposed_b, MatmulSample),
    _Model(Id.DROPPED_K_TAIL, matmul.dropped_k_tail, MatmulSample),
    _Model(Id.STALE_K_TAIL, matmul.stale_k_tail, MatmulSample),
    _Model(Id.TF32_INPUTS, matmul.tf32_inputs, MatmulSample),
    _Model(Id.BF16_INPUTS, matmul.bf16_inputs, MatmulSample),
    _Model(Id.SPLIT_K_ROUNDED, matmul.split_k_rounded, MatmulSample),
    _Model(Id.BF16_ACCUMULATOR, matmul.bf16_accumulator, MatmulSample),
    _Model(Id.F16_ACCUMULATOR, matmul.f16_accumulator, MatmulSample),
    _Model(Id.SHORT_ACCUMULATOR, matmul.short_accumulator, MatmulSample),
    _Model(Id.SCALE_FACTOR, scale.scaled_product, MatmulSample),
    _Model(Id.TRUNCATION, truncation.in_attention, AttentionSample),
    _Model(Id.GQA_MAPPING, attention_keys.gqa_mapping, AttentionSample),
    _Model(Id.CAUSAL_OFF_BY_ONE, attention_keys.causal_off_by_one, AttentionSample),
    _Model(Id.WRONG_MASK, attention_keys.wrong_mask, AttentionSample),
    _Model(Id.DROPPED_KEY_BLOCK, attention_keys.dropped_key_block, AttentionSample),
    _Model(Id.MISSING_RESCALE, attention_softmax.missing_rescale, AttentionSample),
    _Model(Id.SCORES_ROUNDED, attention_softmax.scores_rounded, AttentionSample),
    _Model(Id.BF16_ACCUMULATOR, attention_softmax.bf16_accumulator, AttentionSample),
    _Model(Id.F16_ACCUMULATOR, attention_softmax.f16_accumulator, AttentionSample),
    _Model(Id.WRONG_PARAMETER, scale.scaled_scores, AttentionSample),
    _Model(
        Id.SPECIAL_VALUES, attention_keys.fully_masked_rows, AttentionSample, can_be_decisive=False
    ),
)
