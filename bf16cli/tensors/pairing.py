"""Which elements of several inputs belong together."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import combinations

from bf16cli.errors import InputError
from bf16cli.tensors.tensor import Tensor
from bf16cli.tensors.views import broadcast
from bf16cli.text import counted, shape_text


def squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)


def fits(tensor: Tensor, shape: tuple[int, ...], has_shape: bool = True) -> bool:
    """Axes of size 1 are ignored. If either side has no shape, only the count must match."""
    if tensor.has_shape and has_shape:
        return squeezed(tensor.shape) == squeezed(shape)
    return tensor.count == math.prod(shape)


def describe(tensor: Tensor) -> str:
    size = (
        f"shape {shape_text(tensor.shape)}" if tensor.has_shape else counted(tensor.count, "value")
    )
    return f"{'stdin' if tensor.label == '-' else tensor.label} has {size}"


def is_array(tensor: Tensor) -> bool:
    """Whether its shape is deliberate, which that of a raw dump or a Python list is not."""
    return tensor.has_shape and not tensor.is_literal


def differ_in_shape(first: Tensor, second: Tensor) -> bool:
    return is_array(first) and is_array(second) and first.shape != second.shape


def squeeze_note(tensors: Iterable[Tensor]) -> str | None:
    """NumPy would broadcast (N, 1) against (N), so say that it was not."""
    for first, other in combinations([t for t in tensors if t.has_shape and t.count > 1], 2):
        if first.shape != other.shape and fits(first, other.shape):
            return f"{describe(first)} and {describe(other)}. Axes of size 1 are ignored."
    return None


def pair(tensors: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], Tensor | None]:
    """The tensors, each a scalar or of one shape, and the one that gives that shape."""
    if not tensors:
        return {}, None
    arrays = [tensor for tensor in tensors.values() if tensor.count > 1]
    first = arrays[0] if arrays else next(iter(tensors.values()))
    # A dump fits any shape of its count, so two shaped inputs are also held to each other.
    shaped = next((tensor for tensor in arrays if tensor.has_shape), first)
    for tensor in arrays:
        other = first if tensor is shaped else shaped
        if not fits(tensor, other.shape, other.has_shape):
            raise InputError(
                f"Shapes do not match: {describe(other)}, but {describe(tensor)}."
                " Give a scalar or the same shape. Only weights, and a formula's row or column, are"
                " broadcast."
            )
    paired = {n: replace(t, shape=first.shape) if t.count > 1 else t for n, t in tensors.items()}
    return paired, first


def spread_weight(weight: Tensor, data: Tensor, axis: int | None = None) -> Tensor:
    """Broadcast as PyTorch does it, from the last axis back. A vector lies along `axis`."""
    shape, own = data.shape, weight.shape
    if weight.count == 1:
        return weight
    if fits(weight, shape, data.has_shape):
        return replace(weight, shape=shape)
    if axis is not None and len(own) == 1 and -len(shape) <= axis < len(shape):
        own += (1,) * (len(shape) - 1 - axis % len(shape))
    # PyTorch refuses more axes than the data has, but leading ones of size 1 mean only one thing.
    own = own[-len(shape) :]
    sizes = zip(own[::-1], shape[::-1], strict=False)
    if math.prod(own) == weight.count and all(size in (1, full) for size, full in sizes):
        return broadcast(replace(weight, shape=own), shape)
    raise InputError(
        f"Shapes do not match: {describe(data)}, but {describe(weight)}. A weight is broadcast"
        " as in PyTorch, so each of its axes, from the last one back, must match or be 1."
    )
