"""Detects and replaces the narrow formats that the code itself asks for.

The dispatcher does not show whether autocast is on, so these modes intercept PyTorch's functions.
"""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from bf16cli.dispatch.values import NARROW, mapped

_CAST_METHODS = {torch.bfloat16: Tensor.bfloat16, torch.float16: Tensor.half}


class AutocastDetector(TorchFunctionMode):  # type: ignore[misc]
    """Notes an autocast that the code turns on itself. `dtype` is its format, or else None."""

    def __init__(self, device: str) -> None:
        super().__init__()
        self._device = device
        # Whether the function that is running was called under autocast.
        self.is_on = False
        self.dtype: Any = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.is_on = torch.is_autocast_enabled(self._device)
        if self.is_on and torch.get_autocast_dtype(self._device) in NARROW:
            self.dtype = torch.get_autocast_dtype(self._device)
        return func(*args, **(kwargs or {}))


class OtherFormat(TorchFunctionMode):  # type: ignore[misc]
    """Gives `dtype` wherever the code asks for a narrow format, by name or through autocast."""

    def __init__(self, device: str, dtype: Any) -> None:
        super().__init__()
        self._device, self._dtype = device, dtype

    def _swapped(self, value: Any) -> Any:
        return self._dtype if isinstance(value, torch.dtype) and value in NARROW else value

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.is_autocast_enabled(self._device):
            # The block that turned autocast on puts the format back when it ends.
            dtype = self._swapped(torch.get_autocast_dtype(self._device))
            torch.set_autocast_dtype(self._device, dtype)
        if func in _CAST_METHODS.values():
            func = _CAST_METHODS[self._dtype]
        # A view reads bits, which mean something else in the other format.
        if func is not Tensor.view:
            args, kwargs = mapped(self._swapped, (args, kwargs))
        return func(*args, **(kwargs or {}))
