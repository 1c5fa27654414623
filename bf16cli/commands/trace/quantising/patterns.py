"""The patterns by which `skip` names modules, and by which the screen lists them for it."""

import re
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from fnmatch import fnmatchcase
from itertools import groupby
from textwrap import wrap

# Numbers in braces: {2,5,6} or {2..7}.
_NUMBERS = re.compile(r"\{(\d+(\.\.\d+)?(,\d+(\.\.\d+)?)*)\}")
_NUMBER = r"0|[1-9][0-9]*"
_NUMBERED = re.compile(rf"((?:.*?\.)??)({_NUMBER})((?:\..*)?)")
_SINGLE_DOT = re.compile(r"(?<!\.)\.(?!\.)")
# As in a shell, a character in brackets stands for itself.
_BRACKETS = r"\[.[^\]]*\]"
_PATTERN = re.compile(rf"(?:{_BRACKETS}|\{{[^}}]*\}}|[^,|\s])+")
_SPECIAL = re.compile(r"[*?\[{,|`\s]|^n(?=one$)")
# The model's own name is empty.
_THE_MODEL = "."


def patterns_in(text: str) -> list[str]:
    return [pattern for pattern in _PATTERN.findall(text) if pattern != "none"]


def _part_matches(part: str, pattern: str) -> bool:
    if not (numbers := _NUMBERS.fullmatch(pattern)):
        return fnmatchcase(part, pattern)
    ranges = (list(map(int, each.split(".."))) for each in numbers[1].split(","))
    return bool(re.fullmatch(_NUMBER, part)) and any(r[0] <= int(part) <= r[-1] for r in ranges)


def matches(name: str, pattern: str, layers: Container[str] = ()) -> bool:
    """Whether the pattern fits a run of whole parts of a dotted name, or the whole name.

    Where it spells out the whole name of one of the `layers`, it stands for that layer alone.
    """
    if pattern == _THE_MODEL:
        return not name
    parts, wanted = name.split("."), _SINGLE_DOT.split(pattern)
    starts = range(len(parts) - len(wanted) + 1)
    runs = (parts[start : start + len(wanted)] for start in starts)
    fitting = (".".join(run) for run in runs if all(map(_part_matches, run, wanted)))
    is_spelled_out = "*" not in re.sub(_BRACKETS, "", pattern)
    is_inside = any(run == name or not (is_spelled_out and run in layers) for run in fitting)
    return is_inside or fnmatchcase(name, pattern)


def _escaped(name: str) -> str:
    return _SPECIAL.sub(r"[\g<0>]", name) or _THE_MODEL


def as_patterns(names: Sequence[str], width: int) -> Iterator[str]:
    """Layers that differ only in their first number are named once, as `skip` takes them."""
    numbers: dict[tuple[str, str], list[int]] = defaultdict(list)
    for name in map(_escaped, names):
        if found := _NUMBERED.fullmatch(name):
            numbers[found[1], found[3]].append(int(found[2]))
        else:
            yield name
    for (before, after), each in numbers.items():
        in_turn = groupby(enumerate(sorted(each)), lambda pair: pair[1] - pair[0])
        runs = ([number for _, number in run] for _, run in in_turn)
        words = (f"{r[0]}..{r[-1]}" if len(r) > 2 else " ".join(map(str, r)) for r in runs)
        room = max(width - len(before + after) - len("{},"), 10)
        for line in wrap(" ".join(words), room):
            inside = line.replace(" ", ",")
            yield before + (inside if inside.isdigit() else f"{{{inside}}}") + after
