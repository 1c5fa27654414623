"""Which elements of several inputs belong together."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import combinations

import numpy as np

from bf16cli.errors import InputError
from bf16cli.files.tensor import Tensor
from bf16cli.floats.arrays import Array
from bf16cli.text import counted, shape_text

# The names under which --weight and --pos-weight enter a formula.
WEIGHTS = ("w", "q")


def squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)


def fits(tensor: Tensor, shape: tuple[int, ...], has_shape: bool = True) -> bool:
    if tensor.has_shape and has_shape:
        return squeezed(tensor.shape) == squeezed(shape)
    return tensor.count == math.prod(shape)


def describe(tensor: Tensor) -> str:
    size = (
        f"shape {shape_text(tensor.shape)}" if tensor.has_shape else counted(tensor.count, "value")
    )
    return f"{'stdin' if tensor.label == '-' else tensor.label} has {size}"


def squeeze_note(tensors: Iterable[Tensor]) -> str | None:
    """NumPy would broadcast (N, 1) against (N), so say that it was not."""
    for first, other in combinations([t for t in tensors if t.has_shape and t.count > 1], 2):
        if first.shape != other.shape and fits(first, other.shape):
            return f"{describe(first)} and {describe(other)}. Axes of size 1 are ignored."
    return None


def repeated(row: Tensor, shape: tuple[int, ...]) -> Tensor:
    """One row along the last axis of `shape`, repeated over the others."""
    length = row.count

    def read(start: int, stop: int) -> Array:
        offset = start % length
        head = row.read(offset, min(length, offset + stop - start))
        rest = stop - start - len(head)
        if not rest:
            return head
        tiles = np.tile(row.read(0, min(length, rest)), -(-rest // length))
        return np.concatenate([head, tiles[:rest]])

    return replace(row, shape=shape, read=read)


def pair(
    tensors: Mapping[str, Tensor], per_channel: tuple[str, ...] = ()
) -> tuple[dict[str, Tensor], tuple[int, ...], bool]:
    """The tensors, each a scalar or of one common shape; that shape; whether a file gave it."""
    arrays = [t for name, t in tensors.items() if t.count > 1 and name not in per_channel]
    arrays = arrays or [tensor for tensor in tensors.values() if tensor.count > 1]
    first = next(iter([*arrays, *tensors.values()]), None)
    if first is None:
        return {}, (1,), False
    shaped = next((tensor for tensor in arrays if tensor.has_shape), first)
    paired = {}
    for name, tensor in tensors.items():
        other = shaped if tensor.has_shape and tensor is not shaped else first
        if tensor.count == 1:
            paired[name] = tensor
        elif fits(tensor, other.shape, other.has_shape):
            paired[name] = replace(tensor, shape=first.shape)
        elif name in per_channel and fits(tensor, shaped.shape[-1:]):
            paired[name] = repeated(tensor, first.shape)
        else:
            allowed = "a scalar, the last axis or the same shape" if name in per_channel else None
            raise InputError(
                f"Shapes do not match: {describe(other)}, but {describe(tensor)}."
                f" Inputs are never broadcast; give {allowed or 'a scalar or the same shape'}."
            )
    return paired, first.shape, first.has_shape
