"""A part of the output that is small enough to weigh, and to try every suspect on."""

from functools import cached_property
from typing import Generic, TypeVar

import numpy as np

from bf16cli.analysis.judging.standard import Excerpt, Grade, Standard
from bf16cli.analysis.judging.tally import VerdictTally
from bf16cli.formats.arrays import Array, round_array, spacing
from bf16cli.formats.elements import Format
from bf16cli.formats.encoding import same_values, steps_between
from bf16cli.formats.rounding import Rounding
from bf16cli.frozen import frozen
from bf16cli.measures.positions import distinct, drawn
from bf16cli.measures.sums import how_many
from bf16cli.tensors.tensor import Tensor

AnyExcerpt = TypeVar("AnyExcerpt", bound=Excerpt, covariant=True)

# The noise of f32 takes a result only just past half a ULP, unless a sum cancels.
CLEAR_MISS = 0.5 + 2.0**-7


def is_far(values: Array, expected: Array, fmt: Format) -> Array:
    """More than one step from the expected value, or NaN or inf on one side."""
    is_near = np.isfinite(values) & np.isfinite(expected)
    is_near &= steps_between(values, expected, fmt) <= 1
    far: Array = ~is_near & ~same_values(values, expected)
    return far


@frozen
class Sample(Generic[AnyExcerpt]):
    standard: Standard
    excerpt: AnyExcerpt
    # The whole output, in its own order of axes.
    output: Tensor
    got: Array
    expected: Array
    # Drawn without regard to errors. The others were drawn because something is off near them.
    is_fair: Array

    @property
    def fmt(self) -> Format:
        return self.standard.fmt

    @property
    def exact(self) -> Array:
        return self.excerpt.exact

    @cached_property
    def differs(self) -> Array:
        return ~same_values(self.got, self.expected)

    @cached_property
    def far(self) -> Array:
        return self.is_far(self.got)

    @cached_property
    def grades(self) -> Array:
        grades, at = np.full(self.got.size, Grade.EXPECTED), np.flatnonzero(self.differs)
        if at.size:
            grades[at] = self.standard.at(self.excerpt.positions[at]).grades(self.got[at])
        return grades

    @cached_property
    def is_witness(self) -> Array:
        """The first right and the first wrong answer to each problem."""
        witnesses = np.zeros(self.got.size, bool)
        for at in (np.flatnonzero(self.differs), np.flatnonzero(~self.differs)):
            first = np.unique(self.excerpt.identities[at], return_index=True, equal_nan=False)[1]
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
        return round_array(values, self.fmt, rounding or self.standard.sound_rounding)


def positions_in(stretches: Array, standard: Standard) -> Array:
    """The last stretch may be short."""
    positions: Array = (stretches[:, None] * standard.stretch + np.arange(standard.stretch)).ravel()
    inside: Array = positions[positions < standard.order.count]
    return inside


def sample_positions(standard: Standard, tally: VerdictTally) -> tuple[Array, Array]:
    """All, if they are few. Else a third at random, a third that differ, and a third far off."""
    count, stretch = standard.order.count, standard.stretch
    stretches = -(-count // stretch)
    if stretches <= standard.affordable_stretches:
        return np.arange(count), np.ones(count, bool)
    fair = drawn(standard.affordable_stretches // 3, stretches)
    off = [tally.differing, *([tally.far[max(tally.far)].stretches] if tally.far else [])]
    chosen = distinct(fair, *(some.settle() for some in off))
    positions = positions_in(chosen, standard)
    is_fair = np.repeat(fair.take(np.searchsorted(fair, chosen), mode="clip") == chosen, stretch)
    return positions, is_fair[: positions.size]
