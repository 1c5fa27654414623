"""One call of an aten op, in a form that can be made again in f32 on other values."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bf16cli.commands.trace.private import written_arguments
from bf16cli.commands.trace.values import NARROW, as_real, mapped, tensors_in, widened
from bf16cli.fast_dataclass import fast_dataclass

# The position of batch norm's argument `training`.
_TRAINING = 5
# Elementwise ops that are not continuous. So is a division with a rounding mode.
_JUMPING = (
    *("round", "floor", "ceil", "trunc", "floor_divide", "frac", "remainder", "fmod"),
    *("sign", "sgn", "heaviside", "threshold", "hardshrink"),
)


@fast_dataclass
class _Slot:
    """Stands for one of the tensors among an op's arguments."""

    number: int
    is_complex: bool


class Traits(NamedTuple):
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
def traits(op: Any) -> Traits:
    name = str(op.overloadpacket.__name__).strip("_")
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    return Traits(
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
    if not kind.writes or (kind.name == "native_batch_norm" and not args[_TRAINING]):
        return []
    return tensors_in([args[at] if at < len(args) else kwargs.get(key) for at, key in kind.writes])


def results_of(returned: Any, written: Sequence[Tensor]) -> list[Tensor]:
    """What an op wrote to, and then what else it returned."""
    others = [t for t in tensors_in(returned) if not any(t is other for other in written)]
    return [as_real(tensor) for tensor in (*written, *others)]


class _RandomState:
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


class Call:
    """It holds no tensor, so that keeping it keeps no memory."""

    def __init__(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.traits = traits(op)
        self.name = self.traits.name
        self.has_jumps = self.name in _JUMPING or bool(kwargs.get("rounding_mode"))
        self.function: Callable[..., Any] = op
        written = written_tensors(op, args, kwargs)
        tensors = tensors_in((args, kwargs))
        self._random_state = _RandomState(kwargs, tensors) if self.traits.is_random else None
        numbers = iter(range(len(tensors)))

        def slot(value: Any) -> Any:
            if isinstance(value, Tensor):
                return _Slot(next(numbers), value.is_complex())
            return widened(value)

        self._args, self._kwargs = mapped(slot, tuple(args)), mapped(slot, kwargs)
        ids = [id(tensor) for tensor in tensors]
        self._written = [ids.index(id(tensor)) for tensor in written]
        outs = [name for _, name in self.traits.writes if name in kwargs]
        if outs and self.traits.is_builtin:
            # The out= form of an op has no derivative.
            self._kwargs = {key: value for key, value in self._kwargs.items() if key not in outs}
            self.function, self._written = op.overloadpacket, []

    def on(
        self, values: Sequence[Tensor], function: Callable[..., Any] | None = None
    ) -> list[Tensor]:
        """The results for these values of its tensors, which are left as they are."""
        given: dict[int, Tensor] = {}

        def fill(slot: Any) -> Any:
            if type(slot) is not _Slot:
                return slot
            value = values[slot.number]
            value = value.clone() if slot.number in self._written else value
            if slot.is_complex:
                value = torch.view_as_complex(value.contiguous())
            return given.setdefault(slot.number, value)

        args, kwargs = mapped(fill, self._args), mapped(fill, self._kwargs)

        def run() -> Any:
            return (function or self.function)(*args, **kwargs)

        returned = self._random_state.draw_again(run) if self._random_state else run()
        return results_of(returned, [given[number] for number in self._written])


def draw_in_f32(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A random op's f32 result, rounded. In another format the same seed gives other numbers."""
    dtype = kwargs.get("dtype") or next((t.dtype for t in tensors_in(args)), None)
    if dtype not in NARROW:
        return op(*args, **kwargs)
    wide_args, wide_kwargs = mapped(widened, (args, kwargs))
    drawn = op(*wide_args, **wide_kwargs)
    written = written_tensors(op, args, kwargs)
    for target, value in zip(written, written_tensors(op, wide_args, wide_kwargs), strict=True):
        target.copy_(value)
    if op.overloadpacket.__name__.endswith("_") or "out" in kwargs:
        return written[0]
    return mapped(lambda t: t.to(dtype) if t.is_floating_point() else t, drawn)
