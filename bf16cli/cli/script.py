"""The process in which `trace` runs a script, as `python script.py` would.

It loads nothing heavy before the script does, since a script may set up its environment first.
"""

import builtins
import io
import os
import pickle
import sys
from collections.abc import Callable, Sequence
from contextlib import closing, redirect_stdout, suppress
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import find_spec
from traceback import walk_stack
from types import ModuleType, TracebackType
from typing import TYPE_CHECKING, Any

from bf16cli.chance import random_state_kept
from bf16cli.errors import InputError
from bf16cli.frozen import frozen

if TYPE_CHECKING:
    from bf16cli.records.trace import TraceRecord

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
# Beside the outcome lies a file that grows by a byte with each model call.
COUNT_SUFFIX = ".calls"
_INTERRUPTED = 130


@frozen
class Outcome:
    """What the command reads back. It is saved right after the trace, as the script may crash."""

    record: "TraceRecord | None" = None
    refusal: Sequence[str] = ()
    notes: Sequence[str] = ()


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


class _Tracer:
    def __init__(self, path: str, number: str, dtype: str, metric: str) -> None:
        self._path, self._number = path, int(number)
        self._dtype, self._metric = dtype or None, metric or None
        self._process = os.getpid()

    def start(self) -> None:
        from bf16cli.tracing.watching import watch_calls

        watch_calls(self._number, self._on_call)

    def _on_call(self, number: int, model: Any, args: Any, kwargs: Any) -> None:
        # A data loader's forked worker may call modules of its own.
        if os.getpid() != self._process:
            return
        # The folder is gone if the script has outlived the command.
        with suppress(OSError), open(self._path + COUNT_SUFFIX, "ab") as file:
            file.write(b".")
        if number == self._number:
            with random_state_kept():
                outcome = self._trace(model, args, kwargs)
            with open(self._path, "wb") as file:
                pickle.dump(outcome, file)

    def _trace(self, model: Any, args: Any, kwargs: Any) -> Outcome:
        try:
            from bf16cli.cli.terminal import Terminal
            from bf16cli.tracing.explain import explain

            terminal = Terminal(sys.stderr.isatty(), says_notes=False)
            if any(frame.f_code.co_name == "forward" for frame, _ in walk_stack(None)):
                terminal.note(
                    "Only a part is traced, as forward() was called directly. Use model(x)."
                )
            # The model's prints appear once, in the script's own call after this.
            with closing(terminal), redirect_stdout(io.StringIO()):
                record = explain(model, args, kwargs, self._dtype, self._metric, terminal)
            return Outcome(record=record, notes=terminal.notes)
        except InputError as error:
            return Outcome(refusal=error.args)
        except Exception as error:
            # If the fault is the model's, the script's own call is about to show it.
            if os.environ.get("BF16_DEBUG"):
                sys.excepthook(type(error), error, error.__traceback__)
            cause = f"{type(error).__name__}: {error}".partition("\n")[0]
            return Outcome(refusal=(f"Model call {self._number} could not be traced.", cause))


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
    tracer, sys.argv = _Tracer(*sys.argv[1:5]), sys.argv[5:]
    sys.orig_argv = [sys.executable, *sys.argv]
    path = os.path.abspath(sys.argv[0])
    if not sys.flags.safe_path:
        sys.path[0] = os.path.dirname(os.path.realpath(path))
    if "torch" in sys.modules:
        tracer.start()
    else:
        sys.meta_path.insert(0, _AfterImport("torch", tracer.start))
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
