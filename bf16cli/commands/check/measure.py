"""The passes over every element of an output, in constant memory and on several workers."""

from collections.abc import Iterable, Iterator
from functools import partial, reduce

import numpy as np

from bf16cli.commands.check import thresholds
from bf16cli.commands.check.elements import JudgedOutput, Part, pooled
from bf16cli.commands.check.statistics import DrawnRuns, Failures, FigureStats, VerdictStats
from bf16cli.formats.arrays import Array
from bf16cli.formats.encoding import is_far, steps_between
from bf16cli.reference.base import ErrorClass, Reference, ReferenceBatch
from bf16cli.stats.deviation import Deviation, nonfinite_inputs
from bf16cli.stats.locations import Places
from bf16cli.stats.mergeable import added
from bf16cli.stats.positions import distinct, positions_at
from bf16cli.stats.sums import how_many, is_long
from bf16cli.stats.workers import Workers
from bf16cli.tensors.tensor import Span


def measure(output: JudgedOutput, workers: Workers) -> VerdictStats:
    """Adds up the errors of all elements, and classifies those that are more than a ULP off."""
    measure_span = partial(_measure_span, output)
    return workers.reading(output.tensors).gather("judging", measure_span, output.reference.tasks())


def _measure_span(output: JudgedOutput, span: Span) -> VerdictStats:
    """Three stages, each of which costs more than the one before and gets fewer elements.

    `_sift` takes out the elements that are plainly right. `_add_errors` measures the rest, and
    passes on those that may be outside their error bound. `_classify` holds those to that bound.
    """
    reference = output.reference
    figures = FigureStats.empty(reference.fmt, output.report_options)
    stats = VerdictStats(figures, DrawnRuns.empty(reference))
    not_plainly_right = pooled(_sift(output, figures, span))
    to_classify: Iterable[Part] = (_add_errors(output, stats, part) for part in not_plainly_right)
    if reference.sampling.is_cheap_to_repeat:
        to_classify = _in_portions(reference, to_classify)
    for part in to_classify:
        if part.got.size:
            _classify(output, stats, part)
    # Forget the runs that are not drawn, so that a worker sends back few.
    stats.differing.draw()
    return stats


def _sift(output: JudgedOutput, figures: FigureStats, span: Span) -> Iterator[Part]:
    """Adds the elements that are plainly right to the figures, in bulk, and yields the others."""
    can_sift = output.reference.sampling.is_cheap_to_repeat and not output.tensor.uncertainty
    for batch in output.reference.batches(span):
        got = output.values_for(batch)
        if (mask := nonfinite_inputs(batch.cast_inputs.values(), got.size)) is not None:
            figures.add_nonfinite_inputs(output.part(batch, got, np.flatnonzero(mask)))
        is_sifted = can_sift and figures.is_worth_sifting and is_long(got)
        places = figures.sift(got, batch.reference, batch.expected) if is_sifted else None
        if places is None or places.size:
            yield output.part(batch, got, places)


def _add_errors(output: JudgedOutput, stats: VerdictStats, part: Part) -> Part:
    """Adds the elements' errors to the stats, and returns the elements that must be classified."""
    reference, figures = output.reference, stats.figures
    deviation = part.deviation(reference.fmt)
    differing = np.flatnonzero(deviation.differs)
    figures.add(part, deviation, differing)
    if figures.tolerance and (places := figures.tolerance.add(deviation, may_overflow=True)).size:
        failures = Failures.of(part.at(places), reference, output.report_options)
        stats.beyond_tolerance = added(stats.beyond_tolerance, failures)
    for places in (differing, deviation.unbounded):
        stats.differing.add(positions_at(part.positions, places), reference.sampling.run_length)
    far = _find_far(reference, deviation, figures)
    # An error of one ULP cannot fail by itself, unless the bound is certain.
    return part.at(distinct(differing, deviation.unbounded) if reference.bound.is_certain else far)


def _find_far(reference: Reference, deviation: Deviation, figures: FigureStats) -> Array:
    """Returns the places over one ULP off, or NaN or inf on one side. Updates `max_steps` too."""
    # With a smaller ULP error than this, no element can be two ULP from its expected value.
    near = 1.0 if reference.rounding.is_nearest else 0.5
    if not deviation.mismatches or deviation.max_ulp < near:
        return deviation.unbounded
    candidates = np.flatnonzero(deviation.differs & (deviation.ulp >= near))
    ulps = steps_between(deviation.got[candidates], deviation.expected[candidates], deviation.fmt)
    figures.max_steps = max(figures.max_steps, int(ulps.max(initial=0)))
    return distinct(candidates[ulps > 1], deviation.unbounded)


def _in_portions(reference: Reference, parts: Iterable[Part]) -> Iterator[Part]:
    """The same elements, in parts that can each be classified at once."""
    for part in pooled(parts):
        places = reference.sampling.portions(part.each_position)
        yield from map(part.at, places) if len(places) > 1 else [part]


def _classify(output: JudgedOutput, stats: VerdictStats, part: Part) -> None:
    """Holds each element to its error bound, and adds it to the failures of its class."""
    reference = output.reference
    error_classes = part.sample_at(part.each_position).error_classes(part.got)
    if reference.bound.is_certain:
        # Errors of one ULP are among these elements too. They count only if outside the bound.
        is_near = ~is_far(part.got, part.expected, reference.fmt)
        error_classes = np.where(
            is_near & (error_classes != ErrorClass.OUTSIDE), ErrorClass.EXPECTED, error_classes
        )
    stats.figures.forgiven += how_many(error_classes == ErrorClass.NOISE)
    for error_class in map(ErrorClass, np.flatnonzero(np.bincount(error_classes)).tolist()):
        if error_class > ErrorClass.NOISE:
            members = part.at(np.flatnonzero(error_classes == error_class))
            failures = Failures.of(members, reference, output.report_options)
            stats.far[error_class] = added(stats.far.get(error_class), failures)


def locate_clear_misses(output: JudgedOutput, workers: Workers) -> Places | None:
    """A second pass, which finds the results that are clearly not the nearest value."""
    reference, order = output.reference, output.reference.order

    def merged(parts: Iterable[Places | None]) -> Places | None:
        found: Places | None = reduce(added, parts, None)
        return found

    def of_batch(batch: ReferenceBatch) -> Places | None:
        deviation = output.part(batch, output.values_for(batch)).deviation(reference.fmt)
        places = np.flatnonzero(deviation.differs & (deviation.ulp > thresholds.CLEAR_MISS_ULP))
        flat, has_grid = order.flat(batch.start + places), output.report_options.is_plotted
        return (
            Places.of(flat, deviation.got[places], order.shape, has_grid) if places.size else None
        )

    def of_span(span: Span) -> Places | None:
        return merged(map(of_batch, reference.batches(span)))

    return merged(workers.reading(output.tensors).map("placing", of_span, reference.tasks()))
