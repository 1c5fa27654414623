"""The one judge: sets an output that someone else computed against a standard."""

from dataclasses import dataclass, replace

import numpy as np

from bf16cli.analysis.detail import Detail
from bf16cli.analysis.judging.diagnosis import diagnose
from bf16cli.analysis.judging.standard import References, Standard
from bf16cli.analysis.judging.tally import VerdictTally
from bf16cli.engine.executor import Workers
from bf16cli.errors import InputError
from bf16cli.formats.arrays import Array, is_exact, spacing
from bf16cli.formats.encoding import steps_between
from bf16cli.formats.printing import brief
from bf16cli.measures.deviation import NO_POSITIONS, Deviation
from bf16cli.records.verdict import CheckRecord, Judgement
from bf16cli.tensors.tensor import Span, Tensor
from bf16cli.text import index_text


@dataclass(frozen=True)
class Judge:
    standard: Standard
    # In the standard's order.
    got: Tensor
    detail: Detail

    def _deviation(self, batch: References) -> Deviation:
        standard, fmt = self.standard, self.standard.fmt
        got = self.got.values(batch.start, batch.start + batch.reference.size)
        if self.got.element.fmt is not fmt and not (exact := is_exact(got, fmt)).all():
            at = int(exact.argmin())
            raise InputError(
                f"{self.got.label} is not {fmt.name} data: at index"
                f" {index_text(standard.order.index(batch.start + at))} it holds"
                f" {brief(got[at], 9)}. An output is never rounded before it is judged."
                f" Name its format with `dtype`{standard.other_mix_up}."
            )
        got = got.astype(np.float32, copy=False)
        if doubt := 2 * self.got.uncertainty:
            # Digits that fit the expected value as well as another cannot be held against it.
            fits = (spacing(got, fmt) < doubt) & (np.abs(got - batch.expected) <= doubt)
            got = np.where(fits, batch.expected, got)
        return Deviation(got, batch.reference, batch.expected, fmt, may_overflow=True)

    def _far(self, d: Deviation, tally: VerdictTally) -> Array:
        """The positions that are more than one step from the expected value."""
        # Under this ULP error no element can be.
        near = 1.0 if self.standard.rounding.is_nearest else 0.5
        if not d.mismatches or d.max_ulp < near:
            return NO_POSITIONS
        doubtful = np.flatnonzero(d.differs & (d.ulp >= near))
        steps = steps_between(d.got[doubtful], d.expected[doubtful], d.fmt)
        tally.max_steps = max(tally.max_steps, int(steps.max(initial=0)))
        far: Array = doubtful[steps > 1]
        return far

    def _tally(self, span: Span) -> VerdictTally:
        tally = VerdictTally.empty(self.standard.fmt, self.detail)
        for batch in self.standard.references(span):
            d = self._deviation(batch)
            failures = self._far(d, tally)
            if tally.gate:
                failures = tally.gate.add(d, may_overflow=True)
            elif failures.size or d.unbounded.size:
                failures = np.union1d(failures, d.unbounded)
                allowed = self.standard.allows(batch.start + failures, d.got[failures])
                failures, tally.forgiven = failures[~allowed], tally.forgiven + int(allowed.sum())
            tally.add(batch, d, failures)
        return tally

    def tally(self, workers: Workers) -> VerdictTally:
        workers = workers.reading([self.got, *self.standard.tensors])
        return workers.tally("judging", self._tally, self.standard.tasks())

    def judgement(self, tally: VerdictTally) -> Judgement:
        judgement = tally.summary(self.standard.order.index, self.standard.axis_name)
        if not tally.first_failing and not tally.first_differing:
            return judgement
        start, got, expected, failures = tally.first_failing or tally.first_differing
        failing = np.isin(np.arange(got.size), failures) & (not judgement.one_sided)
        scene = self.standard.scene(start + np.arange(got.size), got, expected, failing)
        return replace(judgement, cause=diagnose(scene) if scene.wrong.any() else None)


def refuse_if_nothing_is_judged(tally: VerdictTally, count: int) -> None:
    if tally.errors.nan_references == count:
        raise InputError("Every reference value is NaN, so there is nothing to judge.")


def judge(standard: Standard, got: Tensor, detail: Detail, workers: Workers) -> CheckRecord:
    court = Judge(standard, standard.order.applied(got), detail)
    tally = court.tally(workers)
    refuse_if_nothing_is_judged(tally, got.count)
    return CheckRecord(**vars(standard.subject), **vars(court.judgement(tally)))
