"""Watches each backward pass and each step for NaN and inf, and examines a spread of them."""

import math
import sys
from collections import defaultdict
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, ExitStack
from traceback import walk_stack
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from bf16cli.commands.trace import thresholds
from bf16cli.commands.trace.watching import not_finite, passes
from bf16cli.commands.trace.watching.accumulation import Accumulation
from bf16cli.commands.trace.watching.faults import Rank
from bf16cli.commands.trace.watching.follower import Follower
from bf16cli.commands.trace.watching.lost_changes import MasterWeights
from bf16cli.commands.trace.watching.measurements import Measurements
from bf16cli.commands.trace.watching.not_finite import Origin
from bf16cli.commands.trace.watching.overflows import Overflows
from bf16cli.commands.trace.watching.passes import BackwardPass, GradientJudge
from bf16cli.commands.trace.watching.spread import Spread
from bf16cli.commands.trace.watching.stale_casts import StaleCasts
from bf16cli.commands.trace.watching.steps import StepCounter
from bf16cli.commands.trace.watching.updates import Address, Label, LostEpsilon
from bf16cli.commands.trace.watching.weights import WeightNames, state_of, weights_of
from bf16cli.dispatch.source import Place, users_line
from bf16cli.dispatch.values import NARROW, first_not_finite, is_plain


def _scripts_line() -> Place:
    return users_line(walk_stack(sys._getframe()))


