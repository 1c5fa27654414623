"""The call that is traced: a model and its arguments, each in the narrow format and in f32."""

from collections.abc import Callable, Collection, Container, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from bf16cli.commands.trace.autocasting import OtherFormat
from bf16cli.commands.trace.originals import original_of
from bf16cli.commands.trace.private import as_base_tensor, has_own_kernels, uncompiled
from bf16cli.commands.trace.runs import ReferenceRun, Run
from bf16cli.commands.trace.snapshot import Loan
from bf16cli.commands.trace.unpacking import Returned, tensors_by_path, unpacked
from bf16cli.commands.trace.values import NARROW, has_nan_or_inf, is_plain, widened
from bf16cli.errors import InputError


def stored_tensors(model: torch.nn.Module) -> dict[str, Tensor]:
    """Its weights and buffers. A tied weight is there under each of its names."""
    weights = model.named_parameters(remove_duplicate=False)
    return dict([*weights, *model.named_buffers(remove_duplicate=False)])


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


def _refuse_opaque(tensor: Tensor, name: str) -> None:
    """A tensor whose memory is hidden could be neither cast nor put back as it was."""
    is_wrapper = has_own_kernels(type(tensor))
    if is_wrapper or not (is_plain(tensor) or "sparse" in str(tensor.layout)):
        layout = "nested" if tensor.is_nested else str(tensor.layout)
        kind = type(tensor).__name__ if is_wrapper else f"{layout} tensor"
        raise InputError(
            f"trace cannot see the values of {name}, which is a {kind}. Trace the model with plain"
            " tensors, before it is sharded or quantised."
        )


