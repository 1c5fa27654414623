"""A mode that gives each op the rounding errors that some correct kernel might make there.

Many such runs show how far a correct kernel's results can be from the exact ones. The errors follow
the code's own data flow, so no op needs an error bound of its own.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from bf16cli.dispatch import op_kinds, thresholds
from bf16cli.dispatch.noise_source import NoiseSource
from bf16cli.dispatch.op_call import traits
from bf16cli.dispatch.private import is_in_backward_pass
from bf16cli.dispatch.shadow_only_run import ShadowOnlyRun, WideOp
from bf16cli.dispatch.values import NARROW, is_float8, is_plain, mapped
from bf16cli.fast_dataclass import fast_dataclass


@fast_dataclass
class RoundingModel:
    """Which errors a run has."""

    # The errors of f32 arithmetic are multiplied by this.
    f32_gain: float
    # Whether a step is rounded to a 16-bit format if its operands came from one.
    rounds_steps: bool = False
    # The format of the steps whose operands came from fp8.
    format_after_fp8: Any = torch.bfloat16
    # What the user has allowed: matmuls in TF32, and sums that are kept in a 16-bit format.
    has_tf32: bool = False
    accumulator: Any = None


@fast_dataclass
class _Origin:
    """What a kernel could hold a tensor's values in, given where they came from."""

    # None for values that come from constants and integers alone, such as a table of positions.
    dtype: Any
    # Whether fp8 is the only narrow format that they came from, and whether they are still fp8
    # values, perhaps times a scale.
    is_from_fp8: bool = False
    is_fp8: bool = False
    # The rms of the matmul's result that they are, in a backward pass. Otherwise 0.
    product_rms: float = 0.0
    # Whether they are such a result, or it times other factors.
    follows_product: bool = False


def _epsilon(dtype: Any) -> float:
    return float(torch.finfo(dtype).eps)


def _rms(values: Tensor) -> float:
    rms = float(torch.linalg.vector_norm(values)) / math.sqrt(values.numel() or 1)
    return rms if math.isfinite(rms) else 0.0


def _rounding_rms(dtype: Any) -> float:
    """The rms relative error of one rounding, for values that are spread evenly over octaves."""
    return _epsilon(dtype) * math.sqrt(3 / (8 * math.log(2)) / 12)


# For ops that cancel inside, a term that is rounded on the way and can be far above the result. It
# comes from the op's arguments and its result.
_INNER_TERMS: dict[str, Callable[[tuple[Any, ...], Tensor], Tensor]] = {
    "gelu": lambda args, result: args[0] / 2,
    "gelu_backward": lambda args, result: args[0] / 2,
    "log_softmax": lambda args, result: args[0] - result,
    "softplus": lambda args, result: torch.ones_like(result),
}
# For ops that GPU kernels build on an approximate tanh, what its absolute error is multiplied by.
_TANH_FACTORS: dict[str, Callable[[tuple[Any, ...]], Tensor]] = {
    "sigmoid": lambda args: torch.full_like(args[0], 0.5),
    "silu": lambda args: args[0] / 2,
    "silu_backward": lambda args: args[0] * (1 + args[1].abs()) / 2,
}