class Training:
    """`guarded(what)` turns an error of ours into a finding. `examining` does so for our runs."""

    def __init__(
        self,
        follower: Follower,
        steps: StepCounter,
        found: Measurements,
        guarded: Callable[[str], AbstractContextManager[None]],
        examining: Callable[[str], AbstractContextManager[None]],
    ) -> None:
        self._follower, self._steps, self._found = follower, steps, found
        self._guarded, self._examining = guarded, examining
        self._spread, self.names = Spread(), WeightNames()
        self._judges: defaultdict[Hashable, GradientJudge] = defaultdict(GradientJudge)
        self._accumulation: Accumulation | None = None
        self._lost_epsilon: LostEpsilon | None = None
        # The labels of the tensors as they were before the update that is under way.
        self._labels: dict[Address, Label] = {}
        # Until an optimizer steps, the weights that the script may update by itself.
        self._own_weights: list[Tensor] = []
        self._has_optimizer = False
        # An overflow of the gradients, its step and its call. It is a fault unless the script
        # discards them, and later has gradients that are finite.
        self._overflow: tuple[Origin, int, int] | None = None
        # The weights to which those gradients belong.
        self._overflowed: list[Tensor] = []
        self._stale_casts = StaleCasts()
        # For an optimizer, its f32 weights at an examined step, and that step's number.
        self._masters: WeakKeyDictionary[Any, tuple[MasterWeights, int]] = WeakKeyDictionary()
        # The line and the step at which a GradScaler first skipped.
        self._first_skip: tuple[Place, int] | None = None
        # Whether this step's gradients have had a NaN or inf.
        self.has_bad_gradients = False
        # Whether a weight has a NaN or inf. Nothing that comes after is worth examining.
        self.is_spoiled = False
        # Whether the script is known to compute in a narrow format.
        self.is_narrow = False

    def run_backward(self, losses: list[Tensor], seeds: Any, run: Callable[[], None]) -> None:
        place, backward, loss = _scripts_line(), None, 0.0
        with self._guarded("A backward pass"):
            if self._overflow and first_not_finite(w.grad for w in self._overflowed) is None:
                self._steps.add_own_skip()
            loss = self._steps.add_pass(losses)
        step = self._steps.current
        what = f"The backward pass of step {step:,}"
        self._follower.overflows, self._follower.merges = Overflows(), None
        with ExitStack() as hooks:
            with self._guarded(what):
                backward = BackwardPass(self._follower.journal.begin(None, place, (losses, seeds)))
                weights = self._trained_weights(backward)
                kind = place, *map(type, backward.models)
                if is_due := self._spread.is_due(kind, step):
                    self._accumulation = self._accumulation or Accumulation()
                    stale = self._stale_casts.fault(losses, backward.last_call_place)
                    self._found.add_fault(stale, step)
                self._stale_casts.note_pass()
                if self._accumulation:
                    hooks.enter_context(self._accumulation.measuring(weights, place))
            run()
        with self._guarded(what):
            # With seeds, the losses are any tensors, and may hold a mask's -inf.
            has_bad_loss = not math.isfinite(loss) and (math.isnan(loss) or not seeds)
            # An optimizer that steps inside the pass may have spoiled the weights.
            if backward is None or self.is_spoiled:
                return
            if has_bad_loss or first_not_finite(weight.grad for weight in weights) is not None:
                self._on_not_finite(backward, weights, has_bad_loss, place)
                if is_due:
                    self._spread.postpone(kind)
            else:
                self._overflow, self.has_bad_gradients = None, False
                if is_due:
                    with self._examining(what):
                        self._examine_pass(backward, weights, self._judges[kind], loss, step)
            if not self._has_optimizer:
                self._own_weights, self._labels = weights, self.names.labels(weights)
            self._follower.journal.end_pass()

    def _trained_weights(self, backward: BackwardPass) -> list[Tensor]:
        in_models = (w for model in backward.models for w in model.parameters() if w.requires_grad)
        for model in backward.models:
            self.names.add(model)
        return list({id(weight): weight for weight in (*in_models, *backward.leaves())}.values())

    def _examine_pass(
        self,
        backward: BackwardPass,
        weights: list[Tensor],
        judge: GradientJudge,
        loss: float,
        step: int,
    ) -> None:
        traced = backward.replayed(self.names.named(weights))
        if errors := passes.measure_pass(traced):
            self.is_narrow = True
            self._found.add_pass(errors, step)
            self._found.stalls.add(errors.updates, step, self._follower.journal.calls, None)
            if not self._found.has(Rank.GRADIENT):
                self._found.add_fault(judge.judge(traced, errors, loss), step)

    def _on_not_finite(
        self, backward: BackwardPass, weights: list[Tensor], has_bad_loss: bool, place: Place
    ) -> None:
        # The gradients of a step's later passes are added to those that have a NaN already.
        was_known, self.has_bad_gradients = self.has_bad_gradients, True
        if self._found.has_not_finite_fault or (was_known and not has_bad_loss):
            return
        step, call = self._steps.current, self._follower.journal.calls
        may_be_the_scale = self._steps.is_scaled and not has_bad_loss
        origin = None
        with self._examining(f"The backward pass of step {step:,}"):
            traced = backward.replayed(self.names.named(weights))
            origin = not_finite.origin_at_any_scale(traced) if not has_bad_loss else None
            if origin is None and not may_be_the_scale:
                origin = not_finite.find_origin(traced.changed(starts_from_zero=False))
                if origin and not has_bad_loss and origin.in_f32_too is False:
                    self._overflow, self._overflowed = (origin, step, call), weights
                    return
        if origin is None and not may_be_the_scale:
            what = "loss" if has_bad_loss else "gradients"
            origin = not_finite.unplaced(what, place, self._is_narrow(weights))
        if origin:
            self._found.add_not_finite(origin, step, call)

    def _is_narrow(self, weights: list[Tensor]) -> bool:
        return self.is_narrow or any(weight.dtype in NARROW for weight in weights)

    def confirm_overflow(self) -> None:
        if self._overflow:
            self._found.add_not_finite(*self._overflow)
        self._overflow = None

    def end_run(self) -> None:
        steps = self._steps
        if self._overflow and self._overflow[1] < steps.current and steps.is_open:
            steps.add_own_skip()
        self.confirm_overflow()
        if self._first_skip and steps.skipped_in_vain > thresholds.MOST_STEPS * steps.count:
            place, step = self._first_skip
            self._found.add_fault(not_finite.skipped_steps(steps.skipped, steps.count, place), step)

    def look_behind_own_update(self) -> None:
        """For a script without an optimizer, before its step is counted."""
        self._look_behind(self._own_weights, self._steps.current)

    def _look_behind(self, weights: list[Tensor], step: int) -> None:
        """Whether an overflow since the backward pass has gone into the weights."""
        if not (overflows := self._follower.overflows) or self.has_bad_gradients:
            return
        target, site = "gradients", overflows.behind(w.grad for w in weights if w.is_leaf)
        if not site and (site := overflows.behind(weights)):
            # Weights that have a NaN or inf tell more of its cause.
            target, site = "weights", site if first_not_finite(weights) is None else None
        if site and (origin := not_finite.before_update(site, target)):
            self._found.add_not_finite(origin, step, self._follower.journal.calls)

    def begin_update(self, optimizer: Any) -> None:
        """Call it when the gradients are ready, and the optimizer's own ops are about to run."""
        self._has_optimizer, self._own_weights = True, []
        self.confirm_overflow()
        if self._follower.updates:
            self._add_updates(self.names.labels(self.names.all_weights()), None)
        self._measure_masters(optimizer)
        if self._spread.is_due(id(optimizer), step := self._steps.number_for(optimizer)):
            weights = weights_of(optimizer)
            self._masters[optimizer] = MasterWeights(self.names.named(weights)), step
            state = (
                tensor for weight in weights for tensor in state_of(optimizer, weight).values()
            )
            if any(tensor.dtype in NARROW for tensor in (*weights, *state)):
                self._labels = self.names.labels(weights, optimizer)
                self._follower.examine_updates()

    def _measure_masters(self, optimizer: Any) -> None:
        if optimizer in self._masters:
            (masters, step), here = self._masters.pop(optimizer), _scripts_line()
            written = self._follower.written
            updates = masters.rounded(lambda w: written.get(id(w.untyped_storage()), here))
            kept = self._found.stalls.add(updates, step, self._follower.journal.calls, None)
            self._found.add_update_kept(kept, step)

    def end_step(self, optimizer: Any, is_skipped: bool) -> None:
        """The step has been counted."""
        if is_skipped:
            self._first_skip = self._first_skip or (_scripts_line(), self._steps.count)
        else:
            if optimizer in self._masters:
                self._masters[optimizer][0].end_step()
            self._look_behind(weights_of(optimizer), self._steps.count)
            self._finish_update(weights_of(optimizer), optimizer, _scripts_line())
        self._follower.updates = None
        self._close_step()

    def end_interval(self, is_last: bool) -> None:
        """The code between two model calls has ended. It may have updated weights or totals."""
        weights, written = self._own_weights, self._follower.written
        has_stepped = self._steps.is_open and any(
            id(w.untyped_storage()) in written or Address.of(w) not in self._labels
            for w in filter(is_plain, weights)
        )
        if has_stepped:
            if is_last and self._steps.count:
                # The script's variables are gone, and a compensation may have been among them.
                self._follower.updates = None
            self.confirm_overflow()
            self._steps.add_step(None)
            self._finish_update(weights, None, None)
            self._close_step()
        elif self._follower.updates:
            self._add_updates(self.names.labels(self.names.all_weights()), None)
        self._follower.drop_interval()

    def _close_step(self) -> None:
        if self._accumulation and not self._found.has(Rank.GRADIENT_SUM):
            self._found.add_fault(self._accumulation.fault(), self._steps.count)
        self._accumulation, self._overflow, self.has_bad_gradients = None, None, False

    def _add_updates(self, labels: dict[Address, Label], line: Place | None) -> None:
        shadows, self._follower.updates = self._follower.updates, None
        assert shadows is not None
        step, calls = self._steps.count, self._follower.journal.calls
        kept = self._found.stalls.add(shadows.updates(self._labels, labels), step, calls, line)
        self._found.add_update_kept(kept if step else None, step)
        self._lost_epsilon = shadows.lost_epsilon or self._lost_epsilon

    def _finish_update(self, weights: list[Tensor], optimizer: Any, line: Place | None) -> None:
        step, place = self._steps.count, line or self._follower.line_that_changed(weights[0])
        self._stale_casts.note_update(weights)
        self._found.stalls.has_converged = self._steps.has_converged
        if shadows := self._follower.updates:
            dithered = [w for w in weights if w.dtype in NARROW and shadows.is_dithered(w)]
            self._found.unmeasured.update(self.names.named(dithered))
            self._lost_epsilon = None
            self._add_updates(self.names.labels(weights, optimizer), line)
            if self._lost_epsilon:
                self._found.add_fault(not_finite.lost_epsilon(self._lost_epsilon, place), step)
        # Only f16 has a range that a moment can leave.
        in_f16 = (weight for weight in weights if weight.dtype == torch.float16)
        moments = [tensor for weight in in_f16 for tensor in state_of(optimizer, weight).values()]
        if (bad := first_not_finite([*weights, *moments])) is None:
            return
        self.is_spoiled = True
        if optimizer is None and not self.has_bad_gradients:
            self._found.place_not_finite_in_update(step)
        if not self.has_bad_gradients or self._found.not_finite is None:
            named, is_narrow = self.names.named(weights), self._is_narrow(weights)
            origin = not_finite.in_update(
                bad, named, optimizer, self._lost_epsilon, place, is_narrow
            )
            self._found.add_not_finite(origin, step, self._follower.journal.calls)
