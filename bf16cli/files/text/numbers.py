"""Cells of text to numbers, in the spellings of C, Python and spreadsheets."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol

from bf16cli.files.request import Request
from bf16cli.formats.arrays import Array
from bf16cli.formats.decimals import read_decimals
from bf16cli.formats.elements import Format
from bf16cli.formats.parsing import MAX_NUMBER_LENGTH, try_number
from bf16cli.formats.scalar import keep_side
from bf16cli.tensors.tensor import ELEMENTS, Element
from bf16cli.text import quoted

MISSING = re.compile(
    r"|n[/.]?a\.?|<na>|null|nil|none|missing|[-\u2013\u2014]+|[?.]|#\S+[!?A]", re.I
)
# The bits of a NaN that no text reads as.
GAP = 0x7FF8_0000_0000_0001
_TRUTHS = {"true": "1", "false": "0"}
# Full-width forms, no-break spaces and the typographic minus.
_PLAIN_CHARACTERS = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)} | str.maketrans(
    "\xa0\u202f\N{MINUS SIGN}", "  -"
)
_LEAD = r"[-+]?[1-9][0-9]{0,2}"
# 1,234 and 1.234 each mean two things, depending on where the file was written.
_ONE_GROUP = re.compile(rf"{_LEAD}[.,][0-9]{{3}}")
_GROUPED = re.compile(rf"({_LEAD}([.,' ])[0-9]{{3}}(?:\2[0-9]{{3}})*)((?!\2)[.,][0-9]+)?")


class BadCell(Exception):
    def __init__(self, position: int, problem: str) -> None:
        self.position, self.problem = position, problem


class Cells(Protocol):
    """A way to read cells: as numbers, or as bit patterns."""

    @property
    def element(self) -> Element: ...

    def read(self, cells: Sequence[str]) -> Array:
        """Raises BadCell for the first cell that it cannot read."""


def uses_decimal_comma(cells: Sequence[str], request: Request) -> bool | None:
    """What the user says or a sample proves about the decimal mark, if anything."""
    if request.options.decimal_comma is not None:
        return request.options.decimal_comma
    telling = [cell for cell in cells if not _ONE_GROUP.fullmatch(cell)]
    if any(re.fullmatch(r"[-+]?[0-9.]+,[0-9]+([eE][-+]?[0-9]+)?", cell) for cell in telling):
        return True
    return False if any(re.fullmatch(r"[-+]?[0-9,]*\.[0-9]+", cell) for cell in telling) else None


@dataclass(frozen=True)
class Numbers:
    fmt: Format
    decimal_comma: bool | None = None
    # A missing cell then reads as GAP.
    skips_missing: bool = False
    element = ELEMENTS["text"]

    def accepts(self, cell: str) -> bool:
        with suppress(ValueError):
            float(cell)
            return True
        return bool(cell) and try_number(self._plain(cell)) is not None

    def _plain(self, cell: str) -> str:
        """The cell with a decimal point, and without digit groups or a percent sign."""
        cell = cell.translate(_PLAIN_CHARACTERS).strip()
        if cell.endswith("%"):
            return self._plain(cell.rstrip("% ")) + "e-2"
        if _ONE_GROUP.fullmatch(cell):
            is_group = ("." in cell) == bool(self.decimal_comma)
            return re.sub("[.,]", "" if is_group else ".", cell)
        if grouped := _GROUPED.fullmatch(cell):
            cell = grouped[1].replace(grouped[2], "") + (grouped[3] or "")
        return _TRUTHS.get(cell.lower()) or cell.replace(",", ".")

    def _one(self, position: int, cell: str) -> str:
        cell = cell.strip()
        plain, problem = self._plain(cell), "is not a number."
        is_grouped = _ONE_GROUP.fullmatch(cell.rstrip("% "))
        if MISSING.fullmatch(cell):
            what = f"{quoted(cell)} marks a missing value" if cell else "the cell is empty"
            raise BadCell(position, f"{what}. Write nan there, or remove it.")
        if is_grouped and "," in cell and self.decimal_comma is None:
            problem = (
                "is ambiguous: decimals or thousands?"
                " Add `decimal_comma=True` or `decimal_comma=False`."
            )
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
        with suppress(ValueError):
            if not self.decimal_comma:
                return read_decimals(cells, self.fmt)
            if not any("." in cell for cell in cells):
                return read_decimals([cell.replace(",", ".") for cell in cells], self.fmt)
        gaps = [self.skips_missing and bool(MISSING.fullmatch(cell.strip())) for cell in cells]
        plain = ["0" if gaps[n] else self._one(n, cell) for n, cell in enumerate(cells)]
        values = read_decimals(plain, self.fmt)
        values.view("u8")[gaps] = GAP
        return values


def note_lost_digits(cells: Sequence[str], request: Request) -> None:
    """Notices a fixed number of decimals, such as %.4f, that leaves small values few digits."""
    decimals = {len(cell.partition(".")[2]) for cell in cells}
    is_fixed = len(decimals) == 1 and all(re.fullmatch(r"[-+]?\d+\.\d{3,8}", c) for c in cells)
    is_padded = is_fixed and any(cell.endswith("0") for cell in cells)
    if is_padded and any(len(cell.replace(".", "").lstrip("+-0")) < 3 for cell in cells):
        request.note(
            f"every value has {decimals.pop()} decimals, so small ones lost their digits in"
            " printing. Print with %.9g to keep them."
        )
