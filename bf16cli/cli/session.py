"""What a command that reads INPUTs works with: files, threads, notes and a progress bar."""

import sys
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

import numpy as np

from bf16cli.analysis.engine import Workers
from bf16cli.cli.options import ReadingOptions
from bf16cli.cli.spelling import as_flags
from bf16cli.files.inputs import Inputs
from bf16cli.files.request import ReadOptions
from bf16cli.formats.elements import Format
from bf16cli.host import Host
from bf16cli.tensors.pairing import squeeze_note
from bf16cli.tensors.tensor import Tensor
from bf16cli.text import printable

if TYPE_CHECKING:
    from bf16cli.render.progress import DelayedBar


class Session(Host, AbstractContextManager["Session"]):
    def __init__(self, reading: ReadingOptions, fmt: Format) -> None:
        options = ReadOptions(fmt, reading.header, reading.decimal_comma, host=self)
        self.inputs = Inputs(options)
        self.workers = Workers(reading.threads, self)
        self._notes: set[str] = set()
        self._bar: DelayedBar | None = None
        self._quiet_numpy = np.errstate(all="ignore")

    def note(self, message: str) -> None:
        if message not in self._notes:
            self._notes.add(message)
            print(f"Note: {printable(as_flags(message))}", file=sys.stderr)

    def tensors(self, operands: Mapping[str, str]) -> dict[str, Tensor]:
        tensors = {name: self.inputs.tensor(operand) for name, operand in operands.items()}
        if note := squeeze_note(tensors.values()):
            self.note(note)
        return tensors

    def progress(self, task: str, done: int, total: int | None) -> None:
        if self._bar:
            self._bar.update(task, done, total)

    def end_progress(self) -> None:
        if self._bar:
            self._bar.close()
            self._bar = None

    def __enter__(self) -> "Session":
        self._quiet_numpy.__enter__()
        if sys.stderr.isatty():
            from bf16cli.render.progress import DelayedBar

            self._bar = DelayedBar(may_show=lambda: True)
        return self

    def __exit__(self, *details: object) -> None:
        self._quiet_numpy.__exit__(None, None, None)
        self.end_progress()
