"""The dispatch mode that sees a script's ops between its model calls. It changes none of them."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from bf16cli.commands.trace.sites import Site
from bf16cli.commands.trace.watching.journal import Entry, Journal, Value
from bf16cli.commands.trace.watching.lost_changes import Merges
from bf16cli.commands.trace.watching.overflows import Overflows
from bf16cli.commands.trace.watching.past_call import RandomStates
from bf16cli.commands.trace.watching.spread import Spread
from bf16cli.commands.trace.watching.stored_overflows import checking_op
from bf16cli.commands.trace.watching.updates import UpdateShadows
from bf16cli.dispatch.op_call import traits, written_tensors
from bf16cli.dispatch.private import (
    Bystander,
    is_in_backward_pass,
    is_making_a_graph,
    is_transformed,
)
from bf16cli.dispatch.source import Place, current_line
from bf16cli.dispatch.switches import is_examining
from bf16cli.dispatch.values import NARROW, is_plain, tensors_in

# So many of the latest results are kept until the next model call, if none has more elements.
_LATEST, _LARGEST_KEPT = 16, 1 << 22
# The ops by which a script reads a number.
_READING = ("local_scalar_dense", "item")
_DETACH = torch.ops.aten.detach.default


class PausableMode(Bystander):
    """It follows the thread that makes it. A pause takes it out of the dispatcher if it can."""

    def __init__(self) -> None:
        super().__init__()
        self._thread = threading.get_ident()
        self.is_on = self._is_attached = False

    @property
    def is_own_thread(self) -> bool:
        return threading.get_ident() == self._thread

    def turn(self, is_on: bool) -> None:
        if not self.is_own_thread:
            return
        self.is_on = is_on
        if is_on and not self._is_attached:
            self.attach()
            self._is_attached = True
        elif self._is_attached and not is_on:
            self._is_attached = not self.detach()

    @contextmanager
    def paused(self) -> Iterator[None]:
        was_on = self.is_on
        self.turn(False)
        try:
            yield
        finally:
            self.turn(was_on)


class Follower(PausableMode):
    """Writes the ops to the journal, and shadows updates from when one of their lines is due.

    `on_failure` is told of any error of our own, which must not reach the script.
    """

    def __init__(self, on_failure: Callable[[Exception], None]) -> None:
        super().__init__()
        self.journal, self._on_failure = Journal(), on_failure
        # Not None while the code since the last model call is being examined.
        self.updates: UpdateShadows | None = None
        # Not None from a backward pass to the next model call.
        self.overflows: Overflows | None = None
        # None once there has been a backward pass.
        self.merges: Merges | None = Merges()
        # Whether an optimizer is stepping. Its ops are not written to the journal.
        self.is_in_optimizer = False
        # The last line that wrote to each storage since the last model call, by the storage's id.
        self.written: dict[int, Place] = {}
        # The kept f16 values that have overflowed since then, and where.
        self.stored_overflows: list[tuple[Tensor, Site]] = []
        # Whether one of the script's hooks is running inside a backward pass.
        self._is_in_hook = False
        self._lines = Spread()
        # For each narrow storage, the line that made it and how many model calls came before.
        self._origins: WeakKeyDictionary[Any, tuple[Place, int]] = WeakKeyDictionary()
        self._latest: deque[Value] = deque(maxlen=_LATEST)
        self._read: deque[Value] = deque(maxlen=_LATEST)

    def intercept(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # Autograd detaches each result that it saves, and no history goes on from there.
        if op is _DETACH and args[0].requires_grad:
            return op(*args)
        is_autograds = is_in_backward_pass() and not (self.is_in_optimizer or self._is_in_hook)
        if not self.is_on or is_examining() or is_autograds or is_transformed():
            return op(*args, **kwargs)
        finish = None
        try:
            finish = self._prepare(op, args, kwargs)
        except Exception as error:
            self._on_failure(error)
        returned = op(*args, **kwargs)
        try:
            if finish:
                finish(returned)
            if self.overflows and self.overflows.concerns(args, kwargs) and not is_making_a_graph():
                self.overflows.note(op, args, kwargs, returned, current_line())
        except Exception as error:
            self._on_failure(error)
        return returned

    @contextmanager
    def following_hook(self) -> Iterator[None]:
        """It is off during a backward pass, apart from this."""
        self._is_in_hook = True
        self.turn(True)
        try:
            yield
        finally:
            self.turn(False)
            self._is_in_hook = False

    def examine_updates(self) -> None:
        self.updates = self.updates or UpdateShadows(self._origin_if_older)

    def note_outputs(self, outputs: list[Tensor]) -> None:
        """A model's outputs are new, so a change to them is no update."""
        for tensor in outputs:
            if tensor.dtype in NARROW and is_plain(tensor):
                self._origins[tensor.untyped_storage()] = (None, None), self.journal.calls

    def take_values(self) -> list[Value]:
        """The latest results that were read or are unused."""
        values = [*self._read, *(each for each in self._latest if not each.result.entry.is_used)]
        self._latest.clear()
        self._read.clear()
        return values

    def drop_interval(self) -> None:
        self.take_values()
        self.written.clear()
        self.stored_overflows.clear()
        self.updates = self.overflows = None

    def line_that_changed(self, tensor: Tensor) -> Place:
        """The line that wrote to it since the last model call, or else the line that made it."""
        storage, writer = tensor.untyped_storage(), self.journal.writer_of(tensor)
        made_at = writer.place if writer else self._origins.get(storage, ((None, None), 0))[0]
        return self.written.get(id(storage)) or made_at

    def _origin_if_older(self, tensor: Tensor) -> Place | None:
        """The line that made a tensor, or None if that was after the last model call."""
        place, calls = self._origins.get(tensor.untyped_storage(), ((None, None), -1))
        return place if calls < self.journal.calls or self.is_in_optimizer else None

    def _prepare(self, op: Any, args: Any, kwargs: Any) -> Callable[[Any], None] | None:
        """Returns what to do with the op's result."""
        if self.is_in_optimizer:
            return self.updates.prepare(op, args, kwargs, (None, None)) if self.updates else None
        tensors, journal = tensors_in((args, kwargs)), self.journal
        written = list(filter(is_plain, written_tensors(op, args, kwargs)))
        is_narrow = kwargs.get("dtype") in NARROW
        needs_gradient = has_history = False
        # This runs for every op of the script, and plain loops are much the fastest.
        for tensor in tensors:
            is_narrow = is_narrow or tensor.dtype in NARROW
            needs_gradient = needs_gradient or tensor.requires_grad
            has_history = has_history or journal.result_of(tensor) is not None
        for arg in args:
            is_narrow = is_narrow or arg is torch.bfloat16 or arg is torch.float16
        has_gradient = needs_gradient and torch.is_grad_enabled()
        is_wanted = is_narrow or has_gradient or has_history
        if not (is_wanted or written or self.updates) or is_making_a_graph():
            return None
        place = current_line()
        for tensor in written:
            self.written[id(tensor.untyped_storage())] = place
        if not (is_wanted or self.updates):
            return None
        if is_narrow and not op.is_view and self._lines.is_due(place, journal.calls):
            self.examine_updates()
        shadow = self.updates.prepare(op, args, kwargs, place) if self.updates else None
        merge = self.updates and self.merges and self.merges.prepare(op, args, kwargs, place)
        check = self._check_of_stored(op, args, kwargs, place, written) if is_narrow else None
        entry = self._begin(op, args, kwargs, place, written, has_gradient) if is_wanted else None

        def finish(returned: Any) -> None:
            if shadow:
                shadow(returned)
            if merge:
                merge(returned)
            if check:
                check(returned)
            if entry:
                journal.end(entry, returned, written)
            for tensor in tensors_in(returned) if is_wanted and not written else ():
                self._note_result(tensor, op, place, tensors)

        return finish

    def _check_of_stored(
        self, op: Any, args: Any, kwargs: Any, place: Place, written: list[Tensor]
    ) -> Callable[[Any], None] | None:
        """For an op that changes a kept f16 value: in place, or as the line that made it."""
        inputs = [t for t in tensors_in(args) if t.dtype == torch.float16 and is_plain(t)]
        if written:
            stored = [t for t in written if t.dtype == torch.float16 and self._origin_if_older(t)]
        else:
            stored = [t for t in inputs if not op.is_view and self._origin_if_older(t) == place]
        if not stored:
            return None
        new = (tensor for tensor in inputs if not self._origin_if_older(tensor))
        terms = [Value(t.detach(), result) for t in new if (result := self.journal.result_of(t))]

        def on_not_finite(site: Site | None) -> None:
            if site:
                self.stored_overflows.append((stored[0], site))
            else:
                # A term may have brought the inf, and a replay will tell.
                self._read.extend(term for term in terms if term.result.entry.is_op)

        return checking_op(op, args, kwargs, place, on_not_finite)

    def _begin(
        self,
        op: Any,
        args: Any,
        kwargs: Any,
        place: Place,
        written: list[Tensor],
        has_gradient: bool,
    ) -> Entry | None:
        """None for an op that a replay does not repeat. Its results are then given."""
        kind, journal = traits(op), self.journal
        if kind.name in _READING:
            if (result := journal.result_of(args[0])) and result.entry.is_op:
                self._read.append(Value(args[0].detach(), result))
            return None
        for tensor in written if has_gradient else ():
            if not tensor.requires_grad and not journal.can_follow_write(tensor):
                journal.adopt(tensor, place)
        is_repeatable = not (
            "empty" in kind.name
            or "c10d" in op.namespace
            or (kind.is_random and (not has_gradient or kwargs.get("generator")))
        )
        if not is_repeatable or not all(map(journal.can_follow_write, written)):
            for tensor in written:
                journal.forget(tensor)
            return None
        entry = journal.begin(op, place, (args, kwargs), written)
        if kind.is_random:
            entry.random_states = RandomStates(tensors_in((args, kwargs))[0].device)
        return entry

    def _note_result(self, tensor: Tensor, op: Any, place: Place, inputs: list[Tensor]) -> None:
        if not is_plain(tensor):
            return
        # In inference mode a cast arrives as an op that may return a view.
        is_new = not op.is_view or (traits(op).name == "to" and tensor.dtype != inputs[0].dtype)
        result = self.journal.result_of(tensor)
        if is_new and tensor.dtype in NARROW:
            self._origins[tensor.untyped_storage()] = place, self.journal.calls
            if result:
                result.entry.rounds = True
        if result and 0 < tensor.numel() <= _LARGEST_KEPT:
            self._latest.append(Value(tensor.detach(), result))
