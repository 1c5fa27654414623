"""Shell completion, which Typer does by running `bf16` with a variable set."""

import io
import os
from contextlib import redirect_stdout, suppress
from typing import Annotated

import typer

from bf16cli.errors import InputError
from bf16cli.text import quoted

VARIABLE = "_BF16_COMPLETE"
# What each shell needs after Typer's script. zsh loads a file of its fpath only at the first Tab,
# and that Tab must complete too.
_ENDINGS = {
    "bash": "",
    "zsh": '[[ $funcstack[1] != _bf16 ]] || _bf16_completion "$@"\n',
    "fish": "",
}


def completions(
    shell: Annotated[
        str,
        typer.Argument(
            metavar="|".join(_ENDINGS), help="The shell.", autocompletion=lambda: [*_ENDINGS]
        ),
    ],
) -> None:
    """Print the completion script for a shell.

    Examples:
      source <(bf16 completions bash)
      bf16 completions zsh > ~/.zfunc/_bf16
      bf16 completions fish > ~/.config/fish/completions/bf16.fish
    """
    if shell not in _ENDINGS:
        raise InputError(
            f"There is no script for {quoted(shell)}. Choose from {', '.join(_ENDINGS)}."
        )
    any_app = typer.Typer()
    any_app.command()(lambda: None)
    os.environ[VARIABLE] = f"source_{shell}"
    try:
        with redirect_stdout(io.StringIO()) as script, suppress(SystemExit):
            any_app([], prog_name="bf16")
    finally:
        del os.environ[VARIABLE]
    print(script.getvalue().strip(), _ENDINGS[shell], sep="\n", end="")
