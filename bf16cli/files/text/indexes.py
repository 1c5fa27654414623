"""Tells a first column that counts rows or bytes from one that holds data."""

import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise

from bf16cli.errors import InputError
from bf16cli.files.request import Request
from bf16cli.text import listed, typed

_WHOLE = re.compile(r"-?(0x)?[0-9a-f]{1,16}", re.I)


def _steps(column: Sequence[str]) -> set[int]:
    """The differences down a column, in the base that makes them most even."""
    found = []
    for base in (10, 16, 8):
        with suppress(ValueError):
            found.append({int(b, base) - int(a, base) for a, b in pairwise(column)})
    return min(found, key=len, default=set())


def has_index(rows: Sequence[Sequence[str]], are_words: bool = False) -> bool:
    counting = [row for row in rows if _WHOLE.fullmatch(row[0])]
    firsts, others = [row[0] for row in counting], [c for row in counting for c in row[1:9] if c]
    steps = _steps(firsts)
    if not steps or not others or 2 * len(counting) <= len(rows) or min(steps) <= 0 <= max(steps):
        return False
    is_padded = are_words or any(re.match("0[0-9a-fx]", first) for first in firsts)
    if is_padded and not {*map(len, firsts)} & {*map(len, others)}:
        return True
    is_among_decimals = not all(map(_WHOLE.fullmatch, others))
    if len(firsts) == 2:
        # Any two numbers differ by some step, so they must also be multiples of it.
        is_round = firsts[0].isdigit() and int(firsts[0]) % min(steps) == 0
        return is_round and (is_among_decimals or firsts[0].startswith("00"))
    # In 1 2 3, 4 5 6, 7 8 9 the first column climbs as the second does.
    is_like_the_next = steps != {1} and steps == _steps([r[1] for r in counting if len(r) > 1])
    return is_among_decimals or (len(steps) == 1 and not is_like_the_next)


def refuse_index(
    rows: Sequence[Sequence[str]], request: Request, are_words: bool, data_column: int = 1
) -> None:
    if request.options.header is not False and has_index(rows, are_words):
        operand = f"{request.path}:{data_column}" + (
            f"@{request.bits_of.name}" if request.bits_of else ""
        )
        firsts = [row[0] for row in rows[:3] if _WHOLE.fullmatch(row[0])]
        raise InputError(
            f"{request.place}: the column that begins {listed(firsts)} looks like"
            f" an index or offsets, not data. Name a column, as in {typed(operand)}, or dump"
            " without offsets (od -An -v). If it is data, add `header=False`."
        )
