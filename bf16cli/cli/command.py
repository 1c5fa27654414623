"""Makes a Typer command of a function whose options are those of the API."""

import inspect
import re
from collections.abc import Callable, Iterator
from typing import Annotated, Any, get_args

import typer
from typer.core import TyperArgument, TyperCommand, TyperOption

from bf16cli.errors import InputError
from bf16cli.options.contractions import ContractionKeywords
from bf16cli.options.keywords import About, ReadingKeywords, ReportKeywords, RoundingKeywords
from bf16cli.options.parse import declared

AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]

# Operands that begin with a dash: a negative number or formula, or stdin with a name or a type.
_DASHED_OPERAND = re.compile(r"-($|[0-9.@:(]|inf|[qs]?nan|\N{INFINITY})", re.I)
_FORMULA_METAVAR = "EXPR"
# All that follows such an operand belongs to the script, options too.
SCRIPT_METAVAR = "SCRIPT [ARGS]..."
# A command's help lists the options that it shares with others after its own.
_SECTIONS = {
    "Matmul and attention": ContractionKeywords.__annotations__,
    "Quantising": ("skip", "activations", "keep"),
    "Report": ReportKeywords.__annotations__,
    "Rounding": RoundingKeywords.__annotations__,
    "Reading": ReadingKeywords.__annotations__,
}


def _parameter(name: str, kind: Any, about: About) -> inspect.Parameter:
    flag = name.replace("_", "-")
    if kind is bool:
        flags = f"--{flag}" + f"/--no-{flag}" * about.has_negation
        hint: Any = Annotated[bool | None, typer.Option(flags, help=about.help)]
    else:
        choices = [fmt.name for fmt in about.formats] or [
            c for c in get_args(kind) if type(c) is str
        ]
        metavar = about.metavar or "|".join(choices) or ("N" if kind is int else "X")
        completion = (lambda: choices) if choices else None
        option = typer.Option(
            f"--{flag}", metavar=metavar, help=about.help, autocompletion=completion
        )
        hint = Annotated[str | None, option]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=hint)


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """The command as Typer must see it: with a parameter for each of its `**options`."""

    def parameters() -> Iterator[inspect.Parameter]:
        for parameter in inspect.signature(command).parameters.values():
            if parameter.kind is not parameter.VAR_KEYWORD:
                yield parameter.replace(kind=parameter.KEYWORD_ONLY)
                continue
            (options,) = get_args(parameter.annotation)
            yield from (_parameter(name, *facts) for name, facts in declared(options).items())

    def flagged(**given: Any) -> None:
        command(**given)

    flat = list(parameters())
    flagged.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    flagged.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    flagged.__doc__ = command.__doc__
    return flagged


class OperandCommand(TyperCommand):
    @property
    def _operands(self) -> list[TyperArgument]:
        return [param for param in self.params if isinstance(param, TyperArgument)]

    def _operands_last(self, args: list[str]) -> list[str]:
        """Moves the operands behind `--`, so that -1e-3 is a number and --jsno still an error."""
        options = [param for param in self.params if isinstance(param, TyperOption)]
        valued = {name for option in options if not option.is_flag for name in option.opts}
        takes_formula = any(_FORMULA_METAVAR in (p.metavar or "") for p in self._operands)
        takes_script = any(p.metavar == SCRIPT_METAVAR for p in self._operands)
        flags, operands, words = list[str](), list[str](), iter(args)
        for word in words:
            is_formula = takes_formula and word != "-h" and not word.startswith("--")
            if word == "--":
                operands += words
            elif not word.startswith("-") or is_formula or _DASHED_OPERAND.match(word):
                operands += [word, *words] if takes_script else [word]
            elif word not in valued:
                flags.append(word)
            elif (value := next(words, None)) is None:
                raise InputError(f"{word} needs a value.")
            elif word in ("--allow", "--skip") and word in flags:
                flags[flags.index(word) + 1] += f",{value}"
            else:
                flags += [word, value]
        return [*flags, "--", *operands]

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if ctx.resilient_parsing:
            return super().parse_args(ctx, args)
        args = self._operands_last(args)
        given, extra, _ = self.make_parser(ctx).parse_args(list(args))
        if any(given.get(p.name) for p in self.get_params(ctx) if p not in self.params):
            print(ctx.get_help())
            ctx.exit()
        if extra or any(p.required and given.get(p.name) in (None, ()) for p in self.params):
            return super().parse_args(ctx, args)
        # The API checks the values, and loading Typer's checks would double a short run.
        ctx.params.update({p.name: given.get(p.name, p.default) for p in self.params})
        return []

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["[OPTIONS]", *(operand.metavar or "" for operand in self._operands)]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        """Typer's own version shows the operands' Python types."""
        operands = [(operand.metavar, operand.help) for operand in self._operands]
        sections: dict[str, list[Any]] = {title: [] for title in ("Options", *_SECTIONS)}
        for option in (p for p in self.get_params(ctx) if p not in self._operands):
            titles = (title for title, names in _SECTIONS.items() if option.name in names)
            sections[next(titles, "Options")].append(option.get_help_record(ctx))
        for title, rows in {"Operands": operands, **sections}.items():
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows, col_max=22)
