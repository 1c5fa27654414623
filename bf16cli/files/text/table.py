"""Text in rows and columns: CSV, a column of numbers, the output of savetxt."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace

from bf16cli.errors import InputError
from bf16cli.files.request import Request
from bf16cli.files.text.indexes import refuse_index
from bf16cli.files.text.layout import RULE, Layout, choose_columns, find_layout
from bf16cli.files.text.numbers import (
    MISSING,
    BadCell,
    Numbers,
    note_lost_digits,
    uses_decimal_comma,
)
from bf16cli.files.text.rows import Row, split_rows
from bf16cli.files.text.spooling import CellSpool, note_skipped, without_gaps
from bf16cli.files.text.words import choose_words, is_word, wants_words
from bf16cli.tensors.tensor import Tensor
from bf16cli.tensors.views import transposed
from bf16cli.text import counted

_SUMMARY = re.compile(r"(grand )?(totals?|sum|mean|average):?", re.I)


class _Collector:
    """Checks rows against the layout, and spools the chosen cells in row order."""

    def __init__(self, layout: Layout, columns: list[int], spool: CellSpool, place: str) -> None:
        self.layout, self.columns, self.spool, self.place = layout, columns, spool, place
        self.remarks: list[str] = []
        # A row that only the table's end can explain: a footer, or the rest of wrapped numbers.
        self.ending: Row | None = None
        self.last: Row = 0, [""]

    def add(self, first_line: int, block: str) -> None:
        layout, columns, width = self.layout, self.columns, self.layout.width
        if width == 1 and first_line >= layout.first_line and not self.ending and "#" not in block:
            with suppress(BadCell):
                return self.spool.add(list(filter(None, block.split("\n"))))
        lines, chosen, comments = [], [], list[str]()
        for number, row in split_rows(first_line, block, layout.separator, self.place, comments):
            if number < layout.first_line:
                continue
            if len(row) == width and not self.ending and row[0][-1:] not in (":", "-"):
                chosen += [row[column] for column in columns]
            elif cells := self._odd_row(number, row):
                chosen += cells
            else:
                continue
            lines.append(number)
            self.last = number, row
        self.remarks += [comment for comment in comments if re.search(r"\d", comment)]
        try:
            self.spool.add(chosen)
        except BadCell as bad:
            row_index, position = divmod(bad.position, len(columns))
            name = layout.names[columns[position]] if layout.names else columns[position]
            where = f"line {lines[row_index]}" + (f", column {name}" if width > 1 else "")
            raise InputError(f"{self.place}, {where}: {bad.problem}") from None

    def _odd_row(self, number: int, row: list[str]) -> list[str]:
        layout, used = self.layout, self.columns[-1] + 1
        filled, line = [cell.strip() for cell in row if cell.strip()], " ".join(row)
        values = sum(layout.is_value(cell) or bool(MISSING.fullmatch(cell)) for cell in filled)
        if 2 * values < len(filled) or (layout.width > 1 and RULE.fullmatch(line)):
            self.ending = self.ending or (number, row)
            self.remarks += [] if RULE.fullmatch(line) else [line]
            return []
        is_open = not layout.sample[0][-1]
        # Rows may differ in the separators that trail them.
        fits = len(row) >= layout.width - is_open and not "".join(row[layout.width :]).strip()
        if not self.ending and fits and len(row) >= used:
            return [row[column] for column in self.columns]
        is_wrapped = is_open and not layout.names and len(self.columns) == used > len(filled)
        if not self.ending and is_wrapped and all(map(str.strip, row[:-1])):
            self.ending = number, row
            return filled
        number, row = self.ending or (number, row)
        sizes = f"has {counted(len(row), 'value')}, but line {layout.first_line} has {layout.width}"
        raise InputError(
            f"{self.place}, line {number}: this row"
            f" {sizes if len(row) != layout.width else 'is not numbers'}."
            " Write nan for a missing value, or put # before a line that is not data."
        )


def _tensors(flat: Tensor, names: list[str]) -> list[Tensor]:
    """One for each column of the rows that `flat` holds."""
    rows = flat.count // len(names)
    by_column = transposed(replace(flat, shape=(rows, len(names))), (1, 0))

    def column(first: int, name: str) -> Tensor:
        named = replace(flat, name=name, label=f"{flat.label}:{name}", shape=(rows,))
        return replace(named, read=lambda start, stop: by_column.read(first + start, first + stop))

    return [column(place * rows, name) for place, name in enumerate(names)]


def read_table(
    head: str, blocks: Callable[[], Iterable[tuple[int, str]]], request: Request
) -> list[Tensor]:
    options, place, is_hex = request.options, request.place, wants_words(request)
    accepts = Numbers(options.fmt, options.decimal_comma).accepts
    layout = find_layout(head, lambda cell: accepts(cell) or is_word(cell, not is_hex), request)
    columns, empty = choose_columns(layout, request)
    if not layout.names and request.name is None:
        # An index may stand behind a label, as in: step 1 loss 0.5
        for first in {0, columns[0]}:
            rows_from = [row[first:] for row in layout.sample if row[first:]]
            refuse_index(
                rows_from, request, is_hex, min((n for n in columns if n > first), default=1)
            )
    if empty:
        # A sparse column may have its first value anywhere.
        rows = (row for part in blocks() for row in split_rows(*part, layout.separator, place, []))
        body = (row for number, row in rows if number >= layout.first_line)
        late = {n for row in body for n in empty if n < len(row) and row[n].strip()}
        columns = sorted({*columns, *late})
    sample = [cell for n in columns[:1000] for cell in layout.column(n)]
    decimal_comma = options.decimal_comma
    if decimal_comma is None:
        decimal_comma = uses_decimal_comma([cell for row in layout.sample for cell in row[:1000]])
    words = choose_words(sample, request)
    spool = CellSpool(words or Numbers(options.fmt, decimal_comma, options.skips_missing), request)
    collector = _Collector(layout, columns, spool, place)
    for first_line, block in blocks():
        collector.add(first_line, block)
    number, last = collector.last
    if _SUMMARY.fullmatch(last[0].strip()):
        raise InputError(f"{place}, line {number}: remove this summary row; it is not data.")
    note_lost_digits(sample, request)
    note_skipped(request, "as a comment or footer", collector.remarks)
    flat = replace(spool.flat(), name=request.name or place, label=request.label)
    count, rest = divmod(flat.count, len(columns))
    if layout.names and len(columns) > 1:
        names = [layout.names[column] or str(column) for column in columns]
        is_unique = len(set(names)) == len(names)
        return without_gaps(_tensors(flat, names if is_unique else [*map(str, columns)]), request)
    if min(count, len(columns)) > 1 and not rest and not words:
        flat = replace(flat, shape=(count, len(columns)), has_shape=True)
    return without_gaps([flat], request)
