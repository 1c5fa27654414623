"""One weight, read from its stored values and its scales."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.files.quantised.arrangement import MatrixCache, with_matrices_transposed
from bf16cli.files.quantised.layouts import Layout
from bf16cli.formats.arrays import Array
from bf16cli.formats.elements import F16, FloatFormat
from bf16cli.formats.scaled import PER_ROW, PER_TENSOR, Block
from bf16cli.tensors.tensor import BadScale, Quantised, Reader, Span, Tensor, computed_from
from bf16cli.tensors.tiling import Tiling

# No trained weight comes near f16's largest value, but a corrupt or inverted scale goes past it.
_ABSURD_WEIGHT = F16.max_value
# A weight is suspect if it is over 1, and this many times the largest weight of a usual block.
# One such weight may be a true outlier. A quarter of a block's row of them means a bad scale.
_FAR_ABOVE = 2.0**8
# Only dead rows and columns of trained weights lie this far under the usual block.
_FAR_BELOW = 2.0**-20
# A share of the blocks. Where tiny rows or columns are this common, they are the matrix's nature.
_COMMONLY_DEAD = 1 / 3
# A matrix whose weights all lie under this, the least value of f16, is dead or badly scaled.
_NO_WEIGHT = F16.min_positive
# The parts of a fused layer are whole heads or tiles, whose sizes are multiples of this.
_PART_OF_A_LAYER = 16


def scale_shapes(shape: tuple[int, ...], block: Block) -> list[tuple[int, ...]]:
    """The shapes that the scales of such blocks may have, with the usual one first."""
    if block == PER_TENSOR:
        return [(1,), (), (1,) * len(shape)]
    grid = (*shape[:-2], *Tiling.of(shape, block).grid)
    usual = grid[len(grid) - len(shape) :]
    # ModelOpt leaves out the axis of a row's one scale.
    return [usual, usual[:-1]] if block == PER_ROW else [usual]


@fast_dataclass
class Weight:
    # The weight's elements, unpacked and in its shape.
    stored: Tensor
    element: FloatFormat
    block: Block
    scale: Tensor
    tensor_scale: Tensor | None
    layout: Layout

    @cached_property
    def tiling(self) -> Tiling:
        return Tiling.of(self.stored.shape, self.block)

    @property
    def scheme(self) -> str:
        """As `dtype` names it."""
        if self.layout.scheme != "fp8":
            return self.layout.scheme
        for scheme, block in (("fp8_tensor", PER_TENSOR), ("fp8_row", PER_ROW)):
            if Tiling.of(self.stored.shape, block) == self.tiling:
                return scheme
        return "fp8_block"

    def _partial_axes(self) -> list[tuple[int, int]]:
        """The length and the number of blocks of each axis that ends in a smaller block."""
        axes = zip(self.stored.shape[::-1], self.block[::-1], strict=False)
        return [(size, -(-size // step)) for size, step in axes if size > step and size % step]

    def has_partial_blocks(self) -> bool:
        return bool(self._partial_axes())

    def fits_equal_parts(self) -> bool:
        """Whether its scales would also fit equal parts of another size, as of fused layers."""
        return any(size % (count * _PART_OF_A_LAYER) == 0 for size, count in self._partial_axes())

    def may_be_padded(self) -> bool:
        """Whether its last row, or the top of its last column, has only the zeros of padding."""
        if not self.layout.is_tiled or not self.stored.count:
            return False
        count, length = self.stored.count, self.stored.shape[1]
        # Small weights round to zeros of either sign, so 32 of them are not all +0 by chance.
        top = self.stored.read(0, min(32 * length, count))
        return not (
            top[length - 1 :: length].any() and self.stored.read(count - length, count).any()
        )

    def _applied(self, scales: Array) -> Array:
        """The scales of blocks, with the tensor's scale worked in."""
        scales = scales.astype(np.float32, copy=False)
        if self.tensor_scale is None:
            return scales
        factor = self.tensor_scale.values(0, 1).astype(np.float32)
        divides = self.layout.divides_by_tensor_scale
        applied: Array = scales / factor if divides else scales * factor
        return applied

    def _parts(self, piece: Span) -> tuple[Array, Array, Array]:
        """The elements in strips, and each strip's block number and scale."""
        numbers = self.tiling.block_numbers(piece)
        first = int(numbers.min())
        scales = self.scale.values(first, int(numbers.max()) + 1)[numbers - first]
        elements = self.tiling.strips(self.stored.read(*piece))
        return self.stored.as_numbers(elements), numbers, self._applied(scales)

    def _strips(self, piece: Span) -> Array:
        elements, _, scales = self._parts(piece)
        weights: Array = elements * scales
        return weights

    def _usual_scale(self) -> float:
        """The median of the medians of the chunks."""
        sound = (
            part[(part > 0) & (part < np.inf)] for part in map(self._applied, self.scale.chunks())
        )
        medians = [np.quantile(part, 0.5, method="lower") for part in sound if part.size]
        return float(np.median(medians)) if medians else 0.0

    def _in_lines(self, is_faint: Array) -> Array:
        """The faint blocks that fill most of a row or a column, as those of dead channels do."""
        grid = is_faint.reshape(-1, *self.tiling.grid)
        is_dead = grid.mean(axis=2, keepdims=True) > 0.5
        if grid.shape[1] > 1:
            is_dead = is_dead | (grid.mean(axis=1, keepdims=True) > 0.5)
        in_lines: Array = (grid & is_dead).ravel()
        return in_lines

    def _suspect_blocks(self, low: float, high: float) -> tuple[Array, Array]:
        """The blocks with an invalid scale or weights over `high`; those with one of `low` or less.

        A block of zeros may have any finite scale: libraries give it 0, 1 or an epsilon.
        """
        is_bad, is_faint = np.zeros((2, self.tiling.blocks), bool)
        for piece in self.tiling.pieces(0, self.stored.count):
            elements, numbers, scales = self._parts(piece)
            sizes = np.abs(elements)
            largest = np.fmax.reduce(sizes, axis=0)
            is_absurd = (largest > 0) & ((scales <= 0) | (largest * scales > _ABSURD_WEIGHT))
            is_too_large = (sizes * scales > high).sum(axis=0) > max(len(elements) / 4, 1)
            is_bad[numbers[is_absurd | is_too_large | ~np.isfinite(scales)]] = True
            is_faint[numbers[(largest > 0) & (scales <= low)]] = True
        return is_bad, is_faint

    @np.errstate(all="ignore")
    def bad_scale(self) -> BadScale | None:
        """The first scale that cannot be right, if there is one."""
        if self.tensor_scale and not 0 < (factor := self.tensor_scale.values(0, 1).item()) < np.inf:
            return BadScale(self.tensor_scale.name, (), factor, 1)
        if not self.stored.count:
            return None
        usual, top = self._usual_scale(), self.element.max_value
        applied = map(self._applied, self.scale.chunks())
        least, most = np.array([(part.min(), part.max()) for part in applied]).T
        is_all_faint = bool(most.max() * top < _NO_WEIGHT)
        low = np.inf if is_all_faint else usual * _FAR_BELOW
        high = min(max(usual * top * _FAR_ABOVE, 1), _ABSURD_WEIGHT)
        # Most weights are cleared by their scales alone, without reading the elements.
        if least.min() > low and most.max() * top <= high:
            return None
        is_bad, is_faint = self._suspect_blocks(low, high)
        in_lines = is_faint if is_all_faint else self._in_lines(is_faint)
        is_bad |= is_faint & ~in_lines
        may_be_dead = not is_bad.any()
        if may_be_dead and (is_all_faint or in_lines.mean() < _COMMONLY_DEAD):
            is_bad = in_lines
        if not (count := int(is_bad.sum())):
            return None
        # If every block is wrong, the scale that they share is to blame.
        if self.tensor_scale and count == is_bad.size > 1:
            return BadScale(self.tensor_scale.name, (), factor, 1, None, may_be_dead)
        first = int(is_bad.argmax())
        index = tuple(map(int, np.unravel_index(first, self.scale.shape)))
        value = self.scale.values(first, first + 1).item()
        # Under a tensor's scale, the usual one is not in the units that are stored.
        others = usual if 2 * count < is_bad.size and not self.tensor_scale else None
        return BadScale(self.scale.name, index, value, count, others, may_be_dead)

    def _transposed_reader(self, packed: Tensor, cache: MatrixCache) -> Reader:
        """The bytes are transposed while they are packed, since that moves the fewest."""
        pairs, scales = (with_matrices_transposed(part, cache) for part in (packed, self.scale))
        length, height = pairs.shape[-1], self.block[1]

        def read(start: int, stop: int) -> Array:
            # A row of bytes holds two rows of weights, which lie in one block.
            first, last = start // (2 * length), -(-stop // (2 * length))
            stored = pairs.read(first * length, last * length).reshape(-1, 1, length)
            elements = self.stored.as_numbers(np.concatenate([stored & 15, stored >> 4], axis=1))
            bands = np.arange(first, last) * 2 // height
            factors = scales.values(int(bands[0]) * length, int(bands[-1] + 1) * length)
            weights: Array = elements * factors.reshape(-1, 1, length)[bands - bands[0]]
            return weights.ravel()[start - 2 * first * length : stop - 2 * first * length]

        return read

    def tensor(self, name: str, packed: Tensor, cache: MatrixCache) -> Tensor:
        """`packed` holds its elements as they are stored, with a row of bytes for each row."""
        parts = [self.stored, self.scale, *filter(None, [self.tensor_scale])]
        bits = sum(part.stored_bits for part in parts)
        label = self.stored.label.removesuffix(self.stored.name) + name
        shape, block, values = self.stored.shape, self.block, self.tiling.reader(self._strips)
        if name.endswith(self.layout.transposes):
            shape, block = (*shape[:-2], shape[-1], shape[-2]), (block[1], block[0])
            values = self._transposed_reader(packed, cache)
        padded_to = self.block[1] if self.layout.is_tiled else 1
        return computed_from(
            replace(self.stored, name=name, label=label, shape=shape),
            values,
            is_forkable=all(part.is_forkable for part in parts),
            quantised=Quantised(self.scheme, bits, self.bad_scale, block, self.element, padded_to),
        )
