"""Keeps Python's random state. It loads nothing, so that it can stand around imports."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from importlib import import_module
from types import ModuleType


@contextmanager
def random_state_kept() -> Iterator[None]:
    """Some libraries draw a number as they load, and rich is one."""
    # Until the module is loaded, nobody has seeded it.
    random = sys.modules.get("random")
    state = random and random.getstate()
    try:
        yield
    finally:
        if random:
            random.setstate(state)


def imported_quietly(name: str) -> ModuleType:
    """Only a first import restores the state, as that also undoes the draws of other threads."""
    with nullcontext() if name in sys.modules else random_state_kept():
        return import_module(name)
