"""Keeps our extra runs out of a script's output, apart from a progress bar."""

import sys
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, redirect_stdout
from typing import Any

from bf16cli.dispatch.private import without_modes
from bf16cli.random_state import random_state_kept
from bf16cli.reporter import Reporter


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
def unnoticed() -> Iterator[None]:
    """Hides our extra runs from the script: from its output, its modes and its random state."""
    stream: Any = _MutedStream(sys.stdout)
    try:
        with random_state_kept(), without_modes(), redirect_stdout(stream):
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
def progress_reporter() -> Iterator[Reporter]:
    """On a terminal it shows a bar, for as long as one call is being explained."""
    if sys.stderr.isatty():
        reporter = _BarReporter()
        with closing(reporter.bar):
            yield reporter
    else:
        yield Reporter()
