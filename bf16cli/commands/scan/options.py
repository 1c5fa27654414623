"""The options of `scan` and `cast`."""

from typing import Annotated

from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.options.keywords import (
    CAST_FORMATS,
    About,
    CastDtype,
    Data,
    Dtype,
    FilePath,
    Force,
    ReadingKeywords,
    RoundingKeywords,
    ScaleRule,
    Top,
    dtype_option,
)
from bf16cli.options.settings import Settings


class CastKeywords(ReadingKeywords, RoundingKeywords, total=False):
    scale_rule: ScaleRule


class ScanKeywords(CastKeywords, total=False):
    dtype: Annotated[Dtype, dtype_option(CAST_FORMATS, takes_list=True)]
    update: Annotated[
        Data,
        About("Test how much of an update survives: a step's size, or a file of steps.", "X|INPUT"),
    ]
    top: Top
    plot: Annotated[FilePath, About("Draw each tensor's error to a .png or .svg.", "FILE")]
    force: Force


class _CastKeywordsWithDtype(CastKeywords, total=False):
    dtype: CastDtype


class CastSettings(Settings):
    keywords = _CastKeywordsWithDtype


@fast_dataclass(kw_only=True, eq=False)
class ScanSettings(Settings):
    keywords = ScanKeywords

    update: Data = None
