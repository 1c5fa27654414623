"""The call that is traced: a model and its arguments, each in the narrow format and in f32."""

from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from bf16cli.errors import InputError
from bf16cli.tracing.borrowing import Loan
from bf16cli.tracing.outputs import named_tensors, tensors_by_path
from bf16cli.tracing.private import uncompiled
from bf16cli.tracing.runs import Run
from bf16cli.tracing.values import NARROW, is_plain, widened
from bf16cli.tracing.watching import original_of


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
    for name, tensor in stored_tensors(model).items():
        if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise InputError(f"{name} has no values yet. Trace a call that comes after it has.")


@contextmanager
def _unfused_attention() -> Iterator[None]:
    """The fast path of nn.Transformer is one op for a whole layer, and has no derivative."""
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)


def _input_names(args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[int, list[str]]:
    """By each tensor's id. One that is passed twice has two."""
    names: dict[int, list[str]] = {}
    for place, value in {**{f"input {n}": arg for n, arg in enumerate(args)}, **kwargs}.items():
        for name, tensor in tensors_by_path(value, place):
            names.setdefault(id(tensor), []).append(name)
    return names


class Subject:
    """`narrow` and `wide` give each tensor's value, under its id, for the two kinds of run."""

    def __init__(self, model: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        _refuse_untraceable(model)
        self.model: torch.nn.Module = model
        self._arguments: list[Any] = [tuple(args), dict(kwargs)]
        self.input_names = _input_names(args, kwargs)
        self.loan = Loan(model, self._arguments)
        self.tensors = [*self.loan.state, *self.loan.inputs]
        self.stored = stored_tensors(model)
        first = next(iter([*self.stored.values(), *self.tensors]), None)
        self.device = torch.device("cpu") if first is None else first.device
        kind = self.device.type
        self.autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        self._has_gradients = torch.is_grad_enabled()
        self.narrow: dict[int, Tensor] = {}
        self.wide: dict[int, Tensor] = {}
        # The ids of the narrow tensors whose f32 values are not known.
        self.uncounted: set[int] = set()

    @property
    def own_dtype(self) -> Any:
        """The narrow format that the model already runs in, if any."""
        tensors = list(self.model.parameters()) or self.tensors
        return self.autocast or next((t.dtype for t in tensors if t.dtype in NARROW), None)

    def widen(self) -> None:
        """Fills `wide`, and fills `narrow` with the values as they are. `cast` may round those."""
        for tensor in self.tensors:
            original = original_of(tensor)
            # An inference tensor can be neither written to nor differentiated, and a write to a
            # sparse one cannot be taken back.
            is_lent = is_plain(tensor) and not tensor.is_inference()
            value = tensor.data if is_lent else tensor.detach().clone()
            self.narrow[id(tensor)] = value
            self.wide[id(tensor)] = widened(value) if original is None else original
            if original is None and tensor.dtype in NARROW:
                self.uncounted.add(id(tensor))

    def cast(self, dtype: Any) -> None:
        # By the model's own to(), which may keep some of its tensors in f32.
        with self.loan.using(self.wide):
            self.model.to(dtype)
            for name, tensor in stored_tensors(self.model).items():
                if id(self.stored.get(name)) in self.narrow:
                    self.narrow[id(self.stored[name])] = tensor.data
        for tensor in self.loan.inputs:
            if tensor.is_floating_point():
                self.narrow[id(tensor)] = self.narrow[id(tensor)].to(dtype)

    def run(
        self, mode: Run, in_f32: bool = False, f32_inputs: Container[str] = ()
    ) -> dict[str, Tensor]:
        """The outputs of one call, which leaves no trace on the model or on the random state."""
        kept = (key for key, names in self.input_names.items() if names[0] in f32_inputs)
        values = self.wide if in_f32 else self.narrow | {key: self.wide[key] for key in kept}
        mode.guard([*self.narrow.values(), *self.wide.values(), *self.loan.others])
        is_autocast = self.autocast is not None and not in_f32
        autocast = torch.autocast(self.device.type, self.autocast, is_autocast, cache_enabled=False)

        def call() -> Any:
            args, kwargs = self._arguments
            with autocast, torch.set_grad_enabled(self._has_gradients), mode:
                return self.model(*args, **kwargs)

        with self.loan.using(values), _unfused_attention():
            try:
                mode.prepare(self.model)
                outputs = dict(named_tensors(uncompiled(call)))
                mode.finished(outputs)
                return {name: t.to(widened(t.dtype), copy=True) for name, t in outputs.items()}
            finally:
                mode.undo_writes()
