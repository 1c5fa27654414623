"""The one judge: sets an output that someone else computed against a standard."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache, cached_property, reduce

import numpy as np

from bf16cli.commands.check.elements import Part, pooled
from bf16cli.commands.check.findings import right_overflows
from bf16cli.commands.check.record import CheckRecord, Judgement
from bf16cli.commands.check.sample import CLEAR_MISS, Sample, sample_positions
from bf16cli.commands.check.statistics import Failures, FigureStats, Stretches, VerdictStats
from bf16cli.errors import InputError
from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.formats.arrays import Array, is_exact, round_array, spacing
from bf16cli.formats.encoding import is_far, steps_between
from bf16cli.formats.printing import brief
from bf16cli.reference.base import ErrorClass, Reference, ReferenceBatch, ReferenceSample
from bf16cli.stats.deviation import Deviation, nonfinite_inputs
from bf16cli.stats.locations import Places
from bf16cli.stats.mergeable import added
from bf16cli.stats.positions import distinct, positions_at
from bf16cli.stats.profile import axis_values
from bf16cli.stats.report_options import ReportOptions
from bf16cli.stats.sums import how_many, is_long
from bf16cli.stats.workers import Workers
from bf16cli.tensors.tensor import Span, Tensor
from bf16cli.text import index_text


@fast_dataclass
class Judge:
    reference: Reference
    output: Tensor
    report_options: ReportOptions

    @cached_property
    def _in_order(self) -> Tensor:
        return self.reference.order.applied(self.output)

    def _as_printed(self, got: Array, expected: Array) -> Array:
        """Printed digits that fit the expected value as well as another are not held against it."""
        if not (doubt := 2 * self.output.uncertainty):
            return got
        fits = (spacing(got, self.reference.fmt) < doubt) & (np.abs(got - expected) <= doubt)
        return np.where(fits, expected, got)

    def _got(self, batch: ReferenceBatch) -> Array:
        reference, fmt = self.reference, self.reference.fmt
        got = self._in_order.values(batch.start, batch.start + batch.reference.size)
        if self.output.element.fmt is not fmt and not (exact := is_exact(got, fmt)).all():
            at = int(exact.argmin())
            digits = ", or give all its digits" if self.output.element.name == "text" else ""
            raise InputError(
                f"{self.output.label} is not {fmt.name} data: at index"
                f" {index_text(reference.order.index(batch.start + at))} it holds"
                f" {brief(got[at], 9)}. An output is never rounded before it is judged."
                f" Name its format with `dtype`{digits}{reference.other_mix_up}."
            )
        return got.astype(np.float32, copy=False)

    def _part(self, batch: ReferenceBatch, got: Array, places: Array | None = None) -> Part:
        """The whole batch, or those places of it."""
        axis = axis_values(batch.rounded, batch.reference)
        known = batch.reference if batch.expected is None else batch.expected
        part = Part(batch.start, got, batch.reference, known, axis, batch.inputs)
        part = part if places is None else part.at(places)
        if batch.expected is None:
            expected = round_array(part.reference, self.reference.fmt, self.reference.rounding)
            part = replace(part, expected=expected)
        return replace(part, got=self._as_printed(part.got, part.expected))

    def _sifted(self, figures: FigureStats, span: Span) -> Iterator[Part]:
        """The elements that need a closer look. Those that are plainly right are added here."""
        can_sift = self.reference.can_classify_later and not self.output.uncertainty
        for batch in self.reference.batches(span):
            got = self._got(batch)
            if (marked := nonfinite_inputs(batch.rounded.values(), got.size)) is not None:
                figures.add_nonfinite_inputs(self._part(batch, got, np.flatnonzero(marked)))
            is_sifted = can_sift and figures.is_worth_sifting and is_long(got)
            places = figures.sift(got, batch.reference, batch.expected) if is_sifted else None
            if places is None or places.size:
                yield self._part(batch, got, places)

    def _far(self, d: Deviation, figures: FigureStats) -> Array:
        """The places that are more than one step off, or NaN or inf on one side."""
        # Under this ULP error no element can be two steps off.
        near = 1.0 if self.reference.rounding.is_nearest else 0.5
        if not d.mismatches or d.max_ulp < near:
            return d.unbounded
        doubtful = np.flatnonzero(d.differs & (d.ulp >= near))
        steps = steps_between(d.got[doubtful], d.expected[doubtful], d.fmt)
        figures.max_steps = max(figures.max_steps, int(steps.max(initial=0)))
        return distinct(doubtful[steps > 1], d.unbounded)

    def _add(self, stats: VerdictStats, part: Part) -> Part:
        """Returns the elements that have yet to be graded."""
        reference, figures, d = self.reference, stats.figures, part.deviation(self.reference.fmt)
        differing = np.flatnonzero(d.differs)
        figures.add(part, d, differing)
        if figures.gate and (failures := figures.gate.add(d, may_overflow=True)).size:
            spots = Failures.of(part.at(failures), reference, self.report_options)
            stats.beyond_tolerance = added(stats.beyond_tolerance, spots)
        for places in (differing, d.unbounded):
            stats.differing.add(positions_at(part.positions, places), reference.run_length)
        far = self._far(d, figures)
        if reference.holds_each_step:
            return part.at(distinct(differing, d.unbounded))
        return part.at(far)

    def _grade(self, stats: VerdictStats, part: Part) -> None:
        reference = self.reference
        error_classes = reference.at(part.each_position).error_classes(part.got)
        if reference.holds_each_step:
            is_near = ~is_far(part.got, part.expected, reference.fmt)
            error_classes = np.where(
                is_near & (error_classes != ErrorClass.OUTSIDE), ErrorClass.EXPECTED, error_classes
            )
        stats.figures.forgiven += how_many(error_classes == ErrorClass.NOISE)
        for error_class in map(ErrorClass, np.flatnonzero(np.bincount(error_classes)).tolist()):
            if error_class > ErrorClass.NOISE:
                spots = Failures.of(
                    part.at(np.flatnonzero(error_classes == error_class)),
                    reference,
                    self.report_options,
                )
                stats.far[error_class] = added(stats.far.get(error_class), spots)

    def _in_portions(self, parts: Iterable[Part]) -> Iterator[Part]:
        """To grade an element may take its whole row, so few stretches are graded at a time."""
        run_length, most = self.reference.run_length, self.reference.most_classified_runs
        for part in pooled(parts):
            firsts = np.flatnonzero(np.diff(part.each_position // run_length)) + 1
            yield from map(part.at, np.split(np.arange(part.got.size), firsts[most - 1 :: most]))

    def _tally_of(self, span: Span) -> VerdictStats:
        reference = self.reference
        differing = Stretches(reference.most_sampled_runs // 3)
        stats = VerdictStats(FigureStats.empty(reference.fmt, self.report_options), differing)
        doubtful = (self._add(stats, part) for part in pooled(self._sifted(stats.figures, span)))
        for part in self._in_portions(doubtful) if reference.can_classify_later else doubtful:
            if part.got.size:
                self._grade(stats, part)
        differing.settle()
        return stats

    def stats(self, workers: Workers) -> VerdictStats:
        workers = workers.reading([self._in_order, *self.reference.tensors])
        return workers.gather("judging", self._tally_of, self.reference.tasks())

    def _sample(self, stats: VerdictStats) -> Sample[ReferenceSample]:
        positions, is_random = sample_positions(self.reference, stats)
        reference_sample = self.reference.at(positions)
        expected = reference_sample.expected(self.reference)
        got = self._in_order.take(positions).astype(np.float32, copy=False)
        got = self._as_printed(got, expected)
        return Sample(self.reference, reference_sample, self.output, got, expected, is_random)

    def _clear_misses(self, workers: Workers) -> Places | None:
        reference, order = self.reference, self.reference.order

        def merged(parts: Iterable[Places | None]) -> Places | None:
            found: Places | None = reduce(added, parts, None)
            return found

        def of_batch(batch: ReferenceBatch) -> Places | None:
            d = self._part(batch, self._got(batch)).deviation(reference.fmt)
            places = np.flatnonzero(d.differs & (d.ulp > CLEAR_MISS))
            flat, has_grid = order.flat(batch.start + places), self.report_options.is_plotted
            return Places.of(flat, d.got[places], order.shape, has_grid) if places.size else None

        def of_task(span: Span) -> Places | None:
            return merged(map(of_batch, reference.batches(span)))

        workers = workers.reading([self._in_order, *reference.tensors])
        return merged(workers.map("placing", of_task, reference.tasks()))

    def judgement(self, stats: VerdictStats, workers: Workers) -> Judgement:
        reference, tallied = self.reference, stats.figures
        figures = tallied.record(reference.order.index, reference.axis_name)
        findings = [
            *reference.findings(figures.mismatches),
            *right_overflows(tallied.right_overflows, reference.fmt),
        ]
        if not figures.mismatches and not stats.beyond_tolerance:
            passes_with = tallied.passes_with()
            return Judgement(
                **vars(figures), verdict="exact", passes_with=passes_with, findings=findings
            )
        # The suspects take a while to load, and an exact output needs none.
        from bf16cli.commands.check.rule import Deliberation

        # To compute a matmul once more would double the time.
        misses = cache(
            lambda: self._clear_misses(workers) if reference.can_classify_later else None
        )
        deliberation = Deliberation(stats, self._sample(stats), self.report_options, misses)
        return deliberation.judgement(figures, findings)


def refuse_if_nothing_is_judged(figures: FigureStats, count: int) -> None:
    if figures.errors.nan_references == count:
        raise InputError("Every reference value is NaN, so there is nothing to judge.")


def judge(
    reference: Reference, got: Tensor, report_options: ReportOptions, workers: Workers
) -> CheckRecord:
    court = Judge(reference, got, report_options)
    stats = court.stats(workers)
    refuse_if_nothing_is_judged(stats.figures, got.count)
    return CheckRecord(**vars(reference.subject), **vars(court.judgement(stats, workers)))
