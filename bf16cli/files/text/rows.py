"""Cuts text into rows of cells."""

import csv
import re
from collections.abc import Callable, Iterator
from itertools import islice

from bf16cli.errors import InputError
from bf16cli.files.request import ReadRequest
from bf16cli.text import quoted

# Each call goes through the text anew, giving blocks with the numbers of their first lines.
Blocks = Callable[[], Iterator[tuple[int, str]]]

_SAMPLE_LINES = 200
# A line that is a comment, a code fence, Excel's sep= or a border; or a comment that ends a line.
# A spreadsheet's #N/A, #DIV/0! and ##### are cells, and so is the heading of a column named #.
_COMMENT = re.compile(
    r"(?m)^[ \t]*+(?:#(?![A-Z/0]+[!?]|N/A|#*[,;\t]|#{3,11}$)|//|```|sep=.$|\+[-=+]++$).*"
    r"|[ \t](?:#[ \t]|//)[^\"\n]*+$"
)
_BARE_NUMBERS = re.compile(r"[-+.]?[0-9][-+.0-9eE,;|\s]*")
_DECIMAL_COMMA = re.compile(
    r"[-+\N{MINUS SIGN}]?[0-9]+([.'][0-9]{3})*,[0-9]+([eE][-+]?[0-9]+)?%?,?"
)
_GROUPED = re.compile(r"-?[1-9][0-9]{0,2}(,[0-9]{3})+(\.[0-9]+)?")
# The commas in the milliseconds of Python's logging, and in sizes such as CPUFloatType{2,2}.
_NO_SEPARATOR = re.compile(r"(?<=\d:\d\d:\d\d),(?=\d{3}\]? +\S)|(?<=\w)\{[\d,]++\}")
# The header of two columns, which shows that the comma parts them.
_TWO_NAMES = re.compile(r"#? ?([^\W\d][^,]*)?,\s*([^\W\d][^,]*|0)")


def comments_in(block: str) -> list[str]:
    # The pattern is slow, and a single character is the quickest thing to look for.
    marks = (mark for mark in ("#", "//", "sep=", "```", "+--") if mark[0] in block)
    return _COMMENT.findall(block) if any(mark in block for mark in marks) else []


def split_rows(first: int, block: str, separator: str | None) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not blank, with the number of its last line."""
    lines = (_COMMENT.sub("", block) if comments_in(block) else block).split("\n")
    rows = enumerate((line.split(separator) for line in lines), first)
    if '"' not in block:
        return (row for row in rows if "".join(row[1]).strip())
    texts = (line + "\n" if separator else " ".join(line.split()) for line in lines)
    reader = csv.reader(texts, delimiter=(separator or " ")[0], skipinitialspace=True)
    # A lone "" is how a single column holds a missing value.
    filled = (row for row in reader if any(map(str.strip, row)) or (row and not separator))
    return ((first + reader.line_num - 1, row) for row in filled)


def _data_lines(lines: list[str]) -> list[str]:
    """Those that show the separator, where titles would mislead."""
    bare = list(filter(_BARE_NUMBERS.fullmatch, lines))
    if 2 * len(bare) > len(lines):
        return bare
    # Titles stand in the first half.
    later = [line for line in lines[len(lines) // 2 :] if re.search(r"(?<![\w.])[-.0-9q]", line)]
    return [*bare, *later] or lines


def choose_separator(head: str, request: ReadRequest) -> str | None:
    """None stands for blank space."""
    texts = (_COMMENT.sub("", line).strip(" ") for line in head.split("\n"))
    filled = islice(filter(re.compile(r"\w").search, texts), _SAMPLE_LINES)
    # A q stands for each quoted cell, which may hold any separator.
    lines = [_NO_SEPARATOR.sub("", re.sub(r'"[^"]*"', "q", line)) for line in filled]
    body = _data_lines(lines)
    separator = next((mark for mark in ";\t|," if any(mark in line for line in body)), None)
    decimal_comma = request.options.decimal_comma
    words = [word for line in body for word in line.split() if "," in word.rstrip(",")]
    if separator != "," or decimal_comma is False or not words or request.bits_of:
        return separator
    # The commas inside these words part cells, or mark decimals, or group digits.
    is_decimal = all(map(_DECIMAL_COMMA.fullmatch, words))
    if is_decimal and decimal_comma:
        return ", " if any(", " in line for line in body) else None
    is_grouped = len(words) > 1 and all(map(_GROUPED.fullmatch, words))
    has_columns = any(map(_TWO_NAMES.fullmatch, lines)) or request.name not in (None, "0")
    has_two_uses = decimal_comma and all(re.fullmatch(r"[-+0-9,]+", word) for word in words)
    if has_two_uses or ((is_decimal or is_grouped) and not has_columns):
        advice = "add `decimal_comma=True`" if is_decimal else "keep commas to one use"
        if is_decimal and is_grouped:
            advice += ", or remove the commas if they mark thousands"
        raise InputError(
            f"{request.place} is ambiguous: is {quoted(words[0])} one number or two columns?"
            f" For one number, {advice}. For columns, add `decimal_comma=False`."
        )
    return separator
