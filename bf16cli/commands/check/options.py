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

OWN_FORMAT = "the output's own"
Strict = Annotated[bool, About("Also fail what the frameworks' own kernels lose.")]
# The causes that a user may say are meant.
CHECK_ALLOWS = ("cast-inputs", "bf16-inputs", "tf32-inputs", "rounded-constant")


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
