"""Other ways to the memory of a layer's weights, such as a buffer that is its transpose."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from bf16cli.commands.trace.naming import module_text
from bf16cli.commands.trace.quantising.layers import Layer
from bf16cli.dispatch.values import is_plain
from bf16cli.errors import InputError
from bf16cli.formats.arrays import Array


class UncastAlias(InputError):
    """The model reaches a weight by a way that no run can point at the cast."""

    def __init__(self, layer: Layer, way: str) -> None:
        super().__init__(
            f"The model reaches the weight of {module_text(layer.name)} through {way}. There it"
            " would stay wide. Take the weight from its layer in forward, or `skip` the layer."
        )


def storage_of(tensor: Tensor) -> int:
    return int(tensor.untyped_storage().data_ptr())


def _span(start: int, shape: Sequence[int], strides: Iterable[int], item_size: int) -> range:
    """The addresses from its lowest byte to its highest. `strides` are in bytes."""
    reaches = [(size - 1) * step for size, step in zip(shape, strides, strict=True)]
    low, high = (start + sum(end(reach, 0) for reach in reaches) for end in (min, max))
    return range(low, high + item_size) if all(shape) else range(0)


def _addresses(tensor: Tensor) -> range:
    size = tensor.element_size()
    return _span(tensor.data_ptr(), tensor.shape, (size * s for s in tensor.stride()), size)


class WeightMemory:
    """Finds the layers whose weights lie at some addresses. Several may share one storage."""

    def __init__(
        self, layers: Sequence[Layer], others: Iterable[tuple[Tensor, Layer]] = ()
    ) -> None:
        """`others` are tensors that count as a layer's weights too."""
        held = [*((weight, layer) for layer in layers for weight in layer.weights), *others]
        self._held = sorted(((_addresses(w), w, x) for w, x in held), key=lambda h: h[0].start)
        self._starts = [span.start for span, _, _ in self._held]
        self._furthest = list(accumulate((span.stop for span, _, _ in self._held), max))

    def _at(self, wanted: range) -> Iterator[tuple[Tensor, Layer]]:
        place = bisect_left(self._starts, wanted.stop) - 1
        while place >= 0 and self._furthest[place] > wanted.start:
            span, weight, layer = self._held[place]
            if span.stop > wanted.start:
                yield weight, layer
            place -= 1

    def under(self, tensor: Tensor) -> list[tuple[Tensor, Layer]]:
        """The weights of which the tensor shows a part."""
        found = self._at(_addresses(tensor)) if is_plain(tensor) else ()
        return [(weight, layer) for weight, layer in found if weight.device == tensor.device]

    def views(self, tensors: Iterable[Tensor]) -> list[tuple[Tensor, list[Layer]]]:
        """Those that share a storage with some weights and show them, each with those layers."""
        own, found = {id(weight) for _, weight, _ in self._held}, []
        for tensor in (tensor for tensor in tensors if id(tensor) not in own):
            shown = (x for w, x in self.under(tensor) if storage_of(w) == storage_of(tensor))
            if layers := list(dict.fromkeys(shown)):
                found.append((tensor, layers))
        return found

    def refuse_arrays(self, arrays: Iterable[Array]) -> None:
        """What NumPy does with an array cannot be seen, so one that is only held is refused too."""
        for array in arrays:
            for _, layer in self._at(
                _span(array.ctypes.data, array.shape, array.strides, array.itemsize)
            ):
                raise UncastAlias(layer, "a NumPy array, if it uses the one that it holds")


def view_after(view: Tensor, changes: Iterable[tuple[Tensor, Tensor]]) -> Tensor:
    """What it would show if each weight were overwritten with its cast."""
    memory = view.untyped_storage().clone()

    def in_the_copy(tensor: Tensor) -> Tensor:
        empty = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        return empty.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())

    for weight, cast in changes:
        if storage_of(weight) == storage_of(view):
            in_the_copy(weight).copy_(cast)
    return in_the_copy(view)
