"""What goes into a cast to a scaled format, and what comes out. Each column shares one scale."""

import numpy as np

from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.formats.arrays import Array
from bf16cli.formats.elements import IntegerFormat
from bf16cli.formats.scaled import ScaledFormat


def column_maxima(values: Array, fmt: ScaledFormat) -> Array:
    """Each column's largest magnitude. For a zero point there are two rows, one for each sign."""
    maxima: Array
    if fmt.has_zero_point:
        maxima = np.stack([values.max(axis=0), -values.min(axis=0)]).clip(min=0)
    else:
        maxima = np.abs(values).max(axis=0)
    return maxima


def clipped_values(quotients: Array, fmt: ScaledFormat) -> Array:
    # A scale for integers always leaves room for the lowest value.
    sizes = quotients if isinstance(fmt.element, IntegerFormat) else np.abs(quotients)
    return sizes > fmt.clipping_point


@fast_dataclass
class ScaledBlocks:
    stored_scales: Array
    # With the tensor's scale applied, where there is one.
    scales: Array
    # The values over their scales, plus any zero point, and those rounded to the element format.
    quotients: Array
    elements: Array
    values: Array
    zero_points: Array | None = None
