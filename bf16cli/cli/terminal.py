"""The command's side of a call: notes and a progress bar on stderr, and the report on stdout."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Any

import typer

from bf16cli.cli.flags import as_flags, for_stderr
from bf16cli.report.base import Report
from bf16cli.report.json import to_json
from bf16cli.reporter import Item, Reporter, Result

if TYPE_CHECKING:
    from bf16cli.report.progress import DelayedBar

# The exit status when a report does not pass.
NOT_PASSED = 1


class Terminal(Reporter):
    def __init__(self, has_bar: bool) -> None:
        super().__init__()
        self._bar: DelayedBar | None = None
        if has_bar:
            from bf16cli.report import progress

            self._bar = progress.DelayedBar()

    def note(self, message: str) -> None:
        if message not in self.notes:
            print(for_stderr(f"Note: {message}"), file=sys.stderr)
        super().note(message)

    def progress(self, task: str, done: int, total: int | None) -> None:
        if self._bar:
            self._bar.update(task, done, total)

    def in_parallel(
        self, work: Callable[[Item], Result], items: Sequence[Item], count: int, may_fork: bool
    ) -> Iterator[Result]:
        if not may_fork or sys.platform != "linux":
            return super().in_parallel(work, items, count, may_fork)
        from bf16cli.cli.forking import in_processes

        return in_processes(work, items, count)

    def close(self) -> None:
        if self._bar:
            self._bar.close()


def _with_flags(value: Any) -> Any:
    if isinstance(value, dict):
        return {k: as_flags(v) if k == "message" else _with_flags(v) for k, v in value.items()}
    return list(map(_with_flags, value)) if isinstance(value, list) else value


def show(report: Report, as_json: bool, file: Any = None) -> None:
    if as_json:
        print(to_json(_with_flags(report.to_dict())), file=file)
        return
    from bf16cli.report.screen import Screen

    screen = Screen.on(file or sys.stdout, as_flags)
    report.draw(screen)
    screen.show()


def _is_stdio(word: object) -> bool:
    return isinstance(word, str) and word.partition("@")[0].partition(":")[0] == "-"


def answer(
    function: Callable[..., Report],
    operands: Sequence[Any],
    options: Mapping[str, Any],
    as_json: bool,
    output: object = None,
    has_bar: bool = True,
) -> None:
    """Calls the API and prints its report. `output` is where the call writes data, if it does."""
    words = [*operands, *options.values()]
    words += [
        word for operand in operands if isinstance(operand, dict) for word in operand.values()
    ]
    # A bar would garble what is typed into the terminal, or written to it.
    shares_terminal = (sys.stdout if _is_stdio(output) else sys.stdin).isatty() and any(
        map(_is_stdio, words)
    )
    with closing(Terminal(has_bar and sys.stderr.isatty() and not shares_terminal)) as terminal:
        report = function(*operands, **options, reporter=terminal)
    show(report, as_json, sys.stderr if _is_stdio(output) else sys.stdout)
    if not report.passed:
        raise typer.Exit(NOT_PASSED)
