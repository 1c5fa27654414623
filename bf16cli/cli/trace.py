"""The command `trace`, which runs the script in a Python of its own."""

from typing import Annotated, Unpack

from typer import Argument

from bf16cli.cli.command import SCRIPT_METAVAR, AsJson
from bf16cli.cli.terminal import answer
from bf16cli.commands.trace.options import ScriptKeywords


def trace(
    words: Annotated[
        list[str],
        Argument(metavar=SCRIPT_METAVAR, help="A Python file, and its own arguments."),
    ],
    as_json: AsJson = False,
    **options: Unpack[ScriptKeywords],
) -> None:
    """Which line of my PyTorch model or training loop is to blame?

    It runs the script unchanged, and watches each model call and each step of training for NaN and
    inf. It compares a spread of them with f32, with their losses, gradients and updates, and
    explains the worst. It exits with 1 for a NaN, an inf or an exception that f32 does not have.
    With scaled or integer formats, it says what quantising the weights does to the output, and
    which layers to keep wide. Options go before the script.

    Examples:
      bf16 trace infer.py --prompt 'Hello'
      bf16 trace --verify train.py
      bf16 trace --dtype f16 --plot shares.png infer.py
      bf16 trace --dtype fp8_row,nvfp4,int4_g32 infer.py
      bf16 trace --max-error kl=1e-3 --json generate.py
    """
    from bf16cli.commands.trace.whole_script import trace_script

    # The script shares the terminal, so only its own process knows when a bar can be drawn.
    answer(trace_script, words, options, as_json, has_bar=False)
