"""The options of `encode`, `decode` and `round`."""

from typing import Annotated, TypedDict

from bf16cli.api.options.shared import About, Dtype, FloatDtype, RoundingOptions
from bf16cli.formats.elements import FLOAT_FORMATS


class EncodeOptions(RoundingOptions, total=False):
    dtype: FloatDtype
    from_bits: Annotated[
        Dtype, About("The operands are bit patterns of this format.", formats=FLOAT_FORMATS)
    ]


class DecodeOptions(TypedDict, total=False):
    dtype: FloatDtype
    decimal: Annotated[bool, About("Digits are decimal, signed or not.")]
