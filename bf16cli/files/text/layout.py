"""Works out a table's separator, header and numeric columns from its first lines."""

import csv
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from bf16cli.errors import InputError
from bf16cli.files.request import Request
from bf16cli.files.text.numbers import DECIMAL_COMMA, MISSING
from bf16cli.text import counted, quoted

Row = tuple[int, list[str]]

_SAMPLE_LINES = 200
_SEPARATORS = (";", "\t", "|", ",")
_COMMENT = re.compile(
    r"\s*(#(?!N/A|DIV/0|NUM!|VALUE!|REF!|NAME\?|[,;\t])|//|```|sep=.$|\|?\s*:?--+[-:|\s]*$)"
)
_TRAILING_COMMENT = re.compile(r"\s(#\s|//).*")
_QUOTED = re.compile(r'"[^"]*"')
_NUMBER_START = re.compile(r"[($]?[-+\N{MINUS SIGN}]?\.?[0-9]\S*")
_ONLY_NUMBERS = re.compile(r"[-+.]?[0-9][-+.0-9eE,;|\s]*")
_GROUPED = re.compile(r"-?[1-9][0-9]{0,2}(,[0-9]{3})+(\.[0-9]+)?")


@dataclass(frozen=True)
class Layout:
    separator: str | None
    first_line: int
    width: int
    names: list[str] | None
    numeric: list[int]
    sample: list[Row]


def _lines(first_line: int, block: str) -> Iterator[tuple[int, str]]:
    numbered = enumerate(block.split("\n"), first_line)
    if not any(mark in block for mark in ("#", "//", "--", "sep=", "```")):
        return numbered
    return (
        (number, line if '"' in line else _TRAILING_COMMENT.sub("", line))
        for number, line in numbered
        if not _COMMENT.match(line)
    )


def split_rows(first_line: int, block: str, separator: str | None, place: str) -> Iterator[Row]:
    """Each row that is not blank or a comment, with the number of its last line."""
    lines = _lines(first_line, block)
    if '"' not in block:
        for number, line in lines:
            cells = line.split(separator)
            if any(map(str.strip, cells)):
                yield number, cells
        return
    number = first_line

    def texts() -> Iterator[str]:
        nonlocal number
        for number, line in lines:  # noqa: B007
            yield line if separator else " ".join(line.split())

    try:
        for cells in csv.reader(texts(), delimiter=separator or " ", skipinitialspace=True):
            # A lone "" is how pandas writes a missing value in a single column.
            if any(map(str.strip, cells)) or (cells == [""] and not separator):
                yield number, cells
    except csv.Error as error:
        raise InputError(f"{place}, line {number}: {error}. Is a quote left open?") from None


def _choose_separator(head: str, request: Request) -> str | None:
    lines = [_QUOTED.sub("q", line) for _, line in islice(_lines(1, head), _SAMPLE_LINES)]
    lines = [line.strip(" ") for line in lines if re.search(r"\w", line)]
    # Titles and headers stand in the first half, where only lines of bare numbers are surely data.
    half = len(lines) // 2
    body = [line for line in lines[half:] if re.search(r"[0-9q]", line)] or lines[half:]
    body += filter(_ONLY_NUMBERS.fullmatch, lines[:half])
    separator = next((mark for mark in _SEPARATORS if any(mark in line for line in body)), None)
    if separator == "\t" and not any(
        '"' in head or re.search(r"[A-Za-z]{2}|\t\t", line) for line in lines
    ):
        return None
    if separator != "," or request.options.decimal_comma is False:
        return separator
    numeric = [line for line in lines if re.match(r"[-+\N{MINUS SIGN}]?[0-9]", line)]
    words = [word for line in numeric for word in line.split() if "," in word]
    has_names = (
        any("," in line for line in lines[: lines.index(numeric[0])][-1:]) if numeric else True
    )
    if has_names or not words or request.bits_of or (request.name or "").isdigit():
        return separator
    is_decimal = all(DECIMAL_COMMA.fullmatch(word) for word in words)
    if is_decimal and request.options.decimal_comma:
        return None
    if is_decimal or (len(words) > 1 and all(_GROUPED.fullmatch(word) for word in words)):
        advice = "--decimal-comma for one number, or " if is_decimal else ""
        raise InputError(
            f"{request.place} is ambiguous: is {quoted(words[0])} one number or two columns?"
            f" Add {advice}--no-decimal-comma for columns."
        )
    return separator


