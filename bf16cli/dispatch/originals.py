"""Keeps the f32 weights that a script's casts would destroy."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn import Module

from bf16cli.dispatch.patching import patched
from bf16cli.dispatch.private import CONVERTING_METHOD, as_base_tensor
from bf16cli.dispatch.values import NARROW, is_plain

# The f32 original of each narrow storage. Only `keeping_originals_of_casts` fills it.
_ORIGINALS: WeakKeyDictionary[Any, Tensor] = WeakKeyDictionary()


def original_of(tensor: Tensor) -> Tensor | None:
    """The f32 values that a tensor was cast from, unless it has changed since."""
    original = _ORIGINALS.get(tensor.untyped_storage()) if is_plain(tensor) else None
    if original is None or original.shape != tensor.shape:
        return None
    original = original.to(tensor.device, copy=original.is_inference())
    if torch.equal(original.to(tensor.dtype), as_base_tensor(tensor)):
        return original
    del _ORIGINALS[tensor.untyped_storage()]
    return None


def _remembering(convert: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    def converted(tensor: Tensor) -> Tensor:
        result = convert(tensor)
        if is_plain(tensor) and is_plain(result) and result.dtype in NARROW:
            is_wide = tensor.dtype in (torch.float32, torch.complex64)
            original = (
                as_base_tensor(tensor) if is_wide else _ORIGINALS.get(tensor.untyped_storage())
            )
            if original is not None:
                _ORIGINALS[result.untyped_storage()] = original
        return result

    return converted


@contextmanager
def keeping_originals_of_casts() -> Iterator[None]:
    """Meanwhile, a module's to() and half() keep the f32 values of what they cast."""
    convert = getattr(Module, CONVERTING_METHOD)

    def converting(module: Module, function: Any, *args: Any, **kwargs: Any) -> Any:
        # A module passes the function on to its children, and it must be wrapped only once.
        if function.__module__ != __name__:
            function = _remembering(function)
        return convert(module, function, *args, **kwargs)

    with patched(Module, CONVERTING_METHOD, converting):
        yield
