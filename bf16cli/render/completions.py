"""Completion scripts for bash, zsh and fish."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class OptionSpec:
    flag: str
    help: str
    takes_value: bool
    values: tuple[str, ...]
    takes_files: bool


@dataclass(frozen=True)
class CommandSpec:
    name: str
    help: str
    options: list[OptionSpec]
    # The words that its first operand may be.
    first: tuple[str, ...]
    takes_files: bool


def _banner(shell: str) -> str:
    return f"# Made by `bf16 completions {shell}`. Do not edit.\n"


def _bash(commands: Sequence[CommandSpec]) -> str:
    cases = []
    for command in commands:
        valued = [option for option in command.options if option.takes_value]
        choices = "".join(
            f"        {o.flag}) values='{' '.join(o.values)}' ;;\n" for o in valued if o.values
        )
        cases.append(
            f"    {command.name})\n"
            f"      flags='{' '.join(o.flag for o in command.options)}'\n"
            f"      valued='{' '.join(o.flag for o in valued)}'\n"
            f"      file_flags='{' '.join(o.flag for o in valued if o.takes_files)}'\n"
            f"      first='{' '.join(command.first)}' files={int(command.takes_files)}\n"
            + (f"      case $previous in\n{choices}      esac\n" if choices else "")
            + "      ;;\n"
        )
    return f"""{_banner("bash")}_bf16() {{
  local current=${{COMP_WORDS[COMP_CWORD]}} previous=${{COMP_WORDS[COMP_CWORD-1]}}
  local flags='' valued='' file_flags='' first='' files=0 values='' operands=0 i
  # Bash makes a word of the = in --dtype=f16.
  if [[ $current == = ]]; then
    current=''
  elif [[ $previous == = ]]; then
    previous=${{COMP_WORDS[COMP_CWORD-2]}}
  fi
  case ${{COMP_WORDS[1]}} in
{"".join(cases)}  esac
  for ((i = 2; i < COMP_CWORD; i++)); do
    [[ ${{COMP_WORDS[i]}} =~ ^(--|=$) || ${{COMP_WORDS[i-1]}} == = ]] && continue
    [[ " $valued " == *" ${{COMP_WORDS[i-1]}} "* ]] || operands=1
  done
  if ((COMP_CWORD == 1)); then
    values='{" ".join(command.name for command in commands)} --help --version' files=0
  elif [[ " $valued " == *" $previous "* ]]; then
    files=0
    [[ " $file_flags " == *" $previous "* ]] && files=1
  elif [[ $current == -* ]]; then
    values=$flags files=0
  elif [[ -n $first ]] && ((!operands)); then
    values=$first files=0
  fi
  COMPREPLY=($(compgen -W "$values" -- "$current"))
  if ((files)); then
    compopt -o filenames 2>/dev/null
    while IFS= read -r i; do COMPREPLY+=("$i"); done < <(compgen -f -- "$current")
  fi
}}
complete -F _bf16 bf16
"""


def _zsh(commands: Sequence[CommandSpec]) -> str:
    def escaped(text: str) -> str:
        return text.replace("'", "'\\''").replace(":", "\\:").replace("]", "\\]")

    def spec(option: OptionSpec) -> str:
        if not option.takes_value:
            return f"'{option.flag}[{escaped(option.help)}]'"
        action = (
            "_files"
            if option.takes_files
            else f"({' '.join(option.values)})"
            if option.values
            else " "
        )
        return f"'{option.flag}=[{escaped(option.help)}]:value:{action}'"

    cases = []
    for command in commands:
        specs = [spec(option) for option in command.options]
        specs += [f"'1:name:({' '.join(command.first)})'"] * bool(command.first)
        specs.append("'*:input:_files'" if command.takes_files else "'*:value: '")
        cases.append(
            f"  {command.name})\n    _arguments \\\n      "
            + " \\\n      ".join(specs)
            + "\n    ;;\n"
        )
    names = "".join(f"    '{command.name}:{escaped(command.help)}'\n" for command in commands)
    return f"""#compdef bf16
{_banner("zsh")}if ((CURRENT == 2)); then
  local -a subcommands=(
{names}    '--help:Show the help.'
    '--version:Show the version.'
  )
  _describe command subcommands
  return
fi
shift words
((CURRENT--))
case $words[1] in
{"".join(cases)}esac
"""


def _fish(commands: Sequence[CommandSpec]) -> str:
    def described(text: str) -> str:
        return "-d '" + text.replace("'", "\\'") + "'"

    lines = ["complete -c bf16 -n __fish_use_subcommand -l version -d 'Show the version.'"]
    for command in commands:
        within = f"complete -c bf16 -n '__bf16_in {command.name}'"
        lines.append(
            f"complete -c bf16 -n __fish_use_subcommand -a {command.name} {described(command.help)}"
        )
        valued = " ".join(option.flag for option in command.options if option.takes_value)
        is_first = f"__bf16_in {command.name}; and __bf16_first {valued}".rstrip()
        if command.first:
            lines.append(f"complete -c bf16 -n '{is_first}' -a '{' '.join(command.first)}'")
        if command.takes_files:
            later = is_first.replace("; and", "; and not")
            lines.append(f"complete -c bf16 -n '{later}' -F" if command.first else f"{within} -F")
        for option in command.options:
            value = "-rF " if option.takes_files else "-x " * option.takes_value
            value += f"-a '{' '.join(option.values)}' " * bool(option.values)
            lines.append(f"{within} -l {option.flag[2:]} {value}{described(option.help)}")
    entries = "\n".join(lines)
    return f"""{_banner("fish")}function __bf16_in
    set -l words (commandline -opc)
    test "$words[2]" = $argv[1]
end

# Whether no operand has been typed yet. The arguments are the options that take a value.
function __bf16_first
    set -l words (commandline -opc)
    set -l previous
    for word in $words[3..]
        string match -q -- '--*' $word; or contains -- "$previous" $argv; or return 1
        set previous $word
    end
    return 0
end

complete -c bf16 -f
{entries}
"""


SCRIPTS: dict[str, Callable[[Sequence[CommandSpec]], str]] = {
    "bash": _bash,
    "zsh": _zsh,
    "fish": _fish,
}
