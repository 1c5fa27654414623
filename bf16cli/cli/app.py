"""Builds the Typer application, and turns every way of ending into an exit code."""

import os
import sys
from collections.abc import Iterable, Sequence
from importlib import import_module
from typing import Annotated, Any

import typer

from bf16cli import __version__
from bf16cli.cli.command import OperandCommand
from bf16cli.cli.spelling import as_flags
from bf16cli.errors import InputError
from bf16cli.text import printable

COMMANDS = (
    "encode",
    "decode",
    "round",
    "limits",
    "ops",
    "op",
    "eval",
    "check",
    "compare",
    "scan",
    "convert",
    "completions",
)
BAD_INPUT = 2
_SETTINGS = {"help_option_names": ["-h", "--help"]}

_EXAMPLES = """\
bf16 encode 3.14
bf16 op bce preds.npy targets.npy
bf16 eval 'log(1 + x)' x=0.001
bf16 check gelu in.npy --got out.npy
bf16 scan model.safetensors --dtype f16"""


def _epilog(examples: str) -> str:
    # A backspace tells the help formatter to leave the paragraph's lines as they are.
    return "\b\nExamples:\n" + "\n".join(f"  {line}" for line in examples.splitlines())


def _print_version(asked: bool) -> None:
    if asked:
        print(f"bf16 {__version__}")
        raise typer.Exit


def build(names: Iterable[str] = COMMANDS) -> typer.Typer:
    app = typer.Typer(
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings=_SETTINGS,
    )

    @app.callback(epilog=_epilog(_EXAMPLES))
    def bf16(
        version: Annotated[
            bool,
            typer.Option(
                "--version", callback=_print_version, is_eager=True, help="Show the version."
            ),
        ] = False,
    ) -> None:
        """Inspect bfloat16 numerics: how wrong a number is, why, and what to do.

        Exit status: 0 done or within tolerance, 1 a gate failed, 2 bad usage or input.
        """

    for name in names:
        module = import_module(f"bf16cli.cli.{name}")
        epilog = _epilog(module.EXAMPLES)
        app.command(name, cls=OperandCommand, epilog=epilog, context_settings=_SETTINGS)(
            module.command
        )
    return app


def _fail(*lines: str) -> int:
    print("Error: " + "\n  ".join(map(printable, map(as_flags, lines))), file=sys.stderr)
    return BAD_INPUT


def _dispatch(args: list[str]) -> None:
    if not args or args[0] not in COMMANDS:
        typer.main.get_command(build()).main(args or ["--help"], "bf16")
        return
    # Only the command that runs is loaded, which keeps start-up short.
    name, *words = args
    group: Any = typer.main.get_command(build([name]))
    group.commands[name].main(words, f"bf16 {name}")


def run(args: Sequence[str]) -> int:
    try:
        try:
            _dispatch(list(args))
        finally:
            sys.stdout.flush()
    except SystemExit as ending:
        return int(ending.code or 0)
    except InputError as error:
        return _fail(*error.args)
    except OSError as error:
        return _fail(f"{error.filename or 'Input or output failed'}: {error.strerror or error}.")
    except Exception as error:
        if os.environ.get("BF16_DEBUG"):
            raise
        return _fail(
            f"bf16 crashed with {error!r:.200}. Please report it; BF16_DEBUG=1 shows where."
        )
    return 0
