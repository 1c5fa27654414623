import os
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
from support import COMMAND, ROOT

SCRIPTS = {"bash": "bf16.bash", "zsh": "_bf16", "fish": "bf16.fish"}

BASH = """source "$1"; read -ra COMP_WORDS <<< "$2"; COMP_CWORD=$((${#COMP_WORDS[@]} - 1))
_bf16_completion bf16
# As `complete -o default` does.
((${#COMPREPLY[@]})) || COMPREPLY=($(compgen -f -- "${COMP_WORDS[-1]}"))
printf '%s\\n' "${COMPREPLY[@]}"
"""
# zsh completes only in an interactive shell, so this types into one and reads back the line.
ZSH = """zmodload zsh/zpty; zpty shell zsh -f
zpty -w shell "fpath=(${1:h} \\$fpath); autoload compinit; compinit -uD; bindkey -e
bf16() { print -r -- RAN \\$@ END }; print RE''ADY"
zpty -r shell line '*READY*'
zpty -w shell "$2"$'\\t'
zpty -r shell line '*RAN [a-z]*END*'
print -r -- ${${line##*RAN }%%END*}
"""


@pytest.mark.parametrize("shell", SCRIPTS)
def test_the_scripts_are_up_to_date(bf16, shell):
    hint = f"run: bf16 completions {shell} > completions/{SCRIPTS[shell]}"
    assert bf16("completions", shell).out == (ROOT / "completions" / SCRIPTS[shell]).read_text(), (
        hint
    )


def complete(shell, line):
    script = str(ROOT / "completions" / SCRIPTS[shell])
    command = {
        "bash": ["bash", "-c", BASH, "-", script, line],
        "zsh": ["zsh", "-fc", ZSH, "-", script, line],
        "fish": ["fish", "-N", "-c", "source $argv[1]; complete -C $argv[2]", script, line],
    }[shell]
    launcher = Path("bf16")
    launcher.write_text(f'#!/bin/sh\nexec {shlex.join(COMMAND)} "$@"\n')
    launcher.chmod(0o755)
    environment = {
        **os.environ,
        "PATH": f"{Path.cwd()}:{os.environ['PATH']}",
        "PYTHONPATH": str(ROOT),
    }
    output = subprocess.run(
        command, capture_output=True, text=True, check=True, timeout=60, env=environment
    ).stdout
    return (
        output.split()[-1:]
        if shell == "zsh"
        else [row.split("\t")[0] for row in output.splitlines()]
    )


@pytest.mark.parametrize("shell", SCRIPTS)
@pytest.mark.parametrize(
    ("line", "completion"),
    [
        ("bf16 enc", "encode"),
        ("bf16 op gelu_t", "gelu_tanh"),
        ("bf16 op --dtype f16 hardsw", "hardswish"),
        ("bf16 op bce --reduc", "--reduction"),
        ("bf16 encode --rounding trun", "truncate"),
        ("bf16 op bce pred", "preds.npy"),
        ("bf16 check gelu all --got pred", "preds.npy"),
        ("bf16 scan pred", "preds.npy"),
    ],
)
def test_in_the_real_shell(bf16, shell, line, completion):
    if not shutil.which(shell):
        pytest.skip(f"{shell} is not installed")
    Path("preds.npy").touch()
    assert [word.rstrip("=") for word in complete(shell, line)] == [completion]
