"""Small functions on tensors: their formats, their layouts, and the trees that hold them."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.linalg import vector_norm

from bf16cli.dispatch.private import has_own_kernels, norms

NARROW = {torch.bfloat16: "bf16", torch.float16: "f16"}
# For each wide format, the dtypes that are widened and what they become.
WIDENED_DTYPES = {
    torch.float32: dict.fromkeys(NARROW, torch.float32),
    torch.float64: {
        **dict.fromkeys((*NARROW, torch.float32), torch.float64),
        torch.complex64: torch.complex128,
    },
}
_WATCHED = (*NARROW, torch.float32)


def is_plain(tensor: Tensor) -> bool:
    """Whether its elements lie in one storage: it is not sparse, nested or a wrapper."""
    kind = type(tensor)
    is_ordinary = (kind is Tensor or not has_own_kernels(kind)) and not tensor.is_nested
    return bool(is_ordinary and tensor.layout is torch.strided and not tensor.is_meta)


def has_nan_or_inf(tensor: Tensor) -> bool:
    """Whether it has a NaN or +inf. -inf does not count, because masks are made of it."""
    return bool(tensor.numel()) and not float(tensor.detach().max()) < math.inf


def _own_part(tensor: Tensor) -> Tensor | None:
    """Of a DTensor, only this rank's part can be read without a message to the others."""
    if type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout is torch.strided:
        return None if tensor.is_meta or tensor.is_nested else tensor
    part = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    return part if is_plain(part) else None


def first_not_finite(tensors: Iterable[Tensor | None]) -> Tensor | None:
    """The first that has a NaN or inf. Where none has, it waits for each device only once."""
    by_device: dict[Any, list[tuple[Tensor, Tensor]]] = {}
    for tensor in tensors:
        is_watched = tensor is not None and tensor.dtype in _WATCHED
        if is_watched and (values := _own_part(tensor)) is not None:
            by_device.setdefault(values.device, []).append((tensor, values))
    for device, group in by_device.items():
        parts = [values.detach() for _, values in group]
        if device.type == "cpu":
            total = sum(part.sum().item() for part in parts)
        else:
            total = torch.stack(norms(parts)).sum().item()
        # A total may overflow though each of its terms is finite.
        if not math.isfinite(total):
            for tensor, values in group:
                if not values.isfinite().all():
                    return tensor
    return None


def is_float8(tensor: Tensor) -> bool:
    """PyTorch can cast 8-bit floats, but has hardly any arithmetic for them."""
    return bool(tensor.is_floating_point() and tensor.itemsize == 1)


def widened(value: Any, dtype: Any = torch.float32) -> Any:
    """A tensor or a dtype in the wide format `dtype`, if it is narrower. Anything else as it is."""
    wider = WIDENED_DTYPES[dtype]
    if isinstance(value, Tensor):
        return value.to(dtype=wider[value.dtype]) if value.dtype in wider else value
    return wider.get(value, value) if isinstance(value, torch.dtype) else value


def all_widened(tree: Any, dtype: Any) -> Any:
    return mapped(lambda leaf: widened(leaf, dtype), tree)


def in_f64(tensor: Tensor) -> Tensor:
    """On the CPU if its device is Apple's, which has no f64."""
    return (tensor.cpu() if tensor.is_mps else tensor).to(torch.float64)


def as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def finite_part(tensor: Tensor) -> Tensor:
    """The tensor with 0 in place of each NaN and inf."""
    return tensor.nan_to_num(0.0, 0.0, 0.0)


def _words(tensor: Tensor) -> Tensor:
    """Its bits in a row, 64 to an element if that fits. torch.equal takes one element at a time."""
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    octets = dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)
    if len(octets) % 8:
        return octets
    return (octets.clone() if octets.storage_offset() % 8 else octets).view(torch.int64)


def have_same_bits(first: Tensor, second: Tensor) -> bool:
    is_alike = (first.shape, first.dtype) == (second.shape, second.dtype)
    return is_alike and bool(torch.equal(_words(first), _words(second).to(first.device)))


def mapped(change: Callable[[Any], Any], value: Any) -> Any:
    """A copy of nested tuples, lists and dicts, with `change` applied to each leaf."""
    kind = type(value)
    if kind is tuple or kind is list:
        return kind([mapped(change, item) for item in value])
    if kind is dict:
        return {key: mapped(change, item) for key, item in value.items()}
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(mapped(change, item) for item in value)
    return change(value)


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    found: list[Tensor] = []
    _add_tensors((value,), found)
    return found


def _add_tensors(items: Iterable[Any], found: list[Tensor]) -> None:
    for item in items:
        if type(item) is Tensor:
            found.append(item)
        elif isinstance(item, (tuple, list, dict)):
            if item:
                _add_tensors(item.values() if isinstance(item, dict) else item, found)
        elif isinstance(item, Tensor):
            found.append(item)


def distance(values: Tensor, reference: Tensor) -> float:
    """The relative L2 error, over the elements that are finite in both."""
    error, size = float(torch.dist(values, reference)), float(vector_norm(reference))
    if not error + size < float("inf"):
        values, reference = in_f64(values), in_f64(reference)
        error = float(finite_part(values - reference).norm())
        size = float(finite_part(reference).norm())
    return error / size if size else float(error > 0)
