"""The process in which `trace` runs a script, as `python script.py` would.

It loads nothing heavy before the script does, since a script may set up its environment first.
"""

import builtins
import json
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import find_spec
from types import ModuleType, TracebackType
from typing import TYPE_CHECKING, Any

from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.random_state import random_state_kept

if TYPE_CHECKING:
    from bf16cli.commands.trace.record import TraceRecord

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
# Beside the outcome lies a file that grows by a byte with each model call.
COUNT_SUFFIX = ".calls"
# Another has a line for each way in which a model ran unseen. Forked children add to it too.
MISSED_SUFFIX = ".missed"
_INTERRUPTED = 130


@fast_dataclass
class Request:
    """What the command asks for. It comes as JSON."""

    # Where the outcome goes.
    path: str
    call: int | None
    dtype: str | None
    metric: str | None
    max_error: float | dict[str, float]


@fast_dataclass
class Outcome:
    """What the command reads back. It is saved after each call, as the script may crash."""

    record: "TraceRecord | None"
    # The numbers of the calls that could not be examined, under the lines that say why.
    refusals: Mapping[tuple[str, ...], Sequence[int]]
    # The ways in which the script ran a model unseen.
    missed: Sequence[str] = ()


class _AfterImport:
    """An import finder that calls back once, when the script has imported a module."""

    def __init__(self, name: str, then: Callable[[], None]) -> None:
        self._name, self._then, self._is_looking = name, then, False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._name or self._is_looking:
            return None
        # The search asks every finder, this one included.
        self._is_looking = True
        spec: Any = find_spec(name)
        self._is_looking = False
        load = spec.loader.exec_module

        def load_and_call(module: ModuleType) -> None:
            load(module)
            sys.meta_path.remove(self)
            self._then()

        spec.loader.exec_module = load_and_call
        return spec  # type: ignore[no-any-return]


def _once_imported(name: str, then: Callable[[], None]) -> None:
    if name in sys.modules:
        then()
    else:
        sys.meta_path.insert(0, _AfterImport(name, then))


def _start_tracing(request: Request) -> None:
    with random_state_kept():
        from bf16cli.cli.script_tracer import ScriptTracer
        from bf16cli.commands.trace.hooks import CallWatch
        from bf16cli.commands.trace.originals import watch_casts
        from bf16cli.commands.trace.private import COMPILER

    calls = CallWatch(ScriptTracer(request))
    calls.start()
    watch_casts()
    _once_imported(COMPILER, calls.watch_compiler)


def _without_our_frames(traceback: TracebackType | None) -> TracebackType | None:
    kept = []
    while traceback:
        if not traceback.tb_frame.f_code.co_filename.startswith(_PACKAGE):
            kept.append(traceback)
        traceback = traceback.tb_next
    for entry in reversed(kept):
        entry.tb_next, traceback = traceback, entry
    return traceback


def _hide_our_frames(error: BaseException | None) -> None:
    """In the error and in those that led to it, which may form a cycle."""
    seen = set()
    while error and id(error) not in seen:
        seen.add(id(error))
        error.__traceback__ = _without_our_frames(error.__traceback__)
        error = error.__cause__ or error.__context__


def main() -> None:
    request, sys.argv = Request(**json.loads(sys.argv[1])), sys.argv[2:]
    sys.orig_argv = [sys.executable, *sys.argv]
    path = os.path.abspath(sys.argv[0])
    if not sys.flags.safe_path:
        sys.path[0] = os.path.dirname(os.path.realpath(path))
    _once_imported("torch", lambda: _start_tracing(request))
    # runpy would take the module away again before the script's exit handlers have run.
    script = sys.modules["__main__"] = ModuleType("__main__")
    loader = SourceFileLoader("__main__", path)
    vars(script).update(__file__=path, __cached__=None, __loader__=loader, __builtins__=builtins)
    try:
        exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(script))
    except (Exception, KeyboardInterrupt) as error:
        _hide_our_frames(error)
        sys.excepthook(type(error), error, error.__traceback__)
        sys.exit(1 if isinstance(error, Exception) else _INTERRUPTED)
