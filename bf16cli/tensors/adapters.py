"""Tensors from what Python code holds: arrays of NumPy, PyTorch or JAX, numbers and lists."""

import sys
from dataclasses import replace
from typing import Any

import numpy as np

from bf16cli.errors import InputError
from bf16cli.formats.arrays import Array
from bf16cli.formats.elements import E2M1
from bf16cli.tensors.packing import unpacked
from bf16cli.tensors.storage import deferred
from bf16cli.tensors.tensor import Element, Tensor, element_named, unreadable
from bf16cli.tensors.views import in_memory


def literal_tensor(name: str, stored: Array, element: Element) -> Tensor:
    """Values that were written out, not saved from a run. A flat list fits any shape."""
    return replace(in_memory(name, stored, element), has_shape=stored.ndim > 1, is_literal=True)


def _not_numbers(name: str, shape: tuple[int, ...], dtype: str) -> Tensor:
    return unreadable(name, name, shape, dtype, f"{name} holds {dtype}, which bf16 cannot read.")


def is_torch_tensor(value: object) -> bool:
    # Whoever holds a tensor has imported PyTorch, so there is no need to.
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def from_torch(name: str, given: Any) -> Tensor:
    torch, dtype = sys.modules["torch"], str(given.dtype).removeprefix("torch.")
    is_lazy = torch.nn.parameter.is_lazy(given)
    shape = () if is_lazy or given.is_nested else tuple(given.shape)
    kinds = {
        "uninitialised": is_lazy,
        "nested": given.is_nested,
        "sparse": given.layout is not torch.strided,
        "quantised": given.is_quantized,
        "on the meta device, without data": given.is_meta,
    }
    if kind := next((kind for kind, applies in kinds.items() if applies), None):
        why = f"{name} is {kind}, which bf16 cannot read. Give a dense tensor."
        return unreadable(name, name, shape, kind.split(",")[0].split()[-1], why)
    if dtype == "float4_e2m1fn_x2" and shape:
        return unpacked(from_torch(name, given.view(torch.uint8)), E2M1)
    element = element_named(dtype)
    if element is None:
        return _not_numbers(name, shape, dtype)

    def on_the_cpu() -> Tensor:
        # NumPy has no bf16, but integers of the same size share their memory and strides.
        integers = getattr(torch, f"int{8 * given.itemsize}")
        try:
            return in_memory(
                name, given.detach().cpu().resolve_neg().view(integers).numpy(), element
            )
        except (RuntimeError, TypeError) as error:
            raise InputError(f"{name} does not give its elements: {error}") from None

    if given.device.type == "cpu":
        return on_the_cpu()

    # A tensor on a device is copied only if it is read.
    return Tensor(name, name, shape, element, deferred(lambda: on_the_cpu().read))


def _as_array(name: str, given: object) -> Array:
    if isinstance(given, np.ma.MaskedArray) and given.mask.any():
        raise InputError(f"{name} has masked elements. Fill them, or leave them out.")
    try:
        return np.asarray(given)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{name} is not an array of numbers: {error}") from None


def as_tensor(name: str, given: object) -> Tensor:
    if is_torch_tensor(given):
        return from_torch(name, given)
    if isinstance(given, list | tuple) and given and is_torch_tensor(given[0]):
        try:
            return from_torch(name, sys.modules["torch"].stack(given))
        except (RuntimeError, TypeError) as error:
            raise InputError(f"{name} holds tensors that do not stack: {error}") from None
    array = _as_array(name, given)
    element = element_named(array.dtype.name)
    if element is None:
        is_array = array.ndim or hasattr(given, "dtype")
        return _not_numbers(
            name, array.shape, array.dtype.name if is_array else type(given).__name__
        )
    tensor = (in_memory if hasattr(given, "dtype") else literal_tensor)(name, array, element)
    is_numpy = isinstance(given, np.ndarray | np.generic)
    # A list of JAX arrays has their dtype.
    has_dtype = hasattr(given[0] if isinstance(given, list | tuple) and given else 0, "devices")
    return replace(tensor, lacks_bf16=is_numpy or (tensor.is_literal and not has_dtype))
