"""The process in which `trace` runs a script, as `python script.py` would.

It loads nothing heavy before the script does, since a script may set up its environment first.
"""

import builtins
import json
import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import find_spec
from types import ModuleType, TracebackType
from typing import Any

import bf16cli
from bf16cli.commands.trace.script.protocol import ScriptRequest
from bf16cli.random_state import random_state_kept

_PACKAGE = os.path.dirname(bf16cli.__file__) + os.sep
# The exit status of a Python that Ctrl-C has ended.
_INTERRUPTED = 130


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


def _start_tracing(request: ScriptRequest) -> None:
    with random_state_kept():
        from bf16cli.commands.trace.script.hooks import ModelCallHooks
        from bf16cli.commands.trace.script.tracer import ScriptTracer
        from bf16cli.dispatch.originals import keep_originals_of_casts
        from bf16cli.dispatch.private import COMPILER

    calls = ModelCallHooks(ScriptTracer(request))
    calls.start()
    keep_originals_of_casts()
    _once_imported(COMPILER, calls.hook_compiler)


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
    """Removes them from the error and from those that led to it, which may form a cycle."""
    seen = set()
    while error and id(error) not in seen:
        seen.add(id(error))
        error.__traceback__ = _without_our_frames(error.__traceback__)
        error = error.__cause__ or error.__context__


def main() -> None:
    request, sys.argv = ScriptRequest(**json.loads(sys.argv[1])), sys.argv[2:]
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
