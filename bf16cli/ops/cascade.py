"""How PyTorch's CPU kernel adds up the losses of class indexes: in the format, level by level."""

from collections.abc import Iterable
from itertools import count

import numpy as np

from bf16cli.formats.arrays import Array, round_array
from bf16cli.formats.elements import Format
from bf16cli.formats.rounding import Rounding

# A level is carried to the next after each row whose number is a multiple of its power of 16.
_LEVELS, _BLOCK = 8, 16
# Far from the streams of stochastic draws that other roundings take.
_STREAM = 1 << 22


def cascade(pieces: Iterable[tuple[Array, Array]], fmt: Format, rounding: Rounding) -> float:
    """A piece holds terms and their rows' numbers. An ignored row is absent, with its carry."""
    streams = count(_STREAM)

    def added(terms: Array, cuts: Array) -> Array:
        """The sum of each part between the cuts, added from left to right."""
        starts, stops = np.append(0, cuts), np.append(cuts, terms.size)
        sums = np.zeros(starts.size, np.float32)
        for offset in range((stops - starts).max()):
            live = np.flatnonzero(starts + offset < stops)
            wide = sums[live] + terms[starts[live] + offset]
            sums[live] = round_array(wide, fmt, rounding, 0, next(streams))
        return sums

    levels = np.zeros(_LEVELS, np.float32)
    for terms, rows in pieces:
        for level in range(_LEVELS):
            carries = (rows % _BLOCK ** (level + 1) == 0) & (level + 1 < _LEVELS)
            held = np.append(levels[level], terms.astype(np.float32))
            sums = added(held, np.flatnonzero(carries) + 2)
            terms, rows, levels[level] = sums[:-1], rows[carries], sums[-1]
    return float(added(levels, np.zeros(0, int))[0])
