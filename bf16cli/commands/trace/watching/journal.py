"""Notes what a script does between its model calls, so that a part of it can be done again.

An entry is one op or one model call. It is kept only while a live tensor comes from it. A tensor
that no entry made, or whose history was dropped, is *given*: a replay takes it as it is.
"""

import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bf16cli.commands.trace.watching.past_call import PastCall, RandomStates, rebuilt
from bf16cli.dispatch.private import CAST_OP, base_of
from bf16cli.dispatch.source import Place
from bf16cli.dispatch.unpacking import tensors_by_path
from bf16cli.dispatch.values import NARROW, is_plain, mapped, tensors_in

# These keep the journal's memory from growing with the run. A history without gradients reaches
# back over so many model calls and so many ops, and all such hold so many bytes of given tensors.
_CALLS_KEPT, _OPS_KEPT, _BYTES_KEPT = 4, 2000, 1 << 28
# One with gradients is as long as the script's own graph, and is kept for so many backward passes.
_PASSES_KEPT = 4
# What is computed before the first call from tensors up to this size is kept as long as it lives.
_LARGEST_CONSTANT = 1 << 14


@dataclass(eq=False)
class Entry:
    number: int
    # An op, a `PastCall`, or `torch.autograd.grad`.
    action: Any
    place: Place
    is_grad_enabled: bool
    # How many model calls and backward passes there had been when its history began.
    first_call: int
    first_pass: int
    # They have a `Result` in place of each tensor that an earlier entry made.
    arguments: Any = None
    # The entries that made its arguments, and those that wrote to them since.
    parents: list["Entry"] = field(default_factory=list)
    depth: int = 0
    random_states: RandomStates | None = None
    # Whether a gradient can pass through it, and whether in a way that a replay would miss.
    is_in_graph: bool = False
    hides_gradient: bool = False
    # Whether it or an op before it, back to the model calls, computes in a narrow format.
    rounds: bool = False
    # Whether it ran before the first model call, as for a table. Its arguments are copies.
    is_constant: bool = False
    # Whether a later entry computes a float from its result.
    is_used: bool = False

    @property
    def is_op(self) -> bool:
        return hasattr(self.action, "is_view")

    @property
    def is_cast_of_weight(self) -> bool:
        """Autocast may keep one for any number of steps, and it has no history to grow old."""
        return self.action is CAST_OP and self.is_in_graph and not self.parents


class Result:
    """One of the tensors that an entry returned."""

    def __init__(self, entry: Entry, position: int, values: Tensor | None) -> None:
        self.entry, self.position = entry, position
        # Only for a model's output, so that later code can be replayed without the model.
        self.values = values


class Value(NamedTuple):
    """A tensor of the script, and how the journal says that it was made."""

    tensor: Tensor
    result: Result


def outputs_of(entry: Entry, returned: Any) -> list[Tensor]:
    if entry.is_op or isinstance(returned, Tensor):
        return tensors_in(returned)
    return [tensor for _, tensor in tensors_by_path(returned, "")]


def history_of(last: Iterable[Entry], runs_models: bool) -> list[Entry]:
    """These entries and all that they depend on, in the script's order.

    A model call that is left out is stood in for by the outputs that it had.
    """
    pending, found = list(last), set()
    while pending:
        entry = pending.pop()
        if entry not in found and (entry.is_op or (runs_models and entry.is_in_graph)):
            found.add(entry)
            pending += entry.parents
    return sorted(found, key=lambda entry: entry.number)


