"""Tells a column that holds no values: an index, or the offsets of a dump."""

import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise

# A cell with a leading zero or a hex letter.
_HEX_LIKE = re.compile(r"0\w+|\d*[a-f][\da-f]*", re.I)


def _is_whole(cell: str) -> bool:
    with suppress(ValueError):
        return float(cell).is_integer()
    return bool(re.fullmatch(r"(0x)?[0-9a-f]{1,16}", cell, re.I))


def _steps(column: list[str]) -> set[float]:
    """The differences down a column, in the base that makes them most even."""
    found = []
    for base in (10, 16, 8):
        with suppress(ValueError):
            values = [float(cell) if base == 10 else int(cell, base) for cell in column]
            found.append({later - earlier for earlier, later in pairwise(values)})
    return min(found, key=len, default=set())


def counts_rows(column: Sequence[str]) -> bool:
    return all(map(_is_whole, column)) and _steps(list(column)) == {1}


def index_beside_decimals(rows: Sequence[Sequence[str]], is_labelled: bool = False) -> int | None:
    """A column of whole numbers before the decimals, or after them if its place is negative.

    Indexes need not be in order: threads print as they finish, and a second index starts anew.
    """
    if len(rows) < (2 if is_labelled else 3) or not any("." in "".join(row[:9]) for row in rows):
        return None
    width = min(len(rows[0]), 9)
    # After the decimals, a column with only two values holds a class or a flag.
    for places, fewest in ((range(width), 2), (range(-1, -width, -1), 3)):
        for place in places:
            if not all(map(str.isdecimal, column := {row[place] for row in rows})):
                break
            if len(column) >= fewest:
                return place
    return None


def has_index(rows: list[list[str]]) -> bool:
    """Whether the first column only rises or only falls, and stands out from the next ones."""
    if len(rows) == 1:
        return bool(re.fullmatch(r"0{6,}", rows[0][0])) and "." in "".join(rows[0][1:9])
    counting = [row for row in rows if _is_whole(row[0])]
    firsts = [row[0] for row in counting]
    others = [cell for row in counting for cell in row[1:9] if cell]
    steps = _steps(firsts)
    is_monotonic = steps and (min(steps) > 0 or max(steps) < 0)
    if not is_monotonic or not others or 2 * len(counting) <= len(rows):
        return False
    has_even_steps = len(firsts) > 2 and len(steps) == 1
    is_beside_fractions = not all(map(_is_whole, others))
    if "." in firsts[0]:
        return has_even_steps and is_beside_fractions
    # The offsets of a dump have another width than its words.
    has_own_width = not {*map(len, firsts)} & {*map(len, others)}
    if has_own_width and any(map(_HEX_LIKE.fullmatch, firsts + others)):
        return True
    # Any two numbers rise or fall, so they must at least begin as a count does.
    is_count = len(firsts) > 2 or firsts[0].lstrip("0") == "" or steps == {1}
    if is_count and (is_beside_fractions or "." in "".join(others)):
        return True
    # In 1 2 3, 4 5 6, 7 8 9 the first column climbs as the second does.
    seconds = [row[1] for row in counting if len(row) > 1]
    return has_even_steps and (steps == {1} or steps != _steps(seconds))
