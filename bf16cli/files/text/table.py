"""Text in rows and columns: CSV, a column of numbers, the output of savetxt."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice, zip_longest
from operator import itemgetter
from statistics import mode

from bf16cli.errors import InputError, suggestion
from bf16cli.files.request import ReadRequest
from bf16cli.files.text.index import counts_rows, has_index, index_beside_decimals
from bf16cli.files.text.labels import check_order, keep_labels
from bf16cli.files.text.numbers import MISSING, CellSpool, are_written_whole
from bf16cli.files.text.rows import Blocks, choose_separator, comments_in, split_rows
from bf16cli.files.text.skipping import (
    FACTOR,
    forms_of,
    holds_a_number,
    holds_a_value,
    left_out,
    note_skipped,
    refuse_factor,
)
from bf16cli.files.text.words import choose_words, is_text_column, is_value
from bf16cli.tensors.tensor import Tensor
from bf16cli.tensors.views import transposed
from bf16cli.text import counted, listed, quoted, typed

_SAMPLE_ROWS = 200
MAX_COLUMNS = 1 << 21
# A line under a header.
_RULE = re.compile(r"(?=.*(---|===|-:|:-))[-+=:|\s]+")
# A cell that is no number, but was probably meant as one.
_DAMAGED = re.compile(r"^[($]?[-+\N{MINUS SIGN}]?\.?[0-9]\S*$|\s-?\d*\.\d")
_PRINT_ALONE = "Print the values alone or as CSV"
_SIGNS = ("+", "-", "\N{MINUS SIGN}", "\N{EN DASH}")
_YEAR = re.compile(r"19\d\d|20[0-3]\d")
# What pandas calls its index.
_INDEX_NAMES = ("", "Unnamed: 0")
_SUMMARY = re.compile(r"\s*(grand )?(totals?|sum|mean|average):?\s*", re.I)


def _may_have_lost_digits(cells: list[str]) -> bool:
    """As under %.4f: all have the same number of decimals, and one has at most two digits left."""
    is_fixed = len({len(cell.partition(".")[2]) for cell in cells}) == 1
    return is_fixed and any(re.fullmatch(r"[-+]?0\.(?=\d{3,8}$)0*[1-9]?\d", c) for c in cells)


def _picker(columns: list[int]) -> Callable[[list[str]], Sequence[str]]:
    """Takes these cells from a row, faster than a loop does."""
    return itemgetter(*columns) if columns[1:] else itemgetter(slice(columns[0], columns[0] + 1))


class Table:
    """Its first rows tell where the data begins, and what the columns hold and are called."""

    def __init__(self, blocks: Blocks, request: ReadRequest) -> None:
        self.blocks, self.request, self.place = blocks, request, request.place
        self._is_value = partial(is_value, request)
        # A header may be as long as a block, and needs some rows below it.
        head = "".join(block for _, block in islice(blocks(), 2))
        self.separator = choose_separator(head, request)
        found = list(islice(split_rows(1, head, self.separator), _SAMPLE_ROWS))
        found = [(line, row) for line, row in found if not _RULE.fullmatch(" ".join(row))]
        rows = [[cell.strip() for cell in row] for _, row in found]
        if max(map(len, rows), default=0) > MAX_COLUMNS:
            raise InputError(f"{self.place} has over {MAX_COLUMNS:,} columns. Save it as .npy.")
        if not any(self._is_value(cell) for row in rows for cell in row):
            raise self._without_values(found)
        first = self._first_data_row(rows)
        above = [row for row in rows[:first] if any(row)]
        self.names = self._names(above[-1], rows[first:]) if above else []
        if not self.names and rows[first + 1 :] and self._is_header(*rows[first : first + 2]):
            above, first = [*above, rows[first]], first + 1
            self.names = self._names(above[-1], rows[first:])
        self.first_line, self.sample, self.width = found[first][0], rows[first:], len(rows[first])
        # The columns that are not read, each with whether whole numbers in it are labels.
        self._skipped: dict[int, bool] = {}
        self._skip_titles({line: " ".join(filter(None, row)) for line, row in found[:first]})
        if request.name and not self.names:
            self.names = self._names_in_a_comment(head, request.name)

    def _without_values(self, rows: list[tuple[int, list[str]]]) -> InputError:
        line, row = rows[-1] if rows else (1, [])
        if joined := next(filter(holds_a_number, row), None):
            problem = f"the number in {quoted(joined.strip())} is joined to other text"
            advice = "Put spaces around each value, or print the values alone or as CSV"
        else:
            problem = f"{quoted(' '.join(row).strip())} is not a number"
            advice = (
                f"The text holds no numbers that stand alone, in rows or in a list. {_PRINT_ALONE}"
            )
        return InputError(f"{self.place}, line {line}: {problem}. {advice}.")

    def _skip_titles(self, above: dict[int, str]) -> None:
        request, titles = (
            self.request,
            [(n, text.strip()) for n, text in above.items() if text.strip()],
        )
        # A plain header is expected, and needs no note.
        if len(self.names) > 1 and not any(map(_DAMAGED.match, self.names)):
            del titles[-1:]
        refuse_factor(request, (title for _, title in titles))
        for line, title in titles if request.options.is_compared and not request.name else ():
            is_header = len(self.names) > 1 and line == max(above)
            if not is_header and holds_a_value(title, request):
                advice = "Put # before a line that is not data, or name a column."
                raise left_out(request, f"line {line}", title, advice)
        for _, title in titles:
            keep_labels(request, title.lower(), is_title=True)
        note_skipped(request, "as a title or header", (title for _, title in titles))

    def _names_in_a_comment(self, head: str, wanted: str) -> list[str]:
        """np.savetxt writes its header as a comment."""
        for comment in reversed(comments_in(head)):
            cells = [cell.strip() for cell in comment.strip("#/ \t").split(self.separator)]
            if len(cells) == self.width and wanted.lower() in map(str.lower, cells):
                return cells
        return []

    def _first_data_row(self, rows: list[list[str]]) -> int:
        valued = [row for row in rows if any(map(self._is_value, row))]
        if self.request.options.header is False:
            return 0
        width, is_below_header = mode(map(len, valued[len(valued) // 2 :])), False
        columns = zip(*(row for row in valued if len(row) == width), strict=True)
        labels = {n for n, column in enumerate(columns) if is_text_column(column, self.request)}
        for position, (row, below) in enumerate(zip_longest(rows, rows[1:], fillvalue=[""])):
            fits = len(row) == width
            cells = [cell for n, cell in enumerate(row) if cell and not (fits and n in labels)]
            values = [cell for cell in cells if self._is_value(cell)]
            words = [cell for cell in {*cells} - {*values} if not MISSING.fullmatch(cell)]
            if cells and not words:
                return position
            # A damaged first row must be reported, and not pass for a header or a title.
            has_decimals = "." in "".join(values)
            if fits:
                has_typing_errors = all(map(_DAMAGED.search, words)) if words else not any(row)
                follows_header = is_below_header and bool(values or not words)
                is_damaged = has_typing_errors or has_decimals or follows_header
            else:
                is_mostly_values = 2 * len(values) > len(cells)
                begins_with_decimal = row[0] in values and "." in row[0]
                follows_header = is_below_header and width == 1 and has_decimals
                is_damaged = is_mostly_values or begins_with_decimal or follows_header
            if is_damaged and any(map(self._is_value, below)) and not FACTOR.search(" ".join(row)):
                return position
            is_below_header |= fits and all(row[1:])
        return rows.index(valued[0])

    def _names(self, heading: list[str], sample: list[list[str]]) -> list[str]:
        """The names of the columns, or none if the row above them is a title."""
        width, ends_in_separator = len(sample[0]), not sample[0][-1]
        if width == 1:
            return [(self.separator or " ").join(heading)]
        if len(heading) == width - 1:
            if ends_in_separator:
                return [*heading, ""]
            # A printed frame gives its index no heading.
            has_decimals = "." in "".join(sample[0])
            has_keys = width > 2 and has_decimals and not any("." in row[0] for row in sample)
            return ["", *heading] if has_keys or has_index(sample) else []
        # A spreadsheet pads a title with empty cells.
        is_title = heading[0] and not any(heading[1:]) and any(row[-1] for row in sample)
        return heading if len(heading) == width and not is_title else []

    def _is_header(self, row: list[str], below: list[str]) -> bool:
        """Numbers can name columns: years, and 0, 1, 2 as pandas writes them."""
        if self.request.options.header is not None:
            return self.request.options.header
        numbers = [cell for cell in row if self._is_value(cell)]
        are_years = len(row) > 1 and numbers and all(map(_YEAR.fullmatch, numbers))
        if are_years and not any(map(_YEAR.fullmatch, below)):
            raise InputError(
                f"{self.place} is ambiguous: is {quoted(' '.join(row))} a header of years?"
                " If so, add `header=True`. If it is data, add `header=False`."
            )
        are_positions = bool(numbers) and numbers == [*map(str, range(len(numbers)))]
        if are_positions and row == ["", *numbers] and "." not in below[0]:
            return True
        if are_positions and row[-1] in numbers and "." in "".join(below[-len(numbers) :][:1]):
            self.request.note("the first row is read as data. For a header, add `header=True`.")
        return False

    def _named_column(self, name: str) -> int:
        found = [n for n, known in enumerate(self.names) if known == name]
        found = found or [n for n, known in enumerate(self.names) if known.lower() == name.lower()]
        found = found or [n for n in range(self.width) if str(n) == name]
        if len(found) == 1:
            return found[0]
        known = listed([*filter(None, self.names)]) or f"0 to {self.width - 1}"
        advice = " Use a position, as in :0." if found else suggestion(name, self.names)
        what = f"{'several columns' if found else 'no column'} {quoted(name)}"
        raise InputError(f"{self.place} has {what}.{advice} Its columns are {known}.")

    def _used_columns(self, names: list[str], columns: list[tuple[str, ...]]) -> list[int]:
        """Those that have a name or a cell."""
        empty = {n for n, column in enumerate(columns) if not names[n] and not any(column)}
        # A sparse column may have its first value anywhere.
        for part in self.blocks() if empty else ():
            rows = (row for n, row in split_rows(*part, self.separator) if n > self.first_line)
            empty -= {n for row in rows for n in empty if n < len(row) and row[n].strip()}
        return [n for n in range(self.width) if n not in empty]

    @property
    def _filled_width(self) -> int:
        """Without the empty cell that follows a trailing separator."""
        return self.width if self.sample[0][-1] else self.width - 1

    def _numeric_columns(self) -> list[int]:
        """All but labels, pandas' index, and unused columns."""
        if not self.names and len(self.sample) == 1:
            self._refuse_indexes(chosen := list(range(self._filled_width)))
            return chosen
        names = self.names or [""] * self.width
        columns = list(zip_longest(*self.sample, fillvalue=""))[: self.width]
        used = self._used_columns(names, columns)
        # Without a name, text among numbers is a typing error.
        may_be_labels = (n for n in used if self.names or not any(map(self._is_value, columns[n])))
        labels = {n for n in may_be_labels if is_text_column(columns[n], self.request)}
        chosen = [n for n in used if n not in labels] or used
        if not self.names:
            self._refuse_indexes(chosen)
        elif chosen[1:] and chosen[0] == used[0] and names[used[0]] in _INDEX_NAMES:
            del chosen[0]
        skipped = sorted({*used} - {*chosen})
        if not self.names or self.request.options.is_compared or self.request.options.is_judged:
            # Without a header, a label stands before its values, and they do not just count rows.
            may_have_labels = not skipped or not counts_rows(columns[chosen[-1]])
            self._skipped = {
                n: bool(self.names) or (n < chosen[-1] and may_have_labels) for n in skipped
            }
        self.request.labels.has_header = bool(self.names and skipped)
        if len(chosen) == 1 < len(self.names):
            keep_labels(self.request, self.names[chosen[0]].lower(), is_title=True)
        pieces = (names[n] or ", ".join(columns[n][:3]) for n in skipped)
        note_skipped(self.request, "the columns that hold an index or text", pieces)
        return chosen

    def _refuse_indexes(self, chosen: list[int]) -> None:
        if self.request.options.header is not None or not chosen:
            return
        whole = ([row[n] for n in chosen] for row in self.sample if len(row) > chosen[-1])
        counting = [row[chosen[0] :] for row in self.sample if row[chosen[0] :]]
        is_labelled = len(chosen) < self._filled_width
        place = 0 if has_index(counting) else index_beside_decimals([*whole], is_labelled)
        if place is not None:
            cells = [row[chosen[place]] for row in self.sample[:3] if len(row) > chosen[place]]
            operand = typed(f"{self.request.path}:{chosen[-1 if place >= 0 else 0]}")
            raise InputError(
                f"{self.place}: the column that begins {listed(cells)} looks like an index or"
                f" offsets. Name a column, as in {operand}, or dump with od -An -v."
                " If it is data, add `header=False`."
            )

    def _would_lose_a_value(self, cell: str, column: int, is_counter: bool) -> bool:
        if self.names and not self.request.options.is_compared:
            return False
        if not self.names and cell.strip() in _SIGNS and column + 1 not in self._skipped:
            return column + 1 < self._filled_width
        if not self._skipped[column]:
            return holds_a_number(cell)
        return holds_a_value(cell.replace("=", " ") if is_counter else cell, self.request)

    def _left_out(self, line: int, cell: str) -> InputError:
        if cell.strip() in _SIGNS:
            problem = f"the sign {quoted(cell.strip())} stands apart from its number"
            return InputError(f"{self.place}, line {line}: {problem}. Join the two.")
        advice = f"{_PRINT_ALONE}, or name the column that holds them."
        return left_out(self.request, f"line {line}", cell, advice)

    def _skip_cells(self, skipped: list[str], lines: list[int]) -> None:
        """Checks the cells that are not read, which come row by row."""
        columns = {n: skipped[k :: len(self._skipped)] for k, n in enumerate(self._skipped)}
        # Such as i=0, i=1 at the start of each row.
        has_counter = counts_rows([row[0].split("=")[-1] for row in self.sample])
        for n, cells in columns.items():
            loses = partial(self._would_lose_a_value, column=n, is_counter=has_counter and not n)
            if any(map(loses, forms_of(cells))):
                raise self._left_out(
                    *next(p for p in zip(lines, cells, strict=True) if loses(p[1]))
                )
        labels = [*map(" ".join, zip(*columns.values(), strict=True))]
        keep_labels(self.request, "\n".join(labels))
        if not self.names:
            check_order(self.request, labels)
        elif self.names[first := min(columns)] in _INDEX_NAMES:
            check_order(self.request, columns[first])

    def _spool_rows(self, columns: list[int], spool: CellSpool) -> None:
        width, comments, lines, row = self.width, list[str](), list[int](), [""]
        # Rows may differ in the separators that trail them.
        shortest = max(self._filled_width, columns[-1] + 1)
        # If all end in one, as in a C initialiser, the last may be short.
        may_end_short = not self.names and len(columns) == shortest < width
        # The error for a short row, which is raised only if another row follows it.
        ragged = ""
        pick, pick_skipped = _picker(columns), _picker([*self._skipped]) if self._skipped else None

        def where(position: int) -> str:
            index, column = position // len(columns), columns[position % len(columns)]
            name = self.names[column] if self.names else column
            return f"line {lines[index]}" + (f", column {name}" if width > 1 else "")

        for first, block in self.blocks():
            comments += filter(re.compile(r"\d").search, comments_in(block))
            # A plain column needs no cutting. If a cell is bad, the slow way tells its line.
            if width == 1 and first >= self.first_line and "#" not in block:
                with suppress(InputError):
                    spool.add(list(filter(None, block.split("\n"))))
                    continue
            lines, cells, skipped = [], list[str](), list[str]()
            for line, row in split_rows(first, block, self.separator):
                if line < self.first_line:
                    continue
                lines.append(line)
                if pick_skipped:
                    skipped += pick_skipped(row if len(row) >= width else row + [""] * width)
                is_long = len(row) > width and "".join(row[width:]).strip()
                if len(row) >= shortest and not is_long and not ragged:
                    cells += pick(row)
                    continue
                if not any(map(self._is_value, row)):
                    raise InputError(
                        f"{self.place}, line {line}: {quoted(' '.join(row))} is text, and no row of"
                        " values. Remove it, or put # before a line that is not data."
                    )
                ragged = ragged or (
                    f"{self.place}, line {line}: this row has {counted(len(row), 'value')}, but"
                    f" line {self.first_line} has {width}. Write nan for a missing value, or put"
                    " # before a line that is not data."
                )
                if not may_end_short or len(row) >= width:
                    raise InputError(ragged)
                cells += row if row[-1].strip() else row[:-1]
                may_end_short = False
            if skipped:
                self._skip_cells(skipped, lines)
            spool.add(cells, where)
        if _SUMMARY.fullmatch(row[0]):
            raise InputError(f"{self.place} ends in a summary row, which is not data. Remove it.")
        note_skipped(self.request, "as a comment", comments)

    def read(self) -> list[Tensor]:
        request, name = self.request, self.request.name
        columns = self._numeric_columns() if name is None else [self._named_column(name)]
        sample = [row[n] for n in columns[:1000] for row in self.sample if n < len(row)]
        words = choose_words(sample, request)
        spool = CellSpool(request, words, [cell for row in self.sample for cell in row[:1000]])
        self._spool_rows(columns, spool)
        if _may_have_lost_digits(sample):
            request.note("small values may have lost digits in printing. Print with %.9g.")
        flat = replace(spool.flat(), name=name or self.place, label=request.label)
        count, rest = divmod(flat.count, len(columns))
        matrix = replace(flat, shape=(count, len(columns)), has_shape=True)
        if not self.names or len(columns) == 1:
            is_matrix = min(matrix.shape) > 1 and not rest and not words
            return [matrix if is_matrix else flat]
        names, read = [self.names[n] or str(n) for n in columns], transposed(matrix, (1, 0)).read

        def column(place: int, name: str) -> Tensor:
            first, n = place * count, columns[place]
            is_whole = are_written_whole(row[n] for row in self.sample if n < len(row))
            named = replace(flat, name=name, label=f"{flat.label}:{name}", shape=(count,))
            named = replace(named, is_written_whole=is_whole)
            return replace(named, read=lambda start, stop: read(first + start, first + stop))

        unique = names if len({*names}) == len(names) else map(str, columns)
        return [column(place, name) for place, name in enumerate(unique)]
