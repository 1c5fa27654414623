"""The options of `convert`."""

from typing import Annotated, Literal

from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.options.keywords import (
    About,
    CastDtype,
    Force,
    ModeKeywords,
    ReadingKeywords,
    ScaleRule,
)
from bf16cli.options.settings import Settings

_OVERFLOW = "refuse"


class ConvertKeywords(ReadingKeywords, ModeKeywords, total=False):
    dtype: CastDtype
    scale_rule: ScaleRule
    overflow: Annotated[
        Literal["refuse", "allow", "saturate"],
        About(f"What to do with values that the format cannot hold. Default: {_OVERFLOW}."),
    ]
    force: Force


@fast_dataclass(kw_only=True, eq=False)
class ConvertSettings(Settings):
    keywords = ConvertKeywords

    overflow: str = _OVERFLOW
