"""How a command takes its words apart, and how it lays out its help."""

import inspect
import re
from collections.abc import Callable
from typing import Any, cast, get_args

from typer.core import TyperArgument, TyperCommand, TyperOption

from bf16cli.errors import InputError

_NEEDS_NO_CONVERSION = (str, str | None, list[str], list[str] | None, bool, bool | None)
# Operands that begin with a dash: a negative number, or stdin with a name or a type.
_DASHED_OPERAND = re.compile(r"-($|[0-9.@:]|inf|[qs]?nan|\N{INFINITY})", re.I)


def _converting_only_if_needed(param: Any, hint: object) -> Callable[[Any, Any], Any]:
    """Typer converts each value through pydantic, whose import is a third of a short run."""
    convert = param.process_value

    def process_value(ctx: Any, value: Any) -> Any:
        if param.required and not value:
            return convert(ctx, value)
        if value is param.default or hint in _NEEDS_NO_CONVERSION:
            return list(value) if isinstance(value, tuple) else value
        return convert(ctx, value)

    return process_value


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
        if set(flags) & set(ctx.help_option_names):
            print(ctx.get_help())
            ctx.exit()
        declared = inspect.signature(cast(Any, self.callback)).parameters
        for param in self.get_params(ctx):
            # Only --help is not declared. The others are Annotated[type, Option(...)].
            hint = get_args(declared[param.name].annotation)[0] if param.name in declared else bool
            converting = _converting_only_if_needed(param, hint)
            param.process_value = converting  # type: ignore[method-assign, assignment]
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
