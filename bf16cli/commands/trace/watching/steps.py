"""Counts a run's steps, and keeps their losses."""

import math
from typing import Any

from torch import Tensor

from bf16cli.commands.trace import thresholds
from bf16cli.commands.trace.watching.outcome import Losses
from bf16cli.dispatch.values import is_plain, tensors_in

# A scale is read as the ratio of two losses, which may each be rounded to bf16.
_SCALE_ERROR = 2**-6


class StepCounter:
    """Optimizers that step one after another, with no backward pass between them, make one step."""

    def __init__(self) -> None:
        self.count = self.skipped = self.passes = 0
        # Whether there has been a backward pass since the last step.
        self.is_open = False
        # Whether a GradScaler has scaled a loss since the last step.
        self.is_scaled = False
        self._optimizers: set[int] = set()
        self._is_skipped = False
        self._unscaled: float | None = None
        self._first: float | None = None
        self._loss = math.nan
        # The skipped steps whose scale had not been halved since the last, as a GradScaler does.
        self.skipped_in_vain = 0
        self._scale, self._skipped_scale = math.nan, math.inf

    @property
    def current(self) -> int:
        """The number of the step that a model call or a backward pass would be part of."""
        return self.count + 1

    @property
    def losses(self) -> Losses:
        return Losses(self._first, self._loss) if self.count else Losses()

    @property
    def has_converged(self) -> bool:
        return abs(self._loss) < thresholds.CONVERGED_LOSS * abs(self._first or 0)

    @property
    def passes_in_own_step(self) -> int | None:
        """How many backward passes make a step, if the script updates its weights by itself."""
        return max(self.passes // self.count, 1) if self._optimizers == {id(None)} else None

    def note_scaled(self, loss: Any) -> None:
        self.is_scaled, self._unscaled = True, _total(tensors_in(loss))

    def add_pass(self, losses: list[Tensor]) -> float:
        """Call it before the pass, in which an optimizer may step. Returns the unscaled loss."""
        loss = _total(losses) if self._unscaled is None else self._unscaled
        self._loss = loss + self._loss if self.is_open else loss
        self._scale = _total(losses) / self._unscaled if self._unscaled else math.nan
        self.passes, self.is_open, self._unscaled = self.passes + 1, True, None
        return loss

    def add_unfollowed_pass(self, losses: list[Tensor], passes_in_step: int | None) -> None:
        """Without an optimizer, a step is then taken to end after so many passes."""
        self.add_pass(losses)
        if passes_in_step and not self.passes % passes_in_step:
            self.add_step(None)

    def number_for(self, optimizer: Any) -> int:
        is_new = self.is_open or id(optimizer) in self._optimizers or not self.count
        return self.count + is_new

    def add_step(self, optimizer: Any, is_skipped: bool = False) -> None:
        if (number := self.number_for(optimizer)) > self.count:
            self._optimizers, self._is_skipped = set(), False
        self._optimizers.add(id(optimizer))
        if is_skipped and not self._is_skipped:
            is_halved = self._scale <= self._skipped_scale / 2 * (1 + _SCALE_ERROR)
            self.skipped_in_vain += not is_halved and not math.isnan(self._scale)
            self.skipped, self._skipped_scale = self.skipped + 1, self._scale
        self._is_skipped |= is_skipped
        self.count, self.is_open, self.is_scaled = number, False, False
        if self._first is None:
            self._first = self._loss

    def take_back_own_step(self) -> None:
        """One change before an optimizer's first step is part of that step, as in SAM."""
        if self.count == 1 and self._optimizers == {id(None)} and self.is_open:
            self._loss += self._first or 0.0
            self.count, self._first, self._optimizers = 0, None, set()

    def add_own_skip(self) -> None:
        """For a script that scales its loss by itself, and has discarded the gradients."""
        self.count, self.skipped, self.is_open = self.count + 1, self.skipped + 1, False
        if self._first is None:
            self._first = self._loss

    def end_in_nan(self) -> None:
        """For a run that stops at a NaN, before the backward pass."""
        self._loss = math.nan


def _total(losses: list[Tensor]) -> float:
    """A subclass's values, such as a DTensor's, might take a message to other ranks to read."""
    plain = (loss.detach() for loss in losses if is_plain(loss) and loss.is_floating_point())
    return sum(float(loss if loss.numel() == 1 else loss.float().sum()) for loss in plain)
