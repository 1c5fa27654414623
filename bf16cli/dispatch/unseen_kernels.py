"""Notices a kernel that writes through a pointer, as Triton's do. No op stands for it.

Its results show as memory that was never written, or that has changed since an op wrote it. Its
arguments are taken to be the narrow results that no op has read yet.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from bf16cli.dispatch.runs import OpLocation
from bf16cli.dispatch.shadow_store import Shadow
from bf16cli.dispatch.values import NARROW, is_plain

# The name of the op that stands for such a kernel.
UNSEEN = "unseen kernel"


class GapInput(NamedTuple):
    """An argument of an op that has no shadow: its own shadow, and its real values."""

    shadow: Shadow
    values: Tensor


class UnseenKernel(NamedTuple):
    result: Tensor
    location: OpLocation
    inputs: list[GapInput]


class UnseenKernels:
    def __init__(self) -> None:
        # By storage: a copy of each narrow result that is unread, and each allocation unwritten.
        self._unread: WeakKeyDictionary[Any, tuple[GapInput, OpLocation]] = WeakKeyDictionary()
        self._empty: WeakKeyDictionary[Any, tuple[list[GapInput], OpLocation]] = WeakKeyDictionary()

    def note_result(self, tensor: Tensor, shadow: Shadow, location: OpLocation) -> None:
        if tensor.dtype in NARROW:
            self._unread[tensor.untyped_storage()] = GapInput(shadow, tensor.clone()), location

    def note_empty(self, tensor: Tensor, location: OpLocation) -> None:
        if tensor.is_floating_point() and tensor.numel() and is_plain(tensor):
            inputs = [each for each, _ in self._unread.values()]
            self._empty[tensor.untyped_storage()] = inputs, location

    def among(self, read: Sequence[Tensor], written: Sequence[Tensor]) -> Iterator[UnseenKernel]:
        """Those that have made what an op is about to read."""
        for tensor in filter(is_plain, written):
            self._empty.pop(tensor.untyped_storage(), None)
        for tensor in filter(is_plain, read):
            storage = tensor.untyped_storage()
            if allocation := self._empty.pop(storage, None):
                inputs, location = allocation
                self._note_read(inputs)
                yield UnseenKernel(tensor, location._replace(op=UNSEEN), inputs)
            elif (known := self._unread.pop(storage, None)) and _has_changed(tensor, known[0]):
                yield UnseenKernel(
                    tensor, known[1]._replace(op=f"{UNSEEN} after the {known[1].op}"), [known[0]]
                )

    def _note_read(self, inputs: list[GapInput]) -> None:
        for storage, (each, _) in list(self._unread.items()):
            if any(each is other for other in inputs):
                del self._unread[storage]


def _has_changed(tensor: Tensor, before: GapInput) -> bool:
    view = before.shadow.view
    is_same_memory = tensor.untyped_storage().nbytes() == view.storage.size * tensor.itemsize
    if tensor.dtype != before.values.dtype or not is_same_memory:
        return False
    now = tensor.as_strided(view.shape, view.strides, view.offset)
    return not torch.equal(now.view(torch.int16), before.values.view(torch.int16))
