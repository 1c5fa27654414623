"""Checks the options of a call against their declarations. A number may come as text."""

import math
import operator
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, get_args

from bf16cli.api.options.shared import About, Dtype, FilePath
from bf16cli.errors import InputError, suggestion
from bf16cli.formats.elements import Chosen, choose_format
from bf16cli.formats.parsing import try_number
from bf16cli.formats.rounding import Mode, Rounding
from bf16cli.formats.scalar import keep_side
from bf16cli.text import quoted

# The options that were given, each as the type that the code works with.
Settings = dict[str, Any]


@cache
def declared(options: type) -> dict[str, tuple[Any, About]]:
    """The type and the description of each option that the command has too."""
    return {
        name: (hint.__origin__, hint.__metadata__[0])
        for name, hint in reversed(options.__annotations__.items())
        if hasattr(hint, "__metadata__")
    }


def format_of(dtype: Dtype, allowed: Sequence[Chosen]) -> Chosen:
    return choose_format(getattr(dtype, "__name__", None) or str(dtype), allowed)


def _number(name: str, value: Any, kind: type, about: About) -> float:
    with suppress(TypeError, ValueError, OverflowError):
        if kind is int:
            number: float = int(value) if isinstance(value, str) else operator.index(value)
        else:
            exact = try_number(value) if isinstance(value, str) else None
            number = keep_side(exact) if exact else float(value)
        if about.low <= number <= about.high:
            return number
    bounds = f" of at least {about.low:g}" * math.isfinite(about.low)
    bounds += f" and at most {about.high:g}" * math.isfinite(about.high)
    noun = "a whole number" if kind is int else "a number"
    raise InputError(f"`{name}` needs {noun}{bounds}, not {quoted(str(value))}.")


def _settled(name: str, value: Any, kind: Any, about: About) -> Any:
    if about.formats:
        return format_of(value, about.formats)
    if kind in (int, float):
        return _number(name, value, kind, about)
    if kind == FilePath:
        if not isinstance(value, str | os.PathLike):
            raise InputError(f"`{name}` needs a path, not {type(value).__name__}.")
        return os.fspath(value)
    choices = (False, True) if kind is bool else get_args(kind)
    is_array = bool(getattr(value, "shape", None))
    if choices and (is_array or value not in choices):
        names = ", ".join(map(str, choices))
        raise InputError(f"`{name}` cannot be {quoted(str(value))}. Choose from {names}.")
    return bool(value) if kind is bool else value


def settle(given: Mapping[str, Any], options: type) -> Settings:
    """None stands for an option that is not given."""
    known = declared(options)
    for name in given.keys() - options.__annotations__.keys():
        raise InputError(f"There is no keyword {quoted(name)}.{suggestion(name, known)}")
    return {
        name: _settled(name, value, *known[name]) if name in known else value
        for name, value in given.items()
        if value is not None
    }


def rounding_of(settings: Settings) -> Rounding:
    return Rounding(
        Mode(settings.get("rounding", Mode.NEAREST_EVEN)),
        settings.get("seed", 0),
        settings.get("ftz", False),
        settings.get("via_f32", False),
        settings.get("overflow") == "saturate",
    )
