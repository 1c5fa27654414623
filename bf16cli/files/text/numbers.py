"""From cells of text to a tensor, in the spellings of C, Python and spreadsheets."""

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from bf16cli.errors import InputError
from bf16cli.files.request import ReadRequest
from bf16cli.files.text.identified import IdentifiedValues
from bf16cli.formats.arrays import Array
from bf16cli.formats.decimals import read_decimals
from bf16cli.formats.elements import FLOAT_FORMATS, Format
from bf16cli.formats.parsing import MAX_NUMBER_LENGTH, try_number
from bf16cli.formats.scalar import keep_side
from bf16cli.tensors.storage import Spool
from bf16cli.tensors.tensor import ELEMENTS, Element, Tensor
from bf16cli.text import counted, listed, quoted

# Nothing, or a placeholder such as NA, null, a dash or #DIV/0!.
MISSING = re.compile(r"(?i)|n[/.]?a\.?|<na>|null|nil|none|missing|[-\u2013\u2014]+|[?.]|#\S+[!?A#]")
# The bits of a NaN that no text reads as.
GAP = 0x7FF8_0000_0000_0001
_TRUTHS = {"true": "1", "false": "0"}
# Full-width forms, no-break spaces and the typographic forms of a minus.
_PLAIN_CHARACTERS = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)} | str.maketrans(
    "\xa0\u202f\N{MINUS SIGN}\N{EN DASH}", "  --"
)
# The common case, which is quick to tell.
_SIMPLE = re.compile(r"-?\d++\.?\d*+(?:e[-+]\d++)?")
_WHOLE = re.compile(r"\s*[-+]?[0-9]+\s*")
_SAMPLE_CELLS = 1000
_LEAD = r"[-+]?[1-9][0-9]{0,2}"
# 1,234 and 1.234 each mean two things, depending on where the file was written.
_ONE_GROUP = re.compile(rf"{_LEAD}[.,][0-9]{{3}}")
_GROUPED = re.compile(rf"({_LEAD}([.,' ])[0-9]{{3}}(?:\2[0-9]{{3}})*)((?!\2)[.,][0-9]+)?")


class BadCell(Exception):
    def __init__(self, position: int, problem: str) -> None:
        self.position, self.problem = position, problem


class Cells(Protocol):
    """A way to read cells: as numbers, or as bit patterns."""

    element: Element

    def read(self, cells: Sequence[str]) -> Array:
        """Raises BadCell for the first cell that it cannot read."""


def _plain(cell: str, decimal_comma: bool | None) -> str:
    """The cell with a decimal point, and without digit groups or a percent sign."""
    cell = cell.translate(_PLAIN_CHARACTERS).strip()
    if cell.endswith("%"):
        return _plain(cell.rstrip("% "), decimal_comma) + "e-2"
    if _ONE_GROUP.fullmatch(cell):
        is_group = ("." in cell) == bool(decimal_comma)
        return re.sub("[.,]", "" if is_group else ".", cell)
    if grouped := _GROUPED.fullmatch(cell):
        cell = grouped[1].replace(grouped[2], "") + (grouped[3] or "")
    return _TRUTHS.get(cell.lower()) or cell.replace(",", ".")


@dataclass
class NumberCells:
    fmt: Format
    decimal_comma: bool | None = None
    # A missing cell then reads as GAP.
    skips_missing: bool = False
    element = ELEMENTS["text"]

    def _for_float(self, position: int, cell: str) -> str:
        """The cell, spelled so that float() reads it."""
        cell = cell.strip()
        plain, problem = _plain(cell, self.decimal_comma), "is not a number."
        is_grouped = _ONE_GROUP.fullmatch(cell.rstrip("% "))
        if MISSING.fullmatch(cell):
            what = f"{quoted(cell)} marks a missing value" if cell else "the cell is empty"
            raise BadCell(position, f"{what}. Write nan there, or remove it.")
        if is_grouped and "," in cell and self.decimal_comma is None:
            problem = "is ambiguous: decimals or thousands?"
            problem += " Add `decimal_comma=True` or `decimal_comma=False`."
        elif is_grouped and "." in cell and self.decimal_comma:
            problem = "is ambiguous among decimal commas. Save it without thousands separators."
        elif len(plain) > MAX_NUMBER_LENGTH:
            problem = f"is over {MAX_NUMBER_LENGTH:,} characters long."
        else:
            with suppress(ValueError):
                float(plain.encode("ascii"))
                return plain
            if number := try_number(plain):
                return repr(keep_side(number))
        raise BadCell(position, f"{quoted(cell)} {problem}")

    def read(self, cells: Sequence[str]) -> Array:
        # Most cells need no respelling.
        with suppress(ValueError):
            if not self.decimal_comma:
                return read_decimals(cells, self.fmt)
            if not any("." in cell for cell in cells):
                return read_decimals([cell.replace(",", ".") for cell in cells], self.fmt)
        gaps = [self.skips_missing and bool(MISSING.fullmatch(cell.strip())) for cell in cells]
        plain = ["0" if gaps[n] else self._for_float(n, cell) for n, cell in enumerate(cells)]
        values = read_decimals(plain, self.fmt)
        values.view("u8")[gaps] = GAP
        return values