def _is_counting(cells: Sequence[str]) -> bool:
    return list(cells) == [str(position) for position in range(len(cells))]


def _first_data_row(rows: Sequence[Row], is_value: Callable[[str], bool]) -> int | None:
    body = [row for _, row in rows[len(rows) // 2 :] if any(map(is_value, row))]
    width = len(body[0]) if body else 0
    numeric = {n for row in body if len(row) == width for n, c in enumerate(row) if is_value(c)}
    has_header = False
    for position, (number, row) in enumerate(rows):
        filled = [cell for cell in row if cell]
        # pandas heads unnamed columns with an empty cell and then 0, 1, 2.
        if not has_header and len(row) > 1 and not row[0] and _is_counting(row[1:]):
            has_header = True
            continue
        if filled and all(map(is_value, filled)):
            return position
        # A damaged first value must be reported, and not pass for a header.
        is_last_above = any(
            any(map(is_value, later)) for _, later in rows[position + 1 : position + 2]
        )
        is_missing = all(map(MISSING.fullmatch, row)) and is_last_above
        is_under_a_header = position and rows[position - 1][0] == number - 1 and width == 1
        is_mistyped = (len(row) == 1 and _NUMBER_START.fullmatch(row[0])) or (
            is_under_a_header
            and is_last_above
            and re.search(r"(?<!\w)[0-9]*\.[0-9]", " ".join(row))
        )
        if is_missing or is_mistyped:
            return position
        if len(row) == width:
            found = [row[n] for n in numeric if is_value(row[n])]
            is_named = len(found) < len(numeric) and all(cell.isdigit() for cell in found)
            if found and (has_header or not is_named or MISSING.fullmatch(row[min(numeric)])):
                return position
            has_header = not found and len(filled) > 1
    return next((n for n, (_, row) in enumerate(rows) if any(map(is_value, row))), None)


def _header_names(
    above: Sequence[Row], sample: Sequence[Row], separator: str | None
) -> list[str] | None:
    if not above:
        return None
    names, first_row = above[-1][1], sample[0][1]
    width = len(first_row)
    if width == 1:
        return [(separator or " ").join(names)]
    if len(names) == width - 1 and not first_row[-1]:
        return [*names, ""]
    # print(frame) gives its index no heading.
    if len(names) == width - 1 and len(sample) > 1 and _is_counting([row[0] for _, row in sample]):
        return ["", *names]
    is_padded_title = len(names) > 1 and names[0] and not any(names[1:])
    return names if len(names) == width and not is_padded_title else None


def find_layout(head: str, is_value: Callable[[str], bool], request: Request) -> Layout:
    separator = _choose_separator(head, request)
    found = islice(split_rows(1, head, separator, request.place), _SAMPLE_LINES)
    rows = [(number, [cell.strip() for cell in row]) for number, row in found]
    first = _first_data_row(rows, is_value)
    if request.options.header is False and rows:
        first = 0
    elif request.options.header and first == 0:
        first = 1 if len(rows) > 1 else None
    if first is None:
        what = (
            f", line {rows[-1][0]}: {quoted(' '.join(rows[-1][1]))} is not a number" if rows else ""
        )
        raise InputError(f"{request.place}{what}. The text holds no numbers.")
    above, sample = rows[:first], rows[first:]
    width = len(sample[0][1])
    names = _header_names(above, sample, separator)
    titles = above[:-1] if names else above
    if titles:
        title = quoted(" ".join(titles[0][1]).strip())
        request.note(f"skipped {counted(len(titles), 'line')} above the data as a title: {title}.")
    is_unsettled = request.options.header is None and not above and len(sample) > 1
    if is_unsettled and _is_counting(sample[0][1]) and "." in sample[1][1][0]:
        request.note(
            f"line {sample[0][0]} is read as data, but pandas writes such a header."
            " If it is one, add --header."
        )
    columns = [[row[n] for _, row in sample if n < len(row)] for n in range(width)]
    # In a single row without names, text among the numbers is a typing error, not a label.
    is_lone = names is None and len(sample) == 1
    numeric = [
        n
        for n, column in enumerate(columns)
        if any(map(is_value, column)) or width == 1 or (is_lone and (column[0] or n < width - 1))
    ]
    return Layout(separator, sample[0][0], width, names, numeric, sample)
