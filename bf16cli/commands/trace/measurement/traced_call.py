"""The call that is traced: a model and its arguments, in the narrow format and in f32."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from bf16cli.commands.trace.measurement.padding import Padding
from bf16cli.dispatch.private import as_base_tensor
from bf16cli.dispatch.repeatable_call import RepeatableCall, stored_tensors
from bf16cli.dispatch.source import Place
from bf16cli.dispatch.values import NARROW, has_nan_or_inf, is_plain
from bf16cli.errors import InputError

_DTYPES = {name: dtype for dtype, name in NARROW.items()}


def _refuse_untraceable(model: Any) -> None:
    if not isinstance(model, torch.nn.Module):
        raise InputError(f"trace needs a torch.nn.Module, not {type(model).__name__}.")
    for module in model.modules():
        if isinstance(module, torch.jit.ScriptModule) and stored_tensors(module):
            raise InputError("TorchScript hides a model's modules. Trace the model it came from.")
        if any(base.__module__.startswith("torch.distributed.fsdp") for base in type(module).mro()):
            raise InputError("FSDP manages this model's weights. Trace it before it is sharded.")
    for name, tensor in stored_tensors(model).items():
        if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise InputError(f"{name} has no values yet. Trace a call that comes after it has.")


def unwrapped(model: Any) -> Any:
    """DDP's wrapper computes nothing, and its forward talks to the other ranks."""
    return model.module if isinstance(model, torch.nn.parallel.DistributedDataParallel) else model


class RoundedInput(NamedTuple):
    # What it would be if the code before the call were in f32, and the line that rounds it most.
    wide: torch.Tensor
    place: Place


class TracedCall(RepeatableCall):
    """`method` is the function of the model's class to call, if the model itself is not called.

    `rounded_inputs` has the inputs that a script's own code has rounded, by their ids.
    """

    def __init__(
        self,
        model: Any,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        method: Callable[..., Any] | None = None,
        rounded_inputs: Mapping[int, RoundedInput] | None = None,
    ) -> None:
        model = unwrapped(model)
        self.rounded_inputs = rounded_inputs or {}
        _refuse_untraceable(model)
        super().__init__(model, args, kwargs)
        self.model: torch.nn.Module = model
        is_forward = not method or method.__name__ == "__call__"
        called = partial(method, model) if method and not is_forward else model.forward
        self.padding = Padding(model, called, args, kwargs)
        self._method, self.name = method, type(model).__name__
        if method and method.__name__ != "__call__":
            self.name += f".{method.__name__}"

    def _invoke(self, args: Any, kwargs: Any) -> Any:
        if self._method:
            return self._method(self.model, *args, **kwargs)
        return self.model(*args, **kwargs)

    def widen(self, dtype: Any = torch.float32) -> None:
        super().widen(dtype)
        for key in self.rounded_inputs.keys() & self.wide.keys():
            self.wide[key] = self.rounded_inputs[key].wide
            self.without_original.discard(key)

    @property
    def own_dtype(self) -> Any:
        """The narrow format that the model already runs in, if any."""
        tensors = list(self.model.parameters()) or self.tensors
        return self.autocast or next((t.dtype for t in tensors if t.dtype in NARROW), None)

    def choose_format(self, name: str | None, inner_autocast: Any) -> Any:
        """Converts the narrow values to the named format, or else the model's own, or else bf16.

        `inner_autocast` is the format of an autocast that the model turns on itself, or None.
        """
        own = [dtype for dtype in (self.own_dtype, inner_autocast) if dtype]
        dtype = _DTYPES[name] if name else next(iter(own), torch.bfloat16)
        if not own:
            self.cast(dtype)
        elif name and {*own, *(t.dtype for t in self.tensors if t.dtype in NARROW)} != {dtype}:
            self._change_format(dtype)
        return dtype

    def mode(self, inner_autocast: Any) -> str:
        """How the model came to be narrow, as the record's `mode` says it."""
        if self.autocast or (inner_autocast and not self.own_dtype):
            return "autocast"
        return "stored" if self.own_dtype and not self.other_format else "cast"

    def cast(self, dtype: Any) -> None:
        """Casts an f32 model with its own to(), which may keep some of its tensors in f32."""
        with self.snapshot.using(self.wide):
            self.model.to(dtype)
            for name, tensor in stored_tensors(self.model).items():
                if id(self.stored.get(name)) in self.narrow:
                    self.narrow[id(self.stored[name])] = as_base_tensor(tensor)
        for tensor in self.snapshot.inputs:
            if tensor.is_floating_point():
                self.narrow[id(tensor)] = self.narrow[id(tensor)].to(dtype)

    def _change_format(self, dtype: Any) -> None:
        """Puts `dtype` wherever a narrow model has the other narrow format. Its f32 parts stay."""
        self.other_format = dtype
        self.autocast = self.autocast and dtype
        for key, value in self.narrow.items():
            if value.dtype in NARROW and value.dtype != dtype:
                self.narrow[key] = self.wide[key].real.to(dtype)
                self.without_original.discard(key)

    def earlier_not_finite(self, is_autocast: bool) -> str | None:
        """The name of a tensor that came with a NaN or inf, perhaps from narrow arithmetic."""
        for tensor in filter(is_plain, self.tensors):
            values, is_weight = self.wide[id(tensor)], isinstance(tensor, torch.nn.Parameter)
            if values.dtype != torch.float32:
                continue
            has_narrow_history = tensor.dtype in NARROW or (is_autocast and is_weight)
            if has_narrow_history and has_nan_or_inf(values.abs() if is_weight else values):
                return self.name_of(tensor)
        return None
