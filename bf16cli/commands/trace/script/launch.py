"""Starts the Python in which `trace` runs a script, and collects what it found."""

import ast
import json
import math
import os
import pickle
import re
import signal
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import bf16cli
from bf16cli.commands.trace.api import report_on
from bf16cli.commands.trace.options import ScriptKeywords, ScriptSettings
from bf16cli.commands.trace.record import TraceRecord
from bf16cli.commands.trace.script.protocol import (
    COUNT_SUFFIX,
    MISSED_SUFFIX,
    ScriptOutcome,
    ScriptRequest,
)
from bf16cli.errors import InputError
from bf16cli.options.parse import declared
from bf16cli.report.base import Report
from bf16cli.report.ids import Id
from bf16cli.report.records import Finding
from bf16cli.reporter import Reporter
from bf16cli.session import open_session
from bf16cli.text import counted, listed

# The script's Python must load this copy of the package, and keep its own path as it was.
_START = (
    "import sys; sys.path.insert(0, sys.argv.pop(1));"
    " from bf16cli.commands.trace.script.process import main; del sys.path[0]; main()"
)
_STDERR = 2
# Only this many bytes of a file are read to tell whether it is a script: some 25,000 lines.
_LONGEST_SCRIPT = 1 << 20
# A finding lists this many numbers of calls, which fit on its first line.
_LISTED_CALLS = 5


def _wait_for(command: list[str]) -> int:
    with subprocess.Popen(command, stdout=_STDERR) as script:
        # Ctrl-C reaches the script too. It ends as it sees fit, and what was traced is shown.
        previous = signal.signal(signal.SIGINT, signal.SIG_IGN)
        try:
            return script.wait()
        finally:
            signal.signal(signal.SIGINT, previous)
            script.terminate()


def _run(words: list[str], settings: ScriptSettings) -> tuple[ScriptOutcome, int, int]:
    """The outcome of the trace, the script's exit status, and how many model calls it made."""
    dtype = settings.dtype.name if settings.dtype else None
    limits = settings.max_error.given if settings.max_error else math.inf
    package_home = str(Path(bf16cli.__file__).parent.parent)
    with TemporaryDirectory(prefix="bf16-") as folder:
        path = Path(folder, "outcome")
        request = ScriptRequest(os.fspath(path), settings.call, dtype, settings.metric, limits)
        start = [sys.executable, "-c", _START, package_home, json.dumps(vars(request))]
        status = _wait_for([*start, *words])
        # Our own file, in a folder that only this user can write to.
        outcome = pickle.loads(path.read_bytes()) if path.exists() else ScriptOutcome(None, {})
        if (missed := path.with_suffix(MISSED_SUFFIX)).exists():
            lines = missed.read_text(encoding="utf-8").splitlines()
            outcome = replace(outcome, missed=list(dict.fromkeys(lines)))
        counter = path.with_suffix(COUNT_SUFFIX)
        return outcome, status, counter.stat().st_size if counter.exists() else 0


def _own_options(arguments: list[str]) -> list[str]:
    """Those of the script's arguments that `trace` would have taken before the script."""
    flags = [f"--{name.replace('_', '-')}" for name in (*declared(ScriptKeywords), "json")]
    given = {argument.partition("=")[0] for argument in arguments}
    return [flag for flag in flags if flag in given]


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


def _refuse_if_no_script(path: Path) -> None:
    if re.fullmatch(r"python[\d.]*", path.name):
        raise InputError(f"Leave out {path.name}: trace starts the script itself.")
    # Fails here, by name, for a file that is missing or cannot be read.
    if not _is_script(path):
        advice = "For a model's weights alone, use scan."
        if path.suffix == ".ipynb":
            advice = "In a notebook, call bf16cli.trace(model, x)."
        raise InputError(
            f"{path} is not a Python script. trace needs one that builds a PyTorch model and calls"
            f" it. {advice}"
        )


def _ending(script: str, status: int) -> str:
    return f"{script} ended with " + (f"status {status}" if status > 0 else f"signal {-status}")


def not_examined(outcome: ScriptOutcome, left_out: int, early_end: str | None) -> Iterator[Finding]:
    """`left_out` counts the calls that were seen and not examined."""
    for lines, numbers in outcome.refusals.items():
        left_out -= len(numbers)
        which = listed([f"{number:,}" for number in numbers], _LISTED_CALLS)
        lead = f"Call {which} was" if len(numbers) == 1 else f"Calls {which} were"
        yield Finding(Id.NOT_EXAMINED, len(numbers), f"{lead} not examined. {' '.join(lines)}")
    if left_out:
        yield Finding(
            Id.NOT_EXAMINED, left_out, f"Not examined: {counted(left_out, 'other call')}."
        )
    for message in outcome.missed:
        yield Finding(Id.NOT_EXAMINED, 1, message)
    if early_end:
        yield Finding(Id.NOT_EXAMINED, 1, f"{early_end}, so it may not have made all of its calls.")


def _refusal(
    script: str, outcome: ScriptOutcome, status: int, count: int, picked: int | None
) -> InputError:
    """The error that says why no call was measured."""
    if outcome.refusals:
        return InputError(*next(iter(outcome.refusals)))
    if status:
        return InputError(f"{_ending(script, status)} before model call {picked or 1} was traced.")
    if picked and 0 < count < picked:
        calls = counted(count, "model call")
        return InputError(f"{script} made {calls}, so there is none for `call={picked}`.")
    if count:
        return InputError(
            "The model returns no floating-point tensor: there is nothing to measure."
        )
    if outcome.missed:
        return InputError(outcome.missed[0])
    return InputError(
        f"{script} called no PyTorch model. It must call a torch.nn.Module: model(x)."
    )


def _record_of(words: list[str], settings: ScriptSettings, reporter: Reporter) -> TraceRecord:
    script, picked = words[0], settings.call
    _refuse_if_no_script(Path(script))
    outcome, status, count = _run(words, settings)
    if flags := ", ".join(_own_options(words[1:])):
        reporter.note(f"{flags} went to {script}. Options for trace go before the script.")
    record = outcome.record
    if record is None or record.call is None:
        raise _refusal(script, outcome, status, count, picked)
    call, calls = replace(record.call, of=count), replace(record.calls, count=count)
    record = replace(record, call=call, calls=calls, is_picked=picked is not None)
    early_end = _ending(script, status) if status else None
    if record.is_picked:
        for message in outcome.missed:
            reporter.note(message)
        if early_end:
            reporter.note(f"{early_end} after the traced call.")
        return record
    left_out = not_examined(outcome, count - calls.examined, early_end)
    return replace(record, findings=[*record.findings, *left_out])


def trace_script(*words: str, **options: Any) -> Report:
    with open_session(ScriptSettings.parse(options)) as session:
        return report_on(partial(_record_of, list(words)), session)
