"""The command `diff`, which runs each script in a Python of its own."""

from typing import Annotated, Unpack

from typer import Argument

from bf16cli.cli.command import AsJson
from bf16cli.cli.terminal import answer
from bf16cli.commands.diff.options import DiffKeywords


def diff(
    a: Annotated[
        str, Argument(metavar="A", help="The reference: a Python file, or a quoted command line.")
    ],
    b: Annotated[str, Argument(metavar="B", help="The port, given in the same way.")],
    as_json: AsJson = False,
    **options: Unpack[DiffKeywords],
) -> None:
    """Is my port's difference rounding or a bug, and where does it start?

    It runs two PyTorch scripts unchanged, and compares their model calls in f32. Tensors are found
    by their values, so no names need to match. It exits with 1 if they compute different things,
    or if B loses more to rounding.

    Examples:
      bf16 diff reference.py port.py
      bf16 diff 'infer.py --attention eager' 'infer.py --attention sdpa'
      bf16 diff --plot gap.png --json reference.py port.py
    """
    from bf16cli.commands.diff.scripts import diff_scripts

    # The scripts share the terminal, so only their own processes know when a bar can be drawn.
    answer(diff_scripts, [a, b], options, as_json, has_bar=False)
