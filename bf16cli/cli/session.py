"""What a command that reads INPUTs works with: files, threads, notes and a progress bar."""

import sys
import threading
import time
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

import numpy as np

from bf16cli.analysis.engine import Workers
from bf16cli.analysis.pairing import squeeze_note
from bf16cli.cli.options import ReadingOptions
from bf16cli.files.inputs import Inputs
from bf16cli.files.tensor import ReadOptions, Tensor
from bf16cli.floats.formats import Format
from bf16cli.text import printable

if TYPE_CHECKING:
    from rich.progress import Progress

PROGRESS_AFTER_SECONDS = 1.0


class Session(AbstractContextManager["Session"]):
    def __init__(self, reading: ReadingOptions, fmt: Format) -> None:
        options = ReadOptions(fmt, reading.header, reading.decimal_comma, self.note, self.progress)
        self.inputs = Inputs(options)
        self.workers = Workers(reading.threads, self.progress)
        self._notes: set[str] = set()
        self._started = time.monotonic()
        self._bar: Progress | None = None
        self._lock = threading.Lock()
        self._quiet_numpy = np.errstate(all="ignore")

    def note(self, message: str) -> None:
        if message not in self._notes:
            self._notes.add(message)
            print(f"Note: {printable(message)}", file=sys.stderr)

    def tensors(self, operands: Mapping[str, str]) -> dict[str, Tensor]:
        tensors = {name: self.inputs.tensor(operand) for name, operand in operands.items()}
        if note := squeeze_note(tensors.values()):
            self.note(note)
        return tensors

    def progress(self, task: str, done: int, total: int | None) -> None:
        if time.monotonic() - self._started < PROGRESS_AFTER_SECONDS or not sys.stderr.isatty():
            return
        with self._lock:
            self._bar = self._bar or _start_bar()
            self._bar.update(
                self._bar.task_ids[0],
                description=printable(task)[-40:],
                completed=done,
                total=total,
            )

    def end_progress(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None

    def __enter__(self) -> "Session":
        self._quiet_numpy.__enter__()
        return self

    def __exit__(self, *details: object) -> None:
        self._quiet_numpy.__exit__(None, None, None)
        self.end_progress()


def _start_bar() -> "Progress":
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
    bar = Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
    bar.add_task("", total=None)
    bar.start()
    return bar
