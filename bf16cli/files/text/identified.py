"""An output under test may be printed with just enough digits to identify its values."""

from collections.abc import Sequence

import numpy as np

from bf16cli.formats.arrays import Array, round_array, spacing
from bf16cli.formats.elements import Format
from bf16cli.formats.encoding import same_values
from bf16cli.tensors.storage import Spool

# Shorter numbers were more likely typed than printed, and fit a format by chance.
_FEWEST_DIGITS = 4
# Most texts that hold no values of the format show it in their first cells.
_FIRST_CELLS = 64


class IdentifiedValues:
    """Collects the values of a format that decimals stand for, as long as all stand for one."""

    def __init__(self, fmt: Format) -> None:
        self.fmt, self.spool, self._most_digits = fmt, Spool(), 0
        self.is_any_changed = False

    def _read(self, cells: Sequence[str], printed: Array) -> tuple[Array, bool, bool]:
        """The nearest values, whether all print as their cells, and whether no others would."""
        values = round_array(printed, self.fmt).astype(np.float64)
        if (inexact := ~same_values(values, printed)).sum() == 0:
            return values, True, True
        parts = [cell.lower().replace(",", ".").partition("e")[0].strip() for cell in cells]
        digits = np.array([len(part.lstrip("+-0.").replace(".", "")) for part in parts])
        self._most_digits = max(self._most_digits, int(digits.max()))
        # %g drops trailing zeros, so there the longest number tells the precision.
        is_fixed = len({len(part.partition(".")[2]) for part in parts if "." in part}) == 1
        precision = digits[inexact] if is_fixed else self._most_digits
        nearest, size = np.abs(values[inexact]), np.abs(printed[inexact])
        half, error = 5 * 10 ** np.floor(np.log10(size)), np.abs(nearest - size)
        fits = error <= half * 10.0 ** -digits[inexact] + size * 1e-15
        gap = spacing(np.minimum(nearest, size), self.fmt)
        is_alone = (gap - error > half * 10.0**-precision).all()
        return values, bool(fits.all()), bool(is_alone) and self._most_digits >= _FEWEST_DIGITS

    def add(self, cells: Sequence[str], printed: Array) -> bool:
        """Whether these cells identify their values too."""
        with np.errstate(all="ignore"):
            if not self._read(cells[:_FIRST_CELLS], printed[:_FIRST_CELLS])[1]:
                return False
            values, fits, is_alone = self._read(cells, printed)
        self.is_any_changed |= not same_values(values, printed).all()
        self.spool.append(values)
        return fits and is_alone
