"""A sample of the output that is small enough for statistical tests and for every fault model."""

from functools import cached_property, reduce
from typing import Generic, TypeVar

import numpy as np

from bf16cli.commands.check import thresholds
from bf16cli.commands.check.elements import JudgedOutput
from bf16cli.commands.check.statistics import VerdictStats
from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.formats.arrays import Array, round_array, spacing
from bf16cli.formats.elements import Format
from bf16cli.formats.encoding import is_far, same_values
from bf16cli.formats.rounding import Rounding
from bf16cli.reference.base import ErrorClass, Reference, ReferenceSample
from bf16cli.stats.positions import NO_POSITIONS, distinct, drawn, first_of_each
from bf16cli.stats.sums import how_many
from bf16cli.tensors.tensor import Tensor

AnyReferenceSample = TypeVar("AnyReferenceSample", bound=ReferenceSample, covariant=True)

# A part of a sample holds this many runs, and of those at most so many errors and as many other
# elements. A fault that fits 90% of the runs fits under half of 16 about once in 170,000 times.
_SCREENED_RUNS, _SCREENED_ELEMENTS = 16, 4096


@fast_dataclass
class Sample(Generic[AnyReferenceSample]):
    """Some elements of the output, beside the reference at the same positions.

    Each array, and each mask that a property gives, has one entry for each sampled element.
    """

    reference: Reference
    reference_sample: AnyReferenceSample
    # The whole output, in its own order of axes.
    output: Tensor
    got: Array
    expected: Array
    # A mask of the elements that were drawn at random. The others were drawn because something is
    # off near them, so they would distort a mean or a share.
    is_random: Array

    @property
    def fmt(self) -> Format:
        return self.reference.fmt

    @property
    def exact(self) -> Array:
        return self.reference_sample.exact

    @property
    def is_worth_screening(self) -> bool:
        """Whether it saves time to try something on a part of the sample first."""
        is_large = self.got.size > 3 * _SCREENED_ELEMENTS
        return is_large and self.reference.sampling.is_cheap_to_repeat

    @cached_property
    def differs(self) -> Array:
        return ~same_values(self.got, self.expected)

    @cached_property
    def far(self) -> Array:
        """A mask of the elements that are more than one ULP from their expected value."""
        return self.is_far(self.got)

    @cached_property
    def error_classes(self) -> Array:
        error_classes = np.full(self.got.size, ErrorClass.EXPECTED)
        error_classes[self.differs] = self.classes_of(self.got, self.differs)
        return error_classes

    def classes_of(self, values: Array, mask: Array) -> Array:
        """The error classes that these values would have, at the masked elements."""
        positions, values = self.reference_sample.positions[mask], values[mask]
        portions = (at for at in self.reference.sampling.portions(positions) if at.size)
        classes = [self.reference.at(positions[at]).error_classes(values[at]) for at in portions]
        return np.concatenate(classes or [NO_POSITIONS])

    @property
    def is_rounding_error(self) -> Array:
        """A mask that leaves out the errors that have another known source than rounding.

        A kink, an overflow in f32 or a flush to zero has a size and a direction of its own.
        """
        classes = self.error_classes
        return np.logical_or(classes <= ErrorClass.NOISE, classes > ErrorClass.FLUSHED)

    @cached_property
    def is_distinct(self) -> Array:
        """A mask of the independent samples.

        Elements with the same inputs and reference err alike, so only the first match and the first
        mismatch of each such group count in statistics.
        """
        mask, identities = np.zeros(self.got.size, bool), self.reference_sample.identities
        for at in (np.flatnonzero(self.differs), np.flatnonzero(~self.differs)):
            mask[at[first_of_each(identities[at])]] = True
        return mask

    def near_some(self, mask: Array) -> Array:
        """The places of a small part of the sample: the runs of a fair few of the masked elements.

        It also holds the worst error and a far one, so that it shows the same kinds of error.
        """
        masked, runs = np.flatnonzero(mask), self.reference_sample.positions
        runs = runs // self.reference.sampling.run_length
        chosen = masked[drawn(_SCREENED_RUNS, masked.size)]
        is_near = reduce(np.logical_or, (runs == run for run in runs[chosen]), mask & False)
        # Of long runs only some elements are kept, in each case with and without the mask.
        parts = (np.flatnonzero(is_near & each) for each in (mask, ~mask))
        kept = (part[:: 1 + part.size // _SCREENED_ELEMENTS] for part in parts)
        return distinct(*kept, np.array([self.error_classes.argmax(), self.far.argmax()]))

    def at(self, places: Array) -> "Sample[ReferenceSample]":
        """A part of the sample."""
        reference_sample = self.reference.at(self.reference_sample.positions[places])
        columns = (values[places] for values in (self.got, self.expected, self.is_random))
        part = Sample(self.reference, reference_sample, self.output, *columns)
        # These cost the most to work out, and the second depends on the other elements.
        vars(part).update(
            error_classes=self.error_classes[places], is_distinct=self.is_distinct[places]
        )
        return part

    def has_enough_errors_above(self, error_class: ErrorClass) -> bool:
        """Whether enough errors are of a worse class to show a trend, or to prove a mistake."""
        share = int(thresholds.SMALL_OUTPUT_SHARE * self.got.size)
        needed = min(thresholds.MIN_SAMPLES, max(thresholds.SMALL_OUTPUT_SAMPLES, share))
        return how_many(self.error_classes > error_class) >= needed

    def are_clear_misses(self, mask: Array) -> bool:
        """Whether the mask selects just the clearly misrounded elements, give or take a few."""
        limit = thresholds.CLEAR_MISS_ULP * spacing(self.exact, self.fmt)
        misses = self.differs & (np.abs(self.got - self.exact) > limit)
        return how_many(misses & mask) >= thresholds.NEARLY_ALL * how_many(misses | mask)

    def is_far(self, values: Array) -> Array:
        return is_far(values, self.expected, self.fmt)

    def stored(self, values: Array, rounding: Rounding | None = None) -> Array:
        """The values as a kernel would store them in the output's format."""
        return round_array(values, self.fmt, rounding or self.reference.repeatable_rounding)


def draw_sample(output: JudgedOutput, stats: VerdictStats) -> Sample[ReferenceSample]:
    """`stats` tells where the errors are, so that the sample holds some however rare they are."""
    reference = output.reference
    positions, is_random = _sample_positions(reference, stats)
    reference_sample = reference.at(positions)
    expected = reference_sample.expected(reference)
    got = output.values_at(positions, expected)
    return Sample(reference, reference_sample, output.tensor, got, expected, is_random)


def _sample_positions(reference: Reference, stats: VerdictStats) -> tuple[Array, Array]:
    """The positions to sample, and a mask of those that were drawn at random.

    A small output is taken whole. Of a large one, runs of neighbours are drawn: a third at random,
    a third that hold a mismatch, and a third that hold an error of the worst class.
    """
    count, run_length = reference.order.count, reference.sampling.run_length
    run_count = -(-count // run_length)
    if run_count <= reference.sampling.max_runs:
        return np.arange(count), np.ones(count, bool)
    random = drawn(stats.differing.limit, run_count)
    worst = [stats.far[max(stats.far)].runs.draw()] if stats.far else []
    runs = distinct(random, stats.differing.draw(), *worst)
    positions = positions_in(runs, reference)
    is_random = random.take(np.searchsorted(random, runs), mode="clip") == runs
    return positions, np.repeat(is_random, run_length)[: positions.size]


def positions_in(runs: Array, reference: Reference) -> Array:
    """The positions of the elements in the runs with those numbers. The last run may be short."""
    length = reference.sampling.run_length
    positions = (runs[:, None] * length + np.arange(length)).ravel()
    inside: Array = positions[positions < reference.order.count]
    return inside
