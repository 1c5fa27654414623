"""Tensors from what Python code holds: numbers, lists, and arrays of the frameworks."""

import sys
from dataclasses import replace
from typing import Any

import numpy as np

from bf16cli.errors import InputError
from bf16cli.formats.arrays import Array
from bf16cli.formats.elements import BF16, E2M1
from bf16cli.tensors.packing import unpacked
from bf16cli.tensors.tensor import Element, Tensor, element_named, element_of, unreadable
from bf16cli.tensors.views import in_memory


def literal_tensor(name: str, stored: Array, element: Element) -> Tensor:
    """Values that were written out, not saved from a run. A flat list fits any shape."""
    return replace(in_memory(name, stored, element), has_shape=stored.ndim > 1, is_literal=True)


def _not_numbers(name: str, shape: tuple[int, ...], dtype: str) -> Tensor:
    return unreadable(name, name, shape, dtype, f"{name} holds {dtype}, which bf16 cannot read.")


def is_torch_tensor(value: object) -> bool:
    # Whoever holds a tensor has imported PyTorch, so there is no need to.
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_mlx_array(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("mlx.core"), "array", ()))


def _from_mlx(name: str, given: Any) -> Tensor:
    """NumPy can read every dtype of MLX but bf16, whose bits it can read as integers."""
    mlx = sys.modules["mlx.core"]
    if given.dtype != mlx.bfloat16:
        return replace(as_tensor(name, np.asarray(given)), lacks_bf16=False)
    bits = np.asarray(given.reshape(-1).view(mlx.uint16)).reshape(given.shape)
    return in_memory(name, bits, element_of(BF16))


def _from_wrapper(name: str, given: Any) -> Tensor:
    """A subclass that keeps its elements in other tensors, as DTensor and torchao's do."""
    if not hasattr(given, "full_tensor"):
        kind = f"a {type(given).__name__}, which holds no elements of its own"
        advice = "Give a plain tensor. If it is quantised, its dequantize() returns one."
    elif given.device_mesh.size() == 1 or all(part.is_replicate() for part in given.placements):
        return from_torch(name, given.to_local())
    else:
        # To gather it here would hang, unless every rank happened to make this same call.
        kind = "a DTensor of which this rank holds only a part"
        advice = "Call its full_tensor() on every rank and give the result, or give its to_local()."
    why = f"{name} is {kind}. {advice}"
    return unreadable(name, name, tuple(given.shape), type(given).__name__, why)


def from_torch(name: str, given: Any) -> Tensor:
    torch, dtype = sys.modules["torch"], str(given.dtype).removeprefix("torch.")
    if hasattr(given, "wait") and hasattr(given, "elem"):
        # The result of a collective operation, such as full_tensor(), which may not have arrived.
        return from_torch(name, given.wait())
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
    if hasattr(given, "__tensor_flatten__"):
        return _from_wrapper(name, given)
    if dtype == "float4_e2m1fn_x2" and shape:
        return unpacked(from_torch(name, given.view(torch.uint8)), E2M1)
    element = element_named(dtype)
    if element is None:
        return _not_numbers(name, shape, dtype)
    # NumPy has no bf16, but integers of the same size share their memory and strides.
    integers = getattr(torch, f"int{8 * given.itemsize}")
    try:
        # A tensor on a device is copied now, and not by the worker that first reads it. A stream
        # belongs to a thread, so only a copy in this one waits for the kernel under test.
        return in_memory(name, given.detach().cpu().resolve_neg().view(integers).numpy(), element)
    except (RuntimeError, TypeError) as error:
        raise InputError(
            f"{name} does not give its elements: {error} Give a plain, dense tensor."
        ) from None


def _as_array(name: str, given: object) -> Array:
    if isinstance(given, np.ma.MaskedArray) and given.mask.any():
        raise InputError(f"{name} has masked elements. Fill them, or leave them out.")
    try:
        return np.asarray(given)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{name} is not an array of numbers: {error}") from None


def as_tensor(name: str, given: object) -> Tensor:
    if isinstance(given, list | tuple) and given and is_mlx_array(given[0]):
        try:
            given = sys.modules["mlx.core"].stack(list(given))
        except (ValueError, TypeError) as error:
            raise InputError(f"{name} holds arrays that do not stack: {error}") from None
    if is_mlx_array(given):
        return _from_mlx(name, given)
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
