"""The scales of a matmul's quantised operands: one for the tensor, or for each row or block."""

import math
from dataclasses import replace

import numpy as np

from bf16cli.errors import InputError
from bf16cli.formats.arrays import Array, round_array
from bf16cli.formats.elements import E4M3, E5M2, Format
from bf16cli.formats.encoding import to_bits
from bf16cli.ops.bounds import UNIT
from bf16cli.reference import thresholds
from bf16cli.tensors.adapters import as_tensor
from bf16cli.tensors.pairing import describe
from bf16cli.tensors.tensor import Span, Tensor, element_of, spans

# The input that holds each operand's scale.
SCALE_NAMES = {"a": "scale_a", "b": "scale_b"}
ONE = as_tensor("1", np.ones((), np.float32))
# The formats of fp8 tensor cores.
FP8_FORMATS = (E4M3, E5M2)
# A wrong scale shows in this many values, so it is tried on those before it is tried on all.
_FIRST_TRIED = 256


def fp8_format_of(tensor: Tensor) -> Format | None:
    """Its own format if that is fp8. A wide tensor may hold fp8 values, since NumPy has no fp8."""
    if own := tensor.narrow_format:
        return own if own in FP8_FORMATS else None
    return (
        next(filter(tensor.is_exact_in, FP8_FORMATS), None) if has_many_magnitudes(tensor) else None
    )


def _block_length(length: int, count: int) -> int | None:
    """The length of `count` blocks that cover an axis: a power of two, or else an equal share."""
    power = 1 << (-(-length // count) - 1).bit_length()
    if -(-length // power) == count:
        return power
    return None if length % count else length // count


def scale_of_each_element(scale: Tensor, operand: Tensor, summed_axis: int) -> Tensor:
    """The scales, repeated to the shape of the operand. Their axes count its blocks."""
    rank, counts = len(operand.shape), scale.shape if scale.count > 1 else ()
    if len(counts) == 1 and rank > 1:
        # A vector runs along the axis that is not summed. Of a stack, it may count all the rows.
        is_for_stack = summed_axis == -1 and scale.count * operand.shape[-1] == operand.count
        rows = operand.shape[:-1] if is_for_stack else counts
        counts = (*rows, 1) if summed_axis == -1 else counts
    counts = (1,) * (rank - len(counts)) + counts
    lengths = [*filter(None, map(_block_length, operand.shape, counts))]
    if len(counts) > rank or len(lengths) < rank:
        raise InputError(
            f"Shapes do not match: {describe(scale)}, but {describe(operand)}. Give one scale, or"
            " the operand's axes with a scale for each block."
        )
    stored, width = scale.read(0, scale.count).reshape(-1, counts[-1]), operand.shape[-1]
    block_of_column = np.arange(width) // lengths[-1]

    def read(start: int, stop: int) -> Array:
        rows = np.arange(start // width, -(-stop // width))
        index = np.unravel_index(rows, (1, *operand.shape[:-1]))
        blocks = [at // length for at, length in zip(index, [1, *lengths[:-1]], strict=True)]
        of_rows = stored[np.ravel_multi_index(blocks, (1, *counts[:-1]))]
        return of_rows[:, block_of_column].ravel()[start % width :][: stop - start]

    return replace(scale, shape=operand.shape, read=read, has_shape=True)


def _hidden_scale(tensor: Tensor, span: Span) -> tuple[Format, float] | None:
    """If those elements are fp8 values that were multiplied by one f32 scale, finds both."""
    parts = spans(*span)
    top = max(float(np.abs(tensor.values(*part)).max()) for part in parts)
    first = (span[0], min(span[1], span[0] + _FIRST_TRIED))

    def fits(fmt: Format, scale: float, part: Span) -> bool:
        values = tensor.values(*part).astype(np.float64) / scale
        # Each value was rounded to f32, and so was the largest, from which the scale comes.
        return bool((np.abs(round_array(values, fmt) - values) <= 2 * UNIT * np.abs(values)).all())

    for fmt in FP8_FORMATS if 0 < top < math.inf else ():
        # A power of two changes no digit, so the largest value is tried at each of the top digits.
        largest = fmt.max_value
        while largest > fmt.max_value / 2:
            if all(fits(fmt, top / largest, part) for part in (first, *parts)):
                return fmt, top / largest
            largest -= fmt.spacing(largest * (1 - fmt.epsilon / 4))
    return None


def fp8_format_of_heads(tensor: Tensor) -> Format | None:
    """The fp8 format that each matrix of the tensor has, apart from a scale of its own."""
    if tensor.narrow_format or not tensor.element.is_float:
        return tensor.narrow_format if tensor.narrow_format in FP8_FORMATS else None
    formats = []
    for head in spans(0, tensor.count, math.prod(tensor.shape[-2:])):
        if not (found := _hidden_scale(tensor, head)):
            return None
        formats.append(found[0])
    # The values of e5m2 have fewer digits, so a head of them may fit e4m3 too.
    return max(formats, key=lambda fmt: fmt.epsilon)


def has_many_magnitudes(tensor: Tensor) -> bool:
    """Whether it has too many distinct values to fit an fp8 format by chance."""
    return np.unique(np.abs(next(tensor.chunks()))).size >= thresholds.MIN_FP8_MAGNITUDES


def with_scale_taken_out(tensor: Tensor) -> tuple[Tensor, Tensor] | None:
    """The fp8 values and the scale of which a wide tensor is the product, if it is one."""
    is_wide = tensor.element.is_float and not tensor.narrow_format and has_many_magnitudes(tensor)
    if not is_wide or not (found := _hidden_scale(tensor, (0, tensor.count))):
        return None
    fmt, scale = found

    def read(start: int, stop: int) -> Array:
        return to_bits(round_array(tensor.values(start, stop) / np.float64(scale), fmt), fmt)

    return replace(tensor, element=element_of(fmt), read=read), as_tensor("scale", np.array(scale))
