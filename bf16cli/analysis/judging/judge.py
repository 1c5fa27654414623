"""The one judge: sets an output that someone else computed against a standard."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache, cached_property, reduce

import numpy as np

from bf16cli.analysis.detail import Detail
from bf16cli.analysis.judging.findings import right_overflows
from bf16cli.analysis.judging.part import Part, pooled
from bf16cli.analysis.judging.sample import CLEAR_MISS, Sample, is_far, sample_positions
from bf16cli.analysis.judging.standard import Excerpt, Grade, References, Standard
from bf16cli.analysis.judging.tally import FigureTally, Spots, Stretches, VerdictTally
from bf16cli.engine.executor import Workers
from bf16cli.errors import InputError
from bf16cli.formats.arrays import Array, is_exact, round_array, spacing
from bf16cli.formats.elements import BF16, F32, Format
from bf16cli.formats.encoding import steps_between
from bf16cli.formats.printing import brief
from bf16cli.frozen import frozen
from bf16cli.measures.deviation import Deviation, nonfinite_inputs
from bf16cli.measures.places import Places
from bf16cli.measures.positions import distinct, positions_at
from bf16cli.measures.profile import axis_values
from bf16cli.measures.sums import how_many, is_long
from bf16cli.measures.tally import added
from bf16cli.records.verdict import CheckRecord, Judgement
from bf16cli.tensors.tensor import Span, Tensor
from bf16cli.text import index_text


@frozen
class Judge:
    standard: Standard
    output: Tensor
    detail: Detail

    @cached_property
    def _in_order(self) -> Tensor:
        return self.standard.order.applied(self.output)

    def _as_printed(self, got: Array, expected: Array) -> Array:
        """Printed digits that fit the expected value as well as another are not held against it."""
        if not (doubt := 2 * self.output.uncertainty):
            return got
        fits = (spacing(got, self.standard.fmt) < doubt) & (np.abs(got - expected) <= doubt)
        return np.where(fits, expected, got)

    def _got(self, batch: References) -> Array:
        standard, fmt = self.standard, self.standard.fmt
        got = self._in_order.values(batch.start, batch.start + batch.reference.size)
        if self.output.element.fmt is not fmt and not (exact := is_exact(got, fmt)).all():
            at = int(exact.argmin())
            digits = ", or give all its digits" if self.output.element.name == "text" else ""
            raise InputError(
                f"{self.output.label} is not {fmt.name} data: at index"
                f" {index_text(standard.order.index(batch.start + at))} it holds"
                f" {brief(got[at], 9)}. An output is never rounded before it is judged."
                f" Name its format with `dtype`{digits}{standard.other_mix_up}."
            )
        return got.astype(np.float32, copy=False)

    def _part(self, batch: References, got: Array, places: Array | None = None) -> Part:
        """The whole batch, or those places of it."""
        axis = axis_values(batch.rounded, batch.reference)
        known = batch.reference if batch.expected is None else batch.expected
        part = Part(batch.start, got, batch.reference, known, axis, batch.inputs)
        part = part if places is None else part.at(places)
        if batch.expected is None:
            expected = round_array(part.reference, self.standard.fmt, self.standard.rounding)
            part = replace(part, expected=expected)
        return replace(part, got=self._as_printed(part.got, part.expected))

    def _sifted(self, figures: FigureTally, span: Span) -> Iterator[Part]:
        """The elements that need a closer look. Those that are plainly right are added here."""
        can_sift = self.standard.grades_late and not self.output.uncertainty
        for batch in self.standard.references(span):
            got = self._got(batch)
            if (marked := nonfinite_inputs(batch.rounded.values(), got.size)) is not None:
                figures.add_nonfinite_inputs(self._part(batch, got, np.flatnonzero(marked)))
            is_sifted = can_sift and figures.is_worth_sifting and is_long(got)
            places = figures.sift(got, batch.reference, batch.expected) if is_sifted else None
            if places is None or places.size:
                yield self._part(batch, got, places)

    def _far(self, d: Deviation, figures: FigureTally) -> Array:
        """The places that are more than one step off, or NaN or inf on one side."""
        # Under this ULP error no element can be two steps off.
        near = 1.0 if self.standard.rounding.is_nearest else 0.5
        if not d.mismatches or d.max_ulp < near:
            return d.unbounded
        doubtful = np.flatnonzero(d.differs & (d.ulp >= near))
        steps = steps_between(d.got[doubtful], d.expected[doubtful], d.fmt)
        figures.max_steps = max(figures.max_steps, int(steps.max(initial=0)))
        return distinct(doubtful[steps > 1], d.unbounded)

    def _add(self, tally: VerdictTally, part: Part) -> Part:
        """Returns the elements that have yet to be graded."""
        standard, figures, d = self.standard, tally.figures, part.deviation(self.standard.fmt)
        differing = np.flatnonzero(d.differs)
        figures.add(part, d, differing)
        if figures.gate and (failures := figures.gate.add(d, may_overflow=True)).size:
            spots = Spots.of(part.at(failures), standard, self.detail)
            tally.beyond_tolerance = added(tally.beyond_tolerance, spots)
        for places in (differing, d.unbounded):
            tally.differing.add(positions_at(part.positions, places), standard.stretch)
        far = self._far(d, figures)
        if standard.holds_each_step:
            return part.at(distinct(differing, d.unbounded))
        return part.at(far)

    def _grade(self, tally: VerdictTally, part: Part) -> None:
        standard = self.standard
        grades = standard.at(part.each_position).grades(part.got)
        if standard.holds_each_step:
            is_near = ~is_far(part.got, part.expected, standard.fmt)
            grades = np.where(is_near & (grades != Grade.OUTSIDE), Grade.EXPECTED, grades)
        tally.figures.forgiven += how_many(grades == Grade.NOISE)
        for grade in map(Grade, np.flatnonzero(np.bincount(grades)).tolist()):
            if grade > Grade.NOISE:
                spots = Spots.of(part.at(np.flatnonzero(grades == grade)), standard, self.detail)
                tally.far[grade] = added(tally.far.get(grade), spots)

    def _in_portions(self, parts: Iterable[Part]) -> Iterator[Part]:
        """To grade an element may take its whole row, so few stretches are graded at a time."""
        stretch, most = self.standard.stretch, self.standard.graded_stretches
        for part in pooled(parts):
            firsts = np.flatnonzero(np.diff(part.each_position // stretch)) + 1
            yield from map(part.at, np.split(np.arange(part.got.size), firsts[most - 1 :: most]))

    def _tally_of(self, span: Span) -> VerdictTally:
        standard = self.standard
        differing = Stretches(standard.affordable_stretches // 3)
        tally = VerdictTally(FigureTally.empty(standard.fmt, self.detail), differing)
        doubtful = (self._add(tally, part) for part in pooled(self._sifted(tally.figures, span)))
        for part in self._in_portions(doubtful) if standard.grades_late else doubtful:
            if part.got.size:
                self._grade(tally, part)
        differing.settle()
        return tally

    def tally(self, workers: Workers) -> VerdictTally:
        workers = workers.reading([self._in_order, *self.standard.tensors])
        return workers.tally("judging", self._tally_of, self.standard.tasks())

    def _sample(self, tally: VerdictTally) -> Sample[Excerpt]:
        positions, is_fair = sample_positions(self.standard, tally)
        excerpt = self.standard.at(positions)
        expected = excerpt.expected(self.standard)
        got = self._in_order.take(positions).astype(np.float32, copy=False)
        got = self._as_printed(got, expected)
        return Sample(self.standard, excerpt, self.output, got, expected, is_fair)

    def _clear_misses(self, workers: Workers) -> Places | None:
        standard, order = self.standard, self.standard.order

        def merged(parts: Iterable[Places | None]) -> Places | None:
            found: Places | None = reduce(added, parts, None)
            return found

        def of_batch(batch: References) -> Places | None:
            d = self._part(batch, self._got(batch)).deviation(standard.fmt)
            places = np.flatnonzero(d.differs & (d.ulp > CLEAR_MISS))
            flat, has_grid = order.flat(batch.start + places), self.detail.is_plotted
            return Places.of(flat, d.got[places], order.shape, has_grid) if places.size else None

        def of_task(span: Span) -> Places | None:
            return merged(map(of_batch, standard.references(span)))

        workers = workers.reading([self._in_order, *standard.tensors])
        return merged(workers.map("placing", of_task, standard.tasks()))

    def judgement(self, tally: VerdictTally, workers: Workers) -> Judgement:
        standard, tallied = self.standard, tally.figures
        figures = tallied.record(standard.order.index, standard.axis_name)
        findings = [
            *standard.findings(figures.mismatches),
            *right_overflows(tallied.right_overflows, standard.fmt),
        ]
        if not figures.mismatches and not tally.beyond_tolerance:
            passes_with = tallied.passes_with()
            return Judgement(
                **vars(figures), verdict="exact", passes_with=passes_with, findings=findings
            )
        # The suspects take a while to load, and an exact output needs none.
        from bf16cli.analysis.judging.verdict import Deliberation

        # To compute a matmul once more would double the time.
        misses = cache(lambda: self._clear_misses(workers) if standard.grades_late else None)
        deliberation = Deliberation(tally, self._sample(tally), self.detail, misses)
        return deliberation.judgement(figures, findings)


def format_of_output(got: Tensor) -> Format | None:
    """Its own, or None if it has none that can be judged.

    NumPy and text have no bf16, so wider values there stand for bf16 if they all can.
    """
    if got.narrow_format:
        return got.narrow_format
    if got.element.name == "text":
        return BF16
    if got.element.is_float and got.lacks_bf16 and got.is_exact_in(BF16):
        return BF16
    return None if got.element.name == "f64" else F32


def require_format(got: Tensor, other_way: str = "") -> None:
    if format_of_output(got) is None:
        raise InputError(
            f"{got.label} is f64, and no format wider than f32 can be judged. If its values are"
            f' those of a narrower format, name that, as in `dtype="f32"`.{other_way}'
        )


def stored_as(got: Tensor, fmt: Format | None) -> str | None:
    """What it is stored as, if it is judged in this format only because its values fit."""
    is_guess = fmt is BF16 and not got.narrow_format
    return ("text" if got.is_literal else got.element.name) if is_guess else None


def refuse_if_nothing_is_judged(figures: FigureTally, count: int) -> None:
    if figures.errors.nan_references == count:
        raise InputError("Every reference value is NaN, so there is nothing to judge.")


def judge(standard: Standard, got: Tensor, detail: Detail, workers: Workers) -> CheckRecord:
    court = Judge(standard, got, detail)
    tally = court.tally(workers)
    refuse_if_nothing_is_judged(tally.figures, got.count)
    return CheckRecord(**vars(standard.subject), **vars(court.judgement(tally, workers)))
