"""The keywords that several functions take, and how one is described."""

import math
from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Annotated, Any, Literal, TypeAlias, TypedDict

from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.formats.elements import FLOAT_FORMATS, NARROW_FORMATS, TF32
from bf16cli.formats.scaled import Q8_0, SCALED_FORMATS, AnyFormat
from bf16cli.reporter import Reporter

# An array of NumPy, PyTorch or JAX, a number, a list, a mapping of these, a path, or an operand
# as the command takes it. The frameworks are no dependencies, so their types cannot be named.
Data: TypeAlias = Any
# A format's name, or a dtype of NumPy, PyTorch or JAX.
Dtype: TypeAlias = Any
FilePath: TypeAlias = str | PathLike[str]
# One limit for every metric, or one for each: {"kl": 1e-4, "l2": 0.01}, or "kl=1e-4,l2=0.01".
Limits: TypeAlias = float | str | Mapping[str, float]
Metric: TypeAlias = Literal["l2", "kl"]


DEFAULT_TOP, DEFAULT_ROUNDING = 5, "nearest-even"


@fast_dataclass
class About:
    help: str
    metavar: str | None = None
    low: float = -math.inf
    high: float = math.inf
    formats: Sequence[AnyFormat] = ()
    # Several formats may be given, to be set side by side.
    takes_list: bool = False
    # The ids of which any may be given, in a list.
    causes: Sequence[str] = ()
    # The command has a flag for False too.
    has_negation: bool = False


def format_names(formats: Sequence[AnyFormat]) -> str:
    """With tf32 go all formats that are laid out like IEEE's, and with q8_0 all integer ones."""
    others = ["eXmY"] * (TF32 in formats) + ["intB_row", "intB_gN", "uintB_gN"] * (Q8_0 in formats)
    return ", ".join(fmt.name for fmt in formats) + f" or any {', '.join(others)}" * bool(others)


def dtype_option(
    formats: Sequence[AnyFormat], default: str = "bf16", takes_list: bool = False
) -> About:
    lead = "A format, or several such as bf16,mxfp4" if takes_list else "The format"
    text = f"{lead}: {format_names(formats)}. Default: {default}."
    return About(text, "FORMAT", formats=formats, takes_list=takes_list)


def data_option(text: str) -> About:
    return About(text, "INPUT")


_Mode = Literal["nearest-even", "nearest-away", "truncate", "up", "down", "stochastic"]
Top = Annotated[int, About(f"How many of the worst to list. Default: {DEFAULT_TOP}.", low=0)]
MaxError = Annotated[
    Limits,
    About("Fail past this error: one number, or one for each metric, as kl=1e-4,l2=0.01.", low=0),
]
Force = Annotated[bool, About("Replace an output file that exists.")]
CAST_FORMATS = (*FLOAT_FORMATS, *SCALED_FORMATS)
CastDtype = Annotated[Dtype, dtype_option(CAST_FORMATS)]
ScaleRule = Annotated[
    Literal["floor", "ceil", "rceil", "even"],
    About("How an MX block's scale is chosen. Default: floor."),
]
FloatDtype = Annotated[Dtype, dtype_option(FLOAT_FORMATS)]
NarrowDtype = Annotated[Dtype, dtype_option(NARROW_FORMATS)]


class ModeKeywords(TypedDict, total=False):
    rounding: Annotated[_Mode, About(f"Default: {DEFAULT_ROUNDING}.")]
    seed: Annotated[int, About("The seed of stochastic rounding.")]
    ftz: Annotated[bool, About("Flush subnormal values to zero.")]
    via_f32: Annotated[bool, About("Round wider values to f32 first, as PyTorch does.")]


class RoundingKeywords(ModeKeywords, total=False):
    overflow: Annotated[
        Literal["allow", "saturate"], About("Whether a cast stops at the largest finite value.")
    ]


class ReadingKeywords(TypedDict, total=False):
    header: Annotated[bool, About("Whether a text's first row is a header.", has_negation=True)]
    decimal_comma: Annotated[bool, About("Whether 0,5 in a text is one number.", has_negation=True)]
    threads: Annotated[int, About("Parallel workers. They never change a result.", low=1, high=64)]
    # It takes the notes and the progress. The command passes its own.
    reporter: Reporter


class ReportKeywords(TypedDict, total=False):
    max_ulp: Annotated[float, About("Fail if an element is off by more than X ULP.", low=0)]
    rtol: Annotated[float, About("Fail unless |y - r| <= atol + rtol*|r|.", low=0)]
    atol: Annotated[float, About("The absolute part of that tolerance.", low=0)]
    top: Top
    plot: Annotated[FilePath, About("Draw the errors to a .png or .svg.", "FILE")]
    force: Force
