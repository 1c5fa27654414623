"""All that has been found beyond the model calls, and how it joins the record of those calls."""

import math
from dataclasses import replace
from typing import Any

from bf16cli.commands.trace import findings
from bf16cli.commands.trace.record import (
    NotFinite,
    ParameterError,
    Phase,
    RemedyKind,
    StepErrors,
    TraceRecord,
    remedy_of_kind,
)
from bf16cli.commands.trace.watching.faults import (
    Fault,
    Rank,
    with_faults,
    without_ordinary_culprit,
)
from bf16cli.commands.trace.watching.not_finite import Origin
from bf16cli.commands.trace.watching.passes import PassErrors
from bf16cli.commands.trace.watching.stalls import Stalls
from bf16cli.report.records import Finding


class Measurements:
    def __init__(self) -> None:
        self.stalls = Stalls()
        # The script's narrow format, once an examination has met it.
        self.dtype: Any = None
        self._faults: dict[Rank, Fault] = {}
        self._history: dict[int, StepErrors] = {}
        # For each weight, its gradient's largest error and the step of that.
        self._gradients: dict[str, tuple[float, int]] = {}
        self._gaps: dict[str, None] = {}
        self._not_finite: tuple[NotFinite, Fault] | None = None
        # A NaN that f32 has too, in a value on which the training does not depend.
        self.stray_nan: Finding | None = None
        # The narrow weights whose updates could not be measured.
        self.unmeasured: set[str] = set()
        # How often something new has been noted.
        self.changes = 0

    @property
    def examined_steps(self) -> list[int]:
        return sorted(self._history)

    @property
    def has_not_finite_fault(self) -> bool:
        return self._not_finite is not None and self._not_finite[0].is_fault

    @property
    def not_finite(self) -> NotFinite | None:
        return self._not_finite[0] if self._not_finite else None

    def has(self, rank: Rank) -> bool:
        return rank in self._faults

    def add_fault(self, fault: Fault | None, step: int) -> None:
        """Only the first of each rank is kept."""
        if fault and fault.rank not in self._faults:
            self._faults[fault.rank] = fault.seen_at(step)
            self.changes += 1

    def add_not_finite(self, origin: Origin, step: int, call: int) -> None:
        """The first is kept, unless f32 has it too and a later one is a fault."""
        found = NotFinite(step, call, origin.in_f32_too)
        if self._not_finite is None or (found.is_fault and not self.has_not_finite_fault):
            self._not_finite = found, origin.fault.seen_at(step)
            self.changes += 1

    def place_not_finite_in_update(self, step: int) -> None:
        """A script's own update is code between calls, until the weights show what it was."""
        if self._not_finite and self._not_finite[0].step == step:
            found, fault = self._not_finite
            culprit = replace(fault.culprit, phase=Phase.UPDATE)
            remedy = fault.remedy and remedy_of_kind(RemedyKind.F32_WEIGHTS)
            self._not_finite = found, replace(fault, culprit=culprit, remedy=remedy)

    def add_pass(self, errors: PassErrors, step: int) -> None:
        self.dtype = errors.dtype
        self._note(step, loss_error=errors.loss, gradient_error=errors.gradient)
        self._gaps |= dict.fromkeys(errors.gaps)
        for name, error in errors.by_weight.items():
            self._gradients[name] = max(self._gradients.get(name, (-1.0, 0)), (error, step))

    def add_update_kept(self, kept: float | None, step: int) -> None:
        if kept is not None:
            self._note(step, update_kept=kept)

    def _note(self, step: int, **errors: Any) -> None:
        self._history[step] = replace(self._history.get(step, StepErrors(step)), **errors)
        self.changes += 1

    def _parameters(self) -> list[ParameterError]:
        kept, found = self.stalls.kept_by_weight(), []
        for name in {**self._gradients, **kept}:
            error, step = self._gradients.get(name, (None, None))
            found.append(ParameterError(name, step, error, kept.get(name)))

        def loss(each: ParameterError) -> float:
            lost = 0.0 if each.update_kept is None else 1 - each.update_kept
            return max(each.gradient_error or 0.0, lost)

        return sorted(found, key=loss, reverse=True)

    def faults(self, steps: int) -> list[Fault]:
        return [*self._faults.values(), *self.stalls.faults(steps)]

    def joined_to(self, record: TraceRecord, steps: int) -> TraceRecord:
        faults, first = self.faults(steps), record.not_finite
        if self._not_finite:
            own, fault = self._not_finite
            if first is None or _is_before(own, record):
                first = own
                faults.insert(0, fault)
        stray = [self.stray_nan] if self.stray_nan and not first else []
        record = replace(
            record,
            not_finite=first,
            findings=[*record.findings, *findings.gaps_in_gradients(list(self._gaps)), *stray],
            unmeasured_updates=len(self.unmeasured),
            parameters=self._parameters(),
            history=[self._history[step] for step in self.examined_steps],
        )
        return with_faults(without_ordinary_culprit(record), faults)


def _is_before(own: NotFinite, record: TraceRecord) -> bool:
    """Whether it is reported in place of the NaN or inf that came out of a model call."""
    other = record.not_finite
    assert other is not None
    if own.is_fault != other.is_fault:
        return own.is_fault
    is_explained = record.culprit is not None and math.isinf(record.error.value)
    return own.call < other.call or (own.call == other.call and not is_explained)
