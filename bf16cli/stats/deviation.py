"""How far one batch of results lies from its reference, element by element."""

import math
from collections.abc import Iterable

import numpy as np

from bf16cli.formats.arrays import Array, spacing
from bf16cli.formats.elements import Format
from bf16cli.formats.encoding import same_values
from bf16cli.stats import thresholds
from bf16cli.stats.positions import NO_POSITIONS
from bf16cli.stats.sums import how_many, is_long, largest


def nonfinite_inputs(inputs: Iterable[Array], size: int) -> Array | None:
    """Which elements have an input that is NaN or infinite, if any has."""
    # If the sum of squares is finite, then so is every value, and one pass has shown it.
    doubtful = (values for values in inputs if not math.isfinite(values @ values))
    masks = [~finite for values in doubtful if not (finite := np.isfinite(values)).all()]
    if not masks:
        return None
    found: Array = np.logical_or.reduce([np.broadcast_to(mask, size) for mask in masks])
    return found


class Distances:
    """Each element's absolute, relative and ULP error, in the reference's own type."""

    def __init__(self, got: Array, reference: Array, fmt: Format) -> None:
        self.got, self.measured = got, got.size
        # The places that have a NaN or an infinity on one side only, once those are left out.
        self.unbounded = NO_POSITIONS
        self._damaged: Array | None = None
        self.absolute: Array = got - reference
        np.abs(self.absolute, out=self.absolute)
        self.size: Array = np.abs(reference)
        self.ulp: Array = spacing(self.size, fmt)
        np.divide(self.absolute, self.ulp, out=self.ulp)
        self.relative: Array = self.absolute / self.size

    def leave_out(self, places: Array) -> None:
        """Sets these elements' errors to zero, so that no sum counts them and no index shifts."""
        self.measured -= places.size
        for values in (self.absolute, self.size, self.ulp, self.relative):
            values[places] = 0

    def find_maxima(self) -> bool:
        """Finds the largest errors, and returns whether they are finite.

        A reference of zero gets a relative error of zero.
        """
        self.max_ulp, self.max_relative = largest(self.ulp), largest(self.relative)
        self.nonzero_references = self.measured
        if not self.max_relative < np.inf:
            is_zero = self.size == 0
            self.nonzero_references = is_zero.size - how_many(is_zero)
            self.relative = self.absolute * ~is_zero / (self.size + is_zero)
            self.max_relative = largest(self.relative)
        return self.max_ulp < np.inf and self.max_relative < np.inf

    def damaged(self) -> Array:
        """The places of the results that have lost most of their digits."""
        misses_a_zero = self.nonzero_references < self.measured and self.max_ulp > 1
        if self.max_relative < thresholds.DAMAGED_ERROR and not misses_a_zero:
            return self.unbounded
        if self._damaged is None:
            is_off = self.relative >= thresholds.DAMAGED_ERROR
            if self.nonzero_references < self.measured:
                is_off |= (self.size == 0) & (self.absolute > 0)
            is_off[self.unbounded] = True
            self._damaged = np.flatnonzero(is_off)
        return self._damaged


class Deviation(Distances):
    """The errors, and which results differ from the correctly rounded (expected) values.

    NaN and infinity are counted, but not measured.
    """

    def __init__(
        self, got: Array, reference: Array, expected: Array, fmt: Format, may_overflow: bool = False
    ) -> None:
        """With `may_overflow`, it is right to overflow where the expected value does."""
        self.reference, self.expected, self.fmt = reference, expected, fmt
        self.unmeasured: Array | None = None
        # Which measured elements are not the expected value.
        self.differs: Array = got != expected
        self.mismatches = how_many(self.differs)
        if is_long(reference):
            super().__init__(got, reference, fmt)
            may_be_overflow = may_overflow and self.mismatches
            if self.find_maxima() and not (may_be_overflow and largest(self.size) > fmt.max_value):
                return
        super().__init__(got, reference.astype(np.float64, copy=False), fmt)
        wanted = expected if may_overflow else reference
        skipped = ~(np.isfinite(got) & np.isfinite(reference) & np.isfinite(wanted))
        if skipped.any():
            self.unmeasured = skipped
            self.unbounded = np.flatnonzero(skipped & ~same_values(got, wanted))
            self.differs &= ~skipped
            self.mismatches = how_many(self.differs)
            self.leave_out(np.flatnonzero(skipped))
        self.find_maxima()
