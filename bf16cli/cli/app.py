"""Builds the Typer application, and turns every way of ending into an exit code."""

import inspect
import os
import shutil
import sys
import textwrap
from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, Any

import typer

from bf16cli import __version__
from bf16cli.cli import casting, completions, computing, judging, scalars, tracing
from bf16cli.cli.command import OperandCommand, with_flags
from bf16cli.cli.spelling import as_flags
from bf16cli.errors import InputError
from bf16cli.text import printable

COMMANDS: dict[str, Callable[..., None]] = {
    "encode": scalars.encode,
    "decode": scalars.decode,
    "round": scalars.explain_rounding,
    "limits": scalars.limits,
    "ops": computing.ops,
    "op": computing.op,
    "eval": computing.evaluate,
    "check": judging.check,
    "compare": judging.compare,
    "scan": casting.scan,
    "convert": casting.convert,
    "trace": tracing.trace,
    "completions": completions.completions,
}
BAD_INPUT = 2
_SETTINGS = {"help_option_names": ["-h", "--help"]}


def _help(function: Callable[..., None]) -> dict[str, Any]:
    text, heading, examples = inspect.cleandoc(function.__doc__ or "").partition("Examples:")
    # A backspace tells the help formatter to leave the paragraph's lines as they are.
    return {"help": text.strip(), "epilog": f"\b\n{heading}{examples}"}


def _print_version(asked: bool) -> None:
    if asked:
        print(f"bf16 {__version__}")
        raise typer.Exit


def _bf16(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Inspect bfloat16 numerics: how wrong a number is, why, and what to do.

    Exit status: 0 done or within tolerance, 1 a gate failed, 2 bad usage or input.

    Examples:
      bf16 encode 3.14
      bf16 op bce preds.npy targets.npy
      bf16 eval 'log(1 + x)' x=0.001
      bf16 check gelu in.npy --got out.npy
      bf16 scan model.safetensors --dtype f16
      bf16 trace infer.py
    """


def build(names: Iterable[str] = COMMANDS) -> Any:
    app = typer.Typer(
        add_completion=completions.VARIABLE in os.environ,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings=_SETTINGS,
    )
    app.callback(**_help(_bf16))(_bf16)
    for name in names:
        register = app.command(
            name, cls=OperandCommand, context_settings=_SETTINGS, **_help(COMMANDS[name])
        )
        register(with_flags(COMMANDS[name]))
    return typer.main.get_command(app)


def _fail(message: str, *lines: str) -> int:
    text = "Error: " + printable(as_flags(message))
    if sys.stderr.isatty():
        # A terminal would break in the middle of a word, or of a flag to be copied.
        width = shutil.get_terminal_size().columns
        text = textwrap.fill(text, width, break_long_words=False, break_on_hyphens=False)
    print("\n  ".join([text, *map(printable, lines)]), file=sys.stderr)
    return BAD_INPUT


def _dispatch(args: list[str]) -> None:
    if args and args[0] in COMMANDS:
        # Only the command that runs is built, which keeps start-up short.
        name, *words = args
        build([name]).commands[name].main(words, f"bf16 {name}")
    else:
        build().main(args or ["--help"], "bf16")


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
