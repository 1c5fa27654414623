"""Holds the shadows. There is one for each storage, so that views and in-place ops share it."""

from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from bf16cli.dispatch.values import is_plain, widened


@dataclass(eq=False)
class ShadowedStorage:
    """Describes a storage that has a shadow. It holds no values, so it is cheap to keep."""

    size: int
    dtype: Any
    device: Any
    # Whether the shadow may be the memory of the user's own wide tensor.
    is_read_only: bool = False
    # Whatever a listener wants to remember about the storage.
    tag: Any = None


class StorageView(NamedTuple):
    """Where a tensor's elements lie in its storage."""

    storage: ShadowedStorage
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    def within(self, flat: Tensor) -> Tensor:
        """The same view of `flat`, which has one element for each of the storage's."""
        return flat.as_strided(self.shape, self.strides, flat.storage_offset() + self.offset)

    def add_to(self, flat: Tensor, values: Tensor) -> None:
        """Adds the values in, even where elements share an address, as after expand or unfold."""
        repeated = [axis for axis, stride in enumerate(self.strides) if not stride]
        if repeated:
            values = values.sum(repeated, keepdim=True)
        view, last_address = StorageView(self.storage, values.shape, self.strides, self.offset), 0
        for stride, length in sorted(zip(view.strides, view.shape, strict=True)):
            # This axis steps into the addresses that the axes before it cover.
            if length > 1 and stride <= last_address:
                addresses = view.within(torch.arange(len(flat), device=flat.device))
                flat.index_add_(0, addresses.flatten(), values.flatten().to(flat.dtype))
                return
            last_address += stride * (length - 1)
        view.within(flat).add_(values)


class Shadow(NamedTuple):
    view: StorageView
    # The wide values. A later in-place op changes them, so copy them to keep them.
    values: Tensor


def _storage_length(tensor: Tensor) -> int:
    return int(tensor.untyped_storage().nbytes() // tensor.element_size())


def _view_of(storage: ShadowedStorage, tensor: Tensor) -> StorageView:
    return StorageView(storage, tensor.shape, tensor.stride(), tensor.storage_offset())


class ShadowStore:
    """A shadow is freed with its storage. A tensor without one is the same in the wide format."""

    def __init__(self, wide_dtype: Any) -> None:
        self._wide_dtype = wide_dtype
        self._entries: WeakKeyDictionary[Any, tuple[ShadowedStorage, Tensor]] = WeakKeyDictionary()

    def _entry(self, tensor: Tensor) -> tuple[ShadowedStorage, Tensor] | None:
        """None too if the storage has been resized, or the tensor views it as another dtype."""
        entry = self._entries.get(tensor.untyped_storage()) if is_plain(tensor) else None
        if entry and (entry[0].dtype, entry[0].size) == (tensor.dtype, _storage_length(tensor)):
            return entry
        return None

    def find(self, tensor: Tensor) -> Shadow | None:
        if entry := self._entry(tensor):
            view = _view_of(entry[0], tensor)
            return Shadow(view, view.within(entry[1]))
        return None

    def find_writable(self, tensor: Tensor) -> Shadow | None:
        shadow = self.find(tensor)
        return None if shadow is None or shadow.view.storage.is_read_only else shadow

    def forget(self, tensor: Tensor) -> None:
        if is_plain(tensor):
            self._entries.pop(tensor.untyped_storage(), None)

    def create(self, tensor: Tensor, values: Tensor) -> StorageView:
        """Gives the tensor's storage a new shadow, in which the tensor's elements are `values`."""
        size, dtype = _storage_length(tensor), widened(tensor.dtype, self._wide_dtype)
        view = _view_of(ShadowedStorage(size, tensor.dtype, tensor.device), tensor)
        fills_storage = size == tensor.numel() and not view.offset
        if fills_storage and (values.stride(), values.dtype) == (view.strides, dtype):
            flat = values.as_strided((size,), (1,))
        else:
            # The storage's other elements keep their earlier shadow, or else their real values.
            entry = self._entry(tensor)
            old = entry[1] if entry else tensor.as_strided((size,), (1,), 0)
            flat = torch.empty_like(old, dtype=dtype) if fills_storage else old.to(dtype, copy=True)
            view.within(flat).copy_(values)
        self._entries[tensor.untyped_storage()] = view.storage, flat
        return view
