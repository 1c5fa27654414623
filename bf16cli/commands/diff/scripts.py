"""`bf16 diff A B`, in the command's own process: it records each script in a Python of its own."""

import os
import re
import shlex
import sys
from contextlib import ExitStack
from typing import Any

from bf16cli.commands.diff.api import DiffReport, report_on
from bf16cli.commands.diff.options import DiffSettings
from bf16cli.commands.diff.record import Sides
from bf16cli.commands.diff.recorded import Recording, Request
from bf16cli.commands.trace.script.launch import refuse_if_no_script, run_script
from bf16cli.commands.trace.watching.quiet import progress_reporter
from bf16cli.errors import InputError
from bf16cli.reporter import Reporter
from bf16cli.session import open_session
from bf16cli.text import printable

# What is started in the script's process.
_RECORD = "bf16cli.commands.diff.recording.in_script:record_script"


def _words_of(command: str) -> list[str]:
    """A script's name may have spaces in it, and a command line may start with python."""
    try:
        words = [command] if os.path.exists(command) else shlex.split(command)
    except ValueError as error:
        raise InputError(f"{command}: {error}.") from None
    if len(words) > 1 and re.fullmatch(r"python[\d.]*", words[0]):
        del words[0]
    if not words or words[0].startswith("-"):
        raise InputError(
            "diff needs two Python files, each with its arguments, as 'port.py --fast'."
        )
    refuse_if_no_script(words[0], "diff")
    return words


class _Script:
    def __init__(self, command: str, reporter: Reporter) -> None:
        self._words, self._reporter, self._has_run = _words_of(command), reporter, False

    def record(self, request: Request) -> Recording:
        name, side = self._words[0], "A" if request.is_reference else "B"
        if self._has_run:
            self._reporter.note(
                f"The other script has rounded weights or inputs that {name} holds in f32. So"
                f" {name} runs once more, to be compared on the rounded ones."
            )
        self._has_run = True
        if sys.stderr.isatty():
            print(f"Running {side}: {printable(shlex.join(self._words))}", file=sys.stderr)
        finished = run_script(self._words, _RECORD, request)
        if finished.is_interrupted:
            raise KeyboardInterrupt
        if finished.early_end:
            raise InputError(
                f"In {side}, {finished.early_end}. diff needs two scripts that run to their end."
            )
        if isinstance(finished.outcome, InputError):
            raise InputError(f"In {side}, {name}: {finished.outcome.args[0]}")
        recording: Recording = finished.outcome or Recording()
        recording.missed += finished.missed
        if not recording.calls:
            raise InputError(
                f"In {side}, {name} called no model, or left through os._exit. diff needs a call"
                " of a torch.nn.Module, as in model(x). For plain functions, use"
                " bf16cli.diff(a, b, x).",
                *finished.missed,
            )
        return recording


class _LateBar(Reporter):
    """The scripts share the terminal, so its bar is first drawn when they have ended."""

    def __init__(self, stack: ExitStack) -> None:
        super().__init__()
        self._stack = stack
        self._bar: Reporter | None = None

    def progress(self, task: str, done: int, total: int | None) -> None:
        self._bar = self._bar or self._stack.enter_context(progress_reporter())
        self._bar.progress(task, done, total)


def diff_scripts(a: str, b: str, **options: Any) -> DiffReport:
    with open_session(DiffSettings.parse(options)) as session, ExitStack() as stack:
        scripts = _Script(a, session.reporter), _Script(b, session.reporter)
        return report_on(Sides(scripts[0].record, scripts[1].record), session, _LateBar(stack))
