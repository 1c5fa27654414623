"""The one dequantiser: weight = (element - zero point) * scale + bias, block by block."""

from functools import cached_property

import numpy as np

from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.formats.arrays import Array
from bf16cli.formats.scaled import Block
from bf16cli.tensors.tensor import Reader, Span, Tensor
from bf16cli.tensors.tiling import Tiling


def _of_blocks(per_block: Tensor, numbers: Array) -> Array:
    """The values that a tensor with one value for each block has for the numbered blocks."""
    first = int(numbers.min())
    values: Array = per_block.values(first, int(numbers.max()) + 1)[numbers - first]
    return values


@fast_dataclass
class Dequantiser:
    """It reads piece by piece, and so in constant memory. tiling.py defines pieces and strips."""

    # Floats or integers, unpacked and in the weight's shape.
    elements: Tensor
    block: Block
    # These two have one value for each block, in C order.
    scale: Tensor
    zero_point: Tensor | None = None
    # One more factor for the whole tensor, as NVFP4 has.
    tensor_scale: Tensor | None = None
    divides_by_tensor_scale: bool = False
    # What the layout adds to every zero point, and by what it multiplies every scale.
    offset: int = 0
    unit: float = 1
    # It has one value for each block too.
    bias: Tensor | None = None

    @cached_property
    def tiling(self) -> Tiling:
        return Tiling.of(self.elements.shape, self.block)

    def with_tensor_scale(self, scales: Array) -> Array:
        """Scales of blocks as f32, with the tensor's scale worked in."""
        scales = scales.astype(np.float32, copy=False)
        if self.tensor_scale is None:
            return scales if self.unit == 1 else scales * np.float32(self.unit)
        factor = self.tensor_scale.values(0, 1).astype(np.float32)
        combined: Array = scales / factor if self.divides_by_tensor_scale else scales * factor
        return combined

    def factors(self, piece: Span) -> tuple[Array, Array, Array]:
        """The elements less their zero point, in strips, and each strip's block and scale."""
        numbers = self.tiling.block_numbers(piece)
        elements = self.elements.as_numbers(self.tiling.strips(self.elements.read(*piece)))
        if self.zero_point:
            elements = elements - (_of_blocks(self.zero_point, numbers) + self.offset)
        elif self.offset:
            elements = elements - self.offset
        return elements, numbers, self.with_tensor_scale(_of_blocks(self.scale, numbers))

    def first_rows(self, rows: int) -> tuple[Array, Array, Array]:
        """Their elements, and the scales and zero points of their groups, as matrices of f64."""

        def top(tensor: Tensor, length: int) -> Array:
            return tensor.values(0, rows * length).reshape(rows, length).astype(float)

        scales = top(self.scale, self.tiling.grid[1])
        zeros = top(self.zero_point, scales.shape[1]) if self.zero_point else np.zeros_like(scales)
        return top(self.elements, self.elements.shape[-1]), scales, zeros + self.offset

    def _weights(self, piece: Span) -> Array:
        elements, numbers, scales = self.factors(piece)
        weights: Array = elements * scales
        if self.bias:
            weights += _of_blocks(self.bias, numbers)
        return weights.astype(np.float32, copy=False)

    def reader(self) -> Reader:
        """Reads any span of the weights, as f32."""
        return self.tiling.reader(self._weights)
