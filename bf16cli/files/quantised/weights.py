"""One weight, read from its stored values and its scales."""

from dataclasses import replace

import numpy as np

from bf16cli.formats.arrays import Array
from bf16cli.formats.elements import F16, Format
from bf16cli.formats.scaled import PER_ROW, PER_TENSOR, Block
from bf16cli.frozen import frozen
from bf16cli.tensors.tensor import BadScale, Quantised, Span, Tensor, computed_from
from bf16cli.tensors.tiling import Tiling

# No trained weight comes near f16's largest value, but a corrupt or inverted scale goes past it.
_ABSURD_WEIGHT = F16.max_value
# A weight is suspect if it is over 1, and this many times the largest weight of a usual block.
# One such weight may be a true outlier. A quarter of a block's row of them means a bad scale.
_FAR_ABOVE = 2.0**8
# Only dead rows and columns of trained weights lie this far under the usual block.
_FAR_BELOW = 2.0**-20


def scale_shapes(shape: tuple[int, ...], block: Block) -> list[tuple[int, ...]]:
    """The shapes that the scales of such blocks may have, with the usual one first."""
    if block == PER_TENSOR:
        return [(1,), (), (1,) * len(shape)]
    grid = (*shape[:-2], *Tiling.of(shape, block).grid)
    usual = grid[len(grid) - len(shape) :]
    # ModelOpt leaves out the axis of a row's one scale.
    return [usual, usual[:-1]] if block == PER_ROW else [usual]


@frozen
class Weight:
    # The weight's elements, unpacked and in its shape.
    stored: Tensor
    element: Format
    tiling: Tiling
    scale: Tensor
    tensor_scale: Tensor | None = None
    divides_by_tensor_scale: bool = False

    def _applied(self, scales: Array) -> Array:
        """The scales of blocks, with the tensor's scale worked in."""
        scales = scales.astype(np.float32, copy=False)
        if self.tensor_scale is None:
            return scales
        factor = self.tensor_scale.values(0, 1).astype(np.float32)
        applied: Array = scales / factor if self.divides_by_tensor_scale else scales * factor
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

    def _isolated(self, is_faint: Array) -> Array:
        """The faint blocks, less any that fill most of a row or a column, as dead channels do."""
        grid = is_faint.reshape(-1, *self.tiling.grid)
        is_dead = grid.mean(axis=2, keepdims=True) > 0.5
        if grid.shape[1] > 1:
            is_dead = is_dead | (grid.mean(axis=1, keepdims=True) > 0.5)
        isolated: Array = (grid & ~is_dead).ravel()
        return isolated

    def _bad_blocks(self, low: float, high: float) -> Array:
        """Which blocks have a scale of at most `low`, an invalid one, or weights over `high`.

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
        found: Array = is_bad | self._isolated(is_faint)
        return found

    @np.errstate(all="ignore")
    def bad_scale(self) -> BadScale | None:
        """The first scale that cannot be right, if there is one."""
        if self.tensor_scale and not 0 < (factor := self.tensor_scale.values(0, 1).item()) < np.inf:
            return BadScale(self.tensor_scale.name, (), factor, 1)
        usual, top = self._usual_scale(), self.element.max_value
        low, high = usual * _FAR_BELOW, min(max(usual * top * _FAR_ABOVE, 1), _ABSURD_WEIGHT)
        # Most weights are cleared by their scales alone, without reading the elements.
        applied = map(self._applied, self.scale.chunks())
        if all(((part > low) & (part * top <= high)).all() for part in applied):
            return None
        is_bad = self._bad_blocks(low, high)
        if not (count := int(is_bad.sum())):
            return None
        # If every block is wrong, the scale that they share is to blame.
        if self.tensor_scale and count == is_bad.size > 1:
            return BadScale(self.tensor_scale.name, (), factor, 1)
        first = int(is_bad.argmax())
        index = tuple(map(int, np.unravel_index(first, self.scale.shape)))
        value = self.scale.values(first, first + 1).item()
        # Under a tensor's scale, the usual one is not in the units that are stored.
        others = usual if 2 * count < is_bad.size and not self.tensor_scale else None
        return BadScale(self.scale.name, index, value, count, others)

    def tensor(self, name: str, scheme: str) -> Tensor:
        parts = [self.stored, self.scale, *filter(None, [self.tensor_scale])]
        bits = sum(part.stored_bits for part in parts)
        label = self.stored.label.removesuffix(self.stored.name) + name
        return computed_from(
            replace(self.stored, name=name, label=label),
            self.tiling.reader(self._strips),
            is_forkable=all(part.is_forkable for part in parts),
            quantised=Quantised(scheme, bits, self.bad_scale),
        )
