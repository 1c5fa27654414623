"""What is computed in place of the ops that PyTorch has only for narrow arguments."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def _scaled_mm(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, bias: Any = None, *_: Any, **__: Any
) -> Tensor:
    """For a scale of each tensor, or of each row of `a` and column of `b`."""
    if scale_a.numel() not in (1, len(a)) or scale_b.numel() not in (1, b.shape[1]):
        raise NotImplementedError("The layout of block scales is not known.")
    product: Tensor = (a @ b) * scale_a.reshape(-1, 1) * scale_b.reshape(1, -1)
    return product if bias is None else product + bias


# By the op's name. The softmaxes leave out half_to_float, which only f16 may set.
SUBSTITUTES: dict[str, Callable[..., Any]] = {
    "scaled_mm": _scaled_mm,
    "softmax": lambda x, dim, _: torch.softmax(x, dim),
    "log_softmax": lambda x, dim, _: torch.log_softmax(x, dim),
}
