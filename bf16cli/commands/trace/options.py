"""The options of `trace`."""

from typing import Annotated, TypedDict

from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.formats.elements import BF16, F16, FloatFormat
from bf16cli.options.keywords import About, Dtype, FilePath, Force, MaxError, Metric, Top
from bf16cli.options.parse import ErrorLimits
from bf16cli.options.settings import Settings
from bf16cli.reporter import Reporter


class TraceKeywords(TypedDict, total=False):
    dtype: Annotated[
        Dtype,
        About(
            "The format to trace in. Default: the model's own, or else bf16.", formats=(BF16, F16)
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

    dtype: FloatFormat | None = None
    metric: Metric | None = None
    max_error: ErrorLimits | None = None


@fast_dataclass(kw_only=True, eq=False)
class WatchSettings(TraceSettings):
    keywords = WatchKeywords

    call: int | None = None


@fast_dataclass(kw_only=True, eq=False)
class ScriptSettings(WatchSettings):
    keywords = ScriptKeywords

    verify: bool = False
