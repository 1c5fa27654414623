"""Gives a call's weights and inputs their nodes, and the shadows that the f32 run starts from."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from bf16cli.commands.diff.recorded import Input, Location, Storage, TokenAxes
from bf16cli.commands.diff.recording.examined_call import ExaminedCall
from bf16cli.commands.diff.recording.fingerprints import (
    array_of,
    constant_of,
    fits_narrow,
    hash_of,
    weight_of,
)
from bf16cli.commands.diff.recording.graph import Graph
from bf16cli.dispatch.originals import original_of
from bf16cli.dispatch.values import NARROW, as_real, is_plain

_DTYPES = {name: dtype for dtype, name in NARROW.items()}
_AUXILIARY = re.compile(r"mask|position|^pos$|pos_ids|lengths?$|lens$|cu_seq", re.I)
# Batch norm's statistics come from a checkpoint, as weights do. Other buffers are computed.
_LOADED_BUFFER = re.compile(r"running_(mean|var)$")


def _attributes(model: torch.nn.Module) -> dict[str, Tensor]:
    """The tensors that its modules hold without having registered them."""
    return {
        f"{owner}.{name}".lstrip("."): value
        for owner, module in model.named_modules()
        for name, value in vars(module).items()
        if isinstance(value, Tensor)
    }


class Start:
    """Where the other side holds a tensor in a narrow format, this side's shadow is rounded too."""

    def __init__(self, graph: Graph, other: Storage | None) -> None:
        self._graph, self._other = graph, other or Storage()
        self._storage = graph.recording.storage
        # The tensors whose shadows are for this call alone.
        self._lent: list[Tensor] = []
        # The format to which each weight is rounded.
        self._formats: dict[Any, str | None] = {}

    def note_format(self, weights: Iterable[Tensor]) -> None:
        narrow = (NARROW[tensor.dtype] for tensor in weights if tensor.dtype in NARROW)
        self._storage.dtype = self._storage.dtype or next(narrow, None)

    def inputs(self, named: Sequence[tuple[str, Tensor]]) -> list[Input]:
        """Those that no earlier call computed, as the f32 run gets them."""
        inputs = []
        for name, given in named:
            tensor = as_real(given.detach())
            if not self._graph.is_computed(tensor):
                is_auxiliary = bool(_AUXILIARY.search(name)) and len(named) > 1
                start = tensor if is_auxiliary else self._rounded(tensor)
                inputs.append(Input(name, array_of(start).copy(), is_auxiliary))
        return inputs

    def prepare(self, call: ExaminedCall, named: Sequence[tuple[str, Tensor]]) -> None:
        graph = self._graph
        for given in filter(is_plain, call.tensors):
            # An inference tensor is examined as a copy.
            graph.carry(as_real(given.detach()), as_real(call.narrow[id(given)]))
        kinds = {each.name: each.is_auxiliary for each in graph.recording.calls[-1].inputs}
        for name, given in named:
            if name in kinds:
                self._add_input(name, as_real(call.narrow.get(id(given), given)), kinds[name])
        for name, given in (_attributes(call.model) | call.stored).items():
            if (
                id(given) in call.narrow
                and is_plain(given)
                and given.numel()
                and not graph.is_computed(given)
            ):
                self._add_stored(name, given, call)
        if not call.stored:
            # A function holds its weights in variables.
            held = filter(is_plain, [*call.snapshot.state, *call.snapshot.others])
            weights = [t for t in held if graph.number_of(t) is None and t.is_floating_point()]
            self.note_format(weights)
            for tensor in weights:
                self._lend_rounded(call.narrow.get(id(tensor), tensor.detach()))

    def finish(self) -> None:
        for tensor in self._lent:
            if not self._graph.is_computed(tensor):
                self._graph.shadows.forget(tensor)
        self._lent = []

    def _add_input(self, name: str, tensor: Tensor, is_auxiliary: bool) -> None:
        node = self._graph.new_node(Location(f"input {name}", "", None, None), tensor)
        node.is_data = not is_auxiliary
        if node.is_data:
            self._lend_rounded(tensor)
            node.has_channels, node.token_axes = tensor.ndim > 3, TokenAxes.ROWS
            self._graph.lengths.update(tensor.shape[1:2])
        self._graph.add(node, tensor)
        self._graph.measure(node, tensor)

    def _add_stored(self, name: str, given: Tensor, call: ExaminedCall) -> None:
        graph, tensor = self._graph, as_real(call.narrow[id(given)])
        is_loaded = isinstance(given, torch.nn.Parameter) or bool(_LOADED_BUFFER.search(name))
        if is_loaded:
            self._lend_rounded(tensor, name)
        elif (original := original_of(given)) is not None and original.is_floating_point():
            self._lend(tensor, original)
        weights = graph.recording.weights
        if (number := graph.number_of(tensor)) is not None and graph.nodes[number].weights:
            return
        label = name if name not in weights else f"{name} of call {len(graph.recording.calls)}"
        node = graph.new_node(Location("weight", name.rpartition(".")[0], None, None), tensor)
        node.weights = (label,)
        if not is_loaded and tensor.is_floating_point():
            node.constants = (constant_of(label, graph.wide(tensor)),)
        graph.add(node, tensor)
        if tensor.is_floating_point():
            weights[label] = weight_of(label, graph.wide(tensor), is_loaded)
            if tensor.dtype in NARROW:
                self._storage.narrow.add(weights[label].total)

    def _rounded(self, tensor: Tensor, name: str | None = None) -> Tensor:
        """The tensor itself, unless the other side has it rounded. `name` is that of a weight."""
        if tensor.dtype not in (torch.float64, torch.float32, *NARROW) or not tensor.numel():
            return tensor
        key = name and (name, tensor.data_ptr())
        dtype = self._formats[key] if key in self._formats else self._format_for(tensor, name)
        if key:
            self._formats[key] = dtype
        return tensor.to(_DTYPES[dtype]).to(tensor.dtype) if dtype else tensor

    def _format_for(self, tensor: Tensor, name: str | None) -> str | None:
        if tensor.dtype in NARROW:
            # A weight's hash is noted with its rows'.
            self._storage.narrow.update(() if name else [hash_of(tensor)])
            return None
        if fits_narrow(tensor):
            return None
        total = hash_of(tensor)
        self._storage.wide[total] = {each: hash_of(tensor.to(d)) for each, d in _DTYPES.items()}
        return self._storage.format_for(total, self._other)

    def _lend_rounded(self, tensor: Tensor, name: str | None = None) -> None:
        if (rounded := self._rounded(tensor, name)) is not tensor and 0 not in tensor.stride():
            self._lend(tensor, rounded)

    def _lend(self, tensor: Tensor, values: Tensor) -> None:
        self._graph.shadows.create(tensor, values).storage.is_read_only = True
        self._lent.append(tensor)
