"""Cuts text into rows of cells."""

import csv
import re
from collections.abc import Iterator
from itertools import islice

from bf16cli.errors import InputError
from bf16cli.files.request import Request
from bf16cli.text import quoted

Row = tuple[int, list[str]]

SAMPLE_ROWS = 200
_COMMENT = re.compile(r"^\s*+(#(?![A-Z/0]+[!?]|N/A|[,;\t])|//|```|sep=.$).*|\s(#\s|//)[^\"]*$")
_BARE_NUMBERS = re.compile(r"[-+.]?[0-9][-+.0-9eE,;|\s]*")
_DECIMAL_COMMA = re.compile(r"[-+\N{MINUS SIGN}]?[0-9]+(\.[0-9]{3})*,[0-9]+([eE][-+]?[0-9]+)?%?,?")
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
) -> Iterator[Row]:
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
