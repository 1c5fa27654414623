"""Places failures by the class of their value, which a fault may follow instead of the index."""

import numpy as np

from bf16cli.formats.arrays import Array, round_array, spacing
from bf16cli.formats.elements import E4M3, F16, Format
from bf16cli.stats.sums import how_many

# Narrowest first. `{values}` stands for the inputs, or for the references.
VALUE_CLASSES = (
    "the {values} that are zero",
    "the subnormal {values}",
    "the subnormal results",
    "the {values} that are subnormal in f16",
    "the {values} that are subnormal in e4m3",
    "the ties, whose reference lies halfway between two values",
    "the huge {values}, whose double overflows",
    "the huge {values}, whose square overflows",
    "the huge {values}, which overflow f16",
    "the negative {values}",
    "the positive {values}",
)
# The share of a class that must fail. Half of all ties go the right way under any rule.
_LEAST_FAILING = 0.3
# If the failures went by something else, this many would lie outside the class. Then none does once
# in 20,000 outputs.
_MISSED_OUTSIDE = 10


def classes_of(values: Array, reference: Array, fmt: Format) -> Array:
    """A row of bools for each of VALUE_CLASSES."""
    size, result = np.abs(values), np.abs(reference)
    is_tie = 2 * np.abs(reference - round_array(reference, fmt)) == spacing(reference, fmt)
    members = (
        values == 0,
        (size > 0) & (size < fmt.min_normal),
        (result > 0) & (result < fmt.min_normal),
        *((size > 0) & (size < narrow.min_normal) for narrow in (F16, E4M3)),
        is_tie,
        *(
            np.isfinite(size) & (size > most)
            for most in (fmt.max_value / 2, fmt.max_value**0.5, F16.max_value)
        ),
        values < 0,
        values > 0,
    )
    return np.stack(np.broadcast_arrays(*members))


def failing_class(members: Array, fails: Array, is_far: Array, holds_all: Array) -> int | None:
    """The class that the failures of a sample fill, of those that hold all of the output's."""
    for number in np.flatnonzero(holds_all).tolist():
        inside, count = how_many(members[number]), how_many(fails)
        is_sure = count * np.log(fails.size / max(1, inside)) >= _MISSED_OUTSIDE
        # The others may be as wrong, and pass only because they are small.
        is_rest_right = how_many(is_far & ~members[number]) < _LEAST_FAILING * (fails.size - inside)
        if count >= _LEAST_FAILING * inside and is_sure and is_rest_right:
            return int(number)
    return None
