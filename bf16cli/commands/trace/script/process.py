"""The process in which a script is run, as `python script.py` would.

It loads nothing heavy before the script does, since a script may set up its environment first.
"""

import atexit
import builtins
import os
import sys
from importlib import import_module
from importlib.machinery import SourceFileLoader
from types import ModuleType, TracebackType

import bf16cli
from bf16cli.commands.trace.script.importing import once_imported
from bf16cli.random_state import random_state_kept

_PACKAGE = os.path.dirname(bf16cli.__file__) + os.sep
# The exit status of a Python that Ctrl-C has ended.
INTERRUPTED = 130


def _start(listener: str, folder: str) -> None:
    """`listener` names a function that takes the channel, and returns a context manager."""
    home, _, name = listener.partition(":")
    with random_state_kept():
        from bf16cli.commands.trace.script.channel import Channel

        context = getattr(import_module(home), name)(Channel(folder))
    context.__enter__()
    # The script's own exit handlers and threads may still call models.
    atexit.register(context.__exit__, None, None, None)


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
    (listener, folder), sys.argv = sys.argv[1:3], sys.argv[3:]
    sys.orig_argv = [sys.executable, *sys.argv]
    path = os.path.abspath(sys.argv[0])
    if not sys.flags.safe_path:
        sys.path[0] = os.path.dirname(os.path.realpath(path))
    once_imported("torch", lambda: _start(listener, folder))
    # runpy would take the module away again before the script's exit handlers have run.
    script = sys.modules["__main__"] = ModuleType("__main__")
    loader = SourceFileLoader("__main__", path)
    vars(script).update(__file__=path, __cached__=None, __loader__=loader, __builtins__=builtins)
    try:
        exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(script))
    except (Exception, KeyboardInterrupt) as error:
        _hide_our_frames(error)
        sys.excepthook(type(error), error, error.__traceback__)
        sys.exit(1 if isinstance(error, Exception) else INTERRUPTED)
