"""Watches each backward pass and each step for NaN and inf, and examines a spread of them."""

import math
import sys
from collections import defaultdict
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, ExitStack
from traceback import walk_stack
from typing import Any

import torch
from torch import Tensor

from bf16cli.commands.trace.watching import not_finite, passes
from bf16cli.commands.trace.watching.accumulation import Accumulation
from bf16cli.commands.trace.watching.faults import Rank
from bf16cli.commands.trace.watching.follower import Follower
from bf16cli.commands.trace.watching.measurements import Measurements
from bf16cli.commands.trace.watching.not_finite import Origin
from bf16cli.commands.trace.watching.passes import BackwardPass, GradientJudge
from bf16cli.commands.trace.watching.spread import Spread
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
        # An overflow of the gradients, and its call. It is a fault unless the script discards them.
        self._overflow: tuple[Origin, int] | None = None
        # Whether this step's gradients have had a NaN or inf.
        self.has_bad_gradients = False
        # Whether a weight has a NaN or inf. Nothing that comes after is worth examining.
        self.is_spoiled = False
        # Whether the script is known to compute in a narrow format.
        self.is_narrow = False

    def run_backward(self, losses: list[Tensor], seeds: Any, run: Callable[[], None]) -> None:
        step, place = self._steps.current, _scripts_line()
        what, backward = f"The backward pass of step {step:,}", None
        with ExitStack() as hooks:
            with self._guarded(what):
                backward = BackwardPass(self._follower.journal.begin(None, place, (losses, seeds)))
                weights = self._trained_weights(backward)
                kind = place, *map(type, backward.models)
                if is_due := self._spread.is_due(kind, step):
                    self._accumulation = self._accumulation or Accumulation()
                if self._accumulation:
                    hooks.enter_context(self._accumulation.measuring(weights, place))
            run()
        with self._guarded(what):
            loss = self._steps.add_pass(losses)
            # With seeds, the losses are any tensors, and may hold a mask's -inf.
            has_bad_loss = not math.isfinite(loss) and (math.isnan(loss) or not seeds)
            if backward is None:
                return
            if has_bad_loss or first_not_finite(weight.grad for weight in weights) is not None:
                self._on_not_finite(backward, weights, has_bad_loss, place)
                if is_due:
                    self._spread.postpone(kind)
            else:
                self._note_good_gradients()
                if is_due:
                    with self._examining(what):
                        self._examine_pass(backward, weights, self._judges[kind], loss)
            if not self._has_optimizer:
                self._own_weights, self._labels = weights, self.names.labels(weights)
            self._follower.journal.end_pass()

    def _trained_weights(self, backward: BackwardPass) -> list[Tensor]:
        in_models = (w for model in backward.models for w in model.parameters() if w.requires_grad)
        for model in backward.models:
            self.names.add(model)
        return list({id(weight): weight for weight in (*in_models, *backward.leaves())}.values())

    def _examine_pass(
        self, backward: BackwardPass, weights: list[Tensor], judge: GradientJudge, loss: float
    ) -> None:
        step, traced = self._steps.current, backward.replayed(self.names.named(weights))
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
                    self._overflow = origin, call
                    return
        if origin is None and not may_be_the_scale:
            what = "loss" if has_bad_loss else "gradients"
            origin = not_finite.unplaced(what, place, self._is_narrow(weights))
        if origin:
            self._found.add_not_finite(origin, step, call)

    def _is_narrow(self, weights: list[Tensor]) -> bool:
        return self.is_narrow or any(weight.dtype in NARROW for weight in weights)

    def _note_good_gradients(self) -> None:
        """After an overflow, that means that the script has skipped the step by itself."""
        if self._overflow:
            self._steps.skip_before_last_pass()
        self._overflow, self.has_bad_gradients = None, False

    def confirm_overflow(self) -> None:
        if self._overflow:
            origin, call = self._overflow
            self._found.add_not_finite(origin, self._steps.current, call)
        self._overflow = None

    def begin_update(self, optimizer: Any) -> None:
        """Call it when the gradients are ready, and the optimizer's own ops are about to run."""
        self._has_optimizer, self._own_weights = True, []
        self.confirm_overflow()
        if self._follower.updates:
            self._add_updates(self.names.labels(self.names.all_weights()), None)
        if self._spread.is_due(id(optimizer), self._steps.number_for(optimizer)):
            weights = weights_of(optimizer)
            state = (
                tensor for weight in weights for tensor in state_of(optimizer, weight).values()
            )
            if any(tensor.dtype in NARROW for tensor in (*weights, *state)):
                self._labels = self.names.labels(weights, optimizer)
                self._follower.examine_updates()

    def end_step(self, optimizer: Any, is_skipped: bool) -> None:
        """The step has been counted."""
        if not is_skipped:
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
        if self._follower.updates:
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
