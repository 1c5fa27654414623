"""The one judge: sets an output that someone else computed against a standard."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bf16cli.analysis.detail import Detail
from bf16cli.analysis.judging.findings import right_overflows
from bf16cli.analysis.judging.picked import Picked
from bf16cli.analysis.judging.sample import Sample, sample_positions
from bf16cli.analysis.judging.standard import Excerpt, Grade, References, Standard
from bf16cli.analysis.judging.tally import FigureTally, Spots, Stretches, VerdictTally
from bf16cli.engine.executor import Workers
from bf16cli.errors import InputError
from bf16cli.formats.arrays import Array, is_exact, spacing
from bf16cli.formats.elements import BF16, F16, F32, Format
from bf16cli.formats.encoding import steps_between
from bf16cli.formats.printing import brief
from bf16cli.measures.deviation import Deviation
from bf16cli.measures.sums import how_many
from bf16cli.measures.tally import added
from bf16cli.records.verdict import CheckRecord, Judgement
from bf16cli.tensors.tensor import Span, Tensor
from bf16cli.text import index_text


@dataclass(frozen=True)
class Judge:
    standard: Standard
    output: Tensor
    detail: Detail

    @cached_property
    def _in_order(self) -> Tensor:
        return self.standard.order.applied(self.output)

    def _settled(self, got: Array, expected: Array) -> Array:
        """Printed digits that fit the expected value as well as another are not held against it."""
        got, doubt = got.astype(np.float32, copy=False), 2 * self.output.uncertainty
        if not doubt:
            return got
        fits = (spacing(got, self.standard.fmt) < doubt) & (np.abs(got - expected) <= doubt)
        return np.where(fits, expected, got)

    def _deviation(self, batch: References) -> Deviation:
        standard, fmt = self.standard, self.standard.fmt
        got = self._in_order.values(batch.start, batch.start + batch.reference.size)
        if self.output.element.fmt is not fmt and not (exact := is_exact(got, fmt)).all():
            at = int(exact.argmin())
            digits = ", or give all its digits" * (self.output.element.name == "text")
            raise InputError(
                f"{self.output.label} is not {fmt.name} data: at index"
                f" {index_text(standard.order.index(batch.start + at))} it holds"
                f" {brief(got[at], 9)}. An output is never rounded before it is judged."
                f" Name its format with `dtype`{digits}{standard.other_mix_up}."
            )
        got = self._settled(got, batch.expected)
        return Deviation(got, batch.reference, batch.expected, fmt, may_overflow=True)

    def _far(self, d: Deviation, figures: FigureTally) -> Array:
        """The positions that are more than one step off, or NaN or inf on one side."""
        # Under this ULP error no element can be two steps off.
        near = 1.0 if self.standard.rounding.is_nearest else 0.5
        if not d.mismatches or d.max_ulp < near:
            return d.unbounded
        doubtful = np.flatnonzero(d.differs & (d.ulp >= near))
        steps = steps_between(d.got[doubtful], d.expected[doubtful], d.fmt)
        figures.max_steps = max(figures.max_steps, int(steps.max(initial=0)))
        far = doubtful[steps > 1]
        return np.union1d(far, d.unbounded) if d.unbounded.size else far

    def _with_near_faults(self, far: Array, batch: References, d: Deviation) -> Array:
        is_far = np.zeros(d.got.size, bool)
        is_far[far] = True
        near = np.flatnonzero(d.differs & ~is_far)
        is_far[near] = self.standard.at(batch.start + near).grades(d.got[near]) == Grade.OUTSIDE
        return np.flatnonzero(is_far)

    def _add(self, tally: VerdictTally, batch: References) -> Picked | None:
        """Returns the elements that are far off, which have yet to be graded."""
        standard, figures, d = self.standard, tally.figures, self._deviation(batch)
        figures.add(batch, d)
        if figures.gate and (failures := figures.gate.add(d, may_overflow=True)).size:
            picked = Picked.of(batch, d, failures)
            spots = Spots.of(picked, np.arange(failures.size), standard, self.detail)
            tally.beyond_tolerance = added(tally.beyond_tolerance, spots)
        if d.mismatches:
            differing = d.differs.nonzero()[0] if isinstance(d.differing, slice) else d.differing
            tally.differing.add(batch.start + differing, standard.stretch)
        if d.unbounded.size:
            tally.differing.add(batch.start + d.unbounded, standard.stretch)
        far = self._far(d, figures)
        if standard.holds_each_step and d.mismatches:
            far = self._with_near_faults(far, batch, d)
        return Picked.of(batch, d, far) if far.size else None

    def _grade(self, tally: VerdictTally, far: Picked) -> None:
        grades = self.standard.at(far.positions).grades(far.deviation.got)
        tally.figures.forgiven += how_many(grades == Grade.NOISE)
        for grade in map(Grade, np.flatnonzero(np.bincount(grades)).tolist()):
            if grade > Grade.NOISE:
                spots = Spots.of(far, np.flatnonzero(grades == grade), self.standard, self.detail)
                tally.far[grade] = added(tally.far.get(grade), spots)

    def _in_groups(self, parts: Iterable[Picked | None]) -> Iterator[Picked]:
        """To grade a few elements costs as much as to grade many, unless they bring whole rows."""
        waiting: list[Picked] = []
        for part in filter(None, parts):
            waiting.append(part)
            if sum(p.positions.size for p in waiting) >= self.standard.graded_together:
                yield Picked.joined(waiting)
                waiting = []
        yield from [Picked.joined(waiting)] if waiting else []

    def tally(self, workers: Workers) -> VerdictTally:
        standard = self.standard

        def work(span: Span) -> VerdictTally:
            differing = Stretches(standard.affordable_stretches // 3)
            tally = VerdictTally(FigureTally.empty(standard.fmt, self.detail), differing)
            for far in self._in_groups(self._add(tally, b) for b in standard.references(span)):
                self._grade(tally, far)
            differing.settle()
            return tally

        workers = workers.reading([self._in_order, *standard.tensors])
        return workers.tally("judging", work, standard.tasks())

    def _sample(self, tally: VerdictTally) -> Sample[Excerpt]:
        positions, is_fair = sample_positions(self.standard, tally)
        excerpt = self.standard.at(positions)
        expected = excerpt.expected(self.standard)
        got = self._settled(self._in_order.take(positions), expected)
        return Sample(self.standard, excerpt, self.output, got, expected, is_fair)

    def judgement(self, tally: VerdictTally) -> Judgement:
        standard, tallied = self.standard, tally.figures
        figures = tallied.record(standard.order.index, standard.axis_name)
        findings = [*standard.findings(), *right_overflows(tallied.right_overflows, standard.fmt)]
        if not figures.mismatches and not tally.beyond_tolerance:
            passes_with = tallied.passes_with()
            return Judgement(
                **vars(figures), verdict="exact", passes_with=passes_with, findings=findings
            )
        # The suspects take a while to load, and an exact output needs none.
        from bf16cli.analysis.judging.verdict import Deliberation

        return Deliberation(tally, self._sample(tally), self.detail).judgement(figures, findings)


def format_of_output(got: Tensor) -> Format:
    """Its own, or for a wider type the first that holds its values. Text is bf16 unless told."""
    is_binary = got.element.fmt is F32 or (got.element.name == "f64" and not got.is_literal)
    holding = (fmt for fmt in (BF16, F16, F32) if is_binary and got.is_exact_in(fmt))
    return got.narrow_format or next(holding, BF16)


def refuse_if_nothing_is_judged(figures: FigureTally, count: int) -> None:
    if figures.errors.nan_references == count:
        raise InputError("Every reference value is NaN, so there is nothing to judge.")


def judge(standard: Standard, got: Tensor, detail: Detail, workers: Workers) -> CheckRecord:
    court = Judge(standard, got, detail)
    tally = court.tally(workers)
    refuse_if_nothing_is_judged(tally.figures, got.count)
    return CheckRecord(**vars(standard.subject), **vars(court.judgement(tally)))
