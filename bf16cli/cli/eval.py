from typing import Annotated

from typer import Argument, Option

from bf16cli.cli.options import (
    NarrowDtype,
    Out,
    ReadingOptions,
    ReportOptions,
    RoundingOptions,
    choices,
    grouped,
)
from bf16cli.errors import InputError
from bf16cli.formats.elements import NARROW_FORMATS, choose_format
from bf16cli.ops.records import Compute
from bf16cli.text import quoted

EXAMPLES = """\
bf16 eval 'a*b + c' a=1.0625 b=1.0625 c=-1.125
bf16 eval 'log(1 + x)' x=acts.npy
bf16 eval 's = sigmoid(x); s*(1 - s)' x=7
bf16 eval 'w*f32(0.99997)' w=all:1e-30:1e30"""


def _split(bindings: list[str]) -> dict[str, str]:
    operands: dict[str, str] = {}
    for binding in bindings:
        name, equals, operand = binding.partition("=")
        if not equals or not name.isidentifier():
            raise InputError(
                f"{quoted(binding)} is not NAME=INPUT. Put the formula in quotes, and give its"
                " names after it: bf16 eval 'a + b' a=256 b=1"
            )
        if name in operands:
            raise InputError(f"{name} is given twice.")
        operands[name] = operand
    return operands


@grouped
def command(
    expression: Annotated[
        str,
        Argument(
            metavar="EXPR", help="A formula of + - * / **, any elementwise op, bf16() and f32()."
        ),
    ],
    bindings: Annotated[
        list[str] | None,
        Argument(metavar="[NAME=INPUT]...", help="A value or a file for each name."),
    ] = None,
    *,
    dtype: NarrowDtype = "bf16",
    compute: Annotated[
        Compute, Option(metavar=choices(*Compute), help="Which result the statistics describe.")
    ] = Compute.STEPWISE,
    out: Out = None,
    report: ReportOptions,
    rounding: RoundingOptions,
    reading: ReadingOptions,
) -> None:
    """Which step of my formula loses the digits?"""
    from bf16cli.analysis.jobs.problem import expression_problem
    from bf16cli.cli.computing import compute_and_report
    from bf16cli.cli.session import Session
    from bf16cli.ops.parser import parse

    fmt, operands = choose_format(dtype, NARROW_FORMATS), _split(bindings or [])
    used = parse(expression, frozenset(operands)).names
    with Session(reading, fmt) as session:
        for name in (name for name in operands if name not in used):
            session.note(f"the formula does not use {name}.")
        tensors = session.tensors({name: operands[name] for name in operands if name in used})
        problem = expression_problem(expression, tensors, fmt, rounding.settled(), compute)
        compute_and_report(problem, session, report, out, steps=True)
