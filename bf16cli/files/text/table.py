"""Text in rows and columns: CSV, a column of numbers, the output of savetxt."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

from bf16cli.errors import InputError, suggestion
from bf16cli.files.request import Request
from bf16cli.files.text.layout import Layout, split_rows
from bf16cli.files.text.numbers import BadCell, Cells
from bf16cli.files.text.spooling import CellSpool
from bf16cli.tensors.tensor import Source, Tensor
from bf16cli.tensors.views import transposed
from bf16cli.text import counted, listed, quoted

_SUMMARY = re.compile(r"(grand )?(totals?|sum|mean|average):?", re.I)


def _named_column(layout: Layout, request: Request) -> int:
    name, names = request.name or "", layout.names or []
    found = [n for n, known in enumerate(names) if known == name] or [
        n for n, known in enumerate(names) if known.casefold() == name.casefold()
    ]
    if len(found) > 1:
        raise InputError(
            f"{request.place} has two columns named {quoted(name)}. Use a position: :0"
        )
    if found:
        return found[0]
    if name.isdecimal() and len(name) < 10 and int(name) < layout.width:
        return int(name)
    known = listed([n for n in names if n]) or f"0 to {layout.width - 1}"
    raise InputError(
        f"{request.place} has no column {quoted(name)}.{suggestion(name, names)}"
        f" Its columns are {known}."
    )


def choose_columns(layout: Layout, request: Request) -> list[int]:
    if request.name is not None:
        return [_named_column(layout, request)]
    columns, names = layout.numeric, layout.names
    others = set(range(layout.width)) - set(columns)
    if names and names[0] in ("", "Unnamed: 0") and len(columns) > 1 and columns[0] == 0:
        columns = columns[1:]
        if len(columns) == 1:
            request.note("skipped the header and the index column that pandas writes.")
    elif names and layout.width == 1:
        request.note(f"read {quoted(names[0])} as a header.")
    elif any(row[n] for _, row in layout.sample for n in others if n < len(row)):
        request.note("skipped the columns that hold no numbers.")
    if not columns:
        raise InputError(f"{request.place}, line {layout.first_line}: there are no numbers.")
    return columns


class _Collector:
    """Checks rows against the layout, and spools the chosen cells in row order."""

    def __init__(
        self, layout: Layout, columns: Sequence[int], spool: CellSpool, place: str
    ) -> None:
        self.layout, self.columns, self.spool, self.place = layout, columns, spool, place
        # Numbers that merely wrap, as in a C initialiser, may end on a short row.
        self.may_wrap = (
            layout.names is None
            and len(columns) > 1
            and (layout.separator is None or not layout.sample[0][1][-1])
            and columns[-1] == len(columns) - 1
        )
        self.short_row: tuple[int, int] | None = None
        self.last_row: tuple[int, list[str]] = layout.sample[0]

    def add(self, first_line: int, block: str) -> None:
        if self.layout.width == 1 and first_line >= self.layout.first_line:
            with suppress(BadCell):
                self.spool.add(list(filter(None, block.split("\n"))))
                return
        lines, chosen = [], []
        for number, row in split_rows(first_line, block, self.layout.separator, self.place):
            if number < self.layout.first_line:
                continue
            if len(row) == self.layout.width and not self.short_row:
                chosen += [row[column] for column in self.columns]
            else:
                chosen += self._odd_row(number, row)
            lines.append(number)
            self.last_row = number, row
        try:
            self.spool.add(chosen)
        except BadCell as bad:
            row_index, position = divmod(bad.position, len(self.columns))
            column, names = self.columns[position], self.layout.names
            where = (
                f", column {names[column] if names else column}" if self.layout.width > 1 else ""
            )
            raise InputError(
                f"{self.place}, line {lines[row_index]}{where}: {bad.problem}"
            ) from None

    def _odd_row(self, number: int, row: list[str]) -> list[str]:
        width, used = self.layout.width, self.columns[-1] + 1
        filled = len(row) - next(
            n for n, cell in enumerate(row[::-1]) if cell.strip() or n + 1 == len(row)
        )
        if not self.short_row:
            if used <= filled <= width and (len(row) > width or not self.layout.sample[0][1][-1]):
                return [row[column] for column in self.columns]
            if self.may_wrap and filled < used:
                self.short_row = number, filled
                return row[:filled]
        number, count = self.short_row or (number, len(row))
        raise InputError(
            f"{self.place}, line {number}: this row has {counted(count, 'value')},"
            f" but line {self.layout.first_line} has {width}."
        )


def read_table(
    blocks: Iterable[tuple[int, str]],
    layout: Layout,
    columns: list[int],
    cells: Cells,
    request: Request,
) -> Source:
    collector = _Collector(layout, columns, CellSpool(cells, request), request.place)
    for first_line, block in blocks:
        collector.add(first_line, block)
    number, last = collector.last_row
    if _SUMMARY.fullmatch(last[0].strip()):
        raise InputError(
            f"{request.place}, line {number}: remove this summary row; it is not data."
        )
    flat = replace(collector.spool.flat(), name=request.name or request.place, label=request.label)
    rows = flat.count // len(columns)
    if len(columns) == 1 or collector.short_row or (rows == 1 and not layout.names):
        return Source([flat])
    matrix = replace(flat, shape=(rows, len(columns)), has_shape=True)
    if not layout.names:
        return Source([matrix])
    by_column = transposed(matrix, (1, 0))

    def column_tensor(place: int, name: str) -> Tensor:
        return replace(
            flat,
            name=name,
            label=f"{request.path}:{name}",
            shape=(rows,),
            read=lambda start, stop: by_column.read(place * rows + start, place * rows + stop),
        )

    names = [layout.names[column] or str(column) for column in columns]
    if len(set(names)) < len(names):
        names = [str(column) for column in columns]
    return Source([column_tensor(place, name) for place, name in enumerate(names)], True)
