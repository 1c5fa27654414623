from enum import StrEnum
from typing import Annotated, Any

import typer

from bf16cli.render.completions import SCRIPTS, CommandSpec, OptionSpec

EXAMPLES = """\
source <(bf16 completions bash)
bf16 completions zsh > ~/.zfunc/_bf16
bf16 completions fish > ~/.config/fish/completions/bf16.fish"""

_FILE_METAVARS = ("INPUT", "OUTPUT", "FILE", "GOT", "REFERENCE")


class Shell(StrEnum):
    BASH = "bash"
    ZSH = "zsh"
    FISH = "fish"


def _values(param: Any) -> tuple[str, ...]:
    from bf16cli.ops import catalogue

    if param.metavar in ("NAME", "[NAME]"):
        return tuple(catalogue.names())
    return tuple(param.metavar.split("|")) if "|" in (param.metavar or "") else ()


def _takes_files(param: Any) -> bool:
    return any(word in (param.metavar or "") for word in _FILE_METAVARS)


def describe_commands() -> list[CommandSpec]:
    """Reads the commands, their options and their operands from the application itself."""
    from bf16cli.cli.app import build

    group: Any = typer.main.get_command(build())
    specs = []
    for name, command in group.commands.items():
        arguments = [param for param in command.params if param.param_type_name == "argument"]
        options = [
            OptionSpec(flag, param.help, not param.is_flag, _values(param), _takes_files(param))
            for param in command.params
            if param not in arguments
            for flag in (*param.opts, *param.secondary_opts)
        ]
        options.append(OptionSpec("--help", "Show the help.", False, (), False))
        first = _values(arguments[0]) if arguments else ()
        summary = command.help.partition("\n")[0]
        specs.append(CommandSpec(name, summary, options, first, any(map(_takes_files, arguments))))
    return specs


def command(
    shell: Annotated[Shell, typer.Argument(metavar="bash|zsh|fish", help="The shell.")],
) -> None:
    """Print the completion script for a shell."""
    print(SCRIPTS[shell](describe_commands()), end="")
