"""Judges what a script computes between two model calls, once the second is about to begin."""

from dataclasses import replace
from typing import Any

from bf16cli.commands.trace.record import Phase
from bf16cli.commands.trace.watching import not_finite, outside
from bf16cli.commands.trace.watching.faults import Rank
from bf16cli.commands.trace.watching.follower import Follower
from bf16cli.commands.trace.watching.guard import Guard
from bf16cli.commands.trace.watching.journal import Value
from bf16cli.commands.trace.watching.measurements import Measurements
from bf16cli.commands.trace.watching.not_finite import Origin
from bf16cli.commands.trace.watching.spread import is_in_spread
from bf16cli.commands.trace.watching.steps import StepCounter
from bf16cli.commands.trace.watching.training import Training
from bf16cli.dispatch.source import Place

_WHAT = "The code between model calls"


class BetweenCalls:
    def __init__(
        self,
        follower: Follower,
        steps: StepCounter,
        found: Measurements,
        guard: Guard,
        training: Training,
    ) -> None:
        self._follower, self._steps, self._found = follower, steps, found
        self._guard, self._training = guard, training
        # The lines whose NaN was harmless. It is replayed again only at a spread of the calls.
        self._stray_lines: set[Place] = set()
        self._is_last = False

    def end(self, calls: int, arguments: Any, has_not_finite_fault: bool) -> None:
        """`calls` have been made, and `arguments` are those of the next, or None at the end.

        `has_not_finite_fault` is true if one of those calls has.
        """
        follower, found, step = self._follower, self._found, self._steps.current
        is_examined, values = follower.updates is not None, follower.take_values()
        self._is_last = arguments is None
        with self._guard.watching(_WHAT):
            self._training.look_behind_own_update()
            if not has_not_finite_fault:
                self._judge_stored_overflow(calls)
                # A NaN that is passed to a model counts for that call.
                passed = outside.values_among(follower.journal, arguments)
                self._look_for_not_finite(passed, calls + 1, is_passed=True)
                self._look_for_not_finite(values, calls, is_passed=False)
            if is_examined and values and not (found.has(Rank.OUTSIDE_CODE) or found.not_finite):
                with self._guard.examining(_WHAT):
                    found.add_fault(outside.judge_values(follower.journal, values), step)
            self._training.end_interval(self._is_last)

    def _judge_stored_overflow(self, call: int) -> None:
        """A weight or a gradient is kept too, but `Training` judges those."""
        for tensor, site in self._follower.stored_overflows:
            if not self._training.is_trained(tensor):
                step = self._steps.count if self._is_last else self._steps.current
                self._found.add_not_finite(not_finite.in_stored_value(site), step, call)

    def _look_for_not_finite(self, values: list[Value], call: int, is_passed: bool) -> None:
        for value in values:
            is_stray = not is_passed and value.result.entry.place in self._stray_lines
            if self._found.has_not_finite_fault or (is_stray and not is_in_spread(call)):
                continue
            if not outside.is_not_finite(value.tensor):
                continue
            skips = self._training.backward.skips
            if skips.is_waiting and not is_passed and self._is_before_update(value):
                skips.note_another()
                continue
            with self._guard.examining(_WHAT):
                has_bad_gradients = self._training.backward.has_bad_gradients
                origin = outside.origin_of(self._follower.journal, value, has_bad_gradients)
                if origin and is_passed:
                    self._note_in_forward_pass(origin, call)
                elif origin:
                    self._judge_unpassed(origin, value, call)

    def _is_before_update(self, value: Value) -> bool:
        """Whether it was computed after a backward pass, and no optimizer has stepped since."""
        since_pass = self._follower.overflows
        is_after_pass = since_pass is not None and value.result.entry.place in since_pass.lines
        return is_after_pass and self._steps.is_open and not value.result.entry.is_in_graph

    def _note_in_forward_pass(self, origin: Origin, call: int) -> None:
        self._found.add_not_finite(origin, self._steps.current, call)
        self._steps.end_in_nan()

    def _judge_unpassed(self, origin: Origin, value: Value, call: int) -> None:
        """For a NaN or inf that goes to no model."""
        steps, since_pass, entry = self._steps, self._follower.overflows, value.result.entry
        # A loss that the script has not gone backward from may be why it has not.
        may_be_loss = entry.is_in_graph and not since_pass
        if origin.in_f32_too and steps.passes and not may_be_loss:
            self._found.stray_nan = self._found.stray_nan or outside.stray_nan(origin)
            self._stray_lines.add(entry.place)
            return
        culprit = origin.fault.culprit
        if since_pass and (culprit.file, culprit.line) in since_pass.lines:
            fault = replace(origin.fault, culprit=replace(culprit, phase=Phase.UPDATE))
            origin = origin._replace(fault=fault)
        is_after_training = self._is_last and steps.count and not may_be_loss
        if self._is_before_update(value):
            self._training.backward.skips.note_overflow(origin, call)
        elif (since_pass or is_after_training) and not steps.is_open:
            self._found.add_not_finite(origin, steps.count, call)
        else:
            self._note_in_forward_pass(origin, call)
