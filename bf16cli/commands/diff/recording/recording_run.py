"""The dispatch mode under which a model call is recorded."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import zip_longest
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import numpy as np
import torch
from torch import Tensor

from bf16cli.commands.diff.recorded import Constant, Location, Node, is_within
from bf16cli.commands.diff.recording import token_axes
from bf16cli.commands.diff.recording.fingerprints import constant_of, edges_of, fits_narrow
from bf16cli.commands.diff.recording.graph import Graph
from bf16cli.commands.diff.recording.memory import MemoryGuard
from bf16cli.commands.diff.wording import line_text
from bf16cli.dispatch import op_kinds
from bf16cli.dispatch.listener import ShadowedOp, ShadowListener
from bf16cli.dispatch.op_call import results_of, traits, written_tensors
from bf16cli.dispatch.private import unintercepted
from bf16cli.dispatch.repeatable_call import RepeatableCall
from bf16cli.dispatch.shadow_run import ShadowRun
from bf16cli.dispatch.unseen_kernels import Exits
from bf16cli.dispatch.values import (
    NARROW,
    all_widened,
    as_real,
    is_float8,
    is_plain,
    mapped,
    tensors_in,
)
from bf16cli.reporter import Reporter

# The name of the op that stands for a kernel outside PyTorch.
KERNEL = "kernel"
# Each value of their results is one of an argument's, or a constant for padding.
_COPIES = ("to_copy", "clone")
_MOVES = (
    *_COPIES,
    *("cat", "stack", "copy", "repeat", "constant_pad_nd"),
    *("index", "index_select", "index_put", "index_copy"),
)
# What these decide may go either way within a rounding.
_NEAR_TIES = op_kinds.PICKING | {"gt", "ge", "lt", "le", "eq", "ne", "bucketize", "searchsorted"}
# Progress is told once in this many nodes.
_NODES_PER_REPORT = 64


def _plain_tensors(value: Any) -> list[Tensor]:
    return [as_real(tensor) for tensor in tensors_in(value) if is_plain(tensor)]


class RecordingRun(ShadowRun, ShadowListener):
    """Adds a node for each tensor. Shadows follow the real run's decisions, so f32 makes those.

    With `rounds_steps`, each f32 result that depends on the input is rounded to bf16. That gives an
    f32 model the noise that it would have in bf16. Without a `call`, the ops are the script's own,
    and nothing about them is changed.
    """

    def __init__(
        self,
        call: RepeatableCall | None,
        graph: Graph,
        guard: MemoryGuard,
        reporter: Reporter,
        rounds_steps: bool = False,
    ) -> None:
        super().__init__(call, self, graph.wide_dtype, graph.shadows)
        self._graph, self._guard, self._reporter = graph, guard, reporter
        self._rounds_steps, self._is_own_run = rounds_steps, call is None
        self._exits = Exits()
        self._unwritten: WeakSet[Any] = WeakSet()
        # The nodes that went into sparse or nested tensors, which have no shadows.
        self._hidden: list[int] = []
        self._flipped: WeakKeyDictionary[Any, tuple[Location, int]] = WeakKeyDictionary()
        self._shadowed: ShadowedOp | None = None
        # In the script's own run, the result of the op that is being recorded, once it has run.
        self.returned: list[Any] = []
        # Whether all is data, as when the callable has no inputs.
        self.is_all_data = False
        # Whether the narrow values have left those of a plain run by chance.
        self.has_near_ties = self.has_draws = False
        # Whether they have left them since an f32 value took the place of one.
        self.is_altered = False
        self.has_narrow_exits = False

    # Ops

    def compute(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        kind = traits(op)
        if kind.name == "unsafe_view":
            return self.view(op, args, kwargs)
        if kind.makes_no_values:
            returned = op(*args, **kwargs)
            if "empty" in kind.name and is_plain(returned) and returned.numel():
                self._unwritten.add(returned.untyped_storage())
            return returned
        if kind.name == "local_scalar_dense" and not self._is_own_run:
            self._count_flips(args[0])
            number = op(self._graph.wide(args[0]))
            self.is_altered |= number != op(args[0])
            return number
        written = written_tensors(op, args, kwargs)
        for tensor in filter(is_plain, written):
            self._unwritten.discard(tensor.untyped_storage())
        self.notice_kernels()
        takes_only_a_shape = kind.name.endswith("_like") or kind.name.startswith("new_")
        arguments = [] if takes_only_a_shape else _plain_tensors((args, kwargs))
        self._note_unseen(arguments, written)
        parents = [self.node_of(tensor) for tensor in arguments]

        self._shadowed = None
        returned = super().compute(op, args, kwargs)

        location = Location(
            *(self._shadowed.location if self._shadowed else self.locate(kind.name))
        )
        if kind.is_draw:
            self.has_draws = True
            self._graph.recording.samples |= self._is_own_run
            self._graph.recording.first_draw = self._graph.recording.first_draw or location
        results, first = results_of(returned, written), len(self._graph.nodes)
        if not all(map(is_plain, results)):
            self._hidden += [number for number in parents if self._graph.nodes[number].is_data]
        is_opaque = bool(self._hidden) and not all(map(is_plain, tensors_in((args, kwargs))))
        floats = tuple(Constant("", np.array([each])) for each in args if type(each) is float)
        for tensor in filter(is_plain, results):
            # A token that the script picks is an input of the next call, like any other.
            if self._is_own_run and not tensor.is_floating_point():
                self._graph.nodes.append(self._graph.new_node(location, tensor, parents))
            else:
                self._add_result(location, tensor, arguments, parents, is_opaque)
            node = self._graph.nodes[-1]
            node.is_the_scripts, node.constants = self._is_own_run, node.constants + floats
            # An op's first result is its main one: a loss comes with the count of its terms.
            is_number = node.size == 1 and tensor.is_floating_point()
            if self._is_own_run and is_number and node is self._graph.nodes[first]:
                node.value = float(self._graph.wide(tensor))
        self._exits.settle()
        return returned

    def run_op(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._is_own_run:
            self.returned.append(op(*args, **kwargs))
            return self.returned[0]
        returned = super().run_op(op, args, kwargs)
        self._guard.before_recording(tensors_in(returned), self._graph.kept_bytes)
        return returned

    def run_functions(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """An op such as flex_attention is repeated as a whole."""
        if op.name() == "cond":
            return super().run_functions(op, args, kwargs)
        graph, arguments = self._graph, _plain_tensors((args, kwargs))
        parents = [self.node_of(tensor) for tensor in arguments]
        returned, location = op(*args, **kwargs), Location(*self.locate(op.name()))
        results, shadows = _plain_tensors(returned), []
        with suppress(Exception):  # Each op refuses with an error of its own.
            wide = mapped(lambda v: graph.wide(v) if isinstance(v, Tensor) else v, (args, kwargs))
            wide_args, wide_kwargs = all_widened(wide, graph.wide_dtype)
            shadows = _plain_tensors(op(*wide_args, **wide_kwargs))
        for tensor, shadow in zip_longest(results, shadows):
            node = graph.new_node(location, tensor, parents)
            if shadow is None:
                node.is_opaque = node.is_coarse = True
            elif tensor.is_floating_point() and tensor.numel():
                graph.shadows.create(tensor, shadow)
            graph.add(node, tensor)
            graph.measure(node, tensor)
        return returned

    def on_op(self, op: ShadowedOp) -> None:
        self._shadowed = op
        if op.is_gap or self._is_own_run or "pool" in op.call.name:
            return
        for real, wide in zip(op.results, op.wide_results, strict=True):
            is_decision = not real.is_floating_point() and is_plain(real)
            if is_decision and real.shape == wide.shape and (flips := int((real != wide).sum())):
                real.copy_(wide)
                self.is_altered = True
                numbers = (self._graph.number_of(tensor) for tensor in op.inputs)
                is_data = any(n is not None and self._graph.nodes[n].is_data for n in numbers)
                if is_data and op.call.name in _NEAR_TIES:
                    self._flipped[real.untyped_storage()] = Location(*op.location), flips

    def _count_flips(self, tensor: Tensor) -> None:
        """They count once they are read, which the indexes of a maximum often are not."""
        if self._flipped and (flipped := self._flipped.pop(tensor.untyped_storage(), None)):
            counts, (location, count) = self._graph.recording.flips, flipped
            counts[location] = counts.get(location, 0) + count
            self.has_near_ties = True

    def _add_result(
        self,
        location: Location,
        tensor: Tensor,
        arguments: list[Tensor],
        parents: list[int],
        is_opaque: bool,
    ) -> None:
        graph, name = self._graph, location.op
        node = graph.new_node(location, tensor, parents + self._hidden * is_opaque)
        node.is_opaque, node.is_coarse = is_opaque, node.is_coarse or is_opaque
        sources = [(t, graph.nodes[n]) for t, n in zip(arguments, parents, strict=True)]
        floats = [(t, each) for t, each in sources if t.is_floating_point()]
        # A lookup in a weight is no move, since its rows become data there.
        node.is_move = name in _MOVES and any(each.is_data == node.is_data for _, each in floats)
        node.is_move &= tensor.is_floating_point() and not is_float8(tensor)
        node.is_wide = tensor.dtype == torch.float32 and not node.is_move
        node.token_axes = token_axes.after_op(node, [each for _, each in sources])
        node.has_channels = tensor.ndim > 2 and (
            name == "convolution"
            or any(e.has_channels and t.ndim == tensor.ndim for t, e in floats)
        )
        if (op := self._shadowed) and tensor.is_floating_point():
            # A custom op may take f32 and still compute in the narrow format.
            is_custom = not op.call.traits.is_builtin
            if op.is_gap or (is_custom and fits_narrow(graph.wide(tensor))):
                node.is_opaque = node.is_coarse = True
        if tensor.dtype in NARROW and (name in op_kinds.MATMULS or name == "convolution"):
            graph.recording.dtype = NARROW[tensor.dtype]
        if name in op_kinds.MATMULS and node.weights and not sources[-1][1].is_data:
            node.edges = edges_of(graph.wide(arguments[-1]))
        graph.recording.rounds |= tensor.dtype in NARROW
        graph.add(node, tensor)
        # Rows that are only copied have their fingerprints already, as those of a cache do.
        keeps_rows = all(t.shape[-1:] == tensor.shape[-1:] for t, each in floats if each.is_data)
        if node.is_move and (name in _COPIES or (keeps_rows and not node.has_channels)):
            node.noise = max(each.noise for _, each in floats)
            return
        if self._rounds_steps and node.is_data and not node.is_move:
            self._round(tensor)
        graph.measure(node, tensor)
        if not len(graph.nodes) % _NODES_PER_REPORT:
            self._reporter.progress(f"call {node.call + 1}: {location.module}", 0, None)

    def _round(self, tensor: Tensor) -> None:
        if tensor.dtype in (torch.float32, torch.float64) and tensor.numel():
            if not self._graph.shadows.find_writable(tensor):
                self._graph.shadows.create(tensor, self._graph.wide(tensor).clone())
            rounded = tensor.bfloat16()
            tensor.copy_(torch.where(rounded.isinf(), tensor, rounded))

    def view(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        viewed = super().view(op, args, kwargs)
        source, graph = args[0], self._graph
        if not is_plain(source) or source.untyped_storage() in self._unwritten:
            return viewed
        self.notice_kernels()
        source = as_real(source)
        number = self.node_of(source)
        parent = graph.nodes[number]
        is_from_bits = op is torch.ops.aten.view.dtype and not source.is_floating_point()
        if is_from_bits and parent.is_data and viewed.dtype in NARROW and not parent.is_coarse:
            parent.is_opaque = parent.is_coarse = not graph.shadows.find(viewed)
        for tensor in _plain_tensors(viewed):
            is_part = tensor.numel() < source.numel()
            last_axes = [(t.shape[-1:], t.stride()[-1:]) for t in (tensor, source)]
            if not is_part and (not parent.is_data or last_axes[0] == last_axes[1]):
                graph.add_alias(tensor, number)
                continue
            node = graph.new_node(Location(*self.locate(traits(op).name)), tensor, [number])
            node.is_move, node.is_part, node.is_the_scripts = True, is_part, self._is_own_run
            if last_axes[0] != last_axes[1]:
                node.token_axes = token_axes.after_view(node, source, tensor, graph.lengths)
            graph.add(node, tensor, is_view=True)
            is_copied = parent.is_move and parent.location.op not in _COPIES
            if not (is_copied and not parent.fingerprints and last_axes[0] == last_axes[1]):
                graph.measure(node, tensor)
        return viewed

    def module_returned(self, module: str, outputs: list[Tensor]) -> None:
        # The module's name has been taken off, but a kernel that it ended with is still its own.
        self._running.append(module)
        self.notice_kernels()
        self._note_unseen(outputs)
        for tensor in outputs:
            node = self._graph.nodes[self.node_of(tensor)]
            if node.returned_by is None:
                node.returned_by = module
            elif not is_within(node.returned_by, module) and "drop" not in module:
                node.passed_by = node.passed_by or module
        self._running.pop()
        self._exits.recent.clear()

    # Kernels outside PyTorch

    def on_exit(self, tensor: Tensor, method: str) -> None:
        """A wide tensor gets its shadow's values, so that the kernel continues the f32 run."""
        with unintercepted(), torch.no_grad():
            if not is_plain(tensor) or not tensor.numel() or tensor.is_complex():
                return
            self.notice_kernels()
            tensor = tensor.detach()
            is_unwritten = tensor.untyped_storage() in self._unwritten
            number = None if is_unwritten else self.node_of(tensor)
            shadow = self._graph.shadows.find(tensor)
            # NumPy has no bf16, so a narrow tensor may leave as integers.
            is_wide = tensor.itemsize >= torch.float32.itemsize and 0 not in tensor.stride()
            is_data = number is not None and self._graph.nodes[number].is_data
            self._viewed_as_bits = None
            if shadow and is_wide and not shadow.view.storage.is_read_only:
                self.back_up(tensor)
                tensor.copy_(shadow.values)
                self.is_altered = True
                self._exits.settle()
            self.has_narrow_exits |= is_data and not is_wide
            self._exits.add(tensor, number, self.locate(KERNEL), is_wide or not is_data)

    def notice_kernels(self) -> None:
        for each in self._exits.changed():
            self._unwritten.discard(each.tensor.untyped_storage())
            self._graph.shadows.forget(each.tensor)
            self._add_kernel_result(each.tensor, Location(*each.location))
        self._exits.settle()

    def _note_unseen(self, read: Sequence[Tensor], written: Sequence[Tensor] = ()) -> None:
        """An extension in C++ may have changed a tensor without asking Python for its memory."""
        for tensor, location, _ in self._unseen.among(read, written):
            if self._graph.shadows.find(tensor):
                self._graph.shadows.forget(tensor)
                self._add_kernel_result(tensor, Location(*location._replace(op=KERNEL)))

    def _add_kernel_result(self, tensor: Tensor, location: Location) -> int:
        graph, exits = self._graph, self._exits.recent
        parents = [each.node for each in exits if each.node is not None]
        if not exits:
            # An extension in C++ shows nothing of what it reads.
            latest = (n for n in reversed(range(len(graph.nodes))) if graph.nodes[n].is_data)
            parents = [graph.number_of(tensor) or next(latest, 0)]
        node = graph.new_node(location, tensor, parents)
        if node.is_data:
            is_wide = exits and all(each.is_wide for each in exits)
            is_wide = is_wide and not (tensor.is_floating_point() and fits_narrow(tensor))
            node.is_opaque, node.is_coarse = True, node.is_coarse or not is_wide
        number = graph.add(node, tensor)
        graph.measure(node, tensor)
        return number

    def node_of(self, tensor: Tensor) -> int:
        """One that no op has made is a kernel's result, or else a constant."""
        graph = self._graph
        if (number := graph.number_of(tensor)) is None:
            location, storage = Location(*self.locate(KERNEL)), tensor.untyped_storage()
            if storage in self._unwritten or (self._exits.recent and tensor.numel() > 1):
                self._unwritten.discard(storage)
                return self._add_kernel_result(tensor, location)
            node = graph.new_node(location._replace(op="constant"), tensor)
            node.is_data = self.is_all_data
            if node.size == 1 and tensor.is_floating_point():
                name = f"the constant at {line_text(location.place)}"
                node.constants = (constant_of(name, tensor),)
            return graph.add(node, tensor)
        self._note_read(graph.nodes[number])
        self._count_flips(tensor)
        return number

    def _note_read(self, node: Node) -> None:
        calls = self._graph.recording.calls
        if node.is_data and node.parents and node.call < len(calls) - 1 and not self._is_own_run:
            calls[-1].follows = max(node.call, calls[-1].follows or 0)
