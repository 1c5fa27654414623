"""Works out from a table's first rows where its data begins, and which columns to read."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice

from bf16cli.errors import InputError, suggestion
from bf16cli.files.request import Request
from bf16cli.files.text.indexes import has_index
from bf16cli.files.text.numbers import MISSING
from bf16cli.files.text.rows import SAMPLE_ROWS, Row, choose_separator, split_rows
from bf16cli.files.text.spooling import note_skipped
from bf16cli.text import listed, quoted

IsValue = Callable[[str], bool]

MAX_COLUMNS = 1 << 21
RULE = re.compile(r"(?=.*(---|===|-:|:-))[-+=:|\s]+")
_NUMBER_START = re.compile(r"[($]?[-+\N{MINUS SIGN}]?\.?[0-9]")
_DAMAGED = re.compile(rf"^{_NUMBER_START.pattern}\S*$|\s-?\d*\.\d")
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

    @property
    def width(self) -> int:
        return len(self.sample[0])

    def column(self, n: int) -> list[str]:
        return [row[n] for row in self.sample if n < len(row)]


def _is_counting(cells: Sequence[str]) -> bool:
    return all(cell == str(position) for position, cell in enumerate(cells))


def _first_data_row(rows: Sequence[list[str]], is_value: IsValue) -> int:
    valued = [row for row in rows if any(map(is_value, row))]
    body = valued[len(valued) // 2 :]
    width = Counter(map(len, body)).most_common(1)[0][0]
    numeric = {n for row in body if len(row) == width for n, c in enumerate(row) if is_value(c)}

    def is_data(position: int, row: list[str]) -> bool:
        below = rows[position + 1 : position + 2] or [[""]]
        values, is_last = [*filter(is_value, row)], any(map(is_value, below[0]))
        # Unnamed columns are headed 0, 1, 2, with nothing above their index.
        is_numbered = len(row) > 1 and not row[0] and _is_counting(row[1:])
        if is_numbered and re.fullmatch(r"[^.]+", below[0][0]) and row is valued[0]:
            return False
        if RULE.fullmatch(line := " ".join(row)) or (len(values) < 2 and _FACTOR.search(line)):
            return False
        if len(row) != width:
            has_decimal = position and width == 1 and is_last and "." in "".join(values)
            leads = values[:1] == row[:1] and not re.fullmatch(r"[1-9]\d{0,3}", row[0])
            return bool(has_decimal or leads) or 2 * len(values) > len([*filter(None, row)])
        words = [row[n] for n in numeric if not (is_value(row[n]) or MISSING.fullmatch(row[n]))]
        if not words:
            return any(row[n] for n in numeric) or (is_last and (position > 0 or not row[0]))
        # A damaged first value must be reported, and not pass for a header.
        is_damaged = is_last and all(map(_DAMAGED.search, words))
        is_headed = any(len(above) == width and all(above[1:]) for above in rows[:position])
        # Whole numbers, such as years, may be among the names of the one header.
        is_header = not is_headed and all(map(str.isdigit, values)) and row is not valued[-1]
        return is_damaged or bool(values and not is_header)

    return next((n for n, row in enumerate(rows) if is_data(n, row)), rows.index(valued[0]))


def _header(names: list[str], sample: list[list[str]], separator: str | None) -> list[str] | None:
    width = len(sample[0])
    if width == 1:
        return [(separator or " ").join(names)]
    if len(names) == width - 1 and not sample[0][-1]:
        return [*names, ""]
    # A printed frame gives its index no heading.
    is_keyed = not any("." in row[0] for row in sample) and "." in "".join(sample[0])
    if len(names) == width - 1 and (has_index(sample) or (is_keyed and width > 2)):
        return ["", *names]
    is_padded_title = names[0] and not any(names[1:]) and any(row[-1] for row in sample)
    return names if len(names) == width and not is_padded_title else None


def find_layout(head: str, is_value: IsValue, request: Request) -> Layout:
    separator, header, comments = choose_separator(head, request), request.options.header, [""]
    found = islice(split_rows(1, head, separator, request.place, comments), SAMPLE_ROWS)
    numbered: list[Row] = [(number, [cell.strip() for cell in row]) for number, row in found]
    rows = [row for _, row in numbered]
    if max(map(len, rows), default=0) > MAX_COLUMNS:
        raise InputError(f"{request.place} has over {MAX_COLUMNS:,} columns. Save it as .npy.")
    if not any(is_value(cell) for row in rows for cell in row):
        last = f", line {numbered[-1][0]}: {quoted(' '.join(rows[-1]))}" if rows else ""
        what = last and f"{last} is not a number"
        raise InputError(f"{request.place}{what}. It holds no numbers to read.")
    first = 0 if header is False else _first_data_row(rows, is_value)
    above = [row for row in rows[:first] if any(row) and not RULE.fullmatch(" ".join(row))]
    names = _header(above[-1], rows[first:], separator) if above else None
    if header and not names and first + 1 < len(rows):
        above, names, first = [*above, rows[first]], rows[first], first + 1
    sample, lines = rows[first:], [" ".join(filter(None, row)) for row in above]
    is_unsure = not header and (len(names or "") < 2 or any(map(_NUMBER_START.match, names or "")))
    skipped = lines if is_unsure else lines[: -1 if names else None]
    if factor := next(filter(_FACTOR.search, skipped), None):
        raise InputError(
            f"{request.place}: {quoted(factor)} looks like a factor for the values below it."
            " Print them in full, or put # before that line to read them as they stand."
        )
    note_skipped(request, "as a title or header", skipped)
    if not names and request.name is not None:
        headings = (line.strip("#/ \t").split(separator) for line in comments)
        fitting = ([*map(str.strip, cells)] for cells in headings if len(cells) == len(sample[0]))
        names = next((c for c in fitting if request.name.lower() in map(str.lower, c)), None)
    if header is None and not names and _is_counting(rows[first]) and "." in sample[-1][0]:
        request.note(
            f"line {numbered[first][0]} is read as data, but pandas writes such a header."
            " If it is one, add `header=True`."
        )
    return Layout(separator, numbered[first][0], names, sample, is_value)


def _named_column(layout: Layout, name: str, place: str) -> int:
    names = layout.names or []
    found = [n for n, known in enumerate(names) if known == name] or [
        n for n, known in enumerate(names) if known.casefold() == name.casefold()
    ]
    if len(found) > 1:
        raise InputError(f"{place} has two columns named {quoted(name)}. Use a position: :0")
    if found or (name.isdecimal() and len(name) < 10 and int(name) < layout.width):
        return found[0] if found else int(name)
    known = listed([n for n in names if n]) or f"0 to {layout.width - 1}"
    raise InputError(
        f"{place} has no column {quoted(name)}.{suggestion(name, names)} Its columns are {known}."
    )


def choose_columns(layout: Layout, request: Request) -> tuple[list[int], list[int]]:
    """The columns to read, and the nameless ones that are empty in the first rows."""
    if request.name is not None:
        return [_named_column(layout, request.name, request.place)], []
    names, is_lone = layout.names or [""] * layout.width, len(layout.sample) == 1
    chosen, empty, labels = list[int](), list[int](), list[int]()
    for n, name in enumerate(names):
        column = layout.column(n)
        if not name and not any(column) and (n + 1 == len(names) or layout.names or not is_lone):
            empty.append(n)
            continue
        values = sum(map(layout.is_value, column))
        words = len(column) - values - sum(bool(MISSING.fullmatch(cell)) for cell in column)
        # Without a name, text among numbers is a typing error, and so is text in a single row.
        is_numeric = values >= words or (not layout.names and (values or is_lone))
        (chosen if is_numeric or layout.width == 1 else labels).append(n)
    is_first = len(chosen) > 1 and empty[: chosen[0]] == [*range(chosen[0])]
    if layout.names and is_first and names[chosen[0]] in ("", "Unnamed: 0"):
        labels.insert(0, chosen.pop(0))
    if not chosen:
        raise InputError(f"{request.place}: no column is mostly numbers. Name one, as in :0")
    skipped = (names[n] or ", ".join(layout.column(n)[:3]) for n in labels)
    note_skipped(request, "the columns that hold an index or text", skipped)
    return chosen, empty
