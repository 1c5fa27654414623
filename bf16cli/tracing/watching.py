"""Watches a script for its model's call, and for the casts that destroy its f32 weights."""

import threading
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn import Module

from bf16cli.tracing.private import CONVERTING_METHOD
from bf16cli.tracing.values import NARROW, is_plain

# By the storage of a narrow tensor. It is empty unless a Watch is on.
_ORIGINALS: WeakKeyDictionary[Any, Tensor] = WeakKeyDictionary()


def original_of(tensor: Tensor) -> Tensor | None:
    """The f32 values that a tensor was cast from, unless it has changed since."""
    original = _ORIGINALS.get(tensor.untyped_storage()) if is_plain(tensor) else None
    if original is None or original.shape != tensor.shape:
        return None
    original = original.to(tensor.device, copy=original.is_inference())
    return original if torch.equal(original.to(tensor.dtype), tensor) else None


def _remembering(convert: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    def converted(tensor: Tensor) -> Tensor:
        result = convert(tensor)
        if is_plain(tensor) and is_plain(result) and result.dtype in NARROW:
            is_wide = tensor.dtype in (torch.float32, torch.complex64)
            original = tensor.data if is_wide else _ORIGINALS.get(tensor.untyped_storage())
            if original is not None:
                _ORIGINALS[result.untyped_storage()] = original
        return result

    return converted


def _is_model(module: Module) -> bool:
    """Not one of PyTorch's own losses, transforms or parametrisations."""
    home = type(module).__module__
    if home.startswith("torch.nn.utils"):
        return False
    is_stock = home.partition(".")[0] in ("torch", "torchvision", "torchaudio")
    has_weights = next(module.parameters(), None) is not None
    return has_weights or not is_stock or any(map(_is_model, module.children()))


class Watch:
    """Tells `on_call` of each outermost call of a model just before it is made.

    Casts are remembered up to call number `last`.
    """

    def __init__(self, last: int, on_call: Callable[[int, Module, Any, Any], None]) -> None:
        self.calls = 0
        call, convert = Module.__call__, getattr(Module, CONVERTING_METHOD)
        thread = threading.local()

        def converting(module: Module, function: Any, *args: Any, **kwargs: Any) -> Any:
            is_outermost = function.__module__ != __name__
            return convert(
                module, _remembering(function) if is_outermost else function, *args, **kwargs
            )

        def calling(module: Module, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or vars(thread) or not _is_model(module):
                return call(module, *args, **kwargs)
            self.calls += 1
            thread.is_inside = True
            try:
                if self.calls == last:
                    setattr(Module, CONVERTING_METHOD, convert)
                on_call(self.calls, module, args, kwargs)
                if self.calls == last:
                    _ORIGINALS.clear()
                return call(module, *args, **kwargs)
            finally:
                del thread.is_inside

        Module.__call__ = calling
        setattr(Module, CONVERTING_METHOD, converting)
