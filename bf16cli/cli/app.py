"""Builds the Typer application, and turns every way of ending into an exit code."""

import os
import re
import sys
from collections.abc import Iterable, Sequence
from importlib import import_module
from typing import Annotated, Any

import typer
from typer.core import TyperArgument, TyperCommand, TyperOption

from bf16cli import __version__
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

_EXAMPLES = """\
bf16 encode 3.14
bf16 op bce preds.npy targets.npy
bf16 eval 'log(1 + x)' x=0.001
bf16 check gelu in.npy --got out.npy
bf16 scan model.safetensors --dtype f16"""
# Operands that begin with a dash: a negative number, or stdin with a name or a type.
_DASHED_OPERAND = re.compile(r"-($|[0-9.@:]|inf|[qs]?nan|\N{INFINITY})", re.I)


class OperandCommand(TyperCommand):
    """Moves the operands behind `--`, so that -1e-3 is a number and --jsno is still an error."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = [param for param in self.params if isinstance(param, TyperOption)]
        valued = {name for option in options if not option.is_flag for name in option.opts}
        flags: list[str] = []
        operands: list[str] = []
        words = iter(args)
        for word in words:
            is_formula = self.name == "eval" and word != "-h" and not word.startswith("--")
            if word == "--":
                operands += words
            elif not word.startswith("-") or is_formula or _DASHED_OPERAND.match(word):
                operands.append(word)
            elif word not in valued:
                flags.append(word)
            elif (value := next(words, None)) is None:
                raise InputError(f"{word} needs a value.")
            else:
                flags += [word, value]
        return super().parse_args(ctx, [*flags, "--", *operands])

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["[OPTIONS]", *(metavar for metavar, _ in self._operand_help())]

    def _operand_help(self) -> list[tuple[str, str]]:
        return [
            (p.metavar or "", p.help or "") for p in self.params if isinstance(p, TyperArgument)
        ]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        """Typer's own version shows the operands' Python types."""
        options = [
            p.get_help_record(ctx) for p in self.get_params(ctx) if isinstance(p, TyperOption)
        ]
        for title, rows in (("Operands", self._operand_help()), ("Options", options)):
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows, col_max=22)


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
        context_settings={"help_option_names": ["-h", "--help"]},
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
        app.command(name, cls=OperandCommand, epilog=_epilog(module.EXAMPLES))(module.command)
    return app


def _fail(*lines: str) -> int:
    print("Error: " + "\n  ".join(map(printable, lines)), file=sys.stderr)
    return BAD_INPUT


def run(args: Sequence[str]) -> int:
    # Only the command that runs is loaded, which keeps start-up short.
    names = args[:1] if args and args[0] in COMMANDS else COMMANDS
    try:
        try:
            typer.main.get_command(build(names)).main(list(args) or ["--help"], "bf16")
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
        return _fail(f"bf16 crashed with {error!r}. Please report it; BF16_DEBUG=1 shows where.")
    return 0
