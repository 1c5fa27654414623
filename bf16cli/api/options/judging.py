"""The options of `check` and `compare`."""

from typing import Annotated

from bf16cli.api.options.computing import CallOptions
from bf16cli.api.options.shared import (
    About,
    Data,
    Dtype,
    Limits,
    ReadingOptions,
    ReportOptions,
    RoundingOptions,
    data_option,
    dtype_option,
)
from bf16cli.formats.elements import FLOAT_FORMATS, INTEGER_FORMATS

_OWN = "the output's own"
Strict = Annotated[bool, About("Also fail what the frameworks' own kernels lose.")]
# The causes that a user may say are meant.
CHECK_ALLOWS = ("cast-inputs", "bf16-inputs", "tf32-inputs", "rounded-constant")
COMPARE_ALLOWS = ("beyond-the-format", "unquantised-differs")


def _allow_option(causes: tuple[str, ...]) -> About:
    return About(f"Causes that are meant, and so pass: {', '.join(causes)}.", "CAUSE,...")


class CheckOptions(CallOptions, total=False):
    dtype: Annotated[Dtype, dtype_option((*FLOAT_FORMATS, *INTEGER_FORMATS), _OWN)]
    strict: Strict
    allow: Annotated[Data, _allow_option(CHECK_ALLOWS)]


class CompareOptions(ReadingOptions, RoundingOptions, ReportOptions, total=False):
    dtype: Annotated[Dtype, dtype_option(FLOAT_FORMATS, _OWN)]
    strict: Strict
    allow: Annotated[Data, _allow_option(COMPARE_ALLOWS)]
    max_error: Annotated[
        Limits,
        About(
            "In place of the verdict, fail past this relative L2 error, or with --logits this mean"
            " KL. Also as kl=1e-4,l2=0.01.",
            low=0,
        ),
    ]
    baseline: Annotated[
        Data, data_option("A trusted narrow result. Pass what is about as accurate.")
    ]
    logits: Annotated[
        bool, About("Add the KL divergence, top-1 flips and ties over the last axis.")
    ]
