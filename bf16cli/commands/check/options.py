"""The options of `check`."""

from typing import Annotated

from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.formats.elements import FLOAT_FORMATS, INTEGER_FORMATS
from bf16cli.options.call import CallKeywords, CallSettings
from bf16cli.options.keywords import (
    About,
    Data,
    Dtype,
    dtype_option,
)
from bf16cli.report.ids import Id

OWN_FORMAT = "the output's own"
Strict = Annotated[bool, About("Also fail what the frameworks' own kernels lose.")]
# The causes that `allow` accepts in both `check` and `compare`.
KERNEL_ALLOWS = (
    Id.CAST_INPUTS,
    Id.BF16_INPUTS,
    Id.TF32_INPUTS,
    Id.SPLIT_K_ROUNDED,
    Id.SCORES_ROUNDED,
    Id.BF16_ACCUMULATOR,
    Id.F16_ACCUMULATOR,
    Id.SHORT_ACCUMULATOR,
    Id.APPROXIMATE_FUNCTION,
    Id.TRUNCATION,
    Id.TIES_AWAY,
    Id.ROUND_DOWN,
    Id.ROUND_UP,
    Id.SATURATION,
    Id.FLUSH_TO_ZERO,
    Id.STEPWISE,
)
# `check` accepts three more, which cannot be told without the op.
CHECK_ALLOWS = (*KERNEL_ALLOWS, Id.F32_FORMULA, Id.ROUNDED_CONSTANT, Id.CONVENTION)


def allow_option(causes: tuple[str, ...]) -> About:
    return About(
        f"Causes that are meant, and so pass: {', '.join(causes)}.", "CAUSE,...", causes=causes
    )


class CheckKeywords(CallKeywords, total=False):
    dtype: Annotated[Dtype, dtype_option((*FLOAT_FORMATS, *INTEGER_FORMATS), OWN_FORMAT)]
    strict: Strict
    allow: Annotated[Data, allow_option(CHECK_ALLOWS)]


@fast_dataclass(kw_only=True, eq=False)
class CheckSettings(CallSettings):
    keywords = CheckKeywords

    strict: bool = False
    allow: frozenset[str] = frozenset()
