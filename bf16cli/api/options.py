"""Every option, declared once: as a keyword of the API, and so as a flag of the command."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Annotated, Any, Literal, TypeAlias, TypedDict

from bf16cli.formats.elements import FLOAT_FORMATS, NARROW_FORMATS, OP_FORMATS, Format
from bf16cli.host import Host

# An array of NumPy, PyTorch or JAX, a number, a list, a mapping of these, a path, or an operand
# as the command takes it. The frameworks are no dependencies, so their types cannot be named.
Data: TypeAlias = Any
# A format's name, or a dtype of NumPy, PyTorch or JAX.
Dtype: TypeAlias = Any
Path: TypeAlias = str | PathLike[str]


@dataclass(frozen=True)
class About:
    help: str
    metavar: str | None = None
    low: float = -math.inf
    high: float = math.inf
    formats: Sequence[Format] = ()
    # The command has a flag for False too.
    has_negation: bool = False


def _dtype(formats: Sequence[Format], default: str = "bf16") -> About:
    return About(f"The format. Default: {default}.", formats=formats)


def _data(text: str) -> About:
    return About(text, "INPUT")


Mode = Literal["nearest-even", "nearest-away", "truncate", "up", "down", "stochastic"]
Compute = Literal["fused", "stepwise", "ideal"]
Top = Annotated[int, About("How many of the worst to list. Default: 5.", low=0)]
Force = Annotated[bool, About("Replace an output file that exists.")]
FloatDtype = Annotated[Dtype, _dtype(FLOAT_FORMATS)]
NarrowDtype = Annotated[Dtype, _dtype(NARROW_FORMATS)]


class ModeOptions(TypedDict, total=False):
    rounding: Annotated[Mode, About("Default: nearest-even.")]
    seed: Annotated[int, About("The seed of stochastic rounding.")]
    ftz: Annotated[bool, About("Flush subnormal values to zero.")]
    via_f32: Annotated[bool, About("Round wider values to f32 first, as PyTorch does.")]


class RoundingOptions(ModeOptions, total=False):
    overflow: Annotated[
        Literal["allow", "saturate"], About("Whether a cast stops at the largest finite value.")
    ]


class ReadingOptions(TypedDict, total=False):
    header: Annotated[bool, About("Whether a text's first row is a header.", has_negation=True)]
    decimal_comma: Annotated[bool, About("Whether 0,5 in a text is one number.", has_negation=True)]
    threads: Annotated[int, About("Parallel workers. They never change a result.", low=1, high=64)]
    # It takes the notes and the progress. The command passes its own.
    host: Host


class ReportOptions(TypedDict, total=False):
    max_ulp: Annotated[float, About("Fail if an element is off by more ULP.", low=0)]
    rtol: Annotated[float, About("Fail unless |y - r| <= atol + rtol*|r|.", low=0)]
    atol: Annotated[float, About("The absolute part of that tolerance.", low=0)]
    top: Top
    plot: Annotated[Path, About("Draw the errors to a .png or .svg.", "FILE")]
    force: Force


class ResultOptions(ReadingOptions, RoundingOptions, ReportOptions, total=False):
    compute: Annotated[Compute, About("Round the f32 result, every step, or the exact value.")]
    out: Annotated[Path, About("Write the results, element by element.", "OUTPUT")]


class CallOptions(ResultOptions, total=False):
    alpha: Annotated[float, About("The op's alpha.")]
    beta: Annotated[float, About("The op's beta.")]
    eps: Annotated[float, About("A norm's epsilon. Default: 1e-5.")]
    backward: Annotated[bool, About("Compute the gradient.")]
    grad: Annotated[Data, _data("The incoming gradient. Default: 1.")]
    from_output: Annotated[bool, About("The gradient's input is the forward result.")]
    reduction: Annotated[
        Literal["mean", "sum", "none"], About("How a loss is reduced. Default: mean.")
    ]
    weight: Annotated[Data, _data("The weight of a loss or a norm.")]
    pos_weight: Annotated[Data, _data("The weight of positive targets.")]
    axis: Annotated[int, About("The axis of a reduction.")]
    accumulate: Annotated[
        Dtype, About("A reduction's accumulator. Default: f32.", formats=FLOAT_FORMATS)
    ]
    steps: Annotated[bool, About("Follow the formula step by step.")]


class OpOptions(CallOptions, total=False):
    dtype: Annotated[Dtype, _dtype(OP_FORMATS)]


class EvalOptions(ResultOptions, total=False):
    dtype: NarrowDtype


class CheckOptions(CallOptions, total=False):
    dtype: Annotated[Dtype, _dtype(OP_FORMATS, "the output's own, or bf16")]


class CompareOptions(ReadingOptions, RoundingOptions, ReportOptions, total=False):
    dtype: Annotated[Dtype, _dtype(NARROW_FORMATS, "the output's own, or bf16")]


class CastOptions(ReadingOptions, RoundingOptions, total=False):
    pass


class ScanOptions(CastOptions, total=False):
    dtype: NarrowDtype
    update: Annotated[float, About("Count the values that a step of this size cannot change.")]
    top: Top


class ConvertOptions(ReadingOptions, ModeOptions, total=False):
    dtype: FloatDtype
    overflow: Annotated[
        Literal["refuse", "allow", "saturate"],
        About("What to do with values that the format cannot hold. Default: refuse."),
    ]
    force: Force


class EncodeOptions(RoundingOptions, total=False):
    dtype: FloatDtype
    from_bits: Annotated[
        Dtype, About("The operands are bit patterns of this format.", formats=FLOAT_FORMATS)
    ]


class DecodeOptions(TypedDict, total=False):
    dtype: FloatDtype
    decimal: Annotated[bool, About("Digits are decimal, signed or not.")]
