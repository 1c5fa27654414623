"""One call of an aten op, in a form that can be repeated in a wide format on other values."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bf16cli.dispatch.attention_kernels import plain_attention, takes_f32
from bf16cli.dispatch.private import written_arguments
from bf16cli.dispatch.values import (
    WIDENED_DTYPES,
    all_widened,
    as_real,
    mapped,
    tensors_in,
    widened,
)
from bf16cli.fast_dataclass import fast_dataclass

# The position of batch norm's argument `training`.
_BATCH_NORM_TRAINING = 5
# Elementwise ops that are not continuous. A division with a rounding mode is one too.
_DISCONTINUOUS = (
    *("round", "floor", "ceil", "trunc", "floor_divide", "frac", "remainder", "fmod"),
    *("sign", "sgn", "heaviside", "threshold", "hardshrink"),
)


@fast_dataclass
class _TensorSlot:
    """Stands for one of the tensors among an op's arguments."""

    number: int
    is_complex: bool


class OpTraits(NamedTuple):
    # The same for an op and its in-place form.
    name: str
    is_builtin: bool
    is_pointwise: bool
    is_random: bool
    # Whether its result is random numbers. Attention is random only for its dropout.
    is_draw: bool
    # Whether it only reshapes a tensor in place, or returns memory without values.
    makes_no_values: bool
    # The position and the name of each argument that it may write to.
    writes: tuple[tuple[int, str], ...]


@cache
def traits(op: Any) -> OpTraits:
    name = str(op.overloadpacket.__name__).strip("_")
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    return OpTraits(
        name,
        is_builtin=op.namespace == "aten",
        is_pointwise=torch.Tag.pointwise in op.tags,
        is_random=is_random,
        is_draw=is_random and "attention" not in name,
        makes_no_values=torch.Tag.inplace_view in op.tags or "empty" in name,
        writes=written_arguments(op),
    )


def written_tensors(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    kind = traits(op)
    if not kind.writes or (kind.name == "native_batch_norm" and not args[_BATCH_NORM_TRAINING]):
        return []
    return tensors_in([args[at] if at < len(args) else kwargs.get(key) for at, key in kind.writes])


def for_wide_input(op: Any, args: Sequence[Any]) -> tuple[Any, ...]:
    """A softmax's half_to_float may be set only for f16, as CUDA's autocast does."""
    is_half_to_float = traits(op).name in ("softmax", "log_softmax") and args[-1] is True
    return (*args[:-1], False) if is_half_to_float else tuple(args)


def results_of(returned: Any, written: Sequence[Tensor]) -> list[Tensor]:
    """What an op wrote to, and then what else it returned."""
    others = [t for t in tensors_in(returned) if not any(t is other for other in written)]
    return [as_real(tensor) for tensor in (*written, *others)]


class RandomState:
    """The state of the generator that a random op is about to draw from."""

    def __init__(self, kwargs: dict[str, Any], tensors: Sequence[Tensor]) -> None:
        device = kwargs.get("device") or (tensors[0].device if tensors else torch.device("cpu"))
        generator = kwargs.get("generator")
        if generator is None and device.type == "cpu":
            generator = torch.default_generator
        if generator is not None:
            self._get, self._set = generator.get_state, generator.set_state
        else:
            backend = torch.get_device_module(device)
            self._get = lambda: backend.get_rng_state(device)
            self._set = lambda state: backend.set_rng_state(state, device)
        self._state = self._get()

    def draw_again(self, draw: Callable[[], Any]) -> Any:
        now = self._get()
        self._set(self._state)
        try:
            return draw()
        finally:
            self._set(now)


class OpCall:
    """An op and its arguments, with a slot in place of each tensor, so that it holds no memory.

    Narrow dtypes among the arguments are replaced by `wide_dtype`.
    """

    def __init__(
        self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], wide_dtype: Any
    ) -> None:
        self.traits = traits(op)
        self.name = self.traits.name
        self.has_jumps = self.name in _DISCONTINUOUS or bool(kwargs.get("rounding_mode"))
        # For a fused attention. It gives only the results that have a meaning outside the kernel.
        self.plain_form = plain_attention(op) if "attention" in self.name else None
        self.function: Callable[..., Any] = (
            op if not self.plain_form or takes_f32(op) else self.plain_form
        )
        written = written_tensors(op, args, kwargs)
        tensors = tensors_in((args, kwargs))
        self._random_state = RandomState(kwargs, tensors) if self.traits.is_random else None
        numbers = iter(range(len(tensors)))

        def slot(value: Any) -> Any:
            if isinstance(value, Tensor):
                return _TensorSlot(next(numbers), value.is_complex())
            return widened(value, wide_dtype)

        self._args, self._kwargs = mapped(slot, for_wide_input(op, args)), mapped(slot, kwargs)
        ids = [id(tensor) for tensor in tensors]
        # The numbers of the tensors that it writes to.
        self.written = [ids.index(id(tensor)) for tensor in written]
        outs = [name for _, name in self.traits.writes if name in kwargs]
        if outs and self.traits.is_builtin:
            # The out= form of an op has no derivative.
            self._kwargs = {key: value for key, value in self._kwargs.items() if key not in outs}
            self.function, self.written = op.overloadpacket, []

    def repeat(
        self,
        values: Sequence[Tensor],
        function: Callable[..., Any] | None = None,
        like: Sequence[Tensor] = (),
    ) -> list[Tensor]:
        """Runs the op, or `function` in its place, with `values` in the slots of its tensors.

        The values are not written to, and a random op draws the same numbers as it first did.
        `like` has the real results, which stand in for any that the plain form does not give.
        """
        given: dict[int, Tensor] = {}

        def fill(slot: Any) -> Any:
            if type(slot) is not _TensorSlot:
                return slot
            value = values[slot.number]
            value = value.clone() if slot.number in self.written else value
            if slot.is_complex:
                value = torch.view_as_complex(value.contiguous())
            return given.setdefault(slot.number, value)

        args, kwargs = mapped(fill, self._args), mapped(fill, self._kwargs)

        def run() -> Any:
            return (function or self.function)(*args, **kwargs)

        returned = self._random_state.draw_again(run) if self._random_state else run()
        results = results_of(returned, [given[number] for number in self.written])
        rest = like[len(results) :] if self.plain_form else ()
        return [*results, *(widened(tensor).clone() for tensor in rest)]


def draw_wide(op: Any, args: Sequence[Any], kwargs: dict[str, Any], wide_dtype: Any) -> Any:
    """Runs a random op in the wide format, and rounds the result.

    Otherwise narrow and wide runs would differ, as a seed gives other numbers in each format.
    """
    dtype = kwargs.get("dtype") or next((t.dtype for t in tensors_in(args)), None)
    if dtype not in WIDENED_DTYPES[wide_dtype]:
        return op(*args, **kwargs)
    wide_args, wide_kwargs = all_widened((args, kwargs), wide_dtype)
    drawn = op(*wide_args, **wide_kwargs)
    written = written_tensors(op, args, kwargs)
    for target, value in zip(written, written_tensors(op, wide_args, wide_kwargs), strict=True):
        target.copy_(value)
    if op.overloadpacket.__name__.endswith("_") or "out" in kwargs:
        return written[0]
    return mapped(lambda t: t.to(dtype) if t.is_floating_point() else t, drawn)
