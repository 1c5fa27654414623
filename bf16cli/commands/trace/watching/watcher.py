"""The main flow for a whole run. The hooks tell it of each event, and it hands the work out."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from traceback import walk_stack
from typing import Any

import torch
from torch import Tensor

from bf16cli.commands.trace.measurement.traced_call import TracedCall
from bf16cli.commands.trace.record import Calls, Phase, Steps, TraceRecord, without_a_call
from bf16cli.commands.trace.script.hooks import ModelCallHooks
from bf16cli.commands.trace.script.step_hooks import StepHooks
from bf16cli.commands.trace.watching import outside, passes, stalls
from bf16cli.commands.trace.watching.faults import Rank
from bf16cli.commands.trace.watching.follower import Follower
from bf16cli.commands.trace.watching.journal import outputs_of
from bf16cli.commands.trace.watching.measurements import Measurements
from bf16cli.commands.trace.watching.outcome import Outcome, WatchRequest
from bf16cli.commands.trace.watching.past_call import PastCall
from bf16cli.commands.trace.watching.quiet import progress_reporter, unnoticed
from bf16cli.commands.trace.watching.spread import CallSpread, is_in_spread
from bf16cli.commands.trace.watching.steps import StepCounter
from bf16cli.commands.trace.watching.survey import Survey, may_return_floats, not_finite_outputs
from bf16cli.commands.trace.watching.training import Training
from bf16cli.dispatch.originals import keeping_originals_of_casts
from bf16cli.dispatch.private import is_in_backward_pass, is_transformed
from bf16cli.dispatch.source import Place, is_users_file, source_line, users_line
from bf16cli.dispatch.switches import shadowing_switches
from bf16cli.dispatch.values import NARROW
from bf16cli.errors import InputError
from bf16cli.report.ids import Id

# How many reasons for not examining something fit on the screen.
_MAX_REASONS = 3
_OTHER_REASONS = ("They have other reasons.",)


def _reason(error: Exception) -> tuple[str, ...]:
    if isinstance(error, InputError):
        return tuple(error.args)
    # If the fault is the script's, its own run is about to show it.
    if os.environ.get("BF16_DEBUG"):
        sys.excepthook(type(error), error, error.__traceback__)
    return "It could not be traced.", f"{type(error).__name__}: {error}".partition("\n")[0]


def note_refusal(refusals: dict[tuple[str, ...], list[int]], error: Exception, call: int) -> None:
    """Lists a call that could not be examined under its reason."""
    lines = _reason(error)
    if lines not in refusals and len(refusals) >= _MAX_REASONS:
        lines = _OTHER_REASONS
    refusals.setdefault(lines, []).append(call)


def _may_update_buffers(module: torch.nn.Module) -> bool:
    return module.training and any(each.dtype in NARROW for each in module.buffers(recurse=False))


class Watcher:
    """`on_event` is called after each event, with whether it has changed what was found."""

    def __init__(
        self,
        request: WatchRequest,
        on_event: Callable[[bool], None] = lambda is_news: None,
        on_missed: Callable[[str], None] = lambda message: None,
    ) -> None:
        self._request, self._on_event, self._on_missed = request, on_event, on_missed
        allows = request.max_error.allows if request.max_error else lambda metric, value: True
        self._survey = Survey(request.dtype, request.metric, allows, progress_reporter)
        self._follower = Follower(lambda error: self._note_failure("Some of the code", error))
        self._steps, self._found, self._spread = StepCounter(), Measurements(), CallSpread()
        self._training = Training(
            self._follower, self._steps, self._found, self._guarded, self._examining
        )
        self._calls, self._seed, self._changes = 0, torch.initial_seed(), 0
        self._refusals: dict[tuple[str, ...], list[int]] = {}
        self._missed: list[str] = []
        self._failures: set[tuple[str, ...]] = set()
        # The lines whose NaN was harmless. It is replayed again only at a spread of the calls.
        self._stray_lines: set[Place] = set()
        # The optimizer that is stepping, and the device of the last model call.
        self._optimizer: Any = None
        self._device = "cpu"
        self._is_in_call = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as undo:
            undo.enter_context(keeping_originals_of_casts())
            undo.enter_context(ModelCallHooks(self).installed())
            undo.enter_context(StepHooks(self).installed())
            undo.callback(self._finish)
            self._follower.turn(True)
            yield

    def outcome(self) -> Outcome:
        steps, found = self._steps, self._found
        record = self._survey.record(self._calls)
        if record is None and (found.not_finite or found.faults(steps.count)):
            record = without_a_call(NARROW.get(found.dtype, "its own format"), self._calls)
        if record:
            record = self._with_the_rest(record)
        seen = record, self._calls, self._refusals, self._missed
        return Outcome(*seen, steps.losses, self._seed, steps.passes_in_own_step)

    def _with_the_rest(self, record: TraceRecord) -> TraceRecord:
        steps, found = self._steps, self._found
        counts = Steps(
            steps.count, sum(n <= steps.count for n in found.examined_steps), steps.skipped
        )
        record = replace(
            found.joined_to(record, steps.count),
            steps=counts,
            calls=Calls(self._calls, record.calls.examined),
            is_whole_run=self._is_narrow and self._covers_the_rest,
            is_spoiled=self._training.is_spoiled,
        )
        if steps.count:
            # Weights that are trained have no f32 values that they could have been cast from.
            findings = [each for each in record.findings if each.id != Id.CAST_NOT_COUNTED]
            record = replace(record, findings=findings)
        if not (steps.count or steps.passes):
            record = replace(
                record,
                not_finite=record.not_finite and replace(record.not_finite, step=None),
                culprit=record.culprit and replace(record.culprit, step=None),
            )
        return record

    # What is followed

    @property
    def _is_narrow(self) -> bool:
        return self._training.is_narrow or self._found.dtype is not None

    @property
    def _covers_the_rest(self) -> bool:
        """Only the calls can be put in another format, and `call` asks about one alone."""
        return self._request.call is None and not self._survey.changes_format

    @property
    def _follows_the_rest(self) -> bool:
        is_own = self._follower.is_own_thread and not self._is_in_call
        return is_own and self._covers_the_rest and not self._training.is_spoiled

    def _is_due(self, call: PastCall) -> bool:
        if self._request.call:
            return call.number == self._request.call
        # A limit is a claim about every call.
        is_due = True
        with suppress(Exception):  # Examining it will say what is wrong.
            is_due = self._request.max_error is not None or self._spread.is_due(call)
        return is_due and not self._training.is_spoiled

    # Model calls

    def is_call(self, model: Any, args: Any, kwargs: Any, method: Any) -> bool:
        """This runs for unwanted calls too, so that `call=` does not change the calls' numbers."""
        with suppress(Exception), self._follower.paused(), unnoticed():
            return may_return_floats(model, args, kwargs, method)
        # Examining it will say what is wrong.
        return True

    def on_call(
        self, model: Any, args: Any, kwargs: Any, method: Any, run: Callable[[], Any]
    ) -> Any:
        follower, journal, entry = self._follower, self._follower.journal, None
        self._leave_optimizer()
        with follower.paused():
            call = PastCall.now(self._calls + 1, model, args, kwargs, method)
            self._device = call.device.type
            self._end_interval(call.arguments)
            self._calls += 1
            if is_due := self._is_due(call):
                self._examine(call, args, kwargs)
            if self._follows_the_rest and not is_transformed():
                self._examine_stored(call, is_due)
            if follower.is_own_thread and not is_transformed():
                with self._guarded("A model call"):
                    entry = journal.begin_call(call, source_line(walk_stack(sys._getframe())))
            with self._in_call():
                output = run()
            with self._guarded("A model call"):
                self._check_output(call, output, is_due)
                if entry:
                    journal.end_call(entry, output)
                    follower.note_outputs(outputs_of(entry, output))
        self._tell()
        return output

    @contextmanager
    def _in_call(self) -> Iterator[None]:
        """A backward pass or a step that a model makes itself is part of its call."""
        self._is_in_call = True
        try:
            yield
        finally:
            self._is_in_call = False

    def _examine(self, call: PastCall, args: Any, kwargs: Any) -> None:
        rounded = {}
        if self._follower.is_own_thread and not is_transformed():
            with self._examining("The code before a model call"):
                rounded = outside.rounded_inputs(self._follower.journal, (args, kwargs))
        try:
            with unnoticed():
                self._survey.step = self._steps.current
                record = self._survey.examine(
                    call.number, call.model, args, kwargs, call.method, rounded
                )
            self._spread.note_examined(call.model, record.ops if record else 0)
            self._training.is_narrow |= record is not None and record.mode != "cast"
        except Exception as error:
            note_refusal(self._refusals, error, call.number)
        self._tell(is_news=True)

    def _examine_stored(self, call: PastCall, is_due: bool) -> None:
        """Changes to a model's weights and buffers that no backward pass or step covers."""
        model, steps, merges = call.model, self._steps, self._follower.merges
        with self._guarded("A change to the weights"):
            if merges:
                self._found.add_fault(stalls.lost_merge(merges.take(model)), steps.current)
        may_have_pass = torch.is_grad_enabled() and (steps.passes or call.number == 1)
        if is_due and not may_have_pass and any(map(_may_update_buffers, model.modules())):
            with suppress(Exception), unnoticed():  # Examining the call has said what is wrong.
                traced = TracedCall(model, call.arguments[0], call.arguments[1], call.method)
                with shadowing_switches(self._device):
                    updates = passes.buffer_updates(traced)
                line = users_line(walk_stack(sys._getframe()))
                updates = [
                    u if is_users_file(u.place[0]) else u._replace(place=line) for u in updates
                ]
                self._found.stalls.add(updates, steps.current, call.number, None)

    def _check_output(self, call: PastCall, output: Any, was_examined: bool) -> None:
        is_wanted = self._request.call in (None, call.number) and not self._training.is_spoiled
        if not is_wanted or not (tensors := not_finite_outputs(output)):
            return
        is_known = self._survey.has_not_finite_fault or self._found.has_not_finite_fault
        if not (was_examined or is_known):
            with call.drawing_as_then():
                self._examine(call, *call.arguments)
        self._survey.step = self._steps.current
        self._survey.note_not_finite_output(call.number, call.model, tensors)
        self._steps.end_in_nan()
        self._tell(is_news=True)

    def _end_interval(self, arguments: Any = ()) -> None:
        """Judges the code since the last model call. `arguments` are those of the next, if any."""
        if not self._follows_the_rest or is_transformed():
            if self._follower.is_own_thread:
                self._follower.drop_interval()
            return
        journal, found, step = self._follower.journal, self._found, self._steps.current
        is_examined, values = self._follower.updates is not None, self._follower.take_values()
        with self._guarded("The code between model calls"):
            self._training.look_behind_own_update()
            # A NaN that is passed to a model counts for that call.
            self._look_for_not_finite(outside.values_among(journal, arguments), self._calls + 1)
            self._look_for_not_finite(values, self._calls)
            if is_examined and values and not (found.has(Rank.OUTSIDE_CODE) or found.not_finite):
                with self._examining("The code between model calls"):
                    found.add_fault(outside.judge_values(journal, values), step)
            self._training.end_interval(is_last=not arguments)

    def _look_for_not_finite(self, values: list[outside.Value], call: int) -> None:
        for value in values:
            is_known = self._found.has_not_finite_fault or self._survey.has_not_finite_fault
            is_stray = call == self._calls and value[1].entry.place in self._stray_lines
            is_known |= is_stray and not is_in_spread(call)
            if not is_known and outside.is_not_finite(value[0]):
                with self._examining("The code between model calls"):
                    self._judge_not_finite(value, call)

    def _judge_not_finite(self, value: outside.Value, call: int) -> None:
        steps, since_pass = self._steps, self._follower.overflows
        origin = outside.origin_of(self._follower.journal, value, self._training.has_bad_gradients)
        if origin is None:
            return
        is_left_over, culprit = call == self._calls, origin.fault.culprit
        # A loss that the script has not gone backward from may be why it has not.
        may_be_loss = value[1].entry.is_in_graph and not since_pass
        if origin.in_f32_too and is_left_over and steps.passes and not may_be_loss:
            self._found.stray_nan = self._found.stray_nan or outside.stray_nan(origin)
            self._stray_lines.add(value[1].entry.place)
            return
        if since_pass and (culprit.file, culprit.line) in since_pass.lines and is_left_over:
            fault = replace(origin.fault, culprit=replace(culprit, phase=Phase.UPDATE))
            origin = origin._replace(fault=fault)
        has_ended = is_left_over and since_pass and not steps.is_open
        self._found.add_not_finite(origin, steps.count if has_ended else steps.current, call)
        if not has_ended:
            steps.end_in_nan()

    # Backward passes and steps

    def on_scale(self, loss: Any) -> None:
        with self._follower.paused(), self._guarded("A scaled loss"):
            self._steps.note_scaled(loss)

    def on_grad(self, args: Any, kwargs: Any, run: Callable[[], Any]) -> Any:
        if not self._follows_the_rest:
            return run()
        journal, entry = self._follower.journal, None
        with self._follower.paused():
            with self._guarded("A call of autograd.grad"):
                place = source_line(walk_stack(sys._getframe()))
                entry = journal.begin(torch.autograd.grad, place, (args, kwargs))
                for model in passes.BackwardPass(entry).models:
                    self._training.names.add(model)
                self._follower.merges = None
            gradients = run()
            if entry:
                with self._guarded("A call of autograd.grad"):
                    journal.end_call(entry, gradients)
        return gradients

    def on_backward(self, losses: list[Tensor], seeds: Any, run: Callable[[], None]) -> None:
        with self._follower.paused():
            if not self._follows_the_rest:
                with self._guarded("A backward pass"):
                    self._steps.add_unfollowed_pass(losses, self._steps.passes_in_own_step)
                run()
                if not self._follower.is_own_thread:
                    self.missed("A backward pass ran in another thread, and was not examined.")
                return
            self._training.run_backward(losses, seeds, run)
        # After a closure's backward pass come the optimizer's own ops.
        self._enter_optimizer()
        self._tell()

    def before_step(self, optimizer: Any, has_closure: bool) -> None:
        if self._follower.is_own_thread and not self._is_in_call:
            self._optimizer = optimizer
            if not has_closure:
                self._enter_optimizer()

    def after_step(self, optimizer: Any, is_skipped: bool) -> None:
        with self._follower.paused():
            self._steps.add_step(optimizer, is_skipped)
            if not self._follower.is_own_thread:
                self.missed("An optimizer stepped in another thread, and was not examined.")
            if self._follows_the_rest:
                with self._guarded(f"The update of step {self._steps.count:,}"):
                    self._training.end_step(optimizer, is_skipped)
        self._leave_optimizer()
        self._optimizer = None
        self._tell()

    def _enter_optimizer(self) -> None:
        follower = self._follower
        if self._optimizer is None or follower.is_in_optimizer:
            return
        follower.turn(False)
        if self._follows_the_rest:
            with self._guarded("An update"):
                self._training.begin_update(self._optimizer)
        follower.is_in_optimizer = True
        follower.turn(follower.updates is not None)

    def _leave_optimizer(self) -> None:
        follower = self._follower
        if follower.is_in_optimizer and follower.is_own_thread:
            follower.is_in_optimizer = False
            follower.turn(not is_in_backward_pass())

    def _finish(self) -> None:
        self._follower.turn(False)
        self._end_interval()
        self._training.end_run()
        self._tell(is_news=True)

    # What could not be done

    def missed(self, message: str) -> None:
        if message not in self._missed:
            self._missed.append(message)
            self._on_missed(message)

    def _note_failure(self, what: str, error: Exception) -> None:
        lines = _reason(error)
        is_new = lines not in self._failures and lines not in self._refusals
        if is_new and len(self._failures) < _MAX_REASONS:
            self._failures.add(lines)
            self.missed(f"{what} was not examined. {' '.join(lines)}")

    @contextmanager
    def _guarded(self, what: str) -> Iterator[None]:
        """No error of our own may reach the script."""
        try:
            yield
        except Exception as error:
            self._note_failure(what, error)

    @contextmanager
    def _examining(self, what: str) -> Iterator[None]:
        with self._guarded(what), unnoticed(), shadowing_switches(self._device):
            yield

    def _tell(self, is_news: bool = False) -> None:
        changes, self._changes = self._changes, self._found.changes
        with self._guarded("The end of the run"):
            self._on_event(is_news or changes != self._changes)
