"""The 4-bit weights of bitsandbytes, which carry their own shape, blocks and levels."""

import json
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from bf16cli.files.quantised.arrangement import high_nibble_first
from bf16cli.files.quantised.layouts import Layout
from bf16cli.files.quantised.weights import Misfit, Weight, expect
from bf16cli.files.request import is_shape
from bf16cli.formats.arrays import Array
from bf16cli.formats.elements import Codebook
from bf16cli.formats.scaled import GROUP_SIZES, NF4
from bf16cli.tensors.dequantiser import Dequantiser
from bf16cli.tensors.packing import as_bytes, packed_size, unpacking
from bf16cli.tensors.tensor import ELEMENTS, Tensor, computed_from, element_of
from bf16cli.tensors.views import broadcast, in_memory

# The state holds a few settings, in under 200 bytes.
_MAX_STATE = 1 << 16
_F32, _BYTES = ("f32",), ("uint8",)


def _state(tensor: Tensor) -> Mapping[str, Any]:
    is_text = tensor.element.name == "uint8" and tensor.count <= _MAX_STATE
    try:
        state = json.loads(tensor.read(0, tensor.count).tobytes() if is_text else b"")
        sizes = [state["blocksize"], state.get("nested_blocksize", GROUP_SIZES[0])]
        is_sound = (
            isinstance(state["shape"], list)
            and is_shape([*state["shape"], *sizes])
            and all(size in GROUP_SIZES for size in sizes)
            and ("nested_blocksize" not in state or math.isfinite(state["nested_offset"]))
        )
    except (ValueError, RecursionError, KeyError, TypeError, OverflowError):
        is_sound = False
    if not is_sound:
        raise Misfit(
            f"needs its shape and its blocks, as JSON, in {tensor.name}, which is damaged."
        )
    return dict(state)


def _codebook(name: str, levels: Tensor, width: int) -> Codebook:
    values = expect(levels, _F32, [(1 << width,)]).values(0, levels.count)
    if not 0 < values.max() <= 1 or not values.min() >= -1:
        raise Misfit(f"needs levels from -1 to 1 in {levels.name}, which is damaged.")
    return Codebook(name, (), width, tuple(values.tolist()))


def _rounding_error(outer: Tensor, codes: Codebook, count: int, length: int) -> Tensor:
    """For each weight, the most that its scale's rounding costs. `length` share an outer scale."""
    half_gap = np.float32(np.diff(np.sort(codes.levels)).max() / 2)

    def errors(start: int, stop: int) -> Array:
        sizes = np.abs(outer.values(start // length, (stop - 1) // length + 1)) * half_gap
        spread: Array = sizes[np.arange(start, stop) // length - start // length]
        return spread

    return computed_from(outer, errors, shape=(count,))


def fitted_4_bits(
    stored: Tensor, stem: str, layout: Layout, tensors: Mapping[str, Tensor]
) -> Weight | None:
    """None if the tensor has another layout. Raises Misfit if it cannot be read in this one."""
    parts = [stored]

    def part(ending: str) -> Tensor:
        if stem + ending not in tensors:
            raise Misfit.of_missing(stem + ending)
        parts.append(tensors[stem + ending])
        return parts[-1]

    assert layout.state
    if stem + layout.state not in tensors:
        return None
    state = _state(part(layout.state))
    count, block = math.prod(state["shape"]), (1, state["blocksize"])
    levels, packed = _codebook(layout.scheme, part(".quant_map"), 4), as_bytes(stored)
    if not count or packed.count != packed_size(count, 4):
        raise Misfit(f"has {packed.count:,} bytes, but its state gives it {count:,} weights.")
    scale, blocks = part(layout.scale), (-(-count // block[1]),)
    scale_error = None
    if size := state.get("nested_blocksize"):
        # The scales are quantised in turn, about their mean.
        codes = _codebook("nested", part(".nested_quant_map"), 8)
        outer = expect(part(".nested_absmax"), _F32, [(-(-blocks[0] // size),)])
        mean = in_memory("", np.array([state["nested_offset"]], np.float32), ELEMENTS["f32"])
        inner = replace(expect(scale, _BYTES, [blocks]), element=element_of(codes))
        nested = Dequantiser(inner, (1, size), outer, bias=broadcast(mean, outer.shape))
        scale = computed_from(scale, nested.reader())
        scale_error = _rounding_error(outer, codes, count, size * block[1])
    # The blocks run on from one row into the next.
    read = unpacking(high_nibble_first(packed).read, 4)
    elements = replace(stored, shape=(count,), element=element_of(levels), read=read)
    dequantiser = Dequantiser(elements, block, expect(scale, _F32, [blocks]))
    fmt = replace(NF4, name=layout.scheme, element=levels, block=block)
    return Weight(
        dequantiser,
        fmt,
        layout,
        tuple(parts),
        shape=tuple(state["shape"]),
        scale_error=scale_error,
    )
