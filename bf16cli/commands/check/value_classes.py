"""Finds the class of values that failures fill, since a fault may go by value and not by index."""

from enum import IntEnum

import numpy as np

from bf16cli.commands.check import thresholds
from bf16cli.formats.arrays import Array, round_array, spacing
from bf16cli.formats.elements import E4M3, F16, Format
from bf16cli.stats.sums import how_many


class ValueClass(IntEnum):
    """Narrowest first. Each is a class of inputs, unless it speaks of results."""

    ZERO = 0
    SUBNORMAL = 1
    SUBNORMAL_RESULT = 2
    SUBNORMAL_IN_F16 = 3
    SUBNORMAL_IN_E4M3 = 4
    TIED_RESULT = 5
    DOUBLE_OVERFLOWS = 6
    SQUARE_OVERFLOWS = 7
    OVERFLOWS_F16 = 8
    NEGATIVE = 9
    POSITIVE = 10


def members_of_classes(values: Array, reference: Array, fmt: Format) -> Array:
    """One mask of the elements for each `ValueClass`, in that order."""
    size, result = np.abs(values), np.abs(reference)
    is_nonzero, is_finite = size > 0, np.isfinite(size)
    rounding_error = np.abs(reference - round_array(reference, fmt))
    masks = {
        ValueClass.ZERO: values == 0,
        ValueClass.SUBNORMAL: is_nonzero & (size < fmt.min_normal),
        ValueClass.SUBNORMAL_RESULT: (result > 0) & (result < fmt.min_normal),
        ValueClass.SUBNORMAL_IN_F16: is_nonzero & (size < F16.min_normal),
        ValueClass.SUBNORMAL_IN_E4M3: is_nonzero & (size < E4M3.min_normal),
        ValueClass.TIED_RESULT: 2 * rounding_error == spacing(reference, fmt),
        ValueClass.DOUBLE_OVERFLOWS: is_finite & (size > fmt.max_value / 2),
        ValueClass.SQUARE_OVERFLOWS: is_finite & (size > fmt.max_value**0.5),
        ValueClass.OVERFLOWS_F16: is_finite & (size > F16.max_value),
        ValueClass.NEGATIVE: values < 0,
        ValueClass.POSITIVE: values > 0,
    }
    return np.stack(np.broadcast_arrays(*(masks[value_class] for value_class in ValueClass)))


def failing_class(
    members: Array, fails: Array, is_far: Array, holds_all: Array
) -> ValueClass | None:
    """The narrowest class that the failures of a sample fill.

    `holds_all` says for each class whether it holds every failure of the whole output.
    """
    failures, least_share = how_many(fails), thresholds.MIN_FAILING_SHARE
    for value_class in map(ValueClass, np.flatnonzero(holds_all).tolist()):
        inside = how_many(members[value_class])
        # Minus the log of the chance that unrelated failures would all lie inside the class.
        surprise = failures * np.log(fails.size / max(1, inside))
        # The other elements may be as wrong, and pass only because they are small.
        is_rest_right = how_many(is_far & ~members[value_class]) < least_share * (
            fails.size - inside
        )
        is_filled = failures >= least_share * inside
        if is_filled and surprise >= thresholds.MIN_EXPECTED_OUTSIDE and is_rest_right:
            return value_class
    return None
