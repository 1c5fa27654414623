"""Immutable dataclasses that are quick to define.

`dataclass(frozen=True)` compiles six methods for each class, which took a quarter of a command's
start-up. These compile only `__init__`, and it is mypy that keeps them from being changed.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from operator import attrgetter
from typing import Any, TypeVar, dataclass_transform, overload

T = TypeVar("T")


def _shown(value: Any) -> str:
    parts = (f"{part.name}={getattr(value, part.name)!r}" for part in fields(value))
    return f"{type(value).__name__}({', '.join(parts)})"


@overload
def fast_dataclass(cls: type[T], /) -> type[T]: ...
@overload
def fast_dataclass(*, kw_only: bool = False, eq: bool = True) -> Callable[[type[T]], type[T]]: ...
@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def fast_dataclass(cls: Any = None, /, *, kw_only: bool = False, eq: bool = True) -> Any:
    """Without `eq`, an instance equals only itself."""
    if cls is None:
        return lambda cls: fast_dataclass(cls, kw_only=kw_only, eq=eq)  # type: ignore[call-overload]
    # Or `dataclass` works one out from the signature.
    cls.__doc__ = cls.__doc__ or cls.__name__
    cls = dataclass(cls, repr=False, eq=False, kw_only=kw_only)
    if "__repr__" not in vars(cls):
        cls.__repr__ = _shown
    if eq:
        values = attrgetter("__class__", *(part.name for part in fields(cls)))
        cls.__eq__ = lambda mine, other: type(mine) is type(other) and values(mine) == values(other)
        cls.__hash__ = lambda mine: hash(values(mine))
    return cls


@dataclass_transform(field_specifiers=(field,))
def mutable_dataclass(cls: type[T], /) -> type[T]:
    """The same, for a class whose fields mypy lets change."""
    return fast_dataclass(cls)
