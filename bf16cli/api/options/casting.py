"""The options of `scan`, `cast` and `convert`."""

from typing import Annotated, Literal

from bf16cli.api.options.shared import (
    CAST_FORMATS,
    About,
    CastDtype,
    Data,
    Dtype,
    FilePath,
    Force,
    ModeOptions,
    ReadingOptions,
    RoundingOptions,
    ScaleRule,
    Top,
    dtype_option,
)


class CastOptions(ReadingOptions, RoundingOptions, total=False):
    scale_rule: ScaleRule


class ScanOptions(CastOptions, total=False):
    dtype: Annotated[Dtype, dtype_option(CAST_FORMATS, takes_list=True)]
    update: Annotated[
        Data,
        About("A step's size, or a tensor or checkpoint of steps: how much arrives?", "X|INPUT"),
    ]
    top: Top
    plot: Annotated[FilePath, About("Draw each tensor's error to a .png or .svg.", "FILE")]
    force: Force


class ConvertOptions(ReadingOptions, ModeOptions, total=False):
    dtype: CastDtype
    scale_rule: ScaleRule
    overflow: Annotated[
        Literal["refuse", "allow", "saturate"],
        About("What to do with values that the format cannot hold. Default: refuse."),
    ]
    force: Force
