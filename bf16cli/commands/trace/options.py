"""The options of `trace`."""

from collections.abc import Sequence
from typing import Annotated, TypedDict

from bf16cli.errors import InputError
from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.formats.elements import BF16, F16
from bf16cli.formats.scaled import SCALED_FORMATS, AnyFormat, ScaledFormat
from bf16cli.options.keywords import (
    CAST_FORMATS,
    About,
    Dtype,
    FilePath,
    Force,
    MaxError,
    Metric,
    ScaleRule,
    Top,
)
from bf16cli.options.parse import ErrorLimits
from bf16cli.options.settings import Settings
from bf16cli.reporter import Reporter

DEFAULT_SKIP, DEFAULT_KEEP = "lm_head", 10


class QuantisingKeywords(TypedDict, total=False):
    skip: Annotated[
        str | Sequence[str],
        About(
            f"Modules to leave wide, as in lm_head,layers.0, or none. Default: {DEFAULT_SKIP}.",
            "PATTERN",
        ),
    ]
    activations: Annotated[
        Dtype, About("Also cast each such layer's input to this.", "FORMAT", formats=CAST_FORMATS)
    ]
    keep: Annotated[
        float,
        About(
            f"How much of the cast weights the remedy may keep wide. Default: {DEFAULT_KEEP}.",
            "PERCENT",
            low=0,
            high=100,
        ),
    ]
    scale_rule: ScaleRule


class TraceKeywords(QuantisingKeywords, total=False):
    dtype: Annotated[
        Dtype,
        About(
            "bf16 or f16, to run in. Default: the model's own, or else bf16. Or any scaled or"
            " integer formats to cast its weights to, as in fp8_row,nvfp4,int4_g32.",
            "FORMAT",
            formats=(BF16, F16, *SCALED_FORMATS),
            takes_list=True,
        ),
    ]
    metric: Annotated[Metric, About("Default: kl for an output named logits, else l2.")]
    max_error: MaxError
    top: Top
    plot: Annotated[
        FilePath, About("Draw the shares, or a run's errors, to a .png or .svg.", "FILE")
    ]
    force: Force
    reporter: Reporter


class WatchKeywords(TraceKeywords, total=False):
    call: Annotated[int, About("Examine only this model call, and nothing else.", low=1)]


class ScriptKeywords(WatchKeywords, total=False):
    verify: Annotated[
        bool,
        About(
            "Run the script again in f32 and with the remedy, and compare the losses. Each run"
            " writes the script's files again."
        ),
    ]


@fast_dataclass(kw_only=True, eq=False)
class TraceSettings(Settings):
    keywords = TraceKeywords

    metric: Metric | None = None
    max_error: ErrorLimits | None = None
    skip: str | Sequence[str] | None = None
    activations: AnyFormat | None = None
    keep: float | None = None

    @property
    def quantises(self) -> bool:
        """Whether `dtype` is for the weights alone. It refuses options that do not fit."""
        narrow = [fmt.name for fmt in self.formats if not isinstance(fmt, ScaledFormat)]
        if narrow and isinstance(self.dtype, tuple):
            raise InputError(
                f"A list is for scaled and integer formats, to which only weights are cast. Trace"
                f" {narrow[0]} by itself."
            )
        for name in self.given:
            if narrow and name in QuantisingKeywords.__annotations__:
                raise InputError(
                    f'`{name}` needs a scaled or integer format, as in `dtype="nvfp4"`.'
                )
            if not narrow and name == "verify":
                raise InputError("`verify` is for training in bf16 or f16, and not for quantising.")
        return not narrow

    @property
    def narrow_name(self) -> str | None:
        """The format that was asked for, where that is bf16 or f16."""
        return self.formats[0].name if self.dtype else None


@fast_dataclass(kw_only=True, eq=False)
class WatchSettings(TraceSettings):
    keywords = WatchKeywords

    call: int | None = None


@fast_dataclass(kw_only=True, eq=False)
class ScriptSettings(WatchSettings):
    keywords = ScriptKeywords

    verify: bool = False
