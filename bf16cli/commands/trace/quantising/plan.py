"""What to cast, and how. The command's process reads this too, so it loads no PyTorch."""

import re
from collections.abc import Container, Iterator
from fnmatch import fnmatchcase
from typing import cast

from bf16cli.commands.trace.options import DEFAULT_KEEP, DEFAULT_SKIP, TraceSettings
from bf16cli.errors import InputError
from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.formats.scaled import AnyFormat, ScaledFormat
from bf16cli.options.parse import ErrorLimits

# Numbers in braces, as the screen lists layers: {2,5,6} or {2..7}.
_NUMBERS = re.compile(r"\{(\d+(\.\.\d+)?(,\d+(\.\.\d+)?)*)\}")
_DOT = re.compile(r"\.(?![^{]*\})")
_SEPARATOR = re.compile(r"[,|\s]+(?![^{]*\})")


def _part_matches(part: str, pattern: str) -> bool:
    if not (numbers := _NUMBERS.fullmatch(pattern)):
        return fnmatchcase(part, pattern)
    ranges = (list(map(int, each.split(".."))) for each in numbers[1].split(","))
    return part.isdecimal() and any(ends[0] <= int(part) <= ends[-1] for ends in ranges)


def matches(name: str, pattern: str, layers: Container[str] = ()) -> bool:
    """Whether the pattern fits a run of whole parts of a dotted name, or the whole name.

    Where it spells out the whole name of one of the `layers`, it stands for that layer alone.
    """
    parts, wanted = name.split("."), _DOT.split(pattern)
    starts = range(len(parts) - len(wanted) + 1)
    runs = (parts[start : start + len(wanted)] for start in starts)
    fitting = (".".join(run) for run in runs if all(map(_part_matches, run, wanted)))
    is_inside = any(run == name or "*" in pattern or run not in layers for run in fitting)
    return is_inside or fnmatchcase(name, pattern)


def _patterns(skip: object) -> Iterator[str]:
    for text in skip if isinstance(skip, list | tuple | set | frozenset) else [skip]:
        if not isinstance(text, str):
            raise InputError(f"`skip` needs names or patterns, not {type(text).__name__}.")
        yield from (word for word in _SEPARATOR.split(text) if word not in ("", "none"))


@fast_dataclass
class Plan:
    formats: tuple[ScaledFormat, ...]
    skip: tuple[str, ...]
    activations: AnyFormat | None
    # The share of the cast weights that a remedy may keep wide.
    keep: float
    metric: str | None
    max_error: ErrorLimits | None

    @classmethod
    def of(cls, settings: TraceSettings) -> "Plan":
        skip = DEFAULT_SKIP if settings.skip is None else settings.skip
        return cls(
            cast(tuple[ScaledFormat, ...], settings.formats),
            tuple(_patterns(skip)),
            settings.activations,
            (DEFAULT_KEEP if settings.keep is None else settings.keep) / 100,
            settings.metric,
            settings.max_error,
        )
