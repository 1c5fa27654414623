"""Substitutes for objects whose state cannot be saved and restored, such as caches and queues."""

import ast
import io
import itertools
import queue
import sys
import threading
from collections.abc import Callable, Iterator
from functools import cache, lru_cache
from types import BuiltinMethodType, MethodType, MethodWrapperType
from typing import Any

_CACHED_FUNCTION: Any = type(cache(len))
_DECORATORS = (staticmethod, classmethod, property)
BOUND_METHODS = (MethodType, BuiltinMethodType, MethodWrapperType)


def _kind_behind(item: Any) -> type:
    """Its class, or for a bound method that of its object."""
    return type(item.__self__ if type(item) in BOUND_METHODS else item)


class _UseDetector:
    """Passes everything on to an iterator or a queue, and tells when this thread uses it."""

    def __init__(self, target: Any, on_use: Callable[[str], None]) -> None:
        self.__target, self.__on_use, self.__thread = target, on_use, threading.get_ident()

    def __used(self) -> Any:
        if threading.get_ident() == self.__thread:
            self.__on_use(_kind_behind(self.__target).__name__)
        return self.__target

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__used(), name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__used()(*args, **kwargs)

    def __iter__(self) -> Any:
        return iter(self.__used())

    def __next__(self) -> Any:
        return next(self.__used())


@cache
def _cannot_be_rewound(kind: type) -> bool:
    home = kind.__module__ or ""
    if issubclass(kind, queue.Queue | queue.SimpleQueue) or home == "multiprocessing.queues":
        return True
    is_standard = home.partition(".")[0] in sys.stdlib_module_names
    return is_standard and issubclass(kind, Iterator) and not issubclass(kind, io.IOBase)


def _undecorated(item: Any) -> Any:
    if type(item) is property:
        return item.fget
    return item.__func__ if type(item) in _DECORATORS else item


def is_cached_function(item: Any) -> bool:
    return type(_undecorated(item)) is _CACHED_FUNCTION


def has_hidden_state(item: Any) -> bool:
    return is_cached_function(item) or _cannot_be_rewound(_kind_behind(item))


def function_inside(item: Any) -> Any:
    """The function under a cache, a staticmethod, a classmethod or a property."""
    inner = _undecorated(item)
    return inner.__wrapped__ if is_cached_function(item) else inner


def substitute_for(item: Any, on_use: Callable[[str], None]) -> Any:
    """An empty cache for a cache, and a copy for a counter. For the rest, use is only detected."""
    if is_cached_function(item):
        fresh = lru_cache(**_undecorated(item).cache_parameters())(function_inside(item))
        if type(item) is property:
            return item.getter(fresh)
        return type(item)(fresh) if type(item) in _DECORATORS else fresh
    if type(item) is itertools.count:
        # Its repr, such as count(3), is the one way to read it that every Python version has.
        try:
            return itertools.count(*ast.literal_eval(f"[{repr(item)[len('count(') : -1]}]"))
        except ValueError:  # It counts in fractions or decimals.
            pass
    return _UseDetector(item, on_use)
