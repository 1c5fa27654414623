"""Cells of text to numbers, in the spellings of C, Python and spreadsheets."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol

from bf16cli.formats.arrays import Array
from bf16cli.formats.decimals import read_decimals
from bf16cli.formats.elements import Format
from bf16cli.formats.parsing import MAX_NUMBER_LENGTH, try_number
from bf16cli.formats.scalar import keep_side
from bf16cli.tensors.tensor import ELEMENTS, Element
from bf16cli.text import quoted

MISSING = re.compile(r"|n/?a|<na>|null|none|-+|\?|#(n/a|div/0!|num!|value!|ref!|name\?)", re.I)
_TRUTHS = {"true": "1", "false": "0"}
# Full-width forms, no-break spaces and the typographic minus.
_PLAIN_CHARACTERS = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)} | str.maketrans(
    "\xa0\u202f\N{MINUS SIGN}", "  -"
)
_LEAD = r"[-+]?[1-9][0-9]{0,2}"
# 1,234 and 1.234 each mean two things, depending on where the file was written.
_ONE_GROUP = re.compile(rf"{_LEAD}[.,][0-9]{{3}}")
_GROUPED = re.compile(rf"({_LEAD}([.,' ])[0-9]{{3}}(?:\2[0-9]{{3}})*)((?!\2)[.,][0-9]+)?")
DECIMAL_COMMA = re.compile(r"[-+\N{MINUS SIGN}]?[0-9]+,[0-9]+([eE][-+]?[0-9]+)?")


class BadCell(Exception):
    def __init__(self, position: int, problem: str) -> None:
        self.position, self.problem = position, problem


class Cells(Protocol):
    """A way to read cells: as numbers, or as bit patterns."""

    @property
    def element(self) -> Element: ...

    def read(self, cells: Sequence[str]) -> Array:
        """Raises BadCell for the first cell that it cannot read."""


def uses_decimal_comma(cells: Sequence[str]) -> bool | None:
    """What a sample proves about the decimal mark, if anything."""
    telling = [cell for cell in cells if not _ONE_GROUP.fullmatch(cell)]
    if any(re.fullmatch(r"[-+]?[0-9.]+,[0-9]+([eE][-+]?[0-9]+)?", cell) for cell in telling):
        return True
    return False if any(re.fullmatch(r"[-+]?[0-9,]*\.[0-9]+", cell) for cell in telling) else None


@dataclass(frozen=True)
class Numbers:
    fmt: Format
    decimal_comma: bool | None = None

    @property
    def element(self) -> Element:
        return ELEMENTS["text"]

    def accepts(self, cell: str) -> bool:
        with suppress(ValueError):
            float(cell)
            return True
        return bool(cell) and try_number(self._plain(cell)) is not None

    def _plain(self, cell: str) -> str:
        """The cell with a decimal point, and without digit groups or a percent sign."""
        cell = cell.translate(_PLAIN_CHARACTERS).strip()
        if cell.endswith("%"):
            return self._plain(cell.rstrip("%")) + "e-2"
        if _ONE_GROUP.fullmatch(cell):
            is_group = ("." in cell) == bool(self.decimal_comma)
            return re.sub("[.,]", "" if is_group else ".", cell)
        if grouped := _GROUPED.fullmatch(cell):
            cell = grouped[1].replace(grouped[2], "") + (grouped[3] or "")
        return _TRUTHS.get(cell.lower()) or cell.replace(",", ".")

    def _one(self, position: int, cell: str) -> str:
        cell = cell.strip()
        if MISSING.fullmatch(cell):
            what = f"{quoted(cell)} marks a missing value" if cell else "the cell is empty"
            raise BadCell(position, f"{what}. Write nan there, or remove it.")
        if _ONE_GROUP.fullmatch(cell) and ("." in cell if self.decimal_comma else "," in cell):
            if self.decimal_comma is None:
                advice = "Add --decimal-comma or --no-decimal-comma."
                raise BadCell(
                    position, f"{quoted(cell)} is ambiguous: decimals or thousands? {advice}"
                )
            if self.decimal_comma:
                advice = "Save the file without thousands separators."
                raise BadCell(
                    position, f"{quoted(cell)} is ambiguous among decimal commas. {advice}"
                )
        plain = self._plain(cell)
        if len(plain) > MAX_NUMBER_LENGTH:
            raise BadCell(
                position, f"{quoted(cell)} is over {MAX_NUMBER_LENGTH:,} characters long."
            )
        with suppress(ValueError):
            float(plain.encode("ascii"))
            return plain
        if number := try_number(plain):
            return repr(keep_side(number))
        raise BadCell(position, f"{quoted(cell)} is not a number.")

    def read(self, cells: Sequence[str]) -> Array:
        with suppress(ValueError):
            if not self.decimal_comma:
                return read_decimals(cells, self.fmt)
            if not any("." in cell for cell in cells):
                return read_decimals([cell.replace(",", ".") for cell in cells], self.fmt)
        plain = [self._one(position, cell) for position, cell in enumerate(cells)]
        return read_decimals(plain, self.fmt)


def lost_digits_note(cells: Sequence[str]) -> str | None:
    """Notices a fixed number of decimals, such as %.4f, that leaves small values few digits."""
    parts = [re.fullmatch(r"[-+]?([0-9]+)\.([0-9]{3,8})", cell) for cell in cells]
    decimals = {len(part[2]) if part else 0 for part in parts}
    if len(decimals) != 1 or 0 in decimals or not any(cell.endswith("0") for cell in cells):
        return None
    if all(len((part[1] + part[2]).lstrip("0")) > 2 for part in parts if part):
        return None
    return (
        f"every value has {decimals.pop()} decimals, so small ones lost their digits in printing."
        " Print with %.9g to keep them."
    )
