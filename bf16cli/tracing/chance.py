"""Keeps Python's random state. It loads nothing, so that it can stand around imports."""

import random
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def random_state_kept() -> Iterator[None]:
    """Some libraries draw a number as they load, and rich is one."""
    state = random.getstate()
    try:
        yield
    finally:
        random.setstate(state)
