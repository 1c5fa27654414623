"""The options of `scan`, `cast` and `convert`."""

from typing import Annotated, Literal

from bf16cli.api.options.shared import (
    About,
    FloatDtype,
    Force,
    ModeOptions,
    NarrowDtype,
    ReadingOptions,
    RoundingOptions,
    Top,
)


class CastOptions(ReadingOptions, RoundingOptions, total=False):
    pass


class ScanOptions(CastOptions, total=False):
    dtype: NarrowDtype
    update: Annotated[float, About("Count the values that a step of this size cannot change.")]
    top: Top


class ConvertOptions(ReadingOptions, ModeOptions, total=False):
    dtype: FloatDtype
    overflow: Annotated[
        Literal["refuse", "allow", "saturate"],
        About("What to do with values that the format cannot hold. Default: refuse."),
    ]
    force: Force
