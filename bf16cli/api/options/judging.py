"""The options of `check` and `compare`."""

from typing import Annotated

from bf16cli.api.options.computing import CallOptions
from bf16cli.api.options.shared import (
    Dtype,
    ReadingOptions,
    ReportOptions,
    RoundingOptions,
    dtype_option,
)
from bf16cli.formats.elements import NARROW_FORMATS, OP_FORMATS


class CheckOptions(CallOptions, total=False):
    dtype: Annotated[Dtype, dtype_option(OP_FORMATS, "the output's own, or bf16")]


class CompareOptions(ReadingOptions, RoundingOptions, ReportOptions, total=False):
    dtype: Annotated[Dtype, dtype_option(NARROW_FORMATS, "the output's own, or bf16")]
