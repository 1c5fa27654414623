"""A few values in a scaled format, each explained with its block's scale."""

import math
from collections.abc import Sequence

import numpy as np

from bf16cli.errors import InputError
from bf16cli.formats.encoding import to_bits
from bf16cli.formats.rounding import Rounding
from bf16cli.formats.scalar import Number, keep_side
from bf16cli.formats.scaled import MAX_SCALED_VALUES, ScaledFormat
from bf16cli.formats.scaling import clipping_point, tensor_scale
from bf16cli.records.scaled_numbers import Scaled
from bf16cli.tensors.adapters import as_tensor
from bf16cli.tensors.scaling import Scaling


def _errors(given: float, value: float) -> tuple[float, float]:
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
    scaling, records = Scaling(as_tensor("values", values), fmt, rounding), list[Scaled]()
    tiling, surveyed = scaling.tiling, scaling.first_pass()
    factor = float(tensor_scale(surveyed[0], fmt)) if fmt.has_tensor_scale and numbers else None
    for piece in tiling.pieces(0, values.size):
        _, cast = scaling.cast(tiling.strips(values[slice(*piece)]), piece, surveyed)
        codes, scale_codes = (
            to_bits(cast.elements, fmt.element),
            to_bits(cast.stored_scales, fmt.scale),
        )
        for position in range(*piece):
            strip, place = divmod(position - piece[0], tiling.strip)
            value, quotient = float(cast.values[place, strip]), float(cast.quotients[place, strip])
            records.append(
                Scaled(
                    numbers[position][0],
                    fmt.element.hex(int(codes[place, strip])),
                    value,
                    float(cast.elements[place, strip]),
                    quotient,
                    position // tiling.width,
                    float(cast.scales[strip]),
                    fmt.scale.hex(int(scale_codes[strip])),
                    factor,
                    abs(quotient) > clipping_point(fmt) and math.isfinite(value),
                    *_errors(float(values[position]), value),
                )
            )
    return records
