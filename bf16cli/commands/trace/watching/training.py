"""Watches each update of the weights for NaN and inf, and has a spread of them measured.

An update is an optimizer's step. Until an optimizer has stepped, it is also any code that changes
the weights of the latest backward pass, which is called the script's *own* update.
"""

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from bf16cli.commands.trace import thresholds
from bf16cli.commands.trace.sites import sample
from bf16cli.commands.trace.watching import not_finite
from bf16cli.commands.trace.watching.backward import BackwardWatch
from bf16cli.commands.trace.watching.follower import Follower
from bf16cli.commands.trace.watching.guard import Guard
from bf16cli.commands.trace.watching.lost_changes import MasterWeights
from bf16cli.commands.trace.watching.measurements import Measurements
from bf16cli.commands.trace.watching.spread import Spread
from bf16cli.commands.trace.watching.stale_casts import StaleCasts
from bf16cli.commands.trace.watching.steps import StepCounter
from bf16cli.commands.trace.watching.updates import Address, Label, LostEpsilon
from bf16cli.commands.trace.watching.weights import state_of, weights_of
from bf16cli.dispatch.private import is_in_backward_pass
from bf16cli.dispatch.source import Place, current_users_line
from bf16cli.dispatch.values import NARROW, first_not_finite, is_plain


