"""Chooses the fault models that apply to a reference, and puts them in order.

The models are listed in `generic/table.py`, `formula/table.py` and `contraction/table.py`.
"""

from typing import Any

from bf16cli.commands.check.faults.generic.table import GENERIC_MODELS
from bf16cli.commands.check.faults.model import FaultModel
from bf16cli.reference.base import ReferenceSample
from bf16cli.reference.tensor import TensorSample
from bf16cli.report.ids import Id

# Causes are tried in this order, simplest first. A later one replaces an earlier one only if it
# explains clearly more.
CAUSE_ORDER = (
    Id.VIA_F32,
    Id.NARROW_OUTPUT,
    Id.TRUNCATION,
    Id.TIES_AWAY,
    Id.ROUND_DOWN,
    Id.ROUND_UP,
    Id.FLUSH_TO_ZERO,
    Id.SATURATION,
    Id.OVERFLOW,
    Id.OTHER_OP,
    Id.UNBIASED_VARIANCE,
    Id.MISPLACED_EPS,
    Id.ZERO_PADDING,
    Id.WRONG_AXIS,
    Id.BIAS_MISSING,
    Id.BIAS_TWICE,
    Id.TRANSPOSED_B,
    Id.DROPPED_K_TAIL,
    Id.STALE_K_TAIL,
    Id.TF32_INPUTS,
    Id.BF16_INPUTS,
    Id.SPLIT_K_ROUNDED,
    Id.GQA_MAPPING,
    Id.CAUSAL_OFF_BY_ONE,
    Id.WRONG_MASK,
    Id.DROPPED_KEY_BLOCK,
    Id.MISSING_RESCALE,
    Id.SCORES_ROUNDED,
    Id.BF16_ACCUMULATOR,
    Id.F16_ACCUMULATOR,
    Id.SHORT_ACCUMULATOR,
    Id.LAYOUT,
    Id.WRONG_PARAMETER,
    Id.SCALE_FACTOR,
    Id.STEPWISE,
    Id.SPECIAL_VALUES,
    Id.F32_FORMULA,
    Id.REGION,
)


def fault_models_for(sample: ReferenceSample) -> list[FaultModel[Any]]:
    """The models that apply to this type of sample, in the order in which to try them."""
    rows = (*GENERIC_MODELS, *_specific_models(sample))
    models = [model for model in rows if isinstance(sample, model.applies_to)]
    return sorted(models, key=lambda model: (CAUSE_ORDER.index(model.id), model.is_fallback))


def _specific_models(sample: ReferenceSample) -> tuple[FaultModel[Any], ...]:
    """Imports only the table that is needed.

    This is the one place that asks which kind of reference it has, since a fault model replays a
    particular computation.

    To import every table takes 16 to 28 ms, and would make `compare` load the catalogue of ops.
    """
    if isinstance(sample, TensorSample):
        return ()

    from bf16cli.reference.formula.reference import FormulaSample

    if isinstance(sample, FormulaSample):
        from bf16cli.commands.check.faults.formula.table import FORMULA_MODELS

        return FORMULA_MODELS

    from bf16cli.commands.check.faults.contraction.table import CONTRACTION_MODELS

    return CONTRACTION_MODELS
