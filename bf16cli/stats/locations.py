"""A summary, in bounded memory, of the indexes at which some elements lie."""

import math
from dataclasses import field

import numpy as np

from bf16cli.fast_dataclass import mutable_dataclass
from bf16cli.formats.arrays import Array
from bf16cli.stats.mergeable import Stats, first, merged_by
from bf16cli.stats.positions import distinct

# A multiple of the usual vector widths and tile sizes: the powers of two up to 256, times 3 and 5.
COMMON_PERIOD = 3840
_MOST_LISTED = 4096
MAP_SIDE = 256


def _joined(mine: Array | None, later: Array | None) -> Array | None:
    both = None if mine is None or later is None else distinct(mine, later)
    return both if both is not None and both.size <= _MOST_LISTED else None


@mutable_dataclass
class AxisPlaces(Stats):
    low: int = merged_by(min)
    high: int = merged_by(max)
    # Which remainders by COMMON_PERIOD occur.
    remainders: Array = merged_by(np.logical_or)
    # The distinct indexes, unless they are too many.
    members: Array | None = merged_by(_joined)

    @classmethod
    def of(cls, indexes: Array) -> "AxisPlaces":
        low, high = int(indexes.min()), int(indexes.max())
        if high - low < 64 * indexes.size:
            seen = np.zeros(high - low + 1, bool)
            seen[indexes - low] = True
            members = np.flatnonzero(seen) + low
        else:
            members = distinct(indexes)
        remainders = np.zeros(COMMON_PERIOD, bool)
        remainders[members % COMMON_PERIOD] = True
        return cls(low, high, remainders, members if members.size <= _MOST_LISTED else None)


@mutable_dataclass
class Places(Stats):
    shape: tuple[int, ...] = merged_by(first)
    count: int = 0
    # By axis, and under -1 as if the output were flat.
    axes: dict[int, AxisPlaces] = field(default_factory=dict)
    # The range of the output's values at those indexes, and how many are NaN.
    least: float = merged_by(min, math.inf)
    most: float = merged_by(max, -math.inf)
    nans: int = 0
    # Counts on a coarse grid of rows and columns, if a plot wants them.
    grid: Array | None = None

    @classmethod
    def of(
        cls, flat: Array, got: Array, shape: tuple[int, ...], has_grid: bool = False
    ) -> "Places":
        """`flat` counts through `shape` in C order."""
        axes = {-1: AxisPlaces.of(flat)}
        if len(shape) > 1:
            axes |= dict(enumerate(map(AxisPlaces.of, np.unravel_index(flat, shape))))
        numbers = got[~np.isnan(got)]
        least, most = float(numbers.min(initial=math.inf)), float(numbers.max(initial=-math.inf))
        grid = _grid(flat, shape) if has_grid and len(shape) > 1 else None
        return cls(shape, flat.size, axes, least, most, got.size - numbers.size, grid)


def _grid(flat: Array, shape: tuple[int, ...]) -> Array:
    rows, columns = math.prod(shape[:-1]), shape[-1]
    height, width = min(rows, MAP_SIDE), min(columns, MAP_SIDE)
    cells = flat // columns * height // rows * width + flat % columns * width // columns
    return np.bincount(cells, minlength=height * width).reshape(height, width)
