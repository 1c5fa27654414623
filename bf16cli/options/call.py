"""The keywords that say which op is meant and how it is computed, for `op` and `check`."""

from typing import Annotated, Literal

from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.formats.elements import FLOAT_FORMATS, Format
from bf16cli.options.contractions import ContractionKeywords
from bf16cli.options.keywords import (
    About,
    Data,
    Dtype,
    FilePath,
    ReadingKeywords,
    ReportKeywords,
    RoundingKeywords,
    data_option,
)
from bf16cli.options.settings import Settings

# PyTorch's default.
IGNORED_INDEX = -100
_Compute = Literal["fused", "stepwise", "ideal"]


class ResultKeywords(ReadingKeywords, RoundingKeywords, ReportKeywords, total=False):
    compute: Annotated[
        _Compute, About("What is rounded: the f32 result, every step, or the exact value.")
    ]
    out: Annotated[FilePath, About("Write the results, element by element.", "OUTPUT")]


class CallKeywords(ResultKeywords, ContractionKeywords, total=False):
    alpha: Annotated[float, About("The op's alpha.")]
    beta: Annotated[float, About("The op's beta.")]
    eps: Annotated[float, About("A norm's epsilon. Default: 1e-5.")]
    backward: Annotated[bool, About("Compute the gradient.")]
    grad: Annotated[Data, data_option("The incoming gradient. Default: 1.")]
    from_output: Annotated[bool, About("The gradient's input is the forward result.")]
    reduction: Annotated[
        Literal["mean", "sum", "batchmean", "none"], About("How a loss is reduced. Default: mean.")
    ]
    ignore_index: Annotated[
        int, About(f"The class index that adds no loss. Default: {IGNORED_INDEX}.")
    ]
    log_target: Annotated[bool, About("The target of kl_div holds log-probabilities.")]
    bias: Annotated[Data, data_option("The bias of a layer_norm or a matmul.")]
    weight: Annotated[Data, data_option("The weight of a loss or a norm.")]
    pos_weight: Annotated[Data, data_option("The weight of positive targets.")]
    axis: Annotated[int, About("The axis of a reduction.")]
    accumulate: Annotated[
        Dtype, About("A reduction's accumulator. Default: f32.", "FORMAT", formats=FLOAT_FORMATS)
    ]
    steps: Annotated[bool, About("Follow the formula step by step.")]


# Those that say which op is meant, and not how its result is rounded or reported.
OPTIONS_OF_OPS = CallKeywords.__annotations__.keys() - ResultKeywords.__annotations__.keys()


@fast_dataclass(kw_only=True, eq=False)
class CallSettings(Settings):
    compute: str | None = None
    alpha: float | None = None
    beta: float | None = None
    eps: float | None = None
    backward: bool = False
    grad: Data = None
    from_output: bool = False
    reduction: str | None = None
    ignore_index: int = IGNORED_INDEX
    log_target: bool = False
    bias: Data = None
    weight: Data = None
    pos_weight: Data = None
    axis: int | None = None
    accumulate: Format | None = None
    steps: bool = False
    transpose_b: bool = False
    scale_a: Data = None
    scale_b: Data = None
    causal: bool = False
    scale: float | None = None
    mask: Data = None

    @property
    def parameters(self) -> dict[str, float]:
        """The op's parameters that were given."""
        values = {"alpha": self.alpha, "beta": self.beta, "eps": self.eps}
        return {name: value for name, value in values.items() if value is not None}

    @property
    def inputs(self) -> dict[str, Data]:
        """The inputs that were given by keyword."""
        values = {
            "grad": self.grad,
            "bias": self.bias,
            "weight": self.weight,
            "pos_weight": self.pos_weight,
            "mask": self.mask,
            "scale_a": self.scale_a,
            "scale_b": self.scale_b,
        }
        return {name: value for name, value in values.items() if value is not None}
