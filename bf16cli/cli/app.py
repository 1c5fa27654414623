"""Builds the Typer application, and turns every way of ending into an exit code."""

import inspect
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from importlib import import_module
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from bf16cli import __version__
from bf16cli.cli import completions
from bf16cli.cli.command import OperandCommand, with_flags
from bf16cli.cli.flags import for_stderr
from bf16cli.errors import InputError
from bf16cli.text import printable

Command = Callable[..., None]

# As the help lists them: by the user's question. Each is a function of a module in this package,
# which is imported only when that command is built.
_GROUPS: dict[str, dict[str, str]] = {
    "What becomes of a number?": {
        "encode": "scalar:encode",
        "decode": "scalar:decode",
        "round": "scalar:explain_rounding",
        "limits": "scalar:limits",
    },
    "Why is my loss or my model off?": {
        "op": "op:op",
        "eval": "op:evaluate",
        "trace": "trace:trace",
        "diff": "diff:diff",
    },
    "Is my kernel right?": {
        "check": "check_and_compare:check",
        "compare": "check_and_compare:compare",
    },
    "Which format can I ship in?": {
        "scan": "scan_and_convert:scan",
        "convert": "scan_and_convert:convert",
    },
    "What else is there?": {"ops": "op:ops", "completions": "completions:completions"},
}
COMMANDS = {name: command for group in _GROUPS.values() for name, command in group.items()}
BAD_INPUT = 2
_SETTINGS = {"help_option_names": ["-h", "--help"]}


class _GroupedCommands(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, COMMANDS))
        for question, group in _GROUPS.items():
            formatter.write_paragraph()
            formatter.write_text(question)
            with formatter.indentation():
                formatter.write_dl([(name.ljust(width), _summary(name)) for name in group])


def _function(name: str) -> Command:
    module, _, attribute = COMMANDS[name].partition(":")
    function: Command = getattr(import_module(f"{__package__}.{module}"), attribute)
    return function


def _summary(name: str) -> str:
    return (_function(name).__doc__ or "").partition("\n")[0]


def _help(function: Command) -> dict[str, Any]:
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

    To test any PyTorch kernel and its gradients, call bf16cli.testing.assert_matches in Python.

    Exit status: 0 done or within tolerance, 1 a check failed, 2 bad usage or input.

    Examples:
      bf16 encode 3.14
      bf16 op bce preds.npy targets.npy
      bf16 eval 'log(1 + x)' x=0.001
      bf16 check gelu in.npy --got out.npy
      bf16 scan model.safetensors --dtype f16
      bf16 trace train.py
      bf16 diff reference.py port.py
      bf16 trace --dtype fp8_row,nvfp4 infer.py
    """


def build(names: Iterable[str] = COMMANDS) -> Any:
    app = typer.Typer(
        cls=_GroupedCommands,
        add_completion=completions.VARIABLE in os.environ,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings=_SETTINGS,
    )
    app.callback(**_help(_bf16))(_bf16)
    for name in names:
        register = app.command(
            name, cls=OperandCommand, context_settings=_SETTINGS, **_help(_function(name))
        )
        register(with_flags(_function(name)))
    return typer.main.get_command(app)


def _fail(message: str, *lines: str) -> int:
    text = for_stderr(f"Error: {message}")
    # Where stderr fails too, the status is all that can be told.
    with suppress(OSError):
        print("\n  ".join([text, *map(printable, lines)]), file=sys.stderr)
    return BAD_INPUT


def _dispatch(args: list[str]) -> None:
    # Only the commands that may run are built, which keeps start-up short.
    if args and args[0] in COMMANDS:
        name, *words = args
        build([name]).commands[name].main(words, f"bf16 {name}")
    elif args in ([], ["-h"], ["--help"], ["--version"]) and completions.VARIABLE not in os.environ:
        build([]).main(args or ["--help"], "bf16")
    else:
        build().main(args or ["--help"], "bf16")


def run(args: Sequence[str]) -> int:
    if not sys.stdout:
        return _fail("stdout is closed. To discard the output, send it to /dev/null.")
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
