"""One weight, read from its stored values and its scales."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.files.quantised.arrangement import Cache, with_matrices_transposed
from bf16cli.files.quantised.layouts import Layout
from bf16cli.files.quantised.scale_check import first_bad_scale
from bf16cli.formats.arrays import Array
from bf16cli.formats.scaled import PER_ROW, PER_TENSOR, Block, ScaledFormat
from bf16cli.tensors.dequantiser import Dequantiser
from bf16cli.tensors.tensor import Quantised, Reader, StoredOrder, Tensor, computed_from
from bf16cli.tensors.tiling import Tiling
from bf16cli.tensors.views import with_columns_in_order
from bf16cli.text import shape_text

# The parts of a fused layer are whole heads or tiles, whose sizes are multiples of this.
_PART_OF_A_LAYER = 16


ONE_SHARD = "If this is one shard, give its folder."


class Misfit(Exception):
    """Why a tensor cannot be read in a layout, in words that follow its name."""

    @classmethod
    def of_missing(cls, name: str) -> "Misfit":
        return cls(f"is quantised, but its {name} is missing. {ONE_SHARD}")


def expect(part: Tensor, types: Sequence[str], shapes: Sequence[tuple[int, ...]]) -> Tensor:
    """A stored tensor, which must have one of these types and one of these shapes."""
    if part.element.name in types and part.shape in shapes:
        return part
    kind = part.element.name if part.element.name in types else types[0]
    raise Misfit(
        f"does not fit its config or its other tensors: {part.name} is {part.element.name}"
        f" {shape_text(part.shape)}, where they call for {kind} {shape_text(shapes[0])}."
    )


def expect_whole_groups(shape: tuple[int, ...], block: Block) -> None:
    if block[0] == 1 and block != PER_ROW and shape[-1] % block[1]:
        raise Misfit(f"has rows of {shape[-1]:,}, which make no whole groups of {block[1]:,}.")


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
    """A weight whose stored tensors fit a layout."""

    dequantiser: Dequantiser
    # The format of a plain cast to the same elements and blocks.
    fmt: ScaledFormat
    layout: Layout
    # All that it is read from.
    parts: Sequence[Tensor]
    # Gives the weight's column of each of the dequantiser's, or None if they are the same.
    column_order: Callable[[], Array | None] | None = None
    # The weight's shape, if the dequantiser has it flat.
    shape: tuple[int, ...] | None = None
    scale_error: Tensor | None = None
    may_be_clipped: bool = False

    @property
    def stored(self) -> Tensor:
        return self.dequantiser.elements

    @property
    def block(self) -> Block:
        return self.dequantiser.block

    @property
    def scheme(self) -> str:
        """As `dtype` names it."""
        if self.layout.integers:
            return self.fmt.name
        if self.layout.scheme != "fp8":
            return self.layout.scheme
        for scheme, block in (("fp8_tensor", PER_TENSOR), ("fp8_row", PER_ROW)):
            if Tiling.of(self.stored.shape, block) == self.dequantiser.tiling:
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

    def _transposed_reader(self, packed: Tensor, cache: Cache) -> Reader:
        """Reads the transposed weights. It transposes the packed bytes, which moves least data."""
        pairs, scales = (
            with_matrices_transposed(part, cache) for part in (packed, self.dequantiser.scale)
        )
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

    def _stored_order(
        self, stored: Tensor, plain: Tensor, is_transposed: bool, cache: Cache
    ) -> StoredOrder | None:
        """`stored` is the weight as the dequantiser gives it, and `plain` as the model has it."""
        order = self.column_order or (lambda: None)
        if order() is None and not is_transposed:
            return None

        def arranged(tensor: Tensor) -> Tensor:
            if tensor.read is plain.read:
                return stored
            upright = with_matrices_transposed(tensor, cache) if is_transposed else tensor
            return with_columns_in_order(upright, order)

        def position(place: int) -> int:
            (row, column), columns = divmod(place, stored.shape[-1]), order()
            column = column if columns is None else int(columns[column])
            if is_transposed:
                return column * stored.shape[0] + row
            return row * stored.shape[-1] + column

        return StoredOrder(arranged, position, is_transposed)

    def tensor(self, name: str, packed: Tensor, cache: Cache, is_conv1d: bool) -> Tensor:
        """`packed` holds its elements as they are stored, with a row of bytes for each row.

        The weight of a Conv1D, as GPT-2 has, was transposed before it was quantised.
        """
        label = self.stored.label.removesuffix(self.stored.name) + name
        shape, block, values = (
            self.shape or self.stored.shape,
            self.block,
            self.dequantiser.reader(),
        )
        if name.endswith(self.layout.transposes):
            shape, block = (*shape[:-2], shape[-1], shape[-2]), (block[1], block[0])
            values = self._transposed_reader(packed, cache)
        stored = plain = computed_from(
            replace(self.stored, name=name, label=label, shape=shape),
            values,
            is_forkable=all(part.is_forkable for part in self.parts),
        )
        if self.column_order:
            plain = with_columns_in_order(plain, self.column_order, undoes=True)
        if is_conv1d := is_conv1d and len(shape) == 2:
            plain = with_matrices_transposed(plain, cache)
        has_groups = self.layout.integers and self.layout.integers.groups and block[0] == 1
        quantised = Quantised(
            self.scheme,
            sum(part.stored_bits for part in self.parts),
            partial(first_bad_scale, self.dequantiser, self.fmt.element),
            block,
            replace(self.fmt, block=block),
            padded_to=self.block[1] if self.layout.is_tiled else 1,
            is_flat=self.shape is not None,
            scale_error=self.scale_error,
            has_bias=self.dequantiser.bias is not None,
            may_be_clipped=self.may_be_clipped,
            first_rows=self.dequantiser.first_rows if has_groups else None,
            stored_order=partial(self._stored_order, stored, plain, is_conv1d, cache),
        )
        return replace(plain, quantised=quantised)