class NoisyRun(ShadowOnlyRun):
    def __init__(self, model: RoundingModel, noise: NoiseSource, wide_dtype: Any) -> None:
        super().__init__(wide_dtype)
        self._model, self._noise = model, noise
        self._origins: WeakKeyDictionary[Any, _Origin] = WeakKeyDictionary()
        # That of the op that `apply` has just run, until `made` is told its results.
        self._of_results = _Origin(None)
        # That of the last result of the forward pass.
        self._dtype_of_loss: Any = None

    def _origin(self, tensor: Tensor) -> _Origin:
        if is_float8(tensor):
            return _Origin(self._model.format_after_fp8, is_from_fp8=True, is_fp8=True)
        known = self._origins.get(tensor.untyped_storage()) if is_plain(tensor) else None
        if known:
            return known
        if tensor.dtype in NARROW or tensor.ndim:
            return _Origin(tensor.dtype if tensor.dtype in NARROW else torch.float32)
        # A single f32 number, such as a scale, does not make a sum wide. The gradient that flows
        # into a loss may be as narrow as that loss.
        return _Origin(self._dtype_of_loss if is_in_backward_pass() else None)

    def made(self, results: list[Tensor]) -> None:
        for result in filter(is_plain, results):
            self._origins[result.untyped_storage()] = self._of_results

    def apply(self, step: WideOp) -> Any:
        origins = [self._origin(operand) for operand in step.operands]
        origin = _origin_of_results(step, origins)
        is_narrow = self._model.rounds_steps and origin.dtype in NARROW
        dtype = origin.dtype if is_narrow else torch.float32
        if op_kinds.is_exact(step) or step.name in op_kinds.PICKING:
            returned = self._exact(step, dtype, origins)
        else:
            returned = self._inexact(step, dtype, origins)
            if step.name in op_kinds.MATMULS and step.operands and is_in_backward_pass():
                origin = replace(origin, product_rms=_rms(returned), follows_product=True)
        self._of_results = origin
        if not is_in_backward_pass():
            self._dtype_of_loss = origin.dtype
        return returned

    def _rms_of(self, dtype: Any) -> float:
        return _rounding_rms(dtype) * (self._model.f32_gain if dtype is torch.float32 else 1)

    def _rounded(self, values: Tensor, dtype: Any, times: float = 1) -> Tensor:
        if dtype is torch.float32 or (dtype is torch.bfloat16 and not self._noise.is_shared):
            # This is quicker, and as good for a format that has the range of f32.
            return self._noise.scaled(values, times * self._rms_of(dtype))
        return self._noise.rounded(values, dtype, times)

    def _exact(self, step: WideOp, dtype: Any, origins: list[_Origin]) -> Any:
        """Such an op errs only by narrowing a value, or by breaking a tie another way."""
        if step.name in op_kinds.PICKING and step.operands and not step.kwargs.get("stable"):
            return step.run((self._rounded(step.args[0], torch.float32), *step.args[1:]))
        returned = step.run()
        if step.dtype is dtype and dtype in NARROW and any(o.dtype is not dtype for o in origins):
            return _changed(step, returned, lambda result: self._rounded(result, dtype))
        return returned

    def _inexact(self, step: WideOp, dtype: Any, origins: list[_Origin]) -> Any:
        is_sum = step.name in op_kinds.MATMULS or step.name in op_kinds.SUMS
        terms = op_kinds.term_count(step) if is_sum else 1
        # A running sum is rounded once for each term, and grows with the root of their count.
        growth = math.sqrt(min(terms, thresholds.MAX_SERIAL_TERMS) / 3)
        operands = {
            id(shadow): self._operand(step, shadow, dtype, origin, origins, growth)
            for shadow, origin in zip(step.shadows, origins, strict=True)
            if not any(shadow is written for written in step.written)
        }
        args = mapped(lambda value: operands.get(id(value), value), step.args)
        try:
            returned = step.run(args)
        except RuntimeError:
            # The errors have taken an operand out of the op's domain, as a probability above 1 is.
            returned = step.run()

        def with_errors(result: Tensor) -> Tensor:
            is_table = not any(origin.dtype for origin in origins) and not result.is_complex()
            if is_table and dtype is torch.float32 and torch.equal(result, result.round()):
                return result  # Positions and counts are exact.
            noisy = self._rounded(result, dtype, max(1, growth) if dtype is torch.float32 else 1)
            for error in self._inner_errors(step, result, dtype, origins, terms):
                noisy += error
            is_bounded = step.name in op_kinds.BOUNDED and not noisy.is_complex()
            return noisy.clamp_(0 if step.name == "sigmoid" else -1, 1) if is_bounded else noisy

        return _changed(step, returned, with_errors)

    def _operand(
        self,
        step: WideOp,
        shadow: Tensor,
        dtype: Any,
        origin: _Origin,
        origins: list[_Origin],
        growth: float,
    ) -> Tensor:
        """Errors in the operands give an op's results errors in proportion to its terms.

        So the operands of sums, and of ops that take several steps, are rounded afresh. Those of a
        single arithmetic step keep the errors that they came with.
        """
        name, is_f32 = step.name, dtype is torch.float32
        if origin.dtype is None and not any(other.dtype for other in origins):
            return shadow
        if name in op_kinds.COMPARISONS and len(origins) == 2:
            # Two comparisons of one pair must agree, as those in the gradient of minimum do.
            return shadow
        if name in op_kinds.MATMULS or name in op_kinds.SUMS:
            is_product = name in op_kinds.MATMULS or name.startswith("convolution")
            if is_product and self._is_on_fp8_cores(origins) and not origin.is_fp8:
                return self._rounded(shadow, torch.float8_e4m3fn)
            if is_product and is_f32 and self._model.has_tf32:
                # TF32 is cut from f32, which also shrinks each operand by the mean of what is lost.
                rms = _rounding_rms(torch.float16)
                return self._noise.scaled(shadow, rms).mul_(1 + 2 * rms * self._noise.shared_draw())
            if self._model.accumulator:
                return self._rounded(shadow, self._model.accumulator, max(1, growth))
            return self._rounded(shadow, dtype, max(1, growth) if is_f32 else 1)
        if not traits(step.op).is_pointwise:
            return self._rounded(shadow, dtype, thresholds.ROUNDINGS_INSIDE_AN_OP)
        if origin.product_rms:
            # A kernel may reach this product again by another route, as flash attention's backward
            # pass does. So its error here need not cancel against its error in another op.
            sizes = shadow.sgn() * origin.product_rms
            return shadow + self._noise.errors_of(sizes, self._rms_of(dtype))
        is_one_rounding = name in ("add", "sub", "rsub", "mul", "div")
        if op_kinds.is_compound(name) or op_kinds.jumps(step) or (is_f32 and not is_one_rounding):
            return self._rounded(shadow, dtype)
        return shadow

    def _is_on_fp8_cores(self, origins: list[_Origin]) -> bool:
        return self._model.rounds_steps and sum(origin.is_from_fp8 for origin in origins) >= 2

    def _inner_errors(
        self, step: WideOp, result: Tensor, dtype: Any, origins: list[_Origin], terms: int
    ) -> list[Tensor]:
        """The errors that come neither from rounding the operands nor from rounding the result."""
        name, noise, errors = step.name, self._noise, []
        rms = self._rms_of(torch.float32 if name == "softplus" else dtype)
        if inner_term := _INNER_TERMS.get(name):
            errors.append(noise.errors_of(inner_term(step.args, result), rms))
        if dtype in NARROW and (factor := _TANH_FACTORS.get(name)):
            errors.append(noise.errors_of(factor(step.args), thresholds.APPROXIMATE_TANH_ERROR))
        # Flash attention takes each row's sum of weights times gradients from its rounded output.
        if name == "softmax_backward_data" and origins[0].follows_product:
            gradient, weights, axis = step.args[:3]
            sums = (gradient * weights).sum(axis, keepdim=True)
            sizes = weights.square().sum(axis, keepdim=True).sqrt() * _rms(gradient) + _rms(sums)
            errors.append(weights * noise.errors_of(sizes, rms))
        if name == "sum" and origins and origins[0].follows_product and result.shape[-1:] == (1,):
            errors.append(noise.errors_of(result.sgn() * _rms(result), rms))
        if name in op_kinds.MATMULS and self._is_on_fp8_cores(origins):
            errors.append(self._short_accumulator_error(step, result, terms))
        elif name in op_kinds.MATMULS and dtype is torch.float32:
            # A tensor core truncates its running sum, about once in 8 terms.
            errors.append(result.nan_to_num(0, 0, 0) * (terms / 8 * 2.0**-24 * noise.shared_draw()))
        if self._model.accumulator and terms > 1:
            accumulated = math.sqrt(terms / 3) * _rounding_rms(self._model.accumulator)
            errors.append(noise.errors_of(result, accumulated))
        return errors

    def _short_accumulator_error(self, step: WideOp, result: Tensor, terms: int) -> Tensor:
        """Hopper and Ada cut each fp8 product, toward zero, to 13 bits below the running sum."""
        first = op_kinds.MATMULS[step.name]
        left, right = step.args[first : first + 2]
        finite = result.nan_to_num(0, 0, 0)
        typical = torch.linalg.vector_norm(finite, dim=-1, keepdim=True) if finite.ndim else finite
        running = torch.hypot(finite, typical / math.sqrt(finite.shape[-1] if finite.ndim else 1))
        # On average the sum is half of its final size, and a product loses half of the last bit.
        lost = running * 2.0**-15
        systematic = lost * (left.sign() @ right.sign()) * self._noise.shared_draw()
        return systematic + self._noise.errors_of(lost, math.sqrt(terms))