@dataclass
class Integers:
    """Read exactly, since doubles skip some integers above 2^53."""

    element: Element

    def read(self, cells: Sequence[str]) -> Array:
        values = np.empty(len(cells), self.element.storage)
        for position, cell in enumerate(cells):
            try:
                values[position] = int(cell)
            except (ValueError, OverflowError):
                problem = f"is no value of {self.element.name}. Correct it, or the dtype."
                raise BadCell(position, f"{quoted(cell)} {problem}") from None
        return values


def are_written_whole(cells: Iterable[str]) -> bool:
    return all(map(_WHOLE.fullmatch, cells))


def is_number(cell: str) -> bool:
    return bool(_SIMPLE.fullmatch(cell) or (cell and try_number(_plain(cell, None))))


def _uses_decimal_comma(sample: Sequence[str]) -> bool | None:
    """What a sample proves about the decimal mark, if anything."""
    unambiguous = [cell for cell in sample if not _ONE_GROUP.fullmatch(cell)]
    if any(re.fullmatch(r"[-+]?[0-9.]+,[0-9]+([eE][-+]?[0-9]+)?", cell) for cell in unambiguous):
        return True
    has_point = any(re.fullmatch(r"[-+]?[0-9,]*\.[0-9]+", cell) for cell in unambiguous)
    return False if has_point else None


class CellSpool:
    """The one way from cells to a tensor. They are numbers, unless `cells` reads them."""

    def __init__(
        self, request: ReadRequest, cells: Cells | None, sample: Sequence[str] = ()
    ) -> None:
        options, self._request, self._spool, self.count = request.options, request, Spool(), 0
        # In a list, which gives no sample, commas part the elements.
        comma = options.decimal_comma if sample else None
        comma = _uses_decimal_comma(sample) if comma is None else comma
        self._cells = cells or NumberCells(options.fmt, comma, options.skips_missing)
        may_identify = options.is_judged and not cells and options.fmt in FLOAT_FORMATS
        self._identified = IdentifiedValues(options.fmt) if may_identify else None
        self._is_written_whole = not cells

    def add(self, tokens: Sequence[str], where: Callable[[int], str] | None = None) -> None:
        """`where` tells the place in the file of the token at a position."""
        try:
            values = self._cells.read(tokens)
        except BadCell as bad:
            spot = where(bad.position) if where else f"element {self.count + bad.position}"
            raise InputError(f"{self._request.place}, {spot}: {bad.problem}") from None
        self._spool.append(values)
        if self._identified and not self._identified.add(tokens, values):
            self._identified = None
        if self.count < _SAMPLE_CELLS:
            self._is_written_whole &= are_written_whole(tokens[:_SAMPLE_CELLS])
        self.count += len(tokens)

    def flat(self) -> Tensor:
        request, element, spool = self._request, self._cells.element, self._spool
        if self._identified and self._identified.is_any_changed:
            request.note(f"read as the values of {request.options.fmt.name} that print so.")
            spool = self._identified.spool
        read = spool.reader(0, element.storage)
        tensor = Tensor(request.place, request.path, (self.count,), element, read, has_shape=False)
        return replace(tensor, is_written_whole=self._is_written_whole)


def without_gaps(tensors: list[Tensor], request: ReadRequest) -> Iterable[Tensor]:
    """Leaves out the missing cells that `skips_missing` let through."""
    spool, counts = Spool(), []
    for tensor in tensors:
        may_have_gaps = request.options.skips_missing and tensor.element.name == "text"
        if may_have_gaps and any(GAP in part.view("u8") for part in tensor.chunks()):
            start = spool.size
            for part in tensor.chunks():
                spool.append(part[part.view("u8") != GAP])
            count, read = (spool.size - start) // 8, spool.reader(start, tensor.element.storage)
            where = f" of {tensor.name}" if len(tensors) > 1 else ""
            counts.append(counted(tensor.count - count, "missing value") + where)
            tensor = replace(tensor, shape=(count,), read=read, has_shape=False)
        yield tensor
    if counts:
        request.note(f"left out {listed(counts)}.")
