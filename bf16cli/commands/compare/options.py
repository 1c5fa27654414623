"""The options of `compare`."""

from typing import Annotated

from bf16cli.commands.check.options import KERNEL_ALLOWS, OWN_FORMAT, Strict, allow_option
from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.formats.elements import FLOAT_FORMATS, FloatFormat
from bf16cli.options.keywords import (
    About,
    Data,
    Dtype,
    Limits,
    ReadingKeywords,
    ReportKeywords,
    RoundingKeywords,
    data_option,
    dtype_option,
)
from bf16cli.options.parse import ErrorLimits
from bf16cli.options.settings import Settings
from bf16cli.report.ids import Id

COMPARE_ALLOWS = (*KERNEL_ALLOWS, Id.BEYOND_THE_FORMAT, Id.UNQUANTISED_DIFFERS)


class CompareKeywords(ReadingKeywords, RoundingKeywords, ReportKeywords, total=False):
    dtype: Annotated[Dtype, dtype_option(FLOAT_FORMATS, OWN_FORMAT)]
    strict: Strict
    allow: Annotated[Data, allow_option(COMPARE_ALLOWS)]
    max_error: Annotated[
        Limits,
        About(
            "In place of the verdict, fail past this relative L2 error, or with --logits this mean"
            " KL. Also as kl=1e-4,l2=0.01.",
            low=0,
        ),
    ]
    baseline: Annotated[
        Data, data_option("A result that you trust. GOT passes if it is about as accurate.")
    ]
    logits: Annotated[
        bool, About("Add the KL divergence, top-1 flips and ties over the last axis.")
    ]


@fast_dataclass(kw_only=True, eq=False)
class CompareSettings(Settings):
    keywords = CompareKeywords

    dtype: FloatFormat | None = None
    strict: bool = False
    allow: frozenset[str] = frozenset()
    max_error: ErrorLimits | None = None
    baseline: Data = None
    logits: bool = False

    @property
    def wants_logits(self) -> bool:
        """Whether to compare as logits. A limit on the KL implies that."""
        limits = self.max_error and self.max_error.given
        return self.logits or (isinstance(limits, dict) and "kl" in limits)
