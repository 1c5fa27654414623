"""Cuts text into rows of cells, and tells a first column that only counts the rows."""

import csv
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice, pairwise

from bf16cli.errors import InputError
from bf16cli.files.request import Request
from bf16cli.text import quoted

# Each call goes through the text anew, giving blocks with the numbers of their first lines.
Blocks = Callable[[], Iterator[tuple[int, str]]]

_SAMPLE_LINES = 200
_COMMENT = re.compile(
    r"(?m)^[ \t]*+(?:#(?![A-Z/0]+[!?]|N/A|#*[,;\t]|#{3,11}$)|//|```|sep=.$|\+[-=+]++$).*"
    r"|[ \t](?:#[ \t]|//)[^\"\n]*+$"
)
_BARE_NUMBERS = re.compile(r"[-+.]?[0-9][-+.0-9eE,;|\s]*")
_DECIMAL_COMMA = re.compile(
    r"[-+\N{MINUS SIGN}]?[0-9]+([.'][0-9]{3})*,[0-9]+([eE][-+]?[0-9]+)?%?,?"
)
_GROUPED = re.compile(r"-?[1-9][0-9]{0,2}(,[0-9]{3})+(\.[0-9]+)?")


def comments_in(block: str) -> list[str]:
    marks = (mark for mark in ("#", "//", "sep=", "```", "+--") if mark[0] in block)
    return _COMMENT.findall(block) if any(mark in block for mark in marks) else []


def split_rows(first: int, block: str, separator: str | None) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not blank, with the number of its last line."""
    lines = (_COMMENT.sub("", block) if comments_in(block) else block).split("\n")
    rows = enumerate((line.split(separator) for line in lines), first)
    if '"' not in block:
        return (row for row in rows if any(map(str.strip, row[1])))
    texts = (line + "\n" if separator else " ".join(line.split()) for line in lines)
    reader = csv.reader(texts, delimiter=(separator or " ")[0], skipinitialspace=True)
    # A lone "" is how a single column holds a missing value.
    filled = (row for row in reader if any(map(str.strip, row)) or (row and not separator))
    return ((first + reader.line_num - 1, row) for row in filled)


def choose_separator(head: str, request: Request) -> str | None:
    """None stands for blank space."""
    texts = (_COMMENT.sub("", line).strip(" ") for line in head.split("\n"))
    filled = islice(filter(re.compile(r"\w").search, texts), _SAMPLE_LINES)
    lines = [re.sub(r'"[^"]*"', "q", line) for line in filled]
    # Titles stand in the first half. Where most lines are bare numbers, they alone count.
    bare, later = [*filter(_BARE_NUMBERS.fullmatch, lines)], lines[len(lines) // 2 :]
    body = [line for line in later if re.search(r"(?<![\w.])[-.0-9q]", line)]
    body = bare if 2 * len(bare) > len(lines) else [*bare, *body] or lines
    separator = next((mark for mark in ";\t|," if any(mark in line for line in body)), None)
    decimal_comma = request.options.decimal_comma
    words = [word for line in body for word in line.split() if "," in word.rstrip(",")]
    if separator != "," or decimal_comma is False or not words or request.bits_of:
        return separator
    is_decimal = all(map(_DECIMAL_COMMA.fullmatch, words))
    if is_decimal and decimal_comma:
        return ", " if any(", " in line for line in body) else None
    has_names = any(re.fullmatch(r"#? ?([^\W\d][^,]*)?,\s*([^\W\d][^,]*|0)", n) for n in lines)
    is_grouped = len(words) > 1 and all(map(_GROUPED.fullmatch, words))
    is_run_on = decimal_comma and all(re.fullmatch(r"[-+0-9,]+", word) for word in words)
    if is_run_on or ((is_decimal or is_grouped) and not has_names and request.name in (None, "0")):
        advice = "add `decimal_comma=True`" if is_decimal else "keep commas to one use"
        advice += ", or remove the commas if they mark thousands" * (is_decimal and is_grouped)
        raise InputError(
            f"{request.place} is ambiguous: is {quoted(words[0])} one number or two columns?"
            f" For one number, {advice}. For columns, add `decimal_comma=False`."
        )
    return separator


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


def has_index(rows: list[list[str]]) -> bool:
    """Whether the first column only rises or only falls, and stands out from the others."""
    counting = [row for row in rows if _is_whole(row[0])]
    firsts, others = [row[0] for row in counting], [c for row in counting for c in row[1:9] if c]
    steps = _steps(firsts)
    if not steps or not others or 2 * len(counting) <= len(rows) or min(steps) <= 0 <= max(steps):
        return False
    # In 1 2 3, 4 5 6, 7 8 9 the first column climbs as the second does.
    is_like_the_next = steps != {1} and steps == _steps([r[1] for r in counting if len(r) > 1])
    is_even = len(firsts) > 2 and len(steps) == 1
    if "." in firsts[0]:
        return is_even and not all(map(_is_whole, others))
    is_hex = any(re.fullmatch(r"0\w+|\d*[a-f][\da-f]*", cell, re.I) for cell in firsts + others)
    is_apart = is_hex and not {*map(len, firsts)} & {*map(len, others)}
    # Any two numbers rise or fall, so they must at least begin as a count does.
    is_count = len(firsts) > 2 or firsts[0].lstrip("0") == "" or steps == {1}
    stands_out = "." in "".join(others) or not all(map(_is_whole, others))
    return is_apart or (is_count and stands_out) or (is_even and not is_like_the_next)
