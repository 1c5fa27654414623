"""Small facts about tensors that the rest of the package shares."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.linalg import vector_norm

from bf16cli.commands.trace.private import has_own_kernels

NARROW = {torch.bfloat16: "bf16", torch.float16: "f16"}
# Code that guards f16 against overflow clamps a little under 65504.
NEAR_F16_MAX = 60_000
# Enough elements to tell a bias or a distance to within a few percent.
_SAMPLE_SIZE = 1024
_LARGE_PRIME = 1_000_000_007


def is_plain(tensor: Tensor) -> bool:
    """Whether its elements lie in one storage: it is not sparse, nested or a wrapper."""
    is_ordinary = not has_own_kernels(type(tensor)) and not tensor.is_nested
    return bool(is_ordinary and tensor.layout is torch.strided and not tensor.is_meta)


def has_nan_or_inf(tensor: Tensor) -> bool:
    """A mask is made of -inf, so that does not count."""
    return bool(tensor.numel()) and not tensor.max() < math.inf


def is_float8(tensor: Tensor) -> bool:
    """PyTorch has casts for these, and hardly any arithmetic."""
    return bool(tensor.is_floating_point() and tensor.itemsize == 1)


def widened(value: Any) -> Any:
    """A narrow tensor or dtype as f32, and anything else as it is."""
    if isinstance(value, Tensor):
        return value.float() if value.dtype in NARROW else value
    return torch.float32 if isinstance(value, torch.dtype) and value in NARROW else value


def as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def finite_part(tensor: Tensor) -> Tensor:
    return tensor.nan_to_num(0.0, 0.0, 0.0)


def mapped(change: Callable[[Any], Any], value: Any) -> Any:
    """Changes the leaves of tuples, lists and dicts."""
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
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, (tuple, list)):
        return [tensor for item in value for tensor in tensors_in(item)]
    return []


@lru_cache(64)
def _scattered(count: int, device: Any) -> Tensor:
    return torch.arange(min(count, _SAMPLE_SIZE), device=device) * _LARGE_PRIME % max(count, 1)


def sample(tensor: Tensor) -> Tensor:
    """Some of its elements, from the same places in every tensor of its shape."""
    return tensor.take(_scattered(tensor.numel(), tensor.device))


def distance(values: Tensor, reference: Tensor) -> float:
    """The relative L2 error, over the elements that are finite in both."""
    error, size = float(torch.dist(values, reference)), float(vector_norm(reference))
    if not error + size < float("inf"):
        values, reference = values.double(), reference.double()
        error = float(finite_part(values - reference).norm())
        size = float(finite_part(reference).norm())
    return error / size if size else float(error > 0)
