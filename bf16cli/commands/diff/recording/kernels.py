"""Notices the kernels that PyTorch's dispatcher does not see, such as Triton's or NumPy's."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from bf16cli.commands.diff.recorded import Location
from bf16cli.dispatch.surveyed_run import EXITS

# A kernel is taken to have no more arguments than this.
_MOST_ARGUMENTS = 12


class ExitDetector(TorchFunctionMode):  # type: ignore[misc]
    """Calls back before a tensor's memory is handed to code outside PyTorch."""

    def __init__(self, on_exit: Callable[[Tensor], None]) -> None:
        super().__init__()
        self._on_exit = on_exit

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in EXITS and isinstance(args[0], Tensor):
            self._on_exit(args[0])
        return func(*args, **(kwargs or {}))


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.contiguous().flatten().view(torch.uint8)


class Exit(NamedTuple):
    tensor: Tensor
    node: int | None
    location: Location
    # Whether the kernel saw its values in f32.
    is_wide: bool
    before: Tensor


class Exits:
    """The tensors that have left PyTorch since the last module returned."""

    def __init__(self) -> None:
        self.recent: deque[Exit] = deque(maxlen=_MOST_ARGUMENTS)

    def add(self, tensor: Tensor, node: int | None, location: Location, is_wide: bool) -> None:
        self.recent.append(Exit(tensor, node, location, is_wide, _bytes_of(tensor).clone()))

    def changed(self) -> Iterator[Exit]:
        """Those that something has written to since `settle`."""
        return (e for e in list(self.recent) if not torch.equal(e.before, _bytes_of(e.tensor)))

    def settle(self) -> None:
        for each in self.recent:
            each.before.copy_(_bytes_of(each.tensor))
