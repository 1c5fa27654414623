"""The options of `encode`, `decode` and `round`."""

from typing import Annotated, TypedDict

from bf16cli.api.options.shared import (
    About,
    CastDtype,
    Dtype,
    FloatDtype,
    RoundingOptions,
    ScaleRule,
)
from bf16cli.formats.elements import FLOAT_FORMATS


class EncodeOptions(RoundingOptions, total=False):
    dtype: CastDtype
    scale_rule: ScaleRule
    from_bits: Annotated[
        Dtype,
        About("The operands are bit patterns of this format.", "FORMAT", formats=FLOAT_FORMATS),
    ]


class DecodeOptions(TypedDict, total=False):
    dtype: FloatDtype
    decimal: Annotated[bool, About("Digits are decimal, signed or not.")]