class Journal:
    def __init__(self) -> None:
        self._numbers = count()
        self.calls = self._passes = self._bytes = 0
        # By the id of each live tensor that an entry returned.
        self._results: dict[int, tuple[weakref.ref[Tensor], Result]] = {}
        # For each storage that an entry made, the entry that last wrote to it.
        self._writers: weakref.WeakKeyDictionary[Any, Entry] = weakref.WeakKeyDictionary()
        # The storages that were written to in a way that a replay would not repeat.
        self._overwritten: weakref.WeakSet[Any] = weakref.WeakSet()
        self._outputs_in_graph: weakref.WeakSet[Result] = weakref.WeakSet()

    def result_of(self, tensor: Tensor) -> Result | None:
        known = self._results.get(id(tensor))
        if known is None or id(known[0]()) != id(tensor):
            return None
        is_overwritten = self._overwritten and tensor.untyped_storage() in self._overwritten
        return None if is_overwritten else known[1]

    def writer_of(self, tensor: Tensor) -> Entry | None:
        return self._writers.get(tensor.untyped_storage()) if is_plain(tensor) else None

    def begin(
        self, action: Any, place: Place, arguments: Any, written: Sequence[Tensor] = ()
    ) -> Entry:
        """An entry for what is about to run. With no action, it only names some tensors."""
        number, is_grad_enabled = next(self._numbers), torch.is_grad_enabled() or action is None
        entry = Entry(number, action, place, is_grad_enabled, self.calls, self._passes)
        entry.is_constant = entry.is_op and not self.calls
        walk = mapped if entry.is_op else rebuilt
        entry.arguments = walk(lambda value: self._linked(entry, value, written), arguments)
        return entry

    def end(self, entry: Entry, returned: Any, written: Sequence[Tensor] = ()) -> None:
        is_view = entry.is_op and entry.action.is_view
        for tensor in written:
            self._writers[tensor.untyped_storage()] = entry
        for position, tensor in enumerate(outputs_of(entry, returned)):
            # An integer is a decision, and a replay follows the real run's.
            if (tensor.is_floating_point() or tensor.is_complex()) and is_plain(tensor):
                if isinstance(tensor, torch.nn.Parameter):
                    continue
                result = Result(entry, position, None if entry.is_op else tensor.detach())
                self._keep(tensor, result)
                for parent in entry.parents:
                    parent.is_used = True
                if not is_view:
                    self._writers[tensor.untyped_storage()] = entry
                    entry.rounds |= entry.is_op and tensor.dtype in NARROW
                if entry.is_in_graph and not entry.is_op:
                    self._outputs_in_graph.add(result)

    def begin_call(self, call: PastCall, place: Place) -> Entry:
        self.calls += 1
        self._bytes = 0
        self._forget_old()
        # Reentrant checkpointing calls a model without gradients, on inputs that have them.
        is_wanted = torch.is_grad_enabled() or any(
            tensor.requires_grad for tensor in tensors_in(call.arguments)
        )
        with torch.set_grad_enabled(is_wanted):
            action = replace(call, arguments=None)
            entry = self.begin(action, place, call.arguments if is_wanted else ())
        entry.random_states = call.random_states
        return entry

    def end_call(self, entry: Entry, returned: Any) -> None:
        entry.is_in_graph |= any(tensor.requires_grad for tensor in outputs_of(entry, returned))
        if not entry.is_in_graph:
            entry.arguments, entry.parents, entry.depth = (), [], 0
            entry.first_call, entry.first_pass = self.calls, self._passes
        self.end(entry, returned)

    def end_pass(self) -> None:
        self._passes += 1
        for result in self._outputs_in_graph:
            result.values = None
        self._outputs_in_graph.clear()

    def can_follow_write(self, tensor: Tensor) -> bool:
        """Whether a replay would make the tensor afresh, so that it may write to it."""
        writer = self.writer_of(tensor)
        if writer is None or self._is_old(writer) or not (writer.is_op or writer.is_in_graph):
            return False
        if writer.is_constant and self.calls:
            return False
        is_linked = tensor.requires_grad == writer.is_in_graph
        return is_linked and self.result_of(tensor) is not None

    def adopt(self, tensor: Tensor, place: Place) -> None:
        """Starts a history for a given tensor with a copy of it, as `total += loss` needs."""
        base, aten = base_of(tensor), torch.ops.aten
        if base.storage_offset() or not base.is_contiguous():
            return
        self._overwritten.discard(base.untyped_storage())
        self.end(self.begin(aten.clone.default, place, ((base.detach().clone(),), {})), base)
        if base is not tensor:
            view = base, tensor.shape, tensor.stride(), tensor.storage_offset()
            self.end(self.begin(aten.as_strided.default, place, (view, {})), tensor)

    def forget(self, tensor: Tensor) -> None:
        """For a tensor that was written to in a way that a replay would not repeat."""
        if self._writers.pop(storage := tensor.untyped_storage(), None):
            self._overwritten.add(storage)
        self._results.pop(id(tensor), None)

    def _keep(self, tensor: Tensor, result: Result) -> None:
        key, results = id(tensor), self._results
        results[key] = weakref.ref(tensor, lambda _: results.pop(key, None)), result

    def _is_old(self, entry: Entry) -> bool:
        if entry.is_cast_of_weight:
            return False
        if entry.is_in_graph:
            return self._passes - entry.first_pass >= _PASSES_KEPT
        is_past = self.calls - entry.first_call > _CALLS_KEPT and not entry.is_constant
        return is_past or entry.depth > _OPS_KEPT

    def _forget_old(self, is_full: bool = False) -> None:
        def is_dropped(entry: Entry) -> bool:
            return self._is_old(entry) or (is_full and not entry.is_in_graph)

        for key, (_, result) in list(self._results.items()):
            if is_dropped(result.entry):
                self._results.pop(key, None)
        for storage, entry in list(self._writers.items()):
            if is_dropped(entry):
                del self._writers[storage]

    def _linked(self, entry: Entry, value: Any, written: Sequence[Tensor]) -> Any:
        """What stands for an argument of the entry: its `Result`, or else itself."""
        if not isinstance(value, Tensor):
            return value
        # A tensor stays in its graph though it is written to without gradients.
        is_followed = entry.is_grad_enabled or any(value is tensor for tensor in written)
        needs_gradient = value.requires_grad and is_followed
        entry.is_in_graph |= needs_gradient
        result = self.result_of(value)
        writer = self._writers.get(value.untyped_storage()) if result else None
        parents = [] if result is None else [result.entry, *filter(None, [writer])]
        is_in_graph = any(parent.is_in_graph for parent in parents)
        # A gradient that the journal did not see coming is that of an autograd Function.
        is_seen = is_in_graph == needs_gradient and not (needs_gradient and value.is_leaf)
        if result is None or not is_seen or any(map(self._is_old, parents)):
            entry.hides_gradient |= needs_gradient and not value.is_leaf
            self._count_given(value)
            entry.is_constant &= (
                not value.requires_grad and is_plain(value) and value.numel() <= _LARGEST_CONSTANT
            )
            return value.clone() if entry.is_constant else value
        for parent in parents:
            entry.rounds |= parent.rounds and entry.is_op
            entry.depth = max(entry.depth, parent.depth + 1)
            entry.is_constant &= parent.is_constant
            if parent.is_cast_of_weight:
                continue
            if not parent.is_constant:
                entry.first_call = min(entry.first_call, parent.first_call)
            if parent.is_in_graph:
                entry.first_pass = min(entry.first_pass, parent.first_pass)
        entry.parents += parents
        return result

    def _count_given(self, tensor: Tensor) -> None:
        if not tensor.requires_grad and is_plain(tensor):
            self._bytes += tensor.nbytes
            if self._bytes > _BYTES_KEPT:
                self._bytes = 0
                self._forget_old(is_full=True)
