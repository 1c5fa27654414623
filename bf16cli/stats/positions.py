"""Positions in a flat output, without np.unique and np.random, which are slow to load."""

from typing import Any

import numpy as np

from bf16cli.formats.arrays import Array
from bf16cli.formats.rounding import uniform_draw

# Some elements: the position of each, or the first position of a consecutive run.
Positions = Array | int
NO_POSITIONS: Array = np.empty(0, np.intp)


def positions_at(positions: Positions, places: Any) -> Any:
    return positions + places if isinstance(positions, int) else positions[places]


def distinct(*parts: Array) -> Array:
    """The distinct numbers of the arrays, in rising order."""
    rising = np.sort(np.concatenate(parts, axis=None), kind="stable")
    return np.concatenate([rising[:1], rising[1:][rising[1:] != rising[:-1]]])


def distinct_with_places(numbers: Array) -> tuple[Array, Array]:
    """The distinct numbers in rising order, and the place of each given number among them."""
    if numbers.size and (numbers[1:] >= numbers[:-1]).all():
        starts = np.flatnonzero(np.append(True, numbers[1:] != numbers[:-1]))
        lengths = np.append(starts[1:], numbers.size) - starts
        return numbers[starts], np.repeat(np.arange(starts.size), lengths)
    found = distinct(numbers)
    return found, np.searchsorted(found, numbers)


def first_of_each(keys: Array) -> Array:
    """The place at which each distinct key first occurs. Every NaN is distinct."""
    order = np.argsort(keys)
    rising = keys[order]
    starts = np.flatnonzero(np.append(True, rising[1:] != rising[:-1]))
    return np.minimum.reduceat(order, starts) if keys.size else order


def drawn(wanted: int, count: int) -> Array:
    """One number from each of `wanted` equal ranges below `count`, the same at every call."""
    wanted = min(wanted, count)
    edges = np.arange(wanted + 1) * count // wanted
    offsets = uniform_draw(0, 1, np.arange(wanted, dtype=np.uint64)) * np.diff(edges)
    numbers: Array = edges[:-1] + offsets.astype(np.intp)
    return numbers
