"""Checks the keywords of a call against their declarations. A number may come as text."""

import math
import operator
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, Literal, TypeVar, cast, get_args, get_origin

from bf16cli.errors import InputError, suggestion
from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.formats.elements import F32, FLOAT_FORMATS, TF32, FloatFormat
from bf16cli.formats.parsing import try_number
from bf16cli.formats.scalar import keep_side
from bf16cli.formats.scaled import (
    GROUP_SIZES,
    INTEGER_WIDTHS,
    Q8_0,
    AnyFormat,
    ScaledFormat,
    find_any_format,
)
from bf16cli.options.keywords import About, Dtype, FilePath, Limits, Metric, format_names
from bf16cli.text import joined, quoted

Chosen = TypeVar("Chosen", bound=AnyFormat)


@fast_dataclass
class ErrorLimits:
    """What `max_error` is parsed to: one limit for every metric, or one for each that is named."""

    given: float | dict[str, float]

    def of(self, metric: str) -> float:
        """Infinite for a metric that has no limit."""
        return self.given.get(metric, math.inf) if isinstance(self.given, dict) else self.given

    def allows(self, metric: str, error: float) -> bool:
        """An error that is NaN or infinite never passes, even in a metric that has no limit."""
        return math.isfinite(error) and error <= self.of(metric)

    def refuse_unused(self, measured: Iterable[str]) -> None:
        """A limit that no error is held against would pass whatever the error is."""
        metrics = sorted(set(measured))
        for metric in self.given if isinstance(self.given, dict) else ():
            if metric not in metrics:
                raise InputError(
                    f"`max_error` has a limit for {metric}, but the error is measured only in"
                    f" {joined(metrics)}."
                )


@cache
def declared(keywords: type) -> dict[str, tuple[Any, About]]:
    """The type and the description of each option that the command has too."""
    return {
        name: (hint.__origin__, hint.__metadata__[0])
        for name, hint in keywords.__annotations__.items()
        if hasattr(hint, "__metadata__")
    }


def format_of(dtype: Dtype, allowed: Sequence[Chosen]) -> Chosen:
    name = getattr(dtype, "__name__", None) or str(dtype)
    found = find_any_format(name)
    is_spelled_out = isinstance(found, FloatFormat) and found not in FLOAT_FORMATS
    is_scaled = isinstance(found, ScaledFormat)
    if found in allowed or (is_spelled_out and TF32 in allowed) or (is_scaled and Q8_0 in allowed):
        return cast(Chosen, found)
    problem = f"There is no format {quoted(name)} here."
    problem += "" if found else suggestion(name, (fmt.name for fmt in allowed))
    if isinstance(found, ScaledFormat):
        problem = (
            f"{found.name} is {found.element.name} with a scale for each block, which only encode,"
            " scan, convert, op and trace take."
        )
    elif found is F32:
        problem = "This command measures narrow formats, and f32 is not one."
    elif Q8_0 in allowed and re.match(r"u?int\d", name.lower()):
        raise InputError(
            f"{quoted(name)} will not do: an integer format has {INTEGER_WIDTHS[0]} to"
            f" {INTEGER_WIDTHS[-1]} bits, and a scale for each row or for each group of"
            f" {GROUP_SIZES[0]} to {GROUP_SIZES[-1]:,}, as in int8_row, int4_g32 or uint4_g128."
        )
    elif name.lower() in ("fp8", "float8", "f8"):
        meant = [fmt.name for fmt in allowed if re.fullmatch("e4m3|e5m2|fp8_.*", fmt.name)]
        if meant:
            raise InputError(f"{name} is several formats. Choose from {', '.join(meant)}.")
    elif "," in name:
        problem = "Only scan, op, trace and limits take several formats."
    elif re.fullmatch(r"e\d+m\d+", name) and TF32 in allowed:
        problem = f"{name} will not do: an eXmY has 2 to 8 exponent bits and 0 to 23 fraction bits."
    raise InputError(f"{problem} Choose from {format_names(allowed)}.")


def _formats(value: Any, about: About) -> Any:
    """A tuple where a list was given, even a list of one."""
    names = value.split(",") if isinstance(value, str) and "," in value else value
    if not about.takes_list or not isinstance(names, list | tuple) or not names:
        return format_of(value, about.formats)
    return tuple(dict.fromkeys(format_of(name, about.formats) for name in names))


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


def _limits(name: str, value: Any, about: About) -> ErrorLimits:
    if isinstance(value, Mapping) and value:
        pairs: list[Any] = list(value.items())
    elif isinstance(value, str) and "=" in value:
        pairs = [map(str.strip, part.partition("=")[::2]) for part in value.split(",")]
    else:
        return ErrorLimits(_number(name, value, float, about))
    limits = {}
    for metric, limit in pairs:
        if metric not in get_args(Metric):
            choices = ", ".join(get_args(Metric))
            raise InputError(
                f"`{name}` has no metric {quoted(str(metric))}. Choose from {choices}."
            )
        if metric in limits:
            raise InputError(f"`{name}` has two limits for {metric}.")
        limits[metric] = _number(name, limit, float, about)
    return ErrorLimits(limits)


def _causes(name: str, value: Any, about: About) -> frozenset[str]:
    words = value if isinstance(value, list | tuple | set | frozenset) else str(value).split(",")
    causes = frozenset(str(word).strip().lower() for word in words)
    for cause in sorted(causes.difference(about.causes)):
        choices = ", ".join(about.causes)
        raise InputError(
            f"`{name}` cannot be {quoted(cause)}: this command knows no kernel that does that on"
            f" purpose. Choose from {choices}."
        )
    return causes


def _parsed(name: str, value: Any, kind: Any, about: About) -> Any:
    if about.formats:
        return _formats(value, about)
    if about.causes:
        return _causes(name, value, about)
    if kind in (int, float):
        return _number(name, value, kind, about)
    if kind == Limits:
        return _limits(name, value, about)
    if kind == FilePath:
        if not isinstance(value, str | os.PathLike):
            raise InputError(f"`{name}` needs a path, not {type(value).__name__}.")
        return os.fspath(value)
    choices = (False, True) if kind is bool else get_args(kind) * (get_origin(kind) is Literal)
    is_array = bool(getattr(value, "shape", None))
    if choices and (is_array or value not in choices):
        names = ", ".join(map(str, choices))
        raise InputError(f"`{name}` cannot be {quoted(str(value))}. Choose from {names}.")
    return bool(value) if kind is bool else value


def parse_keywords(given: Mapping[str, Any], keywords: type) -> dict[str, Any]:
    """Those that are given, each as the type that the code works with. None is not given."""
    known = declared(keywords)
    for name in given.keys() - keywords.__annotations__.keys():
        meant = suggestion("axis" if name == "dim" else name, known)
        raise InputError(f"There is no keyword {quoted(name)}.{meant}")
    return {
        name: _parsed(name, value, *known[name]) if name in known else value
        for name, value in given.items()
        if value is not None
    }
