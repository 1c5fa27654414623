"""The fault models that are tried on the output of an op or a formula."""

from typing import Any

from bf16cli.commands.check.faults.formula import (
    casts,
    definition,
    extremes,
    other_op,
    precision,
    rows,
)
from bf16cli.commands.check.faults.model import FaultModel
from bf16cli.reference.formula.reference import FormulaSample
from bf16cli.report.ids import Id

FORMULA_MODELS: tuple[FaultModel[Any], ...] = (
    FaultModel(Id.TRUNCATION, casts.truncation, FormulaSample),
    FaultModel(Id.TIES_AWAY, casts.ties_away, FormulaSample),
    FaultModel(Id.ROUND_DOWN, casts.round_down, FormulaSample),
    FaultModel(Id.ROUND_UP, casts.round_up, FormulaSample),
    FaultModel(Id.FLUSH_TO_ZERO, casts.flush_to_zero, FormulaSample, can_be_decisive=False),
    FaultModel(Id.OVERFLOW, extremes.overflow, FormulaSample),
    FaultModel(Id.OTHER_OP, other_op.other_op, FormulaSample),
    FaultModel(Id.UNBIASED_VARIANCE, definition.unbiased_variance, FormulaSample),
    FaultModel(Id.MISPLACED_EPS, definition.misplaced_eps, FormulaSample),
    FaultModel(Id.ZERO_PADDING, rows.zero_padding, FormulaSample),
    FaultModel(Id.WRONG_AXIS, rows.wrong_axis, FormulaSample),
    FaultModel(Id.BIAS_MISSING, definition.bias_missing, FormulaSample),
    FaultModel(Id.BIAS_TWICE, definition.bias_twice, FormulaSample),
    FaultModel(Id.BF16_ACCUMULATOR, precision.bf16_accumulator, FormulaSample),
    FaultModel(Id.F16_ACCUMULATOR, precision.f16_accumulator, FormulaSample),
    FaultModel(Id.SHORT_ACCUMULATOR, precision.short_accumulator, FormulaSample),
    FaultModel(Id.WRONG_PARAMETER, definition.wrong_parameter, FormulaSample),
    FaultModel(Id.STEPWISE, precision.stepwise, FormulaSample, can_be_decisive=False),
    FaultModel(Id.SPECIAL_VALUES, extremes.special_values, FormulaSample, can_be_decisive=False),
    FaultModel(Id.F32_FORMULA, extremes.f32_formula, FormulaSample, can_be_decisive=False),
)
