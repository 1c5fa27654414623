"""The options of `trace`."""

from typing import Annotated, TypedDict

from bf16cli.api.options.shared import About, Dtype, FilePath, Force, MaxError, Metric, Top
from bf16cli.formats.elements import BF16, F16
from bf16cli.host import Host


class TraceOptions(TypedDict, total=False):
    dtype: Annotated[
        Dtype,
        About(
            "The format to trace in. Default: the model's own, or else bf16.", formats=(BF16, F16)
        ),
    ]
    metric: Annotated[Metric, About("Default: kl for an output named logits, else l2.")]
    max_error: MaxError
    top: Top
    plot: Annotated[FilePath, About("Draw the shares to a .png or .svg.", "FILE")]
    force: Force
    host: Host


class ScriptOptions(TraceOptions, total=False):
    call: Annotated[int, About("Examine only this model call. Default: all of them.", low=1)]
