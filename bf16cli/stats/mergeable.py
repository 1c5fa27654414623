"""Totals that workers gather over parts of the data, and that merge in the parts' order."""

from collections.abc import Callable
from dataclasses import MISSING, field, fields
from functools import cache
from typing import Any, Self

from bf16cli.fast_dataclass import mutable_dataclass


def merged_by(combine: Callable[[Any, Any], Any], default: Any = MISSING) -> Any:
    """A field that does not merge by adding."""
    return field(default=default, metadata={"merge": combine})


def first(mine: Any, later: Any) -> Any:
    """Merges by keeping the first value that is not None."""
    return later if mine is None else mine


def added(mine: Any, later: Any) -> Any:
    """Merges numbers, lists, dictionaries and statistics. None stands for nothing yet."""
    if mine is None or later is None:
        return first(mine, later)
    if isinstance(mine, dict):
        return {key: added(mine.get(key), later.get(key)) for key in mine | later}
    return mine.merge(later) if isinstance(mine, Stats) else mine + later


@cache
def _merging(kind: type) -> list[tuple[str, Callable[[Any, Any], Any]]]:
    return [(part.name, part.metadata.get("merge", added)) for part in fields(kind)]


@mutable_dataclass
class Stats:
    """Statistics whose fields merge by adding, unless they are declared with `merged_by`.

    The fields must be plain data, since a worker process may send them.
    """

    def merge(self, later: Self) -> Self:
        kind: type = type(self)
        for name, combine in _merging(kind):
            setattr(self, name, combine(getattr(self, name), getattr(later, name)))
        return self
