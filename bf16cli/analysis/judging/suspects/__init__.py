"""The one table of the mistakes that kernels make. Each suspect predicts the output."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from bf16cli.analysis.judging.check import OpExcerpt
from bf16cli.analysis.judging.standard import Excerpt
from bf16cli.analysis.judging.suspects import casts, chains, formulas, layouts
from bf16cli.analysis.judging.suspects.prediction import Case, Prediction
from bf16cli.formats.elements import BF16, F16
from bf16cli.formats.rounding import Mode


@dataclass(frozen=True)
class Suspect:
    id: str
    predict: Callable[[Case[Any]], Iterator[Prediction]]
    # The kind of standard that it applies to.
    needs: type = Excerpt
    # Whether a close fit fails an output whose every element is within the allowance.
    convicts: bool = True


def _of_op(name: str, predict: Callable[[Case[OpExcerpt]], Iterator[Prediction]]) -> Suspect:
    return Suspect(name, predict, OpExcerpt)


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
    Suspect("layout", layouts.layout),
    _of_op("wrong-parameter", formulas.wrong_parameter),
    Suspect("scale-factor", casts.scale_factor),
    Suspect("stepwise", formulas.stepwise, OpExcerpt, convicts=False),
    Suspect("special-values", layouts.special_values, convicts=False),
    Suspect("f32-formula", formulas.f32_formula, OpExcerpt, convicts=False),
    Suspect("region", layouts.region, convicts=False),
)
