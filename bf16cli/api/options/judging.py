"""The options of `check` and `compare`."""

from typing import Annotated

from bf16cli.api.options.computing import CallOptions
from bf16cli.api.options.shared import (
    About,
    Data,
    Dtype,
    ReadingOptions,
    ReportOptions,
    RoundingOptions,
    data_option,
    dtype_option,
)
from bf16cli.formats.elements import FLOAT_FORMATS, INTEGER_FORMATS

_OWN = "the output's own"
Strict = Annotated[bool, About("Fail what the frameworks' own kernels lose, too.")]


class CheckOptions(CallOptions, total=False):
    dtype: Annotated[Dtype, dtype_option((*FLOAT_FORMATS, *INTEGER_FORMATS), _OWN)]
    strict: Strict


class CompareOptions(ReadingOptions, RoundingOptions, ReportOptions, total=False):
    dtype: Annotated[Dtype, dtype_option(FLOAT_FORMATS, _OWN)]
    strict: Strict
    baseline: Annotated[
        Data, data_option("A trusted narrow result. Pass what is about as accurate.")
    ]
    logits: Annotated[
        bool, About("Add the KL divergence, top-1 flips and ties over the last axis.")
    ]
