"""Starts the Python in which `trace` runs a script, and collects what it found."""

import os
import pickle
import re
import signal
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import bf16cli
from bf16cli.api.options.tracing import ScriptOptions
from bf16cli.api.report import Report
from bf16cli.api.settings import Settings, declared
from bf16cli.api.tracing import report_on
from bf16cli.api.workspace import working
from bf16cli.cli.script import COUNT_SUFFIX, Outcome
from bf16cli.errors import InputError
from bf16cli.host import Host
from bf16cli.records.trace import ScriptCall, TraceRecord
from bf16cli.text import counted

# The script's Python must load this copy of the package, and keep its own path as it was.
_START = (
    "import sys; sys.path.insert(0, sys.argv.pop(1)); from bf16cli.cli.script import main;"
    " del sys.path[0]; main()"
)
_STDERR = 2


def _wait_for(command: list[str]) -> int:
    with subprocess.Popen(command, stdout=_STDERR) as script:
        # Ctrl-C reaches the script too. It ends as it sees fit, and what was traced is shown.
        previous = signal.signal(signal.SIGINT, signal.SIG_IGN)
        try:
            return script.wait()
        finally:
            signal.signal(signal.SIGINT, previous)
            script.terminate()


def _run(words: list[str], number: int, settings: Settings) -> tuple[Outcome, int, int]:
    """The outcome of the trace, the script's exit status, and how many model calls it made."""
    dtype = settings["dtype"].name if "dtype" in settings else ""
    package_home = str(Path(bf16cli.__file__).parent.parent)
    with TemporaryDirectory(prefix="bf16-") as folder:
        path = Path(folder, "outcome")
        request = [os.fspath(path), str(number), dtype, settings.get("metric", "")]
        status = _wait_for([sys.executable, "-c", _START, package_home, *request, *words])
        # Our own file, in a folder that only this user can write to.
        outcome = pickle.loads(path.read_bytes()) if path.exists() else Outcome()
        tally = path.with_suffix(COUNT_SUFFIX)
        return outcome, status, tally.stat().st_size if tally.exists() else 0


def _own_options(arguments: list[str]) -> list[str]:
    """Those of the script's arguments that `trace` would have taken before the script."""
    flags = [f"--{name.replace('_', '-')}" for name in (*declared(ScriptOptions), "json")]
    given = {argument.partition("=")[0] for argument in arguments}
    return [flag for flag in flags if flag in given]


def _refuse_if_no_script(path: Path) -> None:
    if re.fullmatch(r"python[\d.]*", path.name):
        raise InputError(f"Leave out {path.name}: trace starts the script itself.")
    # Fails here, by name, for a file that is missing or cannot be read.
    with path.open("rb") as file:
        if path.is_file() and b"\0" in file.read(1024):
            raise InputError(
                f"{path} is not a Python script. trace needs one that builds the model and calls"
                " it. For the weights alone, use scan."
            )


def _record_of(words: list[str], settings: Settings, host: Host) -> TraceRecord:
    script, number = words[0], settings.get("call", 1)
    _refuse_if_no_script(Path(script))
    outcome, status, count = _run(words, number, settings)
    if flags := ", ".join(_own_options(words[1:])):
        host.note(f"{flags} went to {script}. Options for trace go before the script.")
    for note in outcome.notes:
        host.note(note)
    ending = f"status {status}" if status > 0 else f"signal {-status}"
    if outcome.record:
        if status:
            host.note(f"{script} ended with {ending} after the traced call.")
        if count > 1 and "call" not in settings:
            host.note(f"This is model call 1 of {count:,}. `call=2` traces the next.")
        return replace(outcome.record, call=ScriptCall(number, count))
    if outcome.refusal:
        raise InputError(*outcome.refusal)
    if status:
        raise InputError(f"{script} ended with {ending} before model call {number} was traced.")
    if count:
        calls = counted(count, "model call")
        raise InputError(f"{script} made {calls}, so there is none for `call={number}`.")
    raise InputError(f"{script} called no PyTorch model. It must call a torch.nn.Module: model(x).")


def trace_script(*words: str, **options: Any) -> Report:
    with working(options, ScriptOptions) as space:
        return report_on(partial(_record_of, list(words)), space)