class Training:
    def __init__(
        self,
        follower: Follower,
        steps: StepCounter,
        found: Measurements,
        guard: Guard,
        stale_casts: StaleCasts,
    ) -> None:
        self._follower, self._steps, self._found = follower, steps, found
        self._guard, self._stale_casts = guard, stale_casts
        self.backward = BackwardWatch(follower, steps, found, guard, stale_casts)
        self._spread, self._names = Spread(), self.backward.names
        self._lost_epsilon: LostEpsilon | None = None
        # The labels of the tensors as they were before the update that is under way.
        self._labels: dict[Address, Label] = {}
        self._has_optimizer = False
        # The weights of the first pass with a sample of each, until a step is seen.
        self._first_samples: list[tuple[Tensor, Tensor]] = []
        # For an optimizer, its f32 weights at an examined step.
        self._masters: WeakKeyDictionary[Any, MasterWeights] = WeakKeyDictionary()
        # The line and the step at which a GradScaler first skipped.
        self._first_skip: tuple[Place, int] | None = None
        # Whether a weight has a NaN or inf. Nothing that comes after is worth examining.
        self.is_spoiled = False

    def is_trained(self, tensor: Tensor) -> bool:
        """Whether it is a weight of the latest pass, or the gradient of one."""
        weights, storage = self.backward.weights, tensor.untyped_storage()
        trained = (*weights, *(w.grad for w in weights if w.is_leaf and w.grad is not None))
        return any(each.untyped_storage() is storage for each in filter(is_plain, trained))

    def end_run(self) -> None:
        steps = self._steps
        self.backward.skips.end_run()
        if self._first_skip and steps.skipped_in_vain > thresholds.MOST_STEPS * steps.count:
            place, step = self._first_skip
            self._found.add_fault(not_finite.skipped_steps(steps.skipped, steps.count, place), step)
        with self._guard.watching("An update"):
            if not all(_sample_of(weight).equal(old) for weight, old in self._first_samples):
                self._guard.miss(
                    "The weights change in a way that cannot be seen, as in another thread, so"
                    " their updates were not examined."
                )

    # The script's own updates

    @property
    def _own_weights(self) -> list[Tensor]:
        return [] if self._has_optimizer else self.backward.weights

    def before_pass(self, weights: list[Tensor]) -> None:
        """The pass itself may update the weights, from their hooks."""
        if not self._has_optimizer:
            self._labels = self._names.labels(weights)
        if self._steps.passes == 1 and not self._steps.count:
            narrow = (weight for weight in weights if weight.dtype in NARROW and is_plain(weight))
            self._first_samples = [(weight, _sample_of(weight)) for weight in narrow]

    def look_behind_own_update(self) -> None:
        """Call it before that step is counted."""
        self._look_behind(self._own_weights, self._steps.current)

    def end_interval(self, is_last: bool) -> None:
        """The code between two model calls has ended. It may have updated weights or totals."""
        weights, follower = self._own_weights, self._follower
        for masters in self._masters.values():
            masters.note_casts(follower.line_that_changed)
        has_stepped = self._steps.is_open and any(
            id(w.untyped_storage()) in follower.written or Address.of(w) not in self._labels
            for w in filter(is_plain, weights)
        )
        if has_stepped:
            if is_last and self._steps.count:
                # The script's variables are gone, and a compensation may have been among them.
                follower.updates = None
            self.backward.skips.before_update()
            self._steps.add_step(None)
            self._finish_update(weights, None, None)
            self.backward.close_step()
        elif follower.updates:
            self._add_updates(self._names.all_weights())

    # An optimizer's steps

    def begin_update(self, optimizer: Any) -> None:
        """Call it when the gradients are ready, and the optimizer's own ops are about to run."""
        if not self._has_optimizer:
            self._steps.take_back_own_step()
        self._has_optimizer = True
        self.backward.has_steps_inside |= is_in_backward_pass()
        self.backward.skips.before_update()
        if self._follower.updates:
            self._add_updates(self._names.all_weights())
        self._measure_masters(optimizer)
        if self._spread.is_due(id(optimizer), step := self._steps.number_for(optimizer)):
            weights = weights_of(optimizer)
            self._masters[optimizer] = MasterWeights(self._names.named(weights), step)
            state = (
                tensor for weight in weights for tensor in state_of(optimizer, weight).values()
            )
            if any(tensor.dtype in NARROW for tensor in (*weights, *state)):
                self._labels = self._names.labels(weights, optimizer)
                self._follower.examine_updates()

    def end_step(self, optimizer: Any, is_skipped: bool) -> None:
        """The step has been counted."""
        if is_skipped:
            self._first_skip = self._first_skip or (current_users_line(), self._steps.count)
        else:
            if optimizer in self._masters:
                self._masters[optimizer].end_step()
            weights, line = weights_of(optimizer), current_users_line()
            self._stale_casts.note_step(weights, line)
            self._look_behind(weights, self._steps.count)
            self._finish_update(weights, optimizer, line)
        self._follower.updates = None
        self.backward.close_step()

    def _measure_masters(self, optimizer: Any) -> None:
        if masters := self._masters.pop(optimizer, None):
            updates = masters.rounded(self._follower.line_that_changed, current_users_line())
            kept = self._found.stalls.add(updates, masters.step, self._follower.journal.calls, None)
            self._found.add_update_kept(kept, masters.step)

    # Either kind

    def _look_behind(self, weights: list[Tensor], step: int) -> None:
        """Whether an overflow since the backward pass has gone into the weights."""
        overflows = self._follower.overflows
        if not overflows or not overflows.has_any or self.backward.has_bad_gradients:
            return
        target, site = "gradients", overflows.behind(w.grad for w in weights if w.is_leaf)
        if not site and (site := overflows.behind(weights)):
            # Weights that have a NaN or inf tell more of its cause.
            target, site = "weights", site if first_not_finite(weights) is None else None
        if site:
            origin = not_finite.before_update(site, target)
            self._found.add_not_finite(origin, step, self._follower.journal.calls)

    def _add_updates(
        self, weights: list[Tensor], optimizer: Any = None, line: Place | None = None
    ) -> None:
        shadows, self._follower.updates = self._follower.updates, None
        assert shadows is not None
        step, calls = self._steps.count, self._follower.journal.calls
        unmeasured = filter(shadows.is_unmeasured, weights)
        self._found.unmeasured.update(self._names.named(unmeasured))
        updates = shadows.updates(self._labels, self._names.labels(weights, optimizer))
        kept = self._found.stalls.add(updates, step, calls, line)
        self._found.add_update_kept(kept if step else None, step)
        self._lost_epsilon = shadows.lost_epsilon or self._lost_epsilon

    def _finish_update(self, weights: list[Tensor], optimizer: Any, line: Place | None) -> None:
        step, place = self._steps.count, line or self._follower.line_that_changed(weights[0])
        self._first_samples = []
        self._found.stalls.has_converged = self._steps.has_converged
        if self._follower.updates:
            self._lost_epsilon = None
            self._add_updates(weights, optimizer, line)
            if self._lost_epsilon:
                self._found.add_fault(not_finite.lost_epsilon(self._lost_epsilon, place), step)
        # Only f16 has a range that a moment can leave.
        in_f16 = (weight for weight in weights if weight.dtype == torch.float16)
        moments = [tensor for weight in in_f16 for tensor in state_of(optimizer, weight).values()]
        if (bad := first_not_finite([*weights, *moments])) is None:
            return
        self.is_spoiled, has_bad_gradients = True, self.backward.has_bad_gradients
        if optimizer is None and not has_bad_gradients:
            self._found.place_not_finite_in_update(step)
        if not has_bad_gradients or self._found.not_finite is None:
            named, is_narrow = self._names.named(weights), self.backward.is_narrow_with(weights)
            origin = not_finite.in_update(
                bad, named, optimizer, self._lost_epsilon, place, is_narrow
            )
            self._found.add_not_finite(origin, step, self._follower.journal.calls)


def _sample_of(weight: Tensor) -> Tensor:
    return sample(weight.detach()).float().cpu()
