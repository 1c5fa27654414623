"""A few values in a scaled format, each explained with its block's scale."""

import math
from collections.abc import Sequence

import numpy as np

from bf16cli.commands.scalar.block_record import Scaled
from bf16cli.errors import InputError
from bf16cli.formats.blocks import clipped_values
from bf16cli.formats.encoding import to_bits
from bf16cli.formats.rounding import Rounding
from bf16cli.formats.scalar import Number, keep_side
from bf16cli.formats.scaled import MAX_SCALED_VALUES, ScaledFormat
from bf16cli.formats.scaling import tensor_scale
from bf16cli.tensors.adapters import as_tensor
from bf16cli.tensors.scaling import Scaling


def _errors(given: float, value: float) -> tuple[float, float]:
    """The absolute error and the relative error."""
    if given == value or (math.isnan(given) and math.isnan(value)):
        return 0.0, 0.0
    error = abs(value - given)
    return (error, error / abs(given)) if math.isfinite(error) and given else (math.inf, math.inf)


@np.errstate(all="ignore")
def describe_row(
    numbers: Sequence[tuple[str, Number]], fmt: ScaledFormat, rounding: Rounding
) -> list[Scaled]:
    if len(numbers) > MAX_SCALED_VALUES:
        raise InputError(
            f"encode takes at most {MAX_SCALED_VALUES:,} values in {fmt.name}. For more, use"
            " bf16 scan or bf16 convert."
        )
    values = np.array([keep_side(number) for _, number in numbers])
    scaling = Scaling(as_tensor("values", values), fmt, rounding)
    tiling, surveyed = scaling.tiling, scaling.first_pass()
    factor = float(tensor_scale(surveyed[0], fmt)) if fmt.has_tensor_scale and numbers else None
    records = []
    for start, stop in tiling.pieces(0, values.size):
        _, cast = scaling.cast(tiling.strips(values[start:stop]), (start, stop), surveyed)
        element_bits = to_bits(cast.elements, fmt.element)
        scale_bits = to_bits(cast.stored_scales, fmt.scale)
        is_clipped = clipped_values(cast.quotients, fmt)
        for position in range(start, stop):
            strip, place = divmod(position - start, tiling.strip)
            value, quotient = float(cast.values[place, strip]), float(cast.quotients[place, strip])
            absolute, relative = _errors(float(values[position]), value)
            record = Scaled(
                input=numbers[position][0],
                bits=fmt.element.hex(int(element_bits[place, strip])),
                value=value,
                element=float(cast.elements[place, strip]),
                quotient=quotient,
                block=position // tiling.width,
                scale=float(cast.scales[strip]),
                scale_bits=fmt.scale.hex(int(scale_bits[strip])),
                tensor_scale=factor,
                zero_point=None if cast.zero_points is None else int(cast.zero_points[strip]),
                clipped=bool(is_clipped[place, strip]) and math.isfinite(value),
                abs_error=absolute,
                rel_error=relative,
            )
            records.append(record)
    return records
