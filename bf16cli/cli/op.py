"""The commands that compute: `ops`, `op` and `eval`."""

from typing import Annotated, Unpack

from typer import Argument

import bf16cli
from bf16cli.cli.command import AsJson
from bf16cli.cli.terminal import answer, show
from bf16cli.commands.op.options import EvalKeywords, OpKeywords
from bf16cli.errors import InputError
from bf16cli.text import quoted


def op_names() -> list[str]:
    from bf16cli.ops import catalogue

    return catalogue.names()


OpName = Annotated[
    str, Argument(metavar="NAME", help="An op from `bf16 ops`.", autocompletion=op_names)
]
OpInputs = Annotated[
    list[str],
    Argument(metavar="INPUT...", help="A file, - for stdin, values such as 1,2,3, or all."),
]


def named_inputs(bindings: list[str]) -> dict[str, str]:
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


def ops(
    name: Annotated[
        str | None,
        Argument(metavar="[NAME]", help="An op to show in full.", autocompletion=op_names),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Which ops are there, with what formula and parameters?

    Examples:
      bf16 ops
      bf16 ops gelu
      bf16 ops --json
    """
    show(bf16cli.list_ops(name), as_json)


def op(
    name: OpName, inputs: OpInputs, as_json: AsJson = False, **options: Unpack[OpKeywords]
) -> None:
    """How wrong is this op in bf16 on my data, and why?

    Examples:
      bf16 op bce preds.npy targets.npy
      bf16 op gelu all:-8:8 --plot gelu.png
      bf16 op tanh acts.safetensors:h.0 --backward --max-ulp 2
      bf16 op add 4096 15
      seq 3000 | bf16 op sum -
    """
    answer(bf16cli.op, [name, *inputs], options, as_json, options["out"])


def evaluate(
    formula: Annotated[
        str,
        Argument(
            metavar="EXPR", help="A formula of + - * / **, ops, row reductions, bf16() and f32()."
        ),
    ],
    bindings: Annotated[
        list[str] | None,
        Argument(metavar="[NAME=INPUT]...", help="A value or a file for each name."),
    ] = None,
    as_json: AsJson = False,
    **options: Unpack[EvalKeywords],
) -> None:
    """Which step of my formula loses the digits?

    Examples:
      bf16 eval 'a*b + c' a=1.0625 b=1.0625 c=-1.125
      bf16 eval 'log(1 + x)' x=acts.npy
      bf16 eval 's = sigmoid(x); s*(1 - s)' x=7
      bf16 eval 'w*f32(0.99997)' w=all:1e-30:1e30
    """
    values = named_inputs(bindings or [])
    answer(bf16cli.evaluate, [formula, values], options, as_json, options["out"])
