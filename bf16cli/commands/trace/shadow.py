"""The f32 values that the narrow run's tensors would have, storage by storage."""

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from bf16cli.commands.trace.tape import Block, Place, Site
from bf16cli.commands.trace.values import is_plain, widened


class Shadowed(NamedTuple):
    place: Place
    exact: Tensor


def _length(tensor: Tensor) -> int:
    return int(tensor.untyped_storage().nbytes() // tensor.element_size())


def _place(block: Block, tensor: Tensor) -> Place:
    return Place(block, tensor.shape, tensor.stride(), tensor.storage_offset())


class Shadows:
    """A shadow goes when its storage does. A tensor without one is the same in both runs."""

    def __init__(self) -> None:
        self._held: WeakKeyDictionary[Any, tuple[Block, Tensor]] = WeakKeyDictionary()

    def _entry(self, tensor: Tensor) -> tuple[Block, Tensor] | None:
        entry = self._held.get(tensor.untyped_storage()) if is_plain(tensor) else None
        is_current = entry and (entry[0].dtype, entry[0].size) == (tensor.dtype, _length(tensor))
        return entry if is_current else None

    def find(self, tensor: Tensor) -> Shadowed | None:
        if entry := self._entry(tensor):
            place = _place(entry[0], tensor)
            return Shadowed(place, place.within(entry[1]))
        return None

    def forget(self, tensor: Tensor) -> None:
        if is_plain(tensor):
            self._held.pop(tensor.untyped_storage(), None)

    def write(self, tensor: Tensor, exact: Tensor, writer: Site) -> tuple[Place, bool]:
        """Makes `exact` the tensor's shadow. Returns its place, and whether its block is new."""
        block, flat = self._entry(tensor) or (None, None)
        if block and not block.casts:
            block.writer, place = writer, _place(block, tensor)
            place.within(flat).copy_(exact)
            return place, False
        size, wide = _length(tensor), widened(tensor.dtype)
        place = _place(Block(size, tensor.dtype, tensor.device, writer), tensor)
        is_whole = size == tensor.numel() and not place.offset
        if is_whole and (exact.stride(), exact.dtype) == (place.strides, wide):
            flat = exact.as_strided((size,), (1,))
        else:
            # A cast's shadow is the user's own f32 tensor, which must not be written to.
            rest = tensor.as_strided((size,), (1,), 0) if flat is None else flat
            flat = torch.empty_like(rest, dtype=wide) if is_whole else rest.to(wide, copy=True)
            place.within(flat).copy_(exact)
        self._held[tensor.untyped_storage()] = place.block, flat
        return place, True
