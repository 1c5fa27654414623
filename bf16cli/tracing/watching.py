"""Watches a script for its model's call, and for the casts that destroy its f32 weights."""

import threading
from collections.abc import Callable
from itertools import count
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn import Module

from bf16cli.tracing.private import CONVERTING_METHOD
from bf16cli.tracing.values import NARROW, is_plain

# The f32 original of each narrow storage. It is empty unless calls are being watched.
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


def watch_calls(traced: int, on_call: Callable[[int, Module, Any, Any], None]) -> None:
    """From here on, `on_call` gets the number of each outermost model call, before it is made.

    The f32 originals of cast tensors are kept until call number `traced` has been traced.
    """
    call, convert = Module.__call__, getattr(Module, CONVERTING_METHOD)
    numbers, thread = count(1), threading.local()

    def converting(module: Module, function: Any, *args: Any, **kwargs: Any) -> Any:
        # A module passes the function on to its children, and it must be wrapped only once.
        if function.__module__ != __name__:
            function = _remembering(function)
        return convert(module, function, *args, **kwargs)

    def calling(module: Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or hasattr(thread, "is_inside") or not _is_model(module):
            return call(module, *args, **kwargs)
        number, thread.is_inside = next(numbers), True
        try:
            if number == traced:
                setattr(Module, CONVERTING_METHOD, convert)
            on_call(number, module, args, kwargs)
            if number == traced:
                _ORIGINALS.clear()
            return call(module, *args, **kwargs)
        finally:
            del thread.is_inside

    Module.__call__ = calling
    setattr(Module, CONVERTING_METHOD, converting)
