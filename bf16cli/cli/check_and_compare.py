"""The commands that judge: `check` and `compare`."""

from typing import Annotated, Unpack

from typer import Argument, Option

import bf16cli
from bf16cli.cli.command import AsJson
from bf16cli.cli.op import named_inputs, op_names
from bf16cli.cli.terminal import answer
from bf16cli.commands.check.options import CheckKeywords
from bf16cli.commands.compare.options import CompareKeywords


def check(
    name: Annotated[
        str,
        Argument(
            metavar="NAME|EXPR",
            help="An op from `bf16 ops`, or a formula.",
            autocompletion=op_names,
        ),
    ],
    inputs: Annotated[
        list[str],
        Argument(metavar="INPUT...", help="As for `bf16 op`. A formula takes NAME=INPUT."),
    ],
    got: Annotated[str, Option(metavar="INPUT", help="The kernel's output.")],
    as_json: AsJson = False,
    **options: Unpack[CheckKeywords],
) -> None:
    """Is my kernel's output right? If not, what is its mistake?

    The output is judged against the correctly rounded result, or against the way that --compute
    names. --out writes that expected result.

    Examples:
      bf16 check gelu in.npy --got out.npy
      bf16 check gelu all --got dump.bin@bf16 --plot gelu.png
      bf16 check tanh x.npy --backward --grad dy.npy --got dx.npy
      bf16 check bce p.npy t.npy --got loss.npy --compute stepwise
      bf16 check 'silu(a)*b' a=gate.npy b=up.npy --got out.npy
    """
    from bf16cli.ops.catalogue import is_formula

    names = [binding.partition("=")[0] for binding in inputs if "=" in binding]
    operands = [named_inputs(inputs)] if is_formula(name, names) else inputs
    answer(bf16cli.check, [name, *operands], {**options, "got": got}, as_json, options["out"])


def compare(
    got: Annotated[str, Argument(metavar="GOT", help="The tensor or checkpoint under test.")],
    reference: Annotated[str, Argument(metavar="REFERENCE", help="What it should be.")],
    as_json: AsJson = False,
    **options: Unpack[CompareKeywords],
) -> None:
    """How far apart are these two tensors or checkpoints?

    GOT is judged against the reference rounded to the format. Checkpoints pair by tensor name.

    Examples:
      bf16 compare out_bf16.npy ref_f32.npy
      bf16 compare dump.bin@bf16 ref.npy --rtol 0.01 --atol 1e-5
      bf16 compare converted.safetensors original.safetensors
    """
    answer(bf16cli.compare, [got, reference], options, as_json)
