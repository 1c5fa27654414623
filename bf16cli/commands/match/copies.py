"""Copies the arguments of a call, so that the callee can change them and be differentiated."""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bf16cli.dispatch.unpacking import is_cache, tensors_within
from bf16cli.dispatch.values import is_plain, mapped
from bf16cli.errors import InputError


def _over(storage: Any, like: Tensor) -> Tensor:
    """A new tensor with the layout of `like`, which autograd knows as no view."""
    empty = torch.empty(0, dtype=like.dtype, device=storage.device)
    return empty.set_(storage, like.storage_offset(), like.shape, like.stride())


def _bytes_of(storage: Any) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


class _Writable(torch.autograd.Function):  # type: ignore[misc]
    """The identity, over the same memory. Unlike a leaf, its result may be changed in place."""

    @staticmethod
    def forward(context: Any, leaf: Tensor) -> Tensor:
        return _over(leaf.untyped_storage(), leaf)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return gradient


def require_plain(tensor: Tensor, name: str) -> None:
    if not is_plain(tensor) or tensor.is_quantized or torch.nn.parameter.is_lazy(tensor):
        raise InputError(
            f"The values of {name} cannot be read. Give a dense tensor that holds its own values:"
            " call full_tensor() on a DTensor, and to_dense() on a sparse tensor."
        )


class Copies:
    """Each copy has its original's strides and offset, and shares memory as the originals do."""

    def __init__(self, device: Any = None) -> None:
        self._device = device
        self._storages: dict[Any, Any] = {}
        self._views: dict[Any, list[Tensor]] = {}
        # By the original's id: its copy, and the leaf that takes the copy's gradient.
        self.tensors: dict[int, Tensor] = {}
        self.leaves: dict[int, Tensor] = {}

    def of_tensor(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self.tensors:
            given = tensor.detach().resolve_conj().resolve_neg()
            if (storage := given.untyped_storage()) not in self._storages:
                is_moved = self._device and self._device != storage.device
                self._storages[storage] = storage.cpu() if is_moved else storage.clone()
            own = _over(self._storages[storage], given)
            if tensor.requires_grad and torch.is_grad_enabled():
                self.leaves[id(tensor)] = own.requires_grad_()
                own = _Writable.apply(own)
            if tensor.is_leaf and tensor.grad is not None and is_plain(tensor.grad):
                own.grad = self.of_tensor(tensor.grad)
            self.tensors[id(tensor)] = own
            self._views.setdefault(storage, []).append(given)
        return self.tensors[id(tensor)]

    def has_spilled(self, tensor: Tensor) -> bool:
        """Whether the copy of its memory has changed in a place that no given tensor covers."""
        storage = tensor.untyped_storage()
        if storage not in self._views or tensor.nbytes >= storage.nbytes():
            return False
        is_changed = _bytes_of(self._storages[storage]).to(storage.device) != _bytes_of(storage)
        for view in self._views[storage]:
            strides = (*(stride * view.itemsize for stride in view.stride()), 1)
            start = view.storage_offset() * view.itemsize
            is_changed.as_strided((*view.shape, view.itemsize), strides, start).fill_(False)
        return bool(is_changed.any())

    def of(self, tree: Any) -> Any:
        return mapped(self._of_leaf, tree)

    def _of_leaf(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self.of_tensor(value)
        if isinstance(value, np.ndarray):
            return value.copy()
        inner = {id(tensor): self.of_tensor(tensor) for _, tensor in tensors_within(value, "")}
        # An empty cache is copied too, since the call will fill it.
        return copy.deepcopy(value, inner) if inner or is_cache(value) else value
