"""Carries gradients back through one op, from its results to its operands."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from bf16cli.commands.trace.recording.tape import TapeOp, TapeResult
from bf16cli.dispatch.values import finite_part, widened


def _batch_norm(
    x: Tensor,
    weight: Any,
    bias: Any,
    mean: Any,
    variance: Any,
    training: bool,
    momentum: float,
    eps: float,
) -> Tensor:
    if training:
        return torch.native_batch_norm(x, weight, bias, None, None, True, 0.0, eps)[0]
    scale = (variance + eps).rsqrt() * (1 if weight is None else weight)
    shift = (0 if bias is None else bias) - mean * scale
    shape = (-1, *[1] * (x.dim() - 2))
    return torch.addcmul(shift.view(shape), x, scale.view(shape))


# Replacements for kernels that have no derivative by the running statistics.
_DIFFERENTIABLE: dict[str, Callable[..., Tensor]] = {
    "native_batch_norm": _batch_norm,
    "cudnn_batch_norm": _batch_norm,
}


def _derivatives(op: TapeOp, gradients: list[tuple[TapeResult, Tensor]]) -> list[Tensor | None]:
    values = [widened(t.clone() if t.is_inference() else t) for t in op.midpoint]
    for operand in op.operands:
        values[operand.number] = values[operand.number].detach().requires_grad_()
    with torch.enable_grad():
        results = op.call.repeat(values, op.call.plain_form or _DIFFERENTIABLE.get(op.call.name))
        # As scalars, since autograd loads SymPy to check the shapes of explicit gradients.
        totals = [
            (results[result.number] * gradient).sum()
            for result, gradient in gradients
            if result.number < len(results) and results[result.number].requires_grad
        ]
    if not totals:
        return [None] * len(op.operands)
    wanted = [values[operand.number] for operand in op.operands]
    return list(torch.autograd.grad(totals, wanted, allow_unused=True))


def _discrete_gradients(
    op: TapeOp, gradients: list[tuple[TapeResult, Tensor]], derivatives: list[Tensor | None]
) -> list[Tensor]:
    """Makes the operands' errors account for exactly what they did to the results.

    What the derivative misses is spread along those errors: this is the midpoint discrete
    gradient, and for an elementwise op of one argument it is the difference quotient.
    """
    differences: list[Tensor] = [operand.difference for operand in op.operands]
    found = [
        torch.zeros_like(difference) if derivative is None else finite_part(derivative)
        for derivative, difference in zip(derivatives, differences, strict=True)
    ]
    pairs = list(zip(found, differences, strict=True))
    actual = [gradient * result.propagated for result, gradient in gradients]
    has_one_shape = all(difference.shape == actual[0].shape for difference in differences)
    is_elementwise = op.call.traits.is_pointwise and has_one_shape

    def total(terms: Iterable[Tensor]) -> Tensor:
        return sum(term if is_elementwise else term.sum() for term in terms)

    missed = total(actual) - total(derivative * difference for derivative, difference in pairs)
    directions = differences
    if op.call.name == "binary_cross_entropy":
        # What is missed comes from the few probabilities next to 0 or 1, where the log is steep.
        directions = [difference * derivative * derivative for derivative, difference in pairs]
    rate = finite_part(missed / total(map(torch.mul, directions, differences)))
    return [
        gradient + rate * direction for gradient, direction in zip(found, directions, strict=True)
    ]


def operand_gradients(
    op: TapeOp, gradients: list[tuple[TapeResult, Tensor]]
) -> list[Tensor | None]:
    """One for each operand, or None. An op that has no derivative is marked as a gap."""
    try:
        derivatives = _derivatives(op, gradients)
    except Exception:  # Any op may be met, and each refuses with an error of its own.
        op.site.is_gap, derivatives = True, [None] * len(op.operands)
    needs_secant = any(result.propagated is not None for result, _ in gradients)
    return list(_discrete_gradients(op, gradients, derivatives)) if needs_secant else derivatives
