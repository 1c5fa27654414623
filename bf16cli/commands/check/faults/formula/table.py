"""The fault models that are tried on the output of an op or a formula."""

from typing import Any

from bf16cli.commands.check.faults.formula import casts, other_ops, steps
from bf16cli.commands.check.faults.model import FaultModel
from bf16cli.reference.formula.reference import FormulaSample
from bf16cli.report.ids import Id

FORMULA_MODELS: tuple[FaultModel[Any], ...] = (
    FaultModel(Id.TRUNCATION, casts.truncation, FormulaSample),
    FaultModel(Id.TIES_AWAY, casts.ties_away, FormulaSample),
    FaultModel(Id.ROUND_DOWN, casts.round_down, FormulaSample),
    FaultModel(Id.ROUND_UP, casts.round_up, FormulaSample),
    FaultModel(Id.FLUSH_TO_ZERO, casts.flush_to_zero, FormulaSample, can_be_decisive=False),
    FaultModel(Id.OVERFLOW, steps.overflow, FormulaSample),
    FaultModel(Id.OTHER_OP, other_ops.other_op, FormulaSample),
    FaultModel(Id.UNBIASED_VARIANCE, steps.unbiased_variance, FormulaSample),
    FaultModel(Id.MISPLACED_EPS, steps.misplaced_eps, FormulaSample),
    FaultModel(Id.ZERO_PADDING, steps.zero_padding, FormulaSample),
    FaultModel(Id.WRONG_AXIS, steps.wrong_axis, FormulaSample),
    FaultModel(Id.BIAS_MISSING, steps.bias_missing, FormulaSample),
    FaultModel(Id.BIAS_TWICE, steps.bias_twice, FormulaSample),
    FaultModel(Id.BF16_ACCUMULATOR, steps.bf16_accumulator, FormulaSample),
    FaultModel(Id.F16_ACCUMULATOR, steps.f16_accumulator, FormulaSample),
    FaultModel(Id.SHORT_ACCUMULATOR, steps.short_accumulator, FormulaSample),
    FaultModel(Id.WRONG_PARAMETER, steps.wrong_parameter, FormulaSample),
    FaultModel(Id.STEPWISE, steps.stepwise, FormulaSample, can_be_decisive=False),
    FaultModel(Id.SPECIAL_VALUES, steps.special_values, FormulaSample, can_be_decisive=False),
    FaultModel(Id.F32_FORMULA, steps.f32_formula, FormulaSample, can_be_decisive=False),
)
