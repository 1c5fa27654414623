"""Works out from a table's first rows where its data begins, and what its columns are called."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice, zip_longest
from statistics import mode

from bf16cli.errors import InputError
from bf16cli.files.request import Request
from bf16cli.files.text.numbers import MISSING
from bf16cli.files.text.rows import SAMPLE_ROWS, Blocks, choose_separator, has_index, split_rows
from bf16cli.files.text.spooling import note_skipped
from bf16cli.text import quoted

IsValue = Callable[[str], bool]

MAX_COLUMNS = 1 << 21
_RULE = re.compile(r"(?=.*(---|===|-:|:-))[-+=:|\s]+")
_DAMAGED = re.compile(r"^[($]?[-+\N{MINUS SIGN}]?\.?[0-9]\S*$|\s-?\d*\.\d")
_YEAR = re.compile(r"19\d\d|20[0-3]\d")
# A number with a multiplication sign on one side only: 2 x 3 is a shape.
_FACTOR = re.compile(
    r"(?<![\w*])([\d.][-+\d.eE]{0,20} ?[*\xd7]$|(?<!\d )([*\xd7] ?\d|x ?1[eE]|x ?10+\^|x10+\b))"
)


@dataclass(frozen=True)
class Layout:
    separator: str | None
    first_line: int
    names: list[str] | None
    sample: list[list[str]]
    is_value: IsValue


def is_text(column: tuple[str, ...], is_value: IsValue) -> bool:
    values = [is_value(cell) for cell in column if not MISSING.fullmatch(cell)]
    return 2 * sum(values) < len(values)


def _first_data_row(rows: list[list[str]], is_value: IsValue) -> int:
    valued = [row for row in rows if any(map(is_value, row))]
    width = mode(map(len, valued[len(valued) // 2 :]))
    columns = zip(*(row for row in valued if len(row) == width), strict=True)
    labels = {n for n, column in enumerate(columns) if is_text(column, is_value)}
    is_headed = False
    for position, (row, below) in enumerate(zip_longest(rows, rows[1:], fillvalue=[""])):
        cells = [c for n, c in enumerate(row) if c and (len(row) != width or n not in labels)]
        values = [cell for cell in cells if is_value(cell)]
        words = [cell for cell in cells if not (is_value(cell) or MISSING.fullmatch(cell))]
        if _RULE.fullmatch(line := " ".join(row)) or (len(values) < 2 and _FACTOR.search(line)):
            continue
        # A damaged first row must be reported, and not pass for a header or a title.
        is_like_a_row = len(row) == width or is_value(row[0]) or (is_headed and width == 1)
        is_damaged = (is_like_a_row and "." in "".join(values)) or (
            len(row) == width and is_headed and bool(values or not words)
        )
        is_damaged |= not any(row) or (bool(words) and all(map(_DAMAGED.search, words)))
        if (cells and not words) or (is_damaged and any(map(is_value, below))):
            return position
        is_headed |= len(row) == width and all(row[1:])
    return rows.index(valued[0])


def _names(heading: list[str], sample: list[list[str]], separator: str | None) -> list[str] | None:
    width = len(sample[0])
    if width == 1:
        return [(separator or " ").join(heading)]
    if len(heading) == width - 1 and not sample[0][-1]:
        return [*heading, ""]
    # A printed frame gives its index no heading.
    is_keyed = not any("." in row[0] for row in sample) and "." in "".join(sample[0])
    if len(heading) == width - 1 and (has_index(sample) or (is_keyed and width > 2)):
        return ["", *heading]
    is_padded_title = heading[0] and not any(heading[1:]) and any(row[-1] for row in sample)
    return heading if len(heading) == width and not is_padded_title else None


def _is_numbered_header(row: list[str], below: list[str], line: int, request: Request) -> bool:
    """Numbers can name columns: 0, 1, 2 as pandas writes them, and years."""
    numbers = [cell for cell in row if cell[:1].isdigit()]
    counts = bool(numbers) and numbers == [*map(str, range(len(numbers)))]
    if counts and row[1:] == numbers and not row[0] and "." not in below[0]:
        return True
    are_years = len(row) > 1 and numbers and all(map(_YEAR.fullmatch, numbers))
    if are_years and not any(map(_YEAR.fullmatch, below)):
        raise InputError(
            f"{request.place} is ambiguous: is line {line} a header of years?"
            " If so, add `header=True`. If it is data, add `header=False`."
        )
    if counts and "." in below[-len(numbers)]:
        request.note(f"line {line} is read as data. If it is pandas' header, add `header=True`.")
    return False


def find_layout(blocks: Blocks, is_value: IsValue, request: Request) -> Layout:
    head = next(parts := blocks())[1]
    # A header as long as a block needs some rows below it.
    head += next(parts, (0, ""))[1] if head.count("\n") < SAMPLE_ROWS else ""
    separator, header, comments = choose_separator(head, request), request.options.header, [""]
    found = list(islice(split_rows(1, head, separator, request.place, comments), SAMPLE_ROWS))
    rows = [[cell.strip() for cell in row] for _, row in found]
    if max(map(len, rows), default=0) > MAX_COLUMNS:
        raise InputError(f"{request.place} has over {MAX_COLUMNS:,} columns. Save it as .npy.")
    if not any(is_value(cell) for row in rows for cell in row):
        last = f": {quoted(' '.join(rows[-1]))} is not a number" if rows else ""
        raise InputError(f"{request.place}{last}. It holds no numbers to read.")
    first = 0 if header is False else _first_data_row(rows, is_value)
    above = [row for row in rows[:first] if any(row) and not _RULE.fullmatch(" ".join(row))]
    names = _names(above[-1], rows[first:], separator) if above else None
    if not names and header is not False and first + 1 < len(rows):
        row, below = rows[first : first + 2]
        if header or (
            len(row) == len(below) and _is_numbered_header(row, below, found[first][0], request)
        ):
            above, names, first = [*above, row], row, first + 1
    lines = [" ".join(filter(None, row)) for row in above]
    is_sure = names and (header or (len(names) > 1 and not any(map(_DAMAGED.match, names))))
    skipped = lines[:-1] if is_sure else lines
    if factor := next(filter(_FACTOR.search, skipped), None):
        raise InputError(
            f"{request.place}: {quoted(factor)} looks like a factor for the values below it."
            " Print them in full, or put # before that line to read them as they stand."
        )
    note_skipped(request, "as a title or header", skipped)
    # np.savetxt writes its header as a comment.
    for comment in comments if request.name and not names else ():
        cells = [cell.strip() for cell in comment.strip("#/ \t").split(separator)]
        if len(cells) == len(rows[first]) and str(request.name).lower() in map(str.lower, cells):
            names = cells
    return Layout(separator, found[first][0], names, rows[first:], is_value)
