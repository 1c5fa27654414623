"""A part of the output that is small enough to weigh, and to try every suspect on."""

from functools import cached_property
from typing import Generic, TypeVar

import numpy as np

from bf16cli.commands.check.statistics import VerdictStats
from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.formats.arrays import Array, round_array, spacing
from bf16cli.formats.elements import Format
from bf16cli.formats.encoding import is_far, same_values
from bf16cli.formats.rounding import Rounding
from bf16cli.reference.base import ErrorClass, Reference, ReferenceSample
from bf16cli.stats.positions import distinct, drawn
from bf16cli.stats.sums import how_many
from bf16cli.tensors.tensor import Tensor

AnyReferenceSample = TypeVar("AnyReferenceSample", bound=ReferenceSample, covariant=True)

# The noise of f32 takes a result only just past half a ULP, unless a sum cancels.
CLEAR_MISS = 0.5 + 2.0**-7


@fast_dataclass
class Sample(Generic[AnyReferenceSample]):
    reference: Reference
    reference_sample: AnyReferenceSample
    # The whole output, in its own order of axes.
    output: Tensor
    got: Array
    expected: Array
    # Drawn without regard to errors. The others were drawn because something is off near them.
    is_random: Array

    @property
    def fmt(self) -> Format:
        return self.reference.fmt

    @property
    def exact(self) -> Array:
        return self.reference_sample.exact

    @cached_property
    def differs(self) -> Array:
        return ~same_values(self.got, self.expected)

    @cached_property
    def far(self) -> Array:
        return self.is_far(self.got)

    @cached_property
    def error_classes(self) -> Array:
        error_classes, at = (
            np.full(self.got.size, ErrorClass.EXPECTED),
            np.flatnonzero(self.differs),
        )
        if at.size:
            error_classes[at] = self.reference.at(
                self.reference_sample.positions[at]
            ).error_classes(self.got[at])
        return error_classes

    @cached_property
    def is_distinct(self) -> Array:
        """The first right and the first wrong answer to each problem."""
        witnesses = np.zeros(self.got.size, bool)
        for at in (np.flatnonzero(self.differs), np.flatnonzero(~self.differs)):
            first = np.unique(
                self.reference_sample.identities[at], return_index=True, equal_nan=False
            )[1]
            witnesses[at[first]] = True
        return witnesses

    def are_clear_misses(self, marked: Array) -> bool:
        """Whether those elements are nearly the same as the ones over CLEAR_MISS ULP off."""
        misses = np.abs(self.got - self.exact) > CLEAR_MISS * spacing(self.exact, self.fmt)
        misses &= self.differs
        return how_many(misses & marked) >= 0.9 * how_many(misses | marked)

    def is_far(self, values: Array) -> Array:
        return is_far(values, self.expected, self.fmt)

    def stored(self, values: Array, rounding: Rounding | None = None) -> Array:
        return round_array(values, self.fmt, rounding or self.reference.repeatable_rounding)


def positions_in(stretches: Array, reference: Reference) -> Array:
    """The last stretch may be short."""
    positions: Array = (
        stretches[:, None] * reference.run_length + np.arange(reference.run_length)
    ).ravel()
    inside: Array = positions[positions < reference.order.count]
    return inside


def sample_positions(reference: Reference, stats: VerdictStats) -> tuple[Array, Array]:
    """All, if they are few. Else a third at random, a third that differ, and a third far off."""
    count, run_length = reference.order.count, reference.run_length
    stretches = -(-count // run_length)
    if stretches <= reference.most_sampled_runs:
        return np.arange(count), np.ones(count, bool)
    fair = drawn(reference.most_sampled_runs // 3, stretches)
    off = [stats.differing, *([stats.far[max(stats.far)].stretches] if stats.far else [])]
    chosen = distinct(fair, *(some.settle() for some in off))
    positions = positions_in(chosen, reference)
    is_random = np.repeat(
        fair.take(np.searchsorted(fair, chosen), mode="clip") == chosen, run_length
    )
    return positions, is_random[: positions.size]
