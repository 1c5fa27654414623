"""Plain arithmetic in place of the fused kernels of attention, and of their backward passes.

CUDA's flash and cuDNN kernels take no f32. None of them has a derivative by its mask or a second
derivative, and one that kept no logsumexp cannot be given to its own backward kernel.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from bf16cli.dispatch.private import argument_names

_FUSED = ("flash_attention", "efficient_attention", "cudnn_attention", "fused_attention")
_WITH_F32 = ("efficient_attention", "for_cpu")


def _weights(given: dict[str, Any]) -> tuple[Tensor, Tensor, Tensor, float]:
    """The softmax, the keys and the values for each of the query's heads, and the scale."""
    if given.get("dropout_p"):
        raise NotImplementedError("The dropout inside a fused kernel cannot be drawn again.")
    query, key, value = given["query"], given["key"], given["value"]
    if (group := query.shape[-3] // key.shape[-3]) > 1:
        key, value = key.repeat_interleave(group, -3), value.repeat_interleave(group, -3)
    scale = query.shape[-1] ** -0.5 if given.get("scale") is None else given["scale"]
    scores = query @ key.mT * scale
    if (bias := given.get("attn_bias", given.get("attn_mask"))) is not None:
        scores = scores + bias
    if given.get("is_causal"):
        is_later = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)
        scores = scores.masked_fill(is_later, -torch.inf)
    # The kernels give 0 for a row that is all masked.
    is_empty = scores.isneginf().all(-1, keepdim=True)
    return scores.masked_fill(is_empty, 0).softmax(-1).masked_fill(is_empty, 0), key, value, scale


def _forward(given: dict[str, Any]) -> tuple[Tensor, ...]:
    weights, _, value, _ = _weights(given)
    return (weights @ value,)


def _backward(given: dict[str, Any]) -> tuple[Tensor, ...]:
    (weights, key, value, scale), gradient = _weights(given), next(iter(given.values()))
    of_weights = gradient @ value.mT
    of_scores = weights * (of_weights - (of_weights * weights).sum(-1, keepdim=True)) * scale

    def by_own_heads(values: Tensor) -> Tensor:
        return values.unflatten(-3, (given["key"].shape[-3], -1)).sum(-3)

    of_key, of_value = of_scores.mT @ given["query"], weights.mT @ gradient
    return of_scores @ key, by_own_heads(of_key), by_own_heads(of_value)


def plain_attention(op: Any) -> Callable[..., tuple[Tensor, ...]] | None:
    """A function of the op's arguments that gives its leading results. None for other ops."""
    name = op.overloadpacket.__name__
    if not name.startswith("_scaled_dot_product") or not any(kind in name for kind in _FUSED):
        return None
    names, compute = argument_names(op), _backward if name.endswith("backward") else _forward
    return lambda *args, **kwargs: compute({**dict(zip(names, args, strict=False)), **kwargs})


def takes_f32(op: Any) -> bool:
    return any(kind in op.overloadpacket.__name__ for kind in _WITH_F32)
