"""A call of any callable that can be run many times, each time from the same state."""

from collections.abc import Callable, Collection, Container, Mapping, Sequence
from contextlib import nullcontext
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bf16cli.dispatch.autocasting import OtherFormat
from bf16cli.dispatch.originals import original_of
from bf16cli.dispatch.private import as_base_tensor, has_own_kernels, uncompiled
from bf16cli.dispatch.runs import Run, WideRun
from bf16cli.dispatch.snapshot import Snapshot
from bf16cli.dispatch.source import call_as_outermost
from bf16cli.dispatch.unpacking import NamedOutputs, tensors_by_path, unpacked
from bf16cli.dispatch.values import NARROW, is_plain, widened
from bf16cli.errors import InputError


class TensorLabel(NamedTuple):
    # "weight", "buffer" or "input".
    kind: str
    name: str


def stored_tensors(model: torch.nn.Module) -> dict[str, Tensor]:
    """Its weights and buffers. A tied weight is listed under each of its names."""
    weights = model.named_parameters(remove_duplicate=False)
    return dict([*weights, *model.named_buffers(remove_duplicate=False)])


def _refuse_opaque(tensor: Tensor, name: str) -> None:
    """A tensor whose memory is hidden could be neither cast nor restored."""
    is_wrapper = has_own_kernels(type(tensor))
    if is_wrapper or not (is_plain(tensor) or "sparse" in str(tensor.layout)):
        layout = "nested" if tensor.is_nested else str(tensor.layout)
        kind = type(tensor).__name__ if is_wrapper else f"{layout} tensor"
        raise InputError(
            f"The values of {name} cannot be read, because it is a {kind}. Use the model with"
            " plain tensors, before it is sharded or quantised."
        )


def _input_names(args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[int, list[str]]:
    """The names of each tensor among the arguments, by its id. One passed twice has two."""
    names: dict[int, list[str]] = {}
    for argument, value in {**{f"input {n}": arg for n, arg in enumerate(args)}, **kwargs}.items():
        for name, tensor in tensors_by_path(value, argument):
            names.setdefault(id(tensor), []).append(name)
    return names


class RepeatableCall:
    """`function(*args, **kwargs)`, with the autocast and gradient modes that are on now.

    Make it outside `shadowing_switches`, and use it inside. During a run, stand-ins replace the
    tensors of the arguments and of a module. `narrow` and `wide` hold their values, by the id of
    the tensor that they replace.
    """

    def __init__(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        self._function = function
        self._arguments: list[Any] = [tuple(args), dict(kwargs)]
        self.input_names = _input_names(args, kwargs)
        self.snapshot = Snapshot(function, self._arguments)
        self.tensors = [*self.snapshot.state, *self.snapshot.inputs]
        self.stored = stored_tensors(function) if isinstance(function, torch.nn.Module) else {}
        self._names = {key: names[0] for key, names in self.input_names.items()}
        self._names |= {id(tensor): name for name, tensor in self.stored.items()}
        for tensor in self.tensors:
            _refuse_opaque(tensor, self.name_of(tensor))
        first = next(iter([*self.stored.values(), *self.tensors]), None)
        self.device = torch.device("cpu") if first is None else first.device
        kind = self.device.type
        self.autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        self._has_gradients = torch.is_grad_enabled()
        # Empty until `widen` is called.
        self.wide: dict[int, Tensor] = {}
        # The ids of the tensors that came in a narrow format, with no wide original.
        self.without_original: set[int] = set()
        # The narrow format that replaces the one that the code asks for, if any does.
        self.other_format: Any = None
        # The storages that a wide run made, and that something outside the snapshot has kept.
        self._leftovers: Collection[Any] = ()

    def name_of(self, tensor: Tensor) -> str:
        return self._names.get(id(tensor), "a tensor that the model or an argument holds")

    def labels(self) -> dict[int, list[TensorLabel]]:
        """For the id of each weight, buffer and input. A tied weight has several labels."""
        labels: dict[int, list[TensorLabel]] = {}
        for name, tensor in self.stored.items():
            kind = "weight" if isinstance(tensor, torch.nn.Parameter) else "buffer"
            labels.setdefault(id(tensor), []).append(TensorLabel(kind, name))
        for tensor in self.snapshot.inputs:
            name = self.input_names.get(id(tensor), ["an input"])[0]
            labels[id(tensor)] = [TensorLabel("input", name)]
        return labels

    @cached_property
    def narrow(self) -> dict[int, Tensor]:
        """At first these are the values as they were given. Replace any to cast it."""
        values = {}
        for tensor in self.tensors:
            # An inference tensor can be neither written to nor differentiated, and a write to a
            # sparse one cannot be undone.
            needs_copy = tensor.is_inference() or not is_plain(tensor)
            value = as_base_tensor(tensor)
            values[id(tensor)] = value.clone() if needs_copy else value
        return values

    def widen(self, dtype: Any = torch.float32) -> None:
        """Fills `wide`, which a `WideRun` needs."""
        for tensor in self.tensors:
            given, original = self.narrow[id(tensor)], original_of(tensor)
            self.wide[id(tensor)] = widened(given if original is None else original, dtype)
            if original is None and tensor.dtype in NARROW:
                self.without_original.add(id(tensor))

    def _invoke(self, args: Any, kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def run(self, mode: Run, wide_inputs: Container[str] = ()) -> NamedOutputs:
        """Makes the call under `mode`, and restores all state, even after an error.

        `wide_inputs` names the inputs that get their wide values in a narrow run too.
        """
        kind = self.device.type
        formats: Any
        if isinstance(mode, WideRun):
            values, dtype, formats = self.wide, None, mode.autocast
            self._leftovers = mode.created
        else:
            kept = (key for key, names in self.input_names.items() if names[0] in wide_inputs)
            values, dtype = self.narrow | {key: self.wide[key] for key in kept}, self.autocast
            formats = OtherFormat(kind, self.other_format) if self.other_format else nullcontext()
            mode.leftovers = self._leftovers
        mode.protect([*self.narrow.values(), *self.wide.values(), *self.snapshot.others])
        autocast = torch.autocast(kind, dtype, dtype is not None, cache_enabled=False)

        def call() -> Any:
            with autocast, torch.set_grad_enabled(self._has_gradients), formats, mode:
                return call_as_outermost(lambda: self._invoke(*self._arguments))

        with self.snapshot.using(values):
            try:
                mode.start(self._function)
                outputs = unpacked(uncompiled(call))
                mode.note_reads(outputs.floats)
                if mode.has_read_leftovers:
                    self.snapshot.note_unrestorable(
                        "a cache that hands the f32 run's tensors to later runs"
                    )
                mode.finish(outputs.floats)
                outputs.copy_floats()
                return outputs
            finally:
                mode.undo_writes()
