"""A mode in which code sees the dtypes that it asks for, while every op computes on wide shadows.

So `finfo(x.dtype)` and a branch on a dtype work as they do without the mode, but no cast to bf16,
f16 or f32 loses anything. A cast to fp8 or to an integer does, since that is what it is for.
Unlike under `ShadowRun`, comparisons and indexes come from the wide values too.
"""

from contextlib import nullcontext
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from bf16cli.dispatch.op_call import traits, written_tensors
from bf16cli.dispatch.runs import Run
from bf16cli.dispatch.shadow_store import ShadowStore
from bf16cli.dispatch.substitutes import SUBSTITUTES
from bf16cli.dispatch.switches import default_dtype
from bf16cli.dispatch.values import WIDENED_DTYPES, is_float8, is_plain, mapped, tensors_in, widened
from bf16cli.fast_dataclass import fast_dataclass


class NoWideKernelError(RuntimeError):
    """An op works on the tensors that the code gave it, but not on their shadows."""


def has_floats(tensor: Tensor) -> bool:
    return bool(tensor.is_floating_point() or tensor.is_complex())


@fast_dataclass
class WideOp:
    """An op that is about to run, with shadows in place of its floating-point arguments."""

    op: Any
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    # The floating-point tensors that the code passed, and the shadow of each.
    operands: list[Tensor]
    shadows: list[Tensor]
    # The shadows that it writes to.
    written: list[Tensor]
    # The dtype that the code expects of a floating-point result.
    dtype: Any

    def run(self, args: Any = None, kwargs: Any = None) -> Any:
        """Runs it, with other arguments if they are given."""
        function = SUBSTITUTES.get(self.name, self.op)
        return function(*(args or self.args), **(self.kwargs if kwargs is None else kwargs))

    def float_results(self, returned: Any) -> list[Tensor]:
        made = [t for t in tensors_in(returned) if not any(t is each for each in self.written)]
        return [t for t in (*self.written, *made) if has_floats(t)]


def _expected_dtype(op: Any, arguments: list[Any], operands: list[Tensor]) -> Any:
    """PyTorch's rule of promotion. It may miss a saved statistic, whose dtype nothing reads."""
    asked = [each for each in arguments if isinstance(each, torch.dtype)]
    if asked or not operands:
        return asked[0] if asked else torch.get_default_dtype()
    kind = traits(op)
    if kind.name in ("softmax", "log_softmax") and arguments[-1] is True:
        return torch.float32  # The argument half_to_float.
    promoted = kind.is_pointwise or kind.name in ("cat", "stack", "where") or "loss" in kind.name
    deciding = ([t for t in operands if t.ndim] or operands) if promoted else operands[:1]
    return reduce(torch.promote_types, {tensor.dtype for tensor in deciding})


class ShadowOnlyRun(Run):
    """Each tensor that the code holds is the rounding of its shadow."""

    def __init__(self, wide_dtype: Any = torch.float64) -> None:
        super().__init__(wide_dtype, follows_modules=False)
        self._store = ShadowStore(wide_dtype)
        self._is_widened = WIDENED_DTYPES[wide_dtype].__contains__

    def apply(self, step: WideOp) -> Any:
        """Computes the wide results. A subclass may record the op, disturb it or replace it."""
        return step.run()

    def made(self, results: list[Tensor]) -> None:
        """Called after `apply`, with the floating-point results as the code will see them."""

    def values_of(self, tensor: Tensor, is_written: bool = False) -> Tensor:
        """The tensor's wide values."""
        if is_float8(tensor):
            return tensor.to(self.wide_dtype)
        if not self._is_widened(tensor.dtype):
            return tensor
        if tensor.is_conj() or tensor.is_neg() or not is_plain(tensor):
            return widened(tensor, self.wide_dtype)
        if shadow := self._store.find(tensor):
            return shadow.values
        # Its whole storage gets a shadow, which all its views share. A part that is only read is
        # widened by itself, since the storage may be far larger.
        length = tensor.untyped_storage().nbytes() // tensor.itemsize
        if not is_written and tensor.numel() < length:
            return widened(tensor, self.wide_dtype)
        whole = tensor.as_strided((length,), (1,), 0)
        self._store.create(whole, widened(whole, self.wide_dtype))
        return self.values_of(tensor)

    def compute(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        kind = traits(op)
        # unsafe_view is a view, though its schema does not say so.
        if kind.makes_no_values or kind.name == "unsafe_view":
            returned = op(*args, **kwargs)
            # Unwritten memory must not differ from one run to the next.
            return returned.zero_() if "empty" in kind.name else returned
        targets = written_tensors(op, args, kwargs)
        step, shadow_of = self._widened(op, args, kwargs, targets)
        try:
            # Without a floating-point operand, the default dtype is that of the result.
            with nullcontext() if step.operands else default_dtype(self.wide_dtype):
                returned = self.apply(step)
        except (RuntimeError, TypeError, AssertionError) as error:
            # If the op fails on the code's own tensors too, that is the error to show.
            op(*args, **kwargs)
            raise NoWideKernelError(str(op)) from error

        seen = {}
        for target in targets:
            shadow = shadow_of.get(id(target), target)
            seen[id(shadow)] = self._written_back(target, shadow)

        def as_seen(value: Any) -> Any:
            if not isinstance(value, Tensor) or not has_floats(value):
                return value
            if id(value) not in seen:
                seen[id(value)] = self._shadowed(value, step.dtype)
            return seen[id(value)]

        returned = mapped(as_seen, returned)
        self.made([tensor for tensor in seen.values() if has_floats(tensor)])
        return returned

    def _widened(
        self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], targets: list[Tensor]
    ) -> tuple[WideOp, dict[int, Tensor]]:
        """The op on shadows, and the shadow for the id of each floating-point argument."""
        operands: list[Tensor] = []
        shadow_of: dict[int, Tensor] = {}

        def wide(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return widened(value, self.wide_dtype)
            if has_floats(value) and id(value) not in shadow_of:
                operands.append(value)
                shadow_of[id(value)] = self.values_of(value, any(value is t for t in targets))
            return shadow_of.get(id(value), value)

        wide_args, wide_kwargs = mapped(wide, (args, kwargs))
        written = [target for target in targets if has_floats(target)]
        # batch_norm writes to its running statistics, whose dtype is not that of its result.
        dtype = (
            written[0].dtype
            if written and "batch_norm" not in traits(op).name
            else _expected_dtype(op, [*args, *kwargs.values()], operands)
        )
        shadows = [shadow_of[id(target)] for target in written]
        name = traits(op).name
        step = WideOp(
            op, name, wide_args, wide_kwargs, operands, [*shadow_of.values()], shadows, dtype
        )
        return step, shadow_of

    def _written_back(self, target: Tensor, shadow: Tensor) -> Tensor:
        if shadow is target:
            # It may be a view of a float's bits, whose shadow is now out of date.
            self._store.forget(target)
            return target
        # An `out=` argument is resized to fit.
        return (target if target.shape == shadow.shape else target.resize_as_(shadow)).copy_(shadow)

    def _shadowed(self, result: Tensor, dtype: Any) -> Tensor:
        """The tensor that the code gets for a wide result, which becomes its shadow."""
        if not (dtype.is_complex if result.is_complex() else dtype.is_floating_point):
            dtype = torch.complex64 if result.is_complex() else torch.float32
        tensor = result.to(dtype)
        if tensor is not result and self._is_widened(dtype) and is_plain(tensor):
            self._store.create(tensor, result)
        return tensor
