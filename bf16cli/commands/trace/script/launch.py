"""Starts the Python in which a script is run, and collects what its listener found."""

import ast
import re
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import bf16cli
from bf16cli.commands.trace.script.channel import Channel
from bf16cli.commands.trace.script.process import INTERRUPTED
from bf16cli.errors import InputError

# The script's Python must load this copy of the package, and keep its own path as it was.
_START = (
    "import sys; sys.path.insert(0, sys.argv.pop(1));"
    " from bf16cli.commands.trace.script.process import main; del sys.path[0]; main()"
)
_STDERR = 2
# Only this many bytes of a file are read to tell whether it is a script: some 25,000 lines.
_LONGEST_SCRIPT = 1 << 20
# For each command, what to do with a file that is no script, and its call in Python.
_ADVICE = {
    "trace": ("For a model's weights alone, use scan.", "trace(model, x)"),
    "diff": ("For two dumps of tensors, use compare with --baseline.", "diff(a, b, x)"),
}


class Finished(NamedTuple):
    # What the listener wrote last under "outcome", or None.
    outcome: Any
    # The ways in which the script ran a model unseen.
    missed: list[str]
    # How the script ended, unless that was with status 0.
    early_end: str | None
    is_interrupted: bool


def _wait_for(command: list[str]) -> int:
    with subprocess.Popen(command, stdout=_STDERR) as script:
        # Ctrl-C reaches the script too. It ends as it sees fit, and what was traced is shown.
        previous = signal.signal(signal.SIGINT, signal.SIG_IGN)
        try:
            return script.wait()
        finally:
            signal.signal(signal.SIGINT, previous)
            script.terminate()


def run_script(words: Sequence[str], listener: str, request: Any) -> Finished:
    """Runs a script with its arguments. `listener` is a function's name, as "module:function".

    Once the script has imported PyTorch, that is called with a `Channel` that has the "request".
    It returns a context manager, which lasts until the script ends.
    """
    refuse_if_no_script(words[0], "trace")
    package_home = str(Path(bf16cli.__file__).parent.parent)
    with TemporaryDirectory(prefix="bf16-") as folder:
        channel = Channel(folder)
        channel.write("request", request)
        status = _wait_for([sys.executable, "-c", _START, package_home, listener, folder, *words])
        how = f"status {status}" if status > 0 else f"signal {-status}"
        early_end = f"{words[0]} ended with {how}" if status else None
        return Finished(
            channel.read("outcome"),
            channel.missed(),
            early_end,
            status in (INTERRUPTED, -signal.SIGINT),
        )


def _is_script(path: Path) -> bool:
    """Any text file named .py is one, so that Python itself shows its syntax errors."""
    with path.open("rb") as file:
        if not path.is_file():
            return True
        source = file.read(_LONGEST_SCRIPT)
    if b"\0" in source or path.suffix == ".py":
        return b"\0" not in source
    # JSON and much YAML are valid Python, but a script cannot reach a model without an import.
    try:
        nodes = ast.walk(ast.parse(source))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
    return any(isinstance(node, ast.Import | ast.ImportFrom) for node in nodes)


def refuse_if_no_script(word: str, command: str) -> None:
    path = Path(word)
    if re.fullmatch(r"python[\d.]*", path.name):
        raise InputError(f"Leave out {path.name}: {command} starts the script itself.")
    # Fails here, by name, for a file that is missing or cannot be read.
    if not _is_script(path):
        advice, call = _ADVICE[command]
        if path.suffix == ".ipynb":
            advice = f"In a notebook, call bf16cli.{call}."
        raise InputError(
            f"{path} is not a Python script. {command} needs one that builds a PyTorch model and"
            f" calls it. {advice}"
        )
