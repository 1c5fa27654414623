"""Other tensors over the memory of a layer's weights, such as a buffer that is its transpose."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from bf16cli.commands.trace.quantising.layers import Layer
from bf16cli.dispatch.values import is_plain


def memory_of(tensor: Tensor) -> int:
    return int(tensor.untyped_storage().data_ptr())


def _bytes_spanned(tensor: Tensor) -> range:
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    start, size = tensor.storage_offset(), tensor.element_size()
    return range(start * size, (start + last + 1) * size)


def _overlap(one: Tensor, other: Tensor) -> bool:
    a, b = _bytes_spanned(one), _bytes_spanned(other)
    return max(a.start, b.start) < min(a.stop, b.stop)


def views_of(
    layers: Sequence[Layer], tensors: Iterable[Tensor]
) -> list[tuple[Tensor, list[Layer]]]:
    """Those of the tensors that show a part of some layers' weights, each with those layers."""
    by_memory: dict[int, list[tuple[Tensor, Layer]]] = {}
    for layer in layers:
        for weight in layer.weights:
            by_memory.setdefault(memory_of(weight), []).append((weight, layer))
    own, found = {id(weight) for layer in layers for weight in layer.weights}, []
    for tensor in tensors:
        if id(tensor) not in own and is_plain(tensor) and tensor.numel():
            near = by_memory.get(memory_of(tensor), [])
            if shown := dict.fromkeys(layer for w, layer in near if _overlap(w, tensor)):
                found.append((tensor, list(shown)))
    return found


def view_after(view: Tensor, changes: Iterable[tuple[Tensor, Tensor]]) -> Tensor:
    """What it would show if each weight were overwritten with its cast."""
    memory = view.untyped_storage().clone()

    def in_the_copy(tensor: Tensor) -> Tensor:
        empty = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        return empty.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())

    for weight, cast in changes:
        if memory_of(weight) == memory_of(view):
            in_the_copy(weight).copy_(cast)
    return in_the_copy(view)
