"""Watches each backward pass for NaN and inf, and has a spread of them examined."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from bf16cli.commands.trace.watching import not_finite, passes, stale_casts
from bf16cli.commands.trace.watching.accumulation import Accumulation
from bf16cli.commands.trace.watching.faults import Rank
from bf16cli.commands.trace.watching.follower import Follower
from bf16cli.commands.trace.watching.guard import Guard
from bf16cli.commands.trace.watching.measurements import Measurements
from bf16cli.commands.trace.watching.overflows import Overflows
from bf16cli.commands.trace.watching.own_skips import OwnSkips
from bf16cli.commands.trace.watching.passes import BackwardPass, GradientJudge
from bf16cli.commands.trace.watching.spread import Spread
from bf16cli.commands.trace.watching.stale_casts import StaleCasts
from bf16cli.commands.trace.watching.steps import StepCounter
from bf16cli.commands.trace.watching.weights import WeightNames
from bf16cli.dispatch.private import wrapped_gradient_hooks
from bf16cli.dispatch.source import Place, current_users_line
from bf16cli.dispatch.values import NARROW, first_not_finite, tensors_in


@dataclass
class _Pass:
    """The backward pass that is under way."""

    graph: BackwardPass
    weights: list[Tensor]
    place: Place
    step: int
    # The sum of its losses before any scaling, and the first of them as it is.
    loss: float
    first_loss: Tensor
    has_bad_loss: bool
    is_scaled: bool
    # Whether it is still to be examined, and whether its gradients have had a NaN or inf.
    is_due: bool = False
    has_bad_gradients: bool = False

    @property
    def kind(self) -> Hashable:
        return self.place, *map(type, self.graph.models)

    @property
    def name(self) -> str:
        return f"The backward pass of step {self.step:,}"


class BackwardWatch:
    def __init__(
        self,
        follower: Follower,
        steps: StepCounter,
        found: Measurements,
        guard: Guard,
        stale: StaleCasts,
    ) -> None:
        self._follower, self._steps, self._found = follower, steps, found
        self._guard, self._stale_casts = guard, stale
        self._spread, self.names, self.skips = Spread(), WeightNames(), OwnSkips(steps, found)
        self._judges: defaultdict[Hashable, GradientJudge] = defaultdict(GradientJudge)
        self._accumulation: Accumulation | None = None
        # The weights of the latest pass.
        self.weights: list[Tensor] = []
        # Whether this step's gradients have had a NaN or inf.
        self.has_bad_gradients = False
        # Whether the script is known to compute in a narrow format.
        self.is_narrow = False
        # Whether an optimizer steps from the hooks. It is followed, so they need not be.
        self.has_steps_inside = False

    def run(
        self,
        losses: list[Tensor],
        seeds: Any,
        run: Callable[[], Any],
        on_start: Callable[[list[Tensor]], None],
    ) -> Any:
        """Returns what `run` does. `on_start` is given the weights before that."""
        current = None
        with ExitStack() as hooks:
            with self._guard.watching("A backward pass"):
                current = self._begin(losses, seeds)
                weights, run_hook = current.weights, partial(self._run_hook, current)
                on_start(weights)
                hooks.enter_context(wrapped_gradient_hooks(weights, run_hook))
                if self._accumulation:
                    hooks.enter_context(self._accumulation.measuring(weights, current.place))
            returned = run()
        if current:
            with self._guard.watching(current.name):
                gradients = tensors_in(returned) or [weight.grad for weight in current.weights]
                self._check(current, gradients)
                self.has_bad_gradients = current.has_bad_gradients
                self._examine_if_due(current)
                self._follower.journal.end_pass()
        return returned

    def close_step(self) -> None:
        if self._accumulation and not self._found.has(Rank.GRADIENT_SUM):
            self._found.add_fault(self._accumulation.fault(), self._steps.count)
        self._accumulation, self.has_bad_gradients = None, False

    def is_narrow_with(self, weights: list[Tensor]) -> bool:
        return self.is_narrow or any(weight.dtype in NARROW for weight in weights)

    def _begin(self, losses: list[Tensor], seeds: Any) -> _Pass:
        steps, follower, place = self._steps, self._follower, current_users_line()
        self.skips.before_pass(self.weights)
        loss = steps.add_pass(losses)
        follower.overflows, follower.merges = Overflows(), None
        graph = BackwardPass(follower.journal.begin(None, place, (losses, seeds)))
        for model in graph.models:
            self.names.add(model)
        self.weights = graph.trained_weights()
        # With seeds, the losses are any tensors, and may hold a mask's -inf.
        has_bad_loss = not math.isfinite(loss) and (math.isnan(loss) or not seeds)
        step, is_scaled = steps.current, steps.is_scaled
        current = _Pass(graph, self.weights, place, step, loss, losses[0], has_bad_loss, is_scaled)
        is_stale = self._has_stale_casts(current)
        current.is_due = self._spread.is_due(current.kind, current.step) and not is_stale
        if current.is_due:
            self._accumulation = self._accumulation or Accumulation()
        return current

    def _has_stale_casts(self, current: _Pass) -> bool:
        """Those of its model calls have been found by now, but not those of its other ops."""
        is_stale, self._stale_casts.is_in_use = self._stale_casts.is_in_use, False
        for weight, place in current.graph.casts_outside_models():
            if casts := self._stale_casts.among([weight]):
                self._found.add_fault(stale_casts.fault_of(casts, place), current.step)
                is_stale = True
        return is_stale

    def _run_hook(self, current: _Pass, hook: Callable[[], Any], gradient: Tensor | None) -> Any:
        """A script's hook may update weights, after which a replay would not be of this pass."""
        if not self._follower.is_own_thread:
            return hook()
        with self._guard.watching(current.name):
            if self._accumulation:
                self._accumulation.note_sum(gradient)
            self._check(current, [gradient])
            self._examine_if_due(current)
        if self.has_steps_inside:
            return hook()
        with self._follower.following_hook():
            return hook()

    def _check(self, current: _Pass, gradients: list[Tensor | None]) -> None:
        if current.has_bad_gradients:
            return
        if not current.has_bad_loss and first_not_finite(gradients) is None:
            return
        # The gradients of a step's later passes are added to those that have a NaN already.
        was_known = self.has_bad_gradients and not current.has_bad_loss
        current.has_bad_gradients = self.has_bad_gradients = True
        if current.is_due:
            current.is_due = False
            self._spread.postpone(current.kind)
        if was_known and self.skips.is_waiting:
            self.skips.note_another()
        elif not (was_known or self._found.has_not_finite_fault):
            self._find_origin(current)

    def _find_origin(self, current: _Pass) -> None:
        call, origin = self._follower.journal.calls, None
        may_be_the_scale = current.is_scaled and not current.has_bad_loss
        with self._guard.examining(current.name):
            traced = current.graph.replayed(self.names.named(current.weights))
            origin = None if current.has_bad_loss else not_finite.origin_at_any_scale(traced)
            if origin is None and not may_be_the_scale:
                origin = not_finite.find_origin(traced.changed(starts_from_zero=False))
                if origin and not current.has_bad_loss and origin.in_f32_too is False:
                    self.skips.note_overflow(origin, call)
                    return
        if origin is None and not may_be_the_scale:
            what = "loss" if current.has_bad_loss else "gradients"
            origin = not_finite.unplaced(what, current.place, self.is_narrow_with(current.weights))
        if origin:
            self._found.add_not_finite(origin, current.step, call)

    def _examine_if_due(self, current: _Pass) -> None:
        if not current.is_due:
            return
        current.is_due, found, step = False, self._found, current.step
        with self._guard.examining(current.name):
            traced = current.graph.replayed(self.names.named(current.weights))
            if errors := passes.measure_pass(traced, current.first_loss):
                self.is_narrow = True
                found.add_pass(errors, step)
                found.stalls.add(errors.updates, step, self._follower.journal.calls, None)
                if not found.has(Rank.GRADIENT):
                    fault = self._judges[current.kind].judge(traced, errors, current.loss)
                    found.add_fault(fault, step)
