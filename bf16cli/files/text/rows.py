"""Cuts text into rows of cells, and tells a first column that only counts the rows."""

import csv
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import islice, pairwise

from bf16cli.errors import InputError
from bf16cli.files.request import Request
from bf16cli.text import listed, quoted, typed

# Each call goes through the text anew, giving blocks with the numbers of their first lines.
Blocks = Callable[[], Iterator[tuple[int, str]]]

SAMPLE_ROWS = 200
_COMMENT = re.compile(r"^\s*+(#(?![A-Z/0]+[!?]|N/A|[,;\t])|//|```|sep=.$).*|\s(#\s|//)[^\"]*$")
_BARE_NUMBERS = re.compile(r"[-+.]?[0-9][-+.0-9eE,;|\s]*")
_DECIMAL_COMMA = re.compile(r"[-+\N{MINUS SIGN}]?[0-9]+(\.[0-9]{3})*,[0-9]+([eE][-+]?[0-9]+)?%?,?")
_WHOLE = re.compile(r"-?(0x)?[0-9a-f]{1,16}", re.I)
_GROUPED = re.compile(r"-?[1-9][0-9]{0,2}(,[0-9]{3})+(\.[0-9]+)?")


def _lines(block: str, comments: list[str]) -> list[str]:
    lines = block.split("\n")
    if any(mark in block for mark in ("#", "//", "sep=", "```")):
        for n, line in enumerate(lines):
            if comment := _COMMENT.search(line):
                lines[n] = line[: comment.start()]
                comments.append(comment[0])
    return lines


def split_rows(
    first_line: int, block: str, separator: str | None, place: str, comments: list[str]
) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not blank, with the number of its last line. Adds to `comments`."""
    lines = _lines(block, comments)
    if '"' not in block:
        for number, line in enumerate(lines, first_line):
            cells = line.split(separator)
            if any(map(str.strip, cells)):
                yield number, cells
        return
    texts = (line + "\n" if separator else " ".join(line.split()) for line in lines)
    reader = csv.reader(texts, delimiter=(separator or " ")[0], skipinitialspace=True)
    try:
        for cells in reader:
            # A lone "" is how a single column holds a missing value.
            if any(map(str.strip, cells)) or (cells == [""] and not separator):
                yield first_line + reader.line_num - 1, cells
    except csv.Error as error:
        where = f"{place}, line {first_line + reader.line_num - 1}"
        raise InputError(f"{where}: {error}. Is a quote left open?") from None


def choose_separator(head: str, request: Request) -> str | None:
    """None stands for blank space."""
    filled = (line.strip(" ") for line in _lines(head, []) if re.search(r"\w", line))
    lines = [re.sub(r'"[^"]*"', "q", line) for line in islice(filled, SAMPLE_ROWS)]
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
    is_settled = has_names or request.name not in (None, "0")
    if is_run_on or ((is_decimal or is_grouped) and not is_settled):
        advice = "add `decimal_comma=True`" if is_decimal else "keep commas to one use"
        raise InputError(
            f"{request.place} is ambiguous: is {quoted(words[0])} one number or two columns?"
            f" For one number, {advice}. For columns, add `decimal_comma=False`."
        )
    return separator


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
