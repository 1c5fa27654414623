"""Printed decimals, read back as the values of their format that print so."""

import re
from collections.abc import Sequence

from bf16cli.files.request import Request
from bf16cli.files.text.numbers import BadCell, Numbers
from bf16cli.formats.arrays import Array
from bf16cli.formats.decimals import values_that_print
from bf16cli.formats.elements import F32, Format
from bf16cli.formats.encoding import same_values, to_bits
from bf16cli.tensors.tensor import element_of
from bf16cli.text import quoted

MORE_DIGITS = "Print more digits, as with set_printoptions(precision=10) or tolist()."


class PrintedValues:
    def __init__(self, fmt: Format, text: str) -> None:
        self.fmt, self.element = fmt, element_of(fmt)
        decimals = {len(match[1]) for match in re.finditer(r"\.(\d*)", text)}
        # Some printers drop trailing zeros, so the longest fraction tells the precision.
        self._decimals = max(decimals, default=0)
        self._is_fixed = len(decimals) == 1 and not re.search(r"[\d.][eE]", text)
        # Exact values without padding, such as 0.5 and 1.25, were not cut short.
        self._is_cut = bool(re.search(r"\.\d++(?<=\d0)", text))
        self._several = 0

    def read(self, cells: Sequence[str]) -> Array:
        printed = Numbers(self.fmt).read(cells)
        values, fits, is_shared = values_that_print(cells, printed, self.fmt, self._decimals)
        self._several += int(is_shared.sum())
        if not fits.all():
            position = int(fits.argmin())
            problem = f"no value of {self.fmt.name} prints as {quoted(cells[position])}."
            raise BadCell(
                position, f"{problem} To have it rounded, remove the dtype from the text."
            )
        self._is_cut |= not same_values(values, printed).all()
        return to_bits(values, self.fmt)

    @property
    def uncertainty(self) -> float:
        """Half a unit of fixed-point output's last decimal, if some digits fit several values."""
        # One decimal is how 0.9 is typed, and no printer's precision.
        is_doubtful = self._several and self._is_cut and self._is_fixed and self._decimals > 1
        return 10.0**-self._decimals / 2 if is_doubtful else 0.0

    def note(self, request: Request) -> None:
        name = self.fmt.name
        if self._is_cut and self._several:
            request.note(
                f"the digits of {self._several:,} of its elements fit several values of {name},"
                f" and the nearest is taken. {MORE_DIGITS}"
            )
        elif self._is_cut and self.fmt is not F32:
            request.note(f"read as the values of {name} that print so.")
