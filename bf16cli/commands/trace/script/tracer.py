"""What `trace` does at each model call of a script. It is loaded after the script loads PyTorch."""

import os
import pickle
import sys
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, redirect_stdout, suppress
from typing import Any

from bf16cli.commands.trace.script.protocol import (
    COUNT_SUFFIX,
    MISSED_SUFFIX,
    ScriptOutcome,
    ScriptRequest,
)
from bf16cli.commands.trace.script.survey import Survey, may_return_floats
from bf16cli.errors import InputError
from bf16cli.options.parse import ErrorLimits
from bf16cli.random_state import random_state_kept
from bf16cli.reporter import Reporter

# How many reasons for not examining a call fit on the screen.
_MAX_REASONS = 3


class _MutedStream:
    """Drops what one thread writes, and lets the script's other threads go on printing."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self.thread: int | None = threading.get_ident()

    def write(self, text: str) -> int:
        return len(text) if threading.get_ident() == self.thread else int(self._stream.write(text))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def _prints_dropped() -> Iterator[None]:
    """Mutes our extra runs, so that a model's prints appear only in the script's own call."""
    stream: Any = _MutedStream(sys.stdout)
    try:
        with redirect_stdout(stream):
            yield
    finally:
        # A logging handler that the model made meanwhile still holds it.
        stream.thread = None


class _BarReporter(Reporter):
    def __init__(self) -> None:
        from bf16cli.report.progress import DelayedBar

        super().__init__()
        self.bar = DelayedBar()

    def progress(self, task: str, done: int, total: int | None) -> None:
        self.bar.update(task, done, total)


@contextmanager
def _progress_reporter() -> Iterator[Reporter]:
    """On a terminal it shows a bar, for as long as one call is being explained."""
    if sys.stderr.isatty():
        reporter = _BarReporter()
        with closing(reporter.bar):
            yield reporter
    else:
        yield Reporter()


class ScriptTracer:
    """Examines the calls that are asked for, and saves the outcome after each."""

    def __init__(self, request: ScriptRequest) -> None:
        self._request, self._count = request, 0
        self._refusals: dict[tuple[str, ...], list[int]] = {}
        self._missed: list[str] = []
        limits = ErrorLimits(request.max_error)
        self._survey = Survey(request.dtype, request.metric, limits.allows, _progress_reporter)

    @property
    def _is_wanted(self) -> bool:
        return self._request.call in (None, self._count)

    def is_call(self, model: Any, args: Any, kwargs: Any, method: Any) -> bool:
        """This runs for unwanted calls too, so that `call=` does not change the calls' numbers."""
        with suppress(Exception), random_state_kept(), _prints_dropped():
            return may_return_floats(model, args, kwargs, method)
        # Examining it will say what is wrong.
        return True

    def before(self, model: Any, args: Any, kwargs: Any, method: Any) -> None:
        self._count += 1
        self._append(COUNT_SUFFIX, ".")
        if not self._is_wanted:
            return
        try:
            with random_state_kept(), _prints_dropped():
                self._survey.examine(self._count, model, args, kwargs, method)
        except InputError as error:
            self._note_refusal(error.args)
        except Exception as error:
            # If the fault is the model's, the script's own call is about to show it.
            if os.environ.get("BF16_DEBUG"):
                sys.excepthook(type(error), error, error.__traceback__)
            cause = f"{type(error).__name__}: {error}".partition("\n")[0]
            self._note_refusal(("The call could not be traced.", cause))
        self._save()

    def after(self, model: Any, output: Any) -> None:
        if self._is_wanted and self._survey.check_output(self._count, model, output):
            self._save()

    def missed(self, message: str) -> None:
        if message not in self._missed:
            self._missed.append(message)
            self._append(MISSED_SUFFIX, message + "\n")

    def _append(self, suffix: str, text: str) -> None:
        # The folder is gone if the script has outlived the command.
        with suppress(OSError), open(self._request.path + suffix, "ab") as file:
            file.write(text.encode())

    def _note_refusal(self, lines: tuple[str, ...]) -> None:
        if lines in self._refusals or len(self._refusals) < _MAX_REASONS:
            self._refusals.setdefault(lines, []).append(self._count)

    def _save(self) -> None:
        """Replaces the file in one step, since the script may be killed at any moment."""
        outcome = ScriptOutcome(self._survey.record(self._count), self._refusals)
        path = self._request.path
        with suppress(OSError):
            with open(path + ".new", "wb") as file:
                pickle.dump(outcome, file)
            os.replace(path + ".new", path)
