"""Notices the kernels that the dispatcher does not see, such as Triton's or NumPy's.

No op stands for such a kernel, so there are two ways to notice one:

- `UnseenKernels` sees its results: memory that was never written, or that has changed since an op
  wrote it. Its arguments are taken to be the narrow results that no op has read yet.
- `ExitDetector` sees its arguments, if it asks Python for their memory. `Exits` then watches those.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from bf16cli.dispatch.runs import OpLocation
from bf16cli.dispatch.shadow_store import Shadow
from bf16cli.dispatch.values import NARROW, have_same_bits, is_plain

# The name of the op that stands for such a kernel.
UNSEEN = "unseen kernel"
# These hand a tensor's memory to code that the dispatcher cannot see.
_EXITS = ("numpy", "__array__", "__dlpack__", "data_ptr", "tolist")
# A kernel is taken to have no more arguments than this.
_MOST_ARGUMENTS = 12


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
    return not have_same_bits(now, before.values)


class ExitDetector(TorchFunctionMode):  # type: ignore[misc]
    """Calls back with a tensor and a method's name, before that hands its memory out."""

    def __init__(self, on_exit: Callable[[Tensor, str], None]) -> None:
        super().__init__()
        self._on_exit = on_exit

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in _EXITS and isinstance(args[0], Tensor):
            self._on_exit(args[0], name)
        return func(*args, **(kwargs or {}))


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.contiguous().flatten().view(torch.uint8)


class Exit(NamedTuple):
    tensor: Tensor
    # The caller's number for the tensor. None if nothing had written to it.
    node: int | None
    location: OpLocation
    # Whether the kernel saw its values in f32.
    is_wide: bool
    before: Tensor


class Exits:
    """The tensors that have left PyTorch since the last module returned."""

    def __init__(self) -> None:
        self.recent: deque[Exit] = deque(maxlen=_MOST_ARGUMENTS)

    def add(self, tensor: Tensor, node: int | None, location: OpLocation, is_wide: bool) -> None:
        self.recent.append(Exit(tensor, node, location, is_wide, _bytes_of(tensor).clone()))

    def changed(self) -> Iterator[Exit]:
        """Those that something has written to since `settle`."""
        return (e for e in list(self.recent) if not torch.equal(e.before, _bytes_of(e.tensor)))

    def settle(self) -> None:
        for each in self.recent:
            each.before.copy_(_bytes_of(each.tensor))
