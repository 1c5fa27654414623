"""Keeps our own errors from the script, and notes what was not examined because of them."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from bf16cli.commands.trace.watching.quiet import unnoticed
from bf16cli.dispatch.switches import shadowing_switches
from bf16cli.errors import InputError

# How many reasons for not examining something fit on the screen.
_MAX_REASONS = 3
_OTHER_REASONS = ("They have other reasons.",)


def _reason(error: Exception) -> tuple[str, ...]:
    if isinstance(error, InputError):
        return tuple(error.args)
    # If the fault is the script's, its own run is about to show it.
    if os.environ.get("BF16_DEBUG"):
        sys.excepthook(type(error), error, error.__traceback__)
    return "It could not be traced.", f"{type(error).__name__}: {error}".partition("\n")[0]


def note_refusal(refusals: dict[tuple[str, ...], list[int]], error: Exception, call: int) -> None:
    """Lists a call that could not be examined under its reason."""
    lines = _reason(error)
    if lines not in refusals and len(refusals) >= _MAX_REASONS:
        lines = _OTHER_REASONS
    refusals.setdefault(lines, []).append(call)


class Guard:
    """`on_missed` is told of each new message in `missed`."""

    def __init__(self, on_missed: Callable[[str], None]) -> None:
        self._on_missed = on_missed
        self._reasons: set[tuple[str, ...]] = set()
        # The model calls that were not examined, by the reason, and all else that was not.
        self.refusals: dict[tuple[str, ...], list[int]] = {}
        self.missed: list[str] = []
        # The kind of device of the last model call.
        self.device = "cpu"

    def miss(self, message: str) -> None:
        if message not in self.missed:
            self.missed.append(message)
            self._on_missed(message)

    def note_failure(self, what: str, error: Exception) -> None:
        lines = _reason(error)
        is_new = lines not in self._reasons and lines not in self.refusals
        if is_new and len(self._reasons) < _MAX_REASONS:
            self._reasons.add(lines)
            self.miss(f"{what} was not examined. {' '.join(lines)}")

    def watching(self, what: str) -> "_Catching":
        """An error inside ends the block, and `what` is then reported as not examined."""
        return _Catching(self, what)

    @contextmanager
    def examining(self, what: str) -> Iterator[None]:
        """The same, for a block that runs the script's code again."""
        with self.watching(what), unnoticed(), shadowing_switches(self.device):
            yield


class _Catching:
    """A step enters a dozen of these, and a class is faster than `contextmanager`."""

    def __init__(self, guard: Guard, what: str) -> None:
        self._guard, self._what = guard, what

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if isinstance(error, Exception):
            self._guard.note_failure(self._what, error)
        return isinstance(error, Exception)
