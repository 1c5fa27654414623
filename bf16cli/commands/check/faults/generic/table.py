"""The fault models that are tried on any output."""

from typing import Any

from bf16cli.commands.check.faults.generic import casts, layout, positions, scale
from bf16cli.commands.check.faults.model import FaultModel
from bf16cli.reference.base import ReferenceSample
from bf16cli.report.ids import Id

GENERIC_MODELS: tuple[FaultModel[Any], ...] = (
    FaultModel(Id.VIA_F32, casts.via_f32, ReferenceSample, can_be_decisive=False),
    FaultModel(
        Id.NARROW_OUTPUT,
        casts.narrow_output,
        ReferenceSample,
        is_tried_within_noise=True,
        can_be_screened=False,
    ),
    FaultModel(Id.TRUNCATION, casts.truncation, ReferenceSample),
    FaultModel(Id.TIES_AWAY, casts.ties_away, ReferenceSample),
    FaultModel(Id.ROUND_DOWN, casts.round_down, ReferenceSample),
    FaultModel(Id.ROUND_UP, casts.round_up, ReferenceSample),
    FaultModel(Id.FLUSH_TO_ZERO, casts.flush_to_zero, ReferenceSample, can_be_decisive=False),
    FaultModel(Id.SATURATION, casts.saturation, ReferenceSample),
    FaultModel(Id.LAYOUT, layout.layout, ReferenceSample),
    FaultModel(Id.SCALE_FACTOR, scale.scale_factor, ReferenceSample),
    FaultModel(
        Id.SPECIAL_VALUES,
        positions.special_values,
        ReferenceSample,
        can_be_decisive=False,
        is_fallback=True,
    ),
    FaultModel(
        Id.REGION, positions.region, ReferenceSample, can_be_decisive=False, can_be_screened=False
    ),
)
