"""Tries a layout of integers on one stored tensor."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from bf16cli.errors import InputError
from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.files.quantised.arrangement import Cache, with_matrices_transposed
from bf16cli.files.quantised.integer_config import Grid, IntegerConfig
from bf16cli.files.quantised.layouts import Integers, Layout
from bf16cli.files.quantised.neighbours import module_of
from bf16cli.files.quantised.weights import (
    Misfit,
    Weight,
    expect,
    expect_whole_groups,
    scale_shapes,
)
from bf16cli.files.request import is_shape
from bf16cli.formats.arrays import Array
from bf16cli.formats.scaled import integer_format
from bf16cli.tensors.dequantiser import Dequantiser
from bf16cli.tensors.packing import WORD_BITS, unpacked_across, unpacked_down
from bf16cli.tensors.tensor import Tensor
from bf16cli.tensors.tiling import Tiling
from bf16cli.tensors.views import with_columns_in_order
from bf16cli.text import shape_text

_WORDS, _INDEXES = ("int32", "uint32"), ("int32", "int64")


def _words(count: int, width: int) -> int:
    return -(-count * width // WORD_BITS)


def _column_order(groups: Tensor, size: int, in_order_by: str | None) -> Array | None:
    """The columns, group by group. None if they lie so already."""
    of_column = groups.read(0, groups.count)
    in_order = np.arange(groups.count) // size
    # compressed-tensors leaves -1 where it has not reordered.
    if np.array_equal(of_column, in_order) or (of_column == -1).all():
        return None
    order = np.argsort(of_column, kind="stable")
    if not np.array_equal(of_column[order], in_order):
        raise InputError(
            f"{groups.label} is damaged, or does not fit the config: it should put {size:,} columns"
            f" in each of the groups 0 to {in_order[-1]:,}."
        )
    if in_order_by:
        raise InputError(
            f"{groups.label} scatters the groups, but by its {in_order_by} the config says that"
            " they lie in order. Some libraries would then ignore it. Correct the config."
        )
    return order


def _with_one_added(words: Tensor, width: int) -> Tensor:
    """GPTQModel takes 1 from all of a word's zero points at once, so one of 0 borrows."""
    ones = np.uint32(sum(1 << shift for shift in range(0, WORD_BITS, width)))
    return replace(words, read=lambda *span: words.read(*span).view(np.uint32) + ones)


def _without_zeros(less_one: Tensor, width: int) -> Tensor:
    """Raises when a zero point of 0 is read, which the first format has no sure way to store."""

    def read(start: int, stop: int) -> Array:
        codes = less_one.read(start, stop)
        if codes.max(initial=0) == (1 << width) - 1:
            raise InputError(
                f"{less_one.label} has a zero point of 0 in GPTQ's first format, which stores each"
                " less 1. Its libraries read that in different ways, and AutoGPTQ overwrites other"
                " zero points with it. Quantise it again with sym=True, or as gptq_v2."
            )
        return codes

    return replace(less_one, read=read)


def _only_the_middle(zero_points: Tensor, middle: int) -> Tensor:
    """Raises when another zero point is read than that of a symmetric grid."""

    def read(start: int, stop: int) -> Array:
        codes = zero_points.read(start, stop)
        if (zero_points.as_numbers(codes) != middle).any():
            raise InputError(
                f"{zero_points.label} has zero points off the middle, but the config says that the"
                " weights are symmetric. Some libraries would then ignore them. Check the config's"
                " symmetric or sym, and its format."
            )
        return codes

    return replace(zero_points, read=read)