def _origin_of_results(step: WideOp, origins: list[_Origin]) -> _Origin:
    """An addition is as wide as its widest operand, and any other op as narrow as its narrowest."""
    dtypes = {origin.dtype for origin in origins if origin.dtype}
    dtype = (min if step.name in op_kinds.ADDING else max)(dtypes, key=_epsilon, default=None)
    if step.dtype in NARROW:
        dtype = max(filter(None, (dtype, step.dtype)), key=_epsilon)
    narrow = [origin for origin in origins if origin.dtype in NARROW]
    is_exact, is_scaling = op_kinds.is_exact(step), step.name in ("mul", "div") and len(narrow) == 1
    return _Origin(
        dtype,
        is_from_fp8=bool(narrow) and all(origin.is_from_fp8 for origin in narrow),
        is_fp8=bool(narrow) and (is_exact or is_scaling) and all(each.is_fp8 for each in narrow),
        product_rms=origins[0].product_rms if is_exact and origins else 0.0,
        follows_product=(is_exact or step.name in ("mul", "div"))
        and any(origin.follows_product for origin in origins),
    )


def _changed(step: WideOp, returned: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """What the op returned, with each floating-point result changed."""
    changed = {}
    for result in filter(is_plain, step.float_results(returned)):
        if any(result is written for written in step.written):
            result.copy_(change(result))
        elif not is_float8(result):
            changed[id(result)] = change(result)
    return mapped(lambda value: changed.get(id(value), value), returned)
