"""The options of `op` and `evaluate`."""

from typing import Annotated, Literal

from bf16cli.api.options.contractions import ContractionOptions
from bf16cli.api.options.shared import (
    About,
    Data,
    Dtype,
    FilePath,
    NarrowDtype,
    ReadingOptions,
    ReportOptions,
    RoundingOptions,
    ScaleRule,
    data_option,
    dtype_option,
)
from bf16cli.formats.elements import FLOAT_FORMATS, OP_FORMATS
from bf16cli.formats.scaled import SCALED_FORMATS

_Compute = Literal["fused", "stepwise", "ideal"]


class ResultOptions(ReadingOptions, RoundingOptions, ReportOptions, total=False):
    compute: Annotated[_Compute, About("Round the f32 result, every step, or the exact value.")]
    out: Annotated[FilePath, About("Write the results, element by element.", "OUTPUT")]


class CallOptions(ResultOptions, ContractionOptions, total=False):
    alpha: Annotated[float, About("The op's alpha.")]
    beta: Annotated[float, About("The op's beta.")]
    eps: Annotated[float, About("A norm's epsilon. Default: 1e-5.")]
    backward: Annotated[bool, About("Compute the gradient.")]
    grad: Annotated[Data, data_option("The incoming gradient. Default: 1.")]
    from_output: Annotated[bool, About("The gradient's input is the forward result.")]
    reduction: Annotated[
        Literal["mean", "sum", "batchmean", "none"], About("How a loss is reduced. Default: mean.")
    ]
    ignore_index: Annotated[int, About("The class index that adds no loss. Default: -100.")]
    log_target: Annotated[bool, About("The target of kl_div holds log-probabilities.")]
    bias: Annotated[Data, data_option("What a layer_norm or a matmul adds.")]
    weight: Annotated[Data, data_option("The weight of a loss or a norm.")]
    pos_weight: Annotated[Data, data_option("The weight of positive targets.")]
    axis: Annotated[int, About("The axis of a reduction.")]
    accumulate: Annotated[
        Dtype, About("A reduction's accumulator. Default: f32.", "FORMAT", formats=FLOAT_FORMATS)
    ]
    steps: Annotated[bool, About("Follow the formula step by step.")]


# Those that say which op is meant, and not how its result is rounded or reported.
OPTIONS_OF_OPS = CallOptions.__annotations__.keys() - ResultOptions.__annotations__.keys()


class OpOptions(CallOptions, total=False):
    dtype: Annotated[Dtype, dtype_option((*OP_FORMATS, *SCALED_FORMATS), takes_list=True)]
    scale_rule: ScaleRule


class EvalOptions(ResultOptions, total=False):
    dtype: NarrowDtype