@fast_dataclass
class _Layer:
    """The stored tensors of one weight."""

    stored: Tensor
    stem: str
    layout: Layout
    integers: Integers
    tensors: Mapping[str, Tensor]
    config: IntegerConfig
    cache: Cache

    @property
    def is_packed(self) -> bool:
        return self.stored.element.name in _WORDS

    def part(self, ending: str | None, is_needed: bool = True) -> Tensor | None:
        found = self.tensors.get(self.stem + ending) if ending else None
        if ending and is_needed and not found:
            raise Misfit.of_missing(self.stem + ending)
        return found

    def upright(self, part: Tensor, types: tuple[str, ...], *shapes: tuple[int, ...]) -> Tensor:
        """With a row for each output. It must have one of these shapes that way round."""
        if not self.integers.is_transposed:
            return expect(part, types, shapes)
        expect(part, types, [shapes[0][::-1]])
        return with_matrices_transposed(part, self.cache)

    def shape(self, width: int) -> tuple[int, ...]:
        """That of the weight."""
        stored, integers = self.stored.shape, self.integers
        if recorded := self.part(integers.shape):
            sizes = expect(recorded, _INDEXES, [(len(stored),)]).read(0, len(stored)).tolist()
            if not is_shape(sizes):
                raise Misfit(f"has no shape in {recorded.name}.")
            return tuple(sizes)
        if not self.is_packed:
            return stored
        *outer, length = stored[::-1] if integers.is_transposed else stored
        if integers.order_down:
            return outer[0] * WORD_BITS // width, length
        groups = self.part(integers.groups, is_needed=False)
        inputs = groups.count if groups else length * WORD_BITS // width
        if inputs * width % WORD_BITS:
            name = (groups or self.stored).name
            raise Misfit(f"has {inputs:,} inputs by {name}, which fill no words of {width} bits.")
        return *outer, inputs

    def elements(self, shape: tuple[int, ...], width: int) -> Tensor:
        if not self.is_packed:
            return self.stored
        if order := self.integers.order_down:
            words = self.upright(self.stored, _WORDS, (_words(shape[0], width), shape[1]))
            return unpacked_down(words, width, shape[0], order)
        length = _words(shape[-1], width)
        words = self.upright(self.stored, _WORDS, (*shape[:-1], length))
        # Before its 0.21, compressed-tensors left a word's odd bits empty. Mostly that is longer.
        whole = WORD_BITS // width
        if self.integers.shape and WORD_BITS % width and length == -(-shape[-1] // whole):
            raise Misfit(f"has rows too short to tell how its {width} bits are packed.")
        return unpacked_across(words, width, shape[-1])

    def zero_point(self, grid: Grid, scale: Tensor) -> tuple[Tensor | None, int]:
        """The zero points, and what else is taken from each element."""
        integers, width = self.integers, grid.width
        middle = (1 << (width - 1)) * (integers.is_signed and self.is_packed)
        is_needed = not grid.is_symmetric or not integers.is_signed
        if not (part := self.part(integers.zero_point, is_needed)):
            return None, middle
        if integers.is_signed and (part.element.name == "int8" or not self.is_packed):
            return expect(part, ("int8",), [scale.shape]), middle
        if len(scale.shape) != 2:
            raise Misfit(f"has packed zero points in {part.name}, but no matrix of scales.")
        rows, groups = scale.shape
        words = self.upright(part, _WORDS, (_words(rows, width), groups))
        is_less_one = self.config.zero_points_are_less_one
        if is_less_one and self.config.zero_points_borrow and not WORD_BITS % width:
            words, is_less_one = _with_one_added(words, width), False
        codes = unpacked_down(words, width, rows, integers.order_down)
        return (_without_zeros(codes, width), 1) if is_less_one else (codes, 0)

    def weight(self, grid: Grid) -> Weight:
        integers, types = self.integers, tuple(self.layout.scale_types)
        shape = self.shape(grid.width)
        if not math.prod(shape):
            raise Misfit(f"is of shape {shape_text(shape)}, which is empty.")
        elements, shapes = self.elements(shape, grid.width), scale_shapes(shape, grid.block)
        scale, bias = (
            part and self.upright(part, types, *shapes)
            for part in map(self.part, (self.layout.scale, integers.bias))
        )
        assert scale
        # Only a shape or an index of the groups can confirm that a row ends in a shorter group.
        if not any(self.part(end, is_needed=False) for end in (integers.shape, integers.groups)):
            expect_whole_groups(shape, grid.block)
        zero_point, offset = self.zero_point(grid, scale)
        if zero_point and grid.is_symmetric:
            is_in_bytes = integers.is_signed and not self.is_packed
            zero_point = _only_the_middle(
                zero_point, (0 if is_in_bytes else 1 << grid.width - 1) - offset
            )
        order = None
        if groups := self.part(integers.groups, grid.is_scattered):
            size = Tiling.of(shape[-1:], grid.block).width
            load = partial(
                _column_order, expect(groups, _INDEXES, [shape[-1:]]), size, self.config.in_order_by
            )
            order = partial(self.cache, load)
            elements = with_columns_in_order(elements, order)
        if (mark := self.part(integers.row_major, is_needed=False)) and (
            mark.count != 1 or mark.read(0, 1).item()
        ):
            raise Misfit(f"is tiled for a GPU, says {mark.name}, which bf16 cannot undo.")
        dequantiser = Dequantiser(
            elements, grid.block, scale, zero_point, offset=offset, bias=bias, unit=integers.unit
        )
        fmt = integer_format(grid.width, grid.block, has_zero_point=not grid.is_symmetric)
        parts = filter(None, (self.part(end, is_needed=False) for end in self.layout.parts))
        stored = self.stored, *parts
        return Weight(dequantiser, fmt, self.layout, stored, order, may_be_clipped=grid.may_clip)


def fitted_integers(
    stored: Tensor,
    stem: str,
    layout: Layout,
    tensors: Mapping[str, Tensor],
    config: IntegerConfig,
    cache: Cache,
) -> Weight | None:
    """None if the tensor has another layout. Raises Misfit if it cannot be read in this one."""
    integers = layout.integers
    assert integers
    grids = (integers.grid,) if integers.grid else config.grids_of(module_of(stored.name))
    layer = _Layer(stored, stem, layout, integers, tensors, config, cache)
    if not grids or not (layer.is_packed or stem + layout.scale in tensors):
        return None
    if len(stored.shape) < 2 or (integers.is_transposed and len(stored.shape) > 2):
        raise Misfit(f"is of shape {shape_text(stored.shape)}, which is no matrix.")
    weights, misfits = [], []
    for grid in grids:
        try:
            weights.append(layer.weight(grid))
        except Misfit as misfit:
            misfits.append(misfit)
    if not weights:
        raise misfits[0]
    ways = {(w.dequantiser.tiling, layer.is_packed and w.fmt.element.width) for w in weights}
    if len(ways) > 1:
        raise Misfit("fits several of the config's sets of bits and groups, so its own is unknown.")
    # They all read alike. The finest is the one that explains the least error.
    has_zero_point = layer.part(integers.zero_point, is_needed=False) is not None
    return max(weights, key=lambda w: (w.fmt.element.width, w.fmt.has_zero_point == has_zero_point))
