"""The options of `encode`, `decode` and `round`."""

from typing import Annotated, TypedDict

from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.formats.elements import BF16, FLOAT_FORMATS, FloatFormat
from bf16cli.options.keywords import (
    About,
    CastDtype,
    Dtype,
    FloatDtype,
    RoundingKeywords,
    ScaleRule,
)
from bf16cli.options.settings import Settings


class EncodeKeywords(RoundingKeywords, total=False):
    dtype: CastDtype
    scale_rule: ScaleRule
    from_bits: Annotated[
        Dtype,
        About("The operands are bit patterns of this format.", "FORMAT", formats=FLOAT_FORMATS),
    ]


class DecodeKeywords(TypedDict, total=False):
    dtype: FloatDtype
    decimal: Annotated[bool, About("Digits are decimal, signed or not.")]


@fast_dataclass(kw_only=True, eq=False)
class EncodeSettings(Settings):
    keywords = EncodeKeywords

    from_bits: FloatFormat | None = None


@fast_dataclass(kw_only=True, eq=False)
class DecodeSettings(Settings):
    keywords = DecodeKeywords

    dtype: FloatFormat = BF16
    decimal: bool = False
