"""An overflow of gradients, or of their norm, in a script that may scale its loss by hand.

It is no fault if the script skips that step, and later makes one that has none.
"""

from typing import NamedTuple

from torch import Tensor

from bf16cli.commands.trace import thresholds
from bf16cli.commands.trace.watching.measurements import Measurements
from bf16cli.commands.trace.watching.not_finite import Origin
from bf16cli.commands.trace.watching.steps import StepCounter


class _Overflow(NamedTuple):
    origin: Origin
    step: int
    call: int


class OwnSkips:
    def __init__(self, steps: StepCounter, found: Measurements) -> None:
        self._steps, self._found = steps, found
        # The first overflow since the script last made a step.
        self._first: _Overflow | None = None
        # Whether the step that is under way has one.
        self._is_in_this_step = False
        self._has_recovered = False

    @property
    def is_waiting(self) -> bool:
        """Whether there has been an overflow, and no step since."""
        return self._first is not None

    def note_overflow(self, origin: Origin, call: int) -> None:
        self._first = self._first or _Overflow(origin, self._steps.current, call)
        self._is_in_this_step = True

    def note_another(self) -> None:
        """For an overflow while `is_waiting`, which is not worth a replay."""
        self._is_in_this_step = True

    def before_pass(self, last_weights: list[Tensor]) -> None:
        """`last_weights` are those of the pass before."""
        if self._is_in_this_step and not any(map(_has_gradient, last_weights)):
            self._steps.add_own_skip()
            self._is_in_this_step = False

    def before_update(self) -> None:
        if self._first and self._is_in_this_step:
            self._found.add_not_finite(*self._first)
        self._has_recovered |= self.is_waiting
        self._first, self._is_in_this_step = None, False

    def end_run(self) -> None:
        """A script may stop at an overflow, or its last step may happen to be a skipped one."""
        steps = self._steps
        if self._first is None:
            return
        skips = self._has_recovered or self._first.step < steps.current
        if skips and self._is_in_this_step:
            steps.add_own_skip()
        if not self._has_recovered or steps.skipped > thresholds.MOST_STEPS * steps.count:
            self._found.add_not_finite(*self._first)


def _has_gradient(weight: Tensor) -> bool:
    return weight.is_leaf and weight.grad is not None and bool(weight.grad.any())
