"""The main flow for a whole run. The hooks tell it of each event, and it hands the work out."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from bf16cli.commands.trace.measurement.traced_call import TracedCall
from bf16cli.commands.trace.record import Calls, Steps, TraceRecord, without_a_call
from bf16cli.commands.trace.script.hooks import ModelCallHooks
from bf16cli.commands.trace.script.step_hooks import StepHooks
from bf16cli.commands.trace.watching import not_finite, outside, passes, stale_casts, stalls
from bf16cli.commands.trace.watching.between_calls import BetweenCalls
from bf16cli.commands.trace.watching.follower import Follower
from bf16cli.commands.trace.watching.guard import Guard, note_refusal
from bf16cli.commands.trace.watching.journal import outputs_of
from bf16cli.commands.trace.watching.measurements import Measurements
from bf16cli.commands.trace.watching.outcome import Outcome, WatchRequest
from bf16cli.commands.trace.watching.past_call import PastCall
from bf16cli.commands.trace.watching.quiet import progress_reporter, unnoticed
from bf16cli.commands.trace.watching.spread import CallSpread
from bf16cli.commands.trace.watching.stale_casts import StaleCasts
from bf16cli.commands.trace.watching.steps import StepCounter
from bf16cli.commands.trace.watching.stored_overflows import ModelState
from bf16cli.commands.trace.watching.survey import Survey, may_return_floats, not_finite_outputs
from bf16cli.commands.trace.watching.training import Training
from bf16cli.dispatch.originals import keeping_originals_of_casts
from bf16cli.dispatch.private import is_in_backward_pass, is_transformed
from bf16cli.dispatch.source import current_line, current_users_line, is_users_file
from bf16cli.dispatch.switches import shadowing_switches
from bf16cli.dispatch.values import NARROW
from bf16cli.errors import InputError
from bf16cli.report.ids import Id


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
        self._request, self._on_event = request, on_event
        allows = request.max_error.allows if request.max_error else lambda metric, value: True
        self._survey = Survey(request.dtype, request.metric, allows, progress_reporter)
        guard = self._guard = Guard(on_missed)
        self._follower = Follower(lambda error: guard.note_failure("Some of the code", error))
        self._steps, self._found, self._spread = StepCounter(), Measurements(), CallSpread()
        self._stale_casts, self._state = StaleCasts(), ModelState()
        shared = self._follower, self._steps, self._found, guard
        self._training = Training(*shared, self._stale_casts)
        self._between_calls = BetweenCalls(*shared, self._training)
        self._calls, self._seed, self._changes = 0, torch.initial_seed(), 0
        # The optimizer that is stepping.
        self._optimizer: Any = None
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

    def missed(self, message: str) -> None:
        self._guard.miss(message)

    def _tell(self, is_news: bool = False) -> None:
        changes, self._changes = self._changes, self._found.changes
        with self._guard.watching("The end of the run"):
            self._on_event(is_news or changes != self._changes)

    def _finish(self) -> None:
        self._follower.turn(False)
        self._end_interval(None)
        self._training.end_run()
        self._tell(is_news=True)

    # What was found

    def outcome(self) -> Outcome:
        steps, found = self._steps, self._found
        record = self._survey.record(self._calls)
        if record is None and (found.not_finite or found.faults(steps.count)):
            record = without_a_call(NARROW.get(found.dtype, "its own format"), self._calls)
        if record:
            record = self._with_the_rest(record)
        seen = record, self._calls, self._guard.refusals, self._guard.missed
        return Outcome(*seen, steps.losses, self._seed, steps.passes_in_own_step)

    def _with_the_rest(self, record: TraceRecord) -> TraceRecord:
        steps, found = self._steps, self._found
        examined = sum(number <= steps.count for number in found.examined_steps)
        is_narrow = self._training.backward.is_narrow or found.dtype is not None
        record = replace(
            found.joined_to(record, steps.count),
            steps=Steps(steps.count, examined, steps.skipped),
            calls=Calls(self._calls, record.calls.examined),
            is_whole_run=is_narrow and self._covers_the_rest,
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
    def _covers_the_rest(self) -> bool:
        """Only the calls can be put in another format, and `call` asks about one alone."""
        return self._request.call is None and not self._survey.changes_format

    @property
    def _follows_the_rest(self) -> bool:
        is_own = self._follower.is_own_thread and not self._is_in_call
        return is_own and self._covers_the_rest and not self._training.is_spoiled

    @property
    def _has_not_finite_fault(self) -> bool:
        return self._survey.has_not_finite_fault or self._found.has_not_finite_fault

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
            self._guard.device = call.device.type
            self._end_interval(call.arguments)
            self._calls += 1
            is_followed = self._follows_the_rest and not is_transformed()
            is_stale = is_followed and self._has_stale_casts(call)
            is_due = self._is_due(call) and not is_stale
            if is_due:
                self._examine(call, args, kwargs)
            if is_followed and self._covers_the_rest:
                self._examine_stored(call, is_due)
            with self._guard.watching("A model call"):
                if follower.is_own_thread and not is_transformed():
                    entry = journal.begin_call(call, current_line())
                if is_followed and not self._has_not_finite_fault:
                    self._state.before_call(call)
            with self._in_call():
                output = run()
            with self._guard.watching("A model call"):
                self._check_output(call, output, may_examine=not (is_due or is_stale))
                if is_due and not is_transformed():
                    self._check_departure(call, output)
                if is_followed and not self._has_not_finite_fault:
                    self._check_state(call)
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

    def _end_interval(self, arguments: Any) -> None:
        """`arguments` are those of the next model call, or None at the end of the run."""
        if not self._follower.is_own_thread:
            return
        self._stale_casts.note_changes(self._follower.written)
        if self._follows_the_rest and not is_transformed():
            self._between_calls.end(self._calls, arguments, self._survey.has_not_finite_fault)
        self._follower.drop_interval()

    def _has_stale_casts(self, call: PastCall) -> bool:
        casts = []
        with self._guard.watching("Autocast's cache"):
            if casts := self._stale_casts.of_call(call):
                fault = stale_casts.fault_of(casts, current_users_line())
                self._found.add_fault(fault, self._step_of_call)
        return bool(casts)

    @property
    def _step_of_call(self) -> int:
        """An evaluation belongs to the step before it."""
        is_evaluation = self._steps.count and not (torch.is_grad_enabled() or self._steps.is_open)
        return self._steps.count if is_evaluation else self._steps.current

    def _examine(self, call: PastCall, args: Any, kwargs: Any) -> None:
        rounded = {}
        if self._follower.is_own_thread and not is_transformed():
            with self._guard.examining("The code before a model call"):
                rounded = outside.rounded_inputs(self._follower.journal, (args, kwargs))
        try:
            with unnoticed():
                self._survey.step = self._steps.current
                record = self._survey.examine(
                    call.number, call.model, args, kwargs, call.method, rounded
                )
            self._spread.note_examined(call.model, record.ops if record else 0)
            self._state.note_written(call.model, self._survey.written)
            self._training.backward.is_narrow |= record is not None and record.mode != "cast"
        except Exception as error:
            note_refusal(self._guard.refusals, error, call.number)
        self._tell(is_news=True)

    def _examine_stored(self, call: PastCall, is_due: bool) -> None:
        """Changes to a model's weights and buffers that no backward pass or step covers."""
        model, steps, merges = call.model, self._steps, self._follower.merges
        with self._guard.watching("A change to the weights"):
            if merges:
                self._found.add_fault(stalls.lost_merge(merges.take(model)), steps.current)
        may_have_pass = torch.is_grad_enabled() and (steps.passes or call.number == 1)
        if is_due and not may_have_pass and any(map(_may_update_buffers, model.modules())):
            with suppress(Exception), unnoticed():  # Examining the call has said what is wrong.
                traced = TracedCall(model, call.arguments[0], call.arguments[1], call.method)
                with shadowing_switches(call.device.type):
                    updates = passes.buffer_updates(traced)
                line = current_users_line()
                updates = [
                    u if is_users_file(u.place[0]) else u._replace(place=line) for u in updates
                ]
                self._found.stalls.add(updates, steps.current, call.number, None)

    def _check_output(self, call: PastCall, output: Any, may_examine: bool) -> None:
        is_wanted = self._request.call in (None, call.number) and not self._training.is_spoiled
        if not is_wanted or not (tensors := not_finite_outputs(output)):
            return
        if may_examine and not self._has_not_finite_fault:
            with call.drawing_as_then():
                self._examine(call, *call.arguments)
        self._survey.step = self._steps.current
        self._survey.note_not_finite_output(call.number, call.model, tensors)
        self._steps.end_in_nan()
        self._tell(is_news=True)

    def _check_departure(self, call: PastCall, output: Any) -> None:
        try:
            self._survey.compare_with_script(output)
        except InputError as error:
            note_refusal(self._guard.refusals, error, call.number)

    def _check_state(self, call: PastCall) -> None:
        if site := self._state.overflow_in(call):
            if not is_users_file(site.file):
                site.file, site.line = current_users_line()
            origin = not_finite.in_stored_value(site)
            self._found.add_not_finite(origin, self._step_of_call, call.number)

    # Backward passes and steps

    def on_scale(self, loss: Any) -> None:
        with self._follower.paused(), self._guard.watching("A scaled loss"):
            self._steps.note_scaled(loss)

    def on_grad(self, args: Any, kwargs: Any, run: Callable[[], Any]) -> Any:
        if not self._follows_the_rest:
            return run()
        journal, entry = self._follower.journal, None
        with self._follower.paused():
            with self._guard.watching("A call of autograd.grad"):
                entry = journal.begin(torch.autograd.grad, current_line(), (args, kwargs))
                for model in passes.BackwardPass(entry).models:
                    self._training.backward.names.add(model)
                self._follower.merges = None
            gradients = run()
            if entry:
                with self._guard.watching("A call of autograd.grad"):
                    journal.end_call(entry, gradients)
        return gradients

    def on_backward(self, losses: list[Tensor], seeds: Any, run: Callable[[], Any]) -> Any:
        with self._follower.paused():
            if not self._follows_the_rest:
                with self._guard.watching("A backward pass"):
                    self._steps.add_unfollowed_pass(losses, self._steps.passes_in_own_step)
                if not self._follower.is_own_thread:
                    self.missed("A backward pass ran in another thread, and was not examined.")
                return run()
            returned = self._training.backward.run(losses, seeds, run, self._training.before_pass)
        # After a closure's backward pass come the optimizer's own ops.
        self._enter_optimizer()
        self._tell()
        return returned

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
                with self._guard.watching(f"The update of step {self._steps.count:,}"):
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
            with self._guard.watching("An update"):
                self._training.begin_update(self._optimizer)
        follower.is_in_optimizer = True
        follower.turn(follower.updates is not None)

    def _leave_optimizer(self) -> None:
        follower = self._follower
        if follower.is_in_optimizer and follower.is_own_thread:
            follower.is_in_optimizer = False
            follower.turn(not is_in_backward_pass())
