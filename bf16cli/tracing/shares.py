"""The way back along the tape, which gives each site its share of the error at the output."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from bf16cli.tracing.tape import Block, Operand, Place, Result, Step
from bf16cli.tracing.values import finite_part, widened


def _attention(
    q: Tensor, k: Tensor, v: Tensor, dropout_p: float = 0.0, is_causal: bool = False, **rest: Any
) -> Tensor:
    return functional.scaled_dot_product_attention(
        q, k, v, dropout_p=dropout_p, is_causal=is_causal, enable_gqa=True, **rest
    )


def _batch_norm(
    x: Tensor,
    weight: Any,
    bias: Any,
    mean: Any,
    variance: Any,
    training: bool,
    _: float,
    eps: float,
) -> Tensor:
    if training:
        return torch.native_batch_norm(x, weight, bias, None, None, True, 0.0, eps)[0]
    scale = (variance + eps).rsqrt() * (1 if weight is None else weight)
    shift = (0 if bias is None else bias) - mean * scale
    shape = (-1, *[1] * (x.dim() - 2))
    return torch.addcmul(shift.view(shape), x, scale.view(shape))


# For kernels that have no derivative by some argument: a mask, or the running statistics.
_DIFFERENTIABLE: dict[str, Callable[..., Tensor]] = {
    "scaled_dot_product_flash_attention_for_cpu": _attention,
    "native_batch_norm": _batch_norm,
    "cudnn_batch_norm": _batch_norm,
}


def dot(left: Tensor, right: Tensor) -> float:
    total = float((left * right).sum())
    return total if math.isfinite(total) else float(finite_part(left * right).sum())


def _derivatives(step: Step, slopes: list[tuple[Result, Tensor]]) -> list[Tensor | None]:
    values = [widened(t.clone() if t.is_inference() else t) for t in step.midpoint]
    for operand in step.operands:
        values[operand.number] = values[operand.number].detach().requires_grad_()
    with torch.enable_grad():
        results = step.call.on(values, _DIFFERENTIABLE.get(step.call.name))
    pairs = [(results[result.number], slope) for result, slope in slopes]
    pairs = [(value, slope) for value, slope in pairs if value.requires_grad]
    if not pairs:
        return [None] * len(step.operands)
    with torch.enable_grad():
        # Given as a sum, since autograd loads SymPy to check the shapes of explicit gradients.
        total = sum((value * slope).sum() for value, slope in pairs)
    wanted = [values[operand.number] for operand in step.operands]
    return list(torch.autograd.grad(total, wanted, allow_unused=True))


def _corrected(
    step: Step, slopes: list[tuple[Result, Tensor]], derivatives: list[Tensor | None]
) -> list[Tensor]:
    """Makes the operands' errors account for exactly what they did to the results.

    What the derivative misses is spread along those errors: this is the midpoint discrete
    gradient, and for an elementwise op of one argument it is the slope of the secant.
    """
    differences: list[Tensor] = [operand.difference for operand in step.operands]
    found = [
        torch.zeros_like(difference) if derivative is None else finite_part(derivative)
        for derivative, difference in zip(derivatives, differences, strict=True)
    ]
    pairs = list(zip(found, differences, strict=True))
    actual = [slope * result.carried for result, slope in slopes]
    is_elementwise = step.call.is_pointwise and all(d.shape == actual[0].shape for d in differences)

    def total(terms: Iterable[Tensor]) -> Tensor:
        return sum(term if is_elementwise else term.sum() for term in terms)

    missed = total(actual) - total(derivative * difference for derivative, difference in pairs)
    rate = finite_part(missed / total(difference.square() for difference in differences))
    return [derivative + rate * difference for derivative, difference in pairs]


class Sweep:
    """Holds, for each block, how much a change in each of its elements adds to the error."""

    def __init__(self) -> None:
        self._slopes: dict[Block, Tensor] = {}

    def add(self, place: Place, slope: Tensor) -> None:
        block = place.block
        if block not in self._slopes:
            dtype = widened(block.dtype)
            self._slopes[block] = torch.zeros(block.size, dtype=dtype, device=block.device)
        place.add_to(self._slopes[block], slope)

    def pass_on(self, operand: Operand, slope: Tensor) -> None:
        if operand.cast:
            operand.cast.share += dot(slope, operand.difference)
        else:
            self.add(operand.place, slope)

    def _take(self, result: Result) -> Tensor | None:
        flat = self._slopes.get(result.place.block)
        if flat is None:
            return None
        slope = result.place.within(flat)
        if result.is_new:
            del self._slopes[result.place.block]
        else:
            # The values that were overwritten here reach the output only through this op.
            slope, overwritten = slope.clone(), slope
            overwritten.zero_()
        return slope if result.lost is None else slope.masked_fill(result.lost, 0)

    def undo(self, step: Step) -> None:
        taken = [(result, self._take(result)) for result in step.results]
        slopes = [(result, slope) for result, slope in taken if slope is not None]
        for result, slope in slopes:
            for site, error in result.errors:
                site.share += dot(slope, error)
        if not slopes or not step.operands:
            return
        try:
            derivatives = _derivatives(step, slopes)
        except Exception:  # Any op may be met, and each refuses in a way of its own.
            step.site.is_gap, derivatives = True, [None] * len(step.operands)
        if slopes[0][0].carried is not None:
            derivatives = list(_corrected(step, slopes, derivatives))
        for operand, derivative in zip(step.operands, derivatives, strict=True):
            if derivative is not None:
                is_finite = math.isfinite(derivative.sum())
                self.pass_on(operand, derivative if is_finite else finite_part(derivative))