def _input_names(args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[int, list[str]]:
    """By each tensor's id. One that is passed twice has two."""
    names: dict[int, list[str]] = {}
    for place, value in {**{f"input {n}": arg for n, arg in enumerate(args)}, **kwargs}.items():
        for name, tensor in tensors_by_path(value, place):
            names.setdefault(id(tensor), []).append(name)
    return names


class Subject:
    """`narrow` and `wide` give each tensor's value, under its id, for the two kinds of run.

    `method` is the function of the model's class that is called, if not the model itself.
    """

    def __init__(
        self,
        model: Any,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        method: Callable[..., Any] | None = None,
    ) -> None:
        if isinstance(model, torch.nn.parallel.DistributedDataParallel):
            # The wrapper computes nothing, and its forward talks to the other ranks.
            model = model.module
        _refuse_untraceable(model)
        self.model: torch.nn.Module = model
        self._method, self.name = method, type(model).__name__
        if method and method.__name__ != "__call__":
            self.name += f".{method.__name__}"
        self._arguments: list[Any] = [tuple(args), dict(kwargs)]
        self.input_names = _input_names(args, kwargs)
        self.loan = Loan(model, self._arguments)
        self.tensors = [*self.loan.state, *self.loan.inputs]
        self.stored = stored_tensors(model)
        self._names = {key: names[0] for key, names in self.input_names.items()}
        self._names |= {id(tensor): name for name, tensor in self.stored.items()}
        for tensor in self.tensors:
            _refuse_opaque(tensor, self._name_of(tensor))
        first = next(iter([*self.stored.values(), *self.tensors]), None)
        self.device = torch.device("cpu") if first is None else first.device
        kind = self.device.type
        self.autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        self._has_gradients = torch.is_grad_enabled()
        self.narrow: dict[int, Tensor] = {}
        self.wide: dict[int, Tensor] = {}
        # The ids of the narrow tensors whose f32 values are not known.
        self.uncounted: set[int] = set()
        # The format that takes the place of the model's own narrow one, if any does.
        self.other_format: Any = None
        # The storages that the f32 run made, and that something out of the loan's reach has kept.
        self._leftovers: Collection[Any] = ()

    def _name_of(self, tensor: Tensor) -> str:
        return self._names.get(id(tensor), "a tensor that the model or an argument holds")

    @property
    def own_dtype(self) -> Any:
        """The narrow format that the model already runs in, if any."""
        tensors = list(self.model.parameters()) or self.tensors
        return self.autocast or next((t.dtype for t in tensors if t.dtype in NARROW), None)

    def widen(self, copies: bool = True) -> None:
        """Fills `narrow` with the values as they are, which `cast` may round, and `wide` too.

        Without `copies` only `narrow` is filled, which is enough to run the model as it is.
        """
        for tensor in self.tensors:
            original = original_of(tensor)
            # An inference tensor can be neither written to nor differentiated, and a write to a
            # sparse one cannot be taken back.
            is_lent = is_plain(tensor) and not tensor.is_inference()
            value = as_base_tensor(tensor) if is_lent else as_base_tensor(tensor).clone()
            self.narrow[id(tensor)] = value
            if not copies:
                continue
            self.wide[id(tensor)] = widened(value) if original is None else original
            if original is None and tensor.dtype in NARROW:
                self.uncounted.add(id(tensor))

    def cast(self, dtype: Any) -> None:
        # By the model's own to(), which may keep some of its tensors in f32.
        with self.loan.using(self.wide):
            self.model.to(dtype)
            for name, tensor in stored_tensors(self.model).items():
                if id(self.stored.get(name)) in self.narrow:
                    self.narrow[id(self.stored[name])] = as_base_tensor(tensor)
        for tensor in self.loan.inputs:
            if tensor.is_floating_point():
                self.narrow[id(tensor)] = self.narrow[id(tensor)].to(dtype)

    def change_format(self, dtype: Any) -> None:
        """Puts `dtype` wherever a narrow model has the other narrow format. Its f32 parts stay."""
        self.other_format = dtype
        self.autocast = self.autocast and dtype
        for key, value in self.narrow.items():
            if value.dtype in NARROW and value.dtype != dtype:
                self.narrow[key] = self.wide[key].real.to(dtype)
                self.uncounted.discard(key)

    def spoiled_earlier(self, is_autocast: bool) -> str | None:
        """A tensor that came with a NaN or inf which earlier narrow arithmetic may have made."""
        for tensor in filter(is_plain, self.tensors):
            values, is_weight = self.wide[id(tensor)], isinstance(tensor, torch.nn.Parameter)
            if values.dtype != torch.float32:
                continue
            is_suspect = tensor.dtype in NARROW or (is_autocast and is_weight)
            if is_suspect and has_nan_or_inf(values.abs() if is_weight else values):
                return self._name_of(tensor)
        return None

    def run(self, mode: Run, f32_inputs: Container[str] = ()) -> Returned:
        """The outputs of one call, which leaves no trace on the model or on the random state."""
        kind = self.device.type
        formats: Any
        if isinstance(mode, ReferenceRun):
            values, dtype, formats = self.wide, None, mode.autocast
            self._leftovers = mode.made
        else:
            kept = (key for key, names in self.input_names.items() if names[0] in f32_inputs)
            values, dtype = self.narrow | {key: self.wide[key] for key in kept}, self.autocast
            formats = OtherFormat(kind, self.other_format) if self.other_format else nullcontext()
            mode.leftovers = self._leftovers
        mode.guard([*self.narrow.values(), *self.wide.values(), *self.loan.others])
        autocast = torch.autocast(kind, dtype, dtype is not None, cache_enabled=False)

        def call() -> Any:
            args, kwargs = self._arguments
            with autocast, torch.set_grad_enabled(self._has_gradients), formats, mode:
                if self._method:
                    return self._method(self.model, *args, **kwargs)
                return self.model(*args, **kwargs)

        with self.loan.using(values):
            try:
                mode.prepare(self.model)
                returned = unpacked(uncompiled(call))
                mode.note_reads(returned.floats)
                if mode.reads_leftovers:
                    self.loan.note_lasting("a cache that hands the f32 run's tensors to later runs")
                mode.finished(returned.floats)
                returned.copy_floats()
                return returned
            finally:
                mode.undo_writes()
