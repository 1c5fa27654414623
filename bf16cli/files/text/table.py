"""Text in rows and columns: CSV, a column of numbers, the output of savetxt."""

import re
from contextlib import suppress
from dataclasses import replace
from itertools import zip_longest

from bf16cli.errors import InputError, suggestion
from bf16cli.files.request import Request
from bf16cli.files.text.layout import Layout, find_layout, is_text
from bf16cli.files.text.numbers import MISSING, Numbers, note_lost_digits, uses_decimal_comma
from bf16cli.files.text.rows import Blocks, refuse_index, split_rows
from bf16cli.files.text.spooling import CellSpool, note_skipped
from bf16cli.files.text.words import choose_words, is_word, wants_words
from bf16cli.tensors.tensor import Tensor
from bf16cli.tensors.views import transposed
from bf16cli.text import counted, listed, quoted

_SUMMARY = re.compile(r"\s*(grand )?(totals?|sum|mean|average):?\s*", re.I)


def _named_column(layout: Layout, name: str, place: str) -> int:
    names, width = layout.names or [], len(layout.sample[0])
    found = [n for n, known in enumerate(names) if known == name]
    found = found or [n for n, known in enumerate(names) if known.casefold() == name.casefold()]
    if len(found) > 1:
        raise InputError(f"{place} has two columns named {quoted(name)}. Use a position: :0")
    if found or (name.isdecimal() and len(name) < 10 and int(name) < width):
        return found[0] if found else int(name)
    known = listed([n for n in names if n]) or f"0 to {width - 1}"
    raise InputError(
        f"{place} has no column {quoted(name)}.{suggestion(name, names)} Its columns are {known}."
    )


def _numeric_columns(layout: Layout, blocks: Blocks, request: Request) -> list[int]:
    """All but labels, pandas' index, and columns with neither a name nor a cell."""
    names = layout.names or [""] * len(layout.sample[0])
    columns = list(zip_longest(*layout.sample, fillvalue=""))[: len(names)]
    empty = {n for n, column in enumerate(columns) if not names[n] and not any(column)}
    # A sparse column may have its first value anywhere.
    for part in blocks() if empty else ():
        for line, row in split_rows(*part, layout.separator, request.place, []):
            empty -= {
                n for n in empty if line >= layout.first_line and "".join(row[n : n + 1]).strip()
            }
    labels = [n for n, column in enumerate(columns) if is_text(column, layout.is_value)]
    if not layout.names:
        # Without a name, text among numbers is a typing error, and so is any gap in a single row.
        labels = [
            n for n in labels if len(columns[n]) > 1 and not any(map(layout.is_value, columns[n]))
        ]
        empty &= {len(names) - 1} if len(layout.sample) == 1 else empty
    chosen = sorted({*range(len(names))} - empty - {*labels}) or [0]
    if not layout.names:
        # An index may stand behind a label, as in: step 1 loss 0.5
        for first in {0, chosen[0]}:
            rows = [row[first:] for row in layout.sample if row[first:]]
            refuse_index(rows, request, wants_words(request), min({*chosen} - {first}, default=1))
    elif (
        len(chosen) > 1 and names[chosen[0]] in ("", "Unnamed: 0") and empty >= {*range(chosen[0])}
    ):
        labels.insert(0, chosen.pop(0))
    skipped = (names[n] or ", ".join(columns[n][:3]) for n in labels if n != chosen[0])
    note_skipped(request, "the columns that hold an index or text", skipped)
    return chosen


def _spool_rows(
    layout: Layout, columns: list[int], blocks: Blocks, spool: CellSpool, request: Request
) -> None:
    place, width, is_open = request.place, len(layout.sample[0]), not layout.sample[0][-1]
    comments, footer, lines, last = list[str](), list[str](), list[int](), (0, "")
    # The refusal of a row that only the table's end can explain: a footer, or a short last row.
    ending = ""

    def where(position: int) -> str:
        index, column = position // len(columns), columns[position % len(columns)]
        name = layout.names[column] if layout.names else column
        return f"line {lines[index]}" + (f", column {name}" if width > 1 else "")

    for first_line, block in blocks():
        if width == 1 and first_line >= layout.first_line and not ending and "#" not in block:
            with suppress(InputError):
                spool.add(list(filter(None, block.split("\n"))))
                continue
        lines, cells = [], list[str]()
        for line, row in split_rows(first_line, block, layout.separator, place, comments):
            if line < layout.first_line:
                continue
            if len(row) != width or ending or row[0].endswith(":"):
                filled = [cell.strip() for cell in row if cell.strip()]
                values = sum(layout.is_value(c) or bool(MISSING.fullmatch(c)) for c in filled)
                unfit = (
                    f"{place}, line {line}: this row has {counted(values, 'value')}, but line"
                    f" {layout.first_line} has {counted(width, 'cell')}. Write nan for a missing"
                    " value, or put # before a line that is not data."
                )
                if 2 * values < len(filled):
                    ending = ending or unfit
                    footer.append(" ".join(row))
                    continue
                # Rows may differ in the separators that trail them.
                is_short = len(row) < max(width - is_open, columns[-1] + 1)
                is_wrapped = is_open and not layout.names and len(columns) == width - 1
                if ending or "".join(row[width:]).strip() or (is_short and not is_wrapped):
                    raise InputError(ending or unfit)
                if is_short:
                    lines.append(line)
                    cells, ending = cells + (row if row[-1].strip() else row[:-1]), unfit
                    continue
            lines.append(line)
            cells += [row[column] for column in columns]
            last = line, row[0]
        spool.add(cells, where)
    if _SUMMARY.fullmatch(last[1]):
        raise InputError(f"{place}, line {last[0]}: remove this summary row; it is not data.")
    note_skipped(
        request, "as a comment or footer", [*filter(re.compile(r"\d").search, comments), *footer]
    )


def _by_column(flat: Tensor, names: list[str]) -> list[Tensor]:
    rows = flat.count // len(names)
    read = transposed(replace(flat, shape=(rows, len(names))), (1, 0)).read

    def column(first: int, name: str) -> Tensor:
        named = replace(flat, name=name, label=f"{flat.label}:{name}", shape=(rows,))
        return replace(named, read=lambda start, stop: read(first + start, first + stop))

    return [column(place * rows, name) for place, name in enumerate(names)]


def read_table(blocks: Blocks, request: Request) -> list[Tensor]:
    options, is_hex = request.options, wants_words(request)
    accepts = Numbers(options.fmt, options.decimal_comma).accepts
    layout = find_layout(blocks, lambda cell: accepts(cell) or is_word(cell, not is_hex), request)
    if request.name is None:
        columns = _numeric_columns(layout, blocks, request)
    else:
        columns = [_named_column(layout, request.name, request.place)]
    sample = [row[n] for n in columns[:1000] for row in layout.sample if n < len(row)]
    decimal_comma = uses_decimal_comma([c for row in layout.sample for c in row[:1000]], request)
    spool = CellSpool(request, words := choose_words(sample, request), decimal_comma)
    _spool_rows(layout, columns, blocks, spool, request)
    note_lost_digits(sample, request)
    flat = replace(spool.flat(), name=request.name or request.place, label=request.label)
    if layout.names and len(columns) > 1:
        names = [layout.names[column] or str(column) for column in columns]
        return _by_column(flat, names if len({*names}) == len(names) else [*map(str, columns)])
    count, rest = divmod(flat.count, len(columns))
    is_matrix = min(count, len(columns)) > 1 and not rest and not words
    return [replace(flat, shape=(count, len(columns)), has_shape=True) if is_matrix else flat]
