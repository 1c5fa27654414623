"""A progress bar that appears once work has taken a second, however coarse its steps."""

import threading

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from bf16cli.text import printable

DELAY_SECONDS = 1.0


class DelayedBar:
    def __init__(self) -> None:
        columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
        self._bar = Progress(
            *columns, console=Console(stderr=True), transient=True, redirect_stdout=False
        )
        self._task = self._bar.add_task("working", total=None)
        self._closed = threading.Event()
        self._waiter = threading.Thread(target=self._show_later, daemon=True)
        self._waiter.start()

    def _show_later(self) -> None:
        if not self._closed.wait(DELAY_SECONDS):
            self._bar.start()

    def update(self, task: str, done: int, total: int | None) -> None:
        # What follows a finished task has no known length.
        is_finished = done == total
        description = "working" if is_finished else printable(task)[-30:]
        self._bar.update(self._task, description=description, completed=0 if is_finished else done)
        self._bar.tasks[0].total = None if is_finished else total

    def close(self) -> None:
        self._closed.set()
        self._waiter.join()
        self._bar.stop()
