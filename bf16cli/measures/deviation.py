"""How far one batch of results lies from its reference, element by element."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np

from bf16cli.formats.arrays import Array, spacing
from bf16cli.formats.elements import Format
from bf16cli.formats.encoding import same_values
from bf16cli.measures.sums import how_many, is_blocked, largest, norm

# A result that is off by this share of its reference is damaged.
DAMAGED = 0.25
# Where under this share of the elements matter, picking them out beats a pass over all.
SPARSE = 1 / 32
NO_POSITIONS: Array = np.empty(0, np.intp)


def nonfinite_inputs(inputs: Iterable[Array], size: int) -> Array | None:
    """Which elements have an input that is NaN or infinite, if any has."""
    masks = [~finite for values in inputs if not (finite := np.isfinite(values)).all()]
    if not masks:
        return None
    found: Array = np.logical_or.reduce([np.broadcast_to(mask, size) for mask in masks])
    return found


class Deviation:
    """An element with a NaN or an infinity on either side has errors of 0, so positions hold."""

    def __init__(
        self, got: Array, reference: Array, expected: Array, fmt: Format, may_overflow: bool = False
    ) -> None:
        """With `may_overflow`, it is right to overflow where the expected value does."""
        self.got, self.reference, self.expected, self.fmt = got, reference, expected, fmt
        self.measured = got.size
        self.unmeasured: Array | None = None
        # The positions that have a NaN or an infinity on one side only.
        self.unbounded = NO_POSITIONS
        # Which measured elements are not the expected value.
        self.differs: Array = got != expected
        self.mismatches = how_many(self.differs)
        if is_blocked(reference) and self._measure(got, reference):
            is_in_doubt = may_overflow and self.mismatches and largest(self.size) > fmt.max_value
            if not is_in_doubt:
                return
        wanted = expected if may_overflow else reference
        skipped = ~(np.isfinite(got) & np.isfinite(reference) & np.isfinite(wanted))
        if skipped.any():
            self.unbounded = np.flatnonzero(skipped & ~same_values(got, wanted))
            self.measured, self.unmeasured = got.size - how_many(skipped), skipped
            self.differs &= ~skipped
            self.mismatches = how_many(self.differs)
            got, reference = np.where(skipped, 0, got), np.where(skipped, 0, reference)
        self._measure(got, reference.astype(np.float64, copy=False))

    def _measure(self, got: Array, reference: Array) -> bool:
        """False if the errors do not fit the reference's own type."""
        self.absolute: Array = got - reference
        np.abs(self.absolute, out=self.absolute)
        self.size: Array = np.abs(reference)
        self.ulp: Array = spacing(self.size, self.fmt)
        np.divide(self.absolute, self.ulp, out=self.ulp)
        self.relative: Array = self.absolute / self.size
        self.max_ulp, self.max_relative = largest(self.ulp), largest(self.relative)
        self.zero_references = 0
        if not self.max_relative < np.inf:
            is_zero = self.size == 0
            self.zero_references = how_many(is_zero)
            self.relative = self.absolute * ~is_zero / (self.size + is_zero)
            self.max_relative = largest(self.relative)
        return self.max_ulp < np.inf and self.max_relative < np.inf

    @cached_property
    def absolute_norm(self) -> float:
        return norm(self.absolute)

    @cached_property
    def differing(self) -> Array | slice:
        """Selects the mismatches, and perhaps other measured elements if that is quicker."""
        is_sparse = self.mismatches < SPARSE * self.got.size or self.unmeasured is not None
        return self.differs.nonzero()[0] if is_sparse else slice(None)

    @cached_property
    def damaged(self) -> Array:
        if self.max_relative < DAMAGED and not (self.zero_references and self.max_ulp > 1):
            return self.unbounded
        is_off = self.relative >= DAMAGED
        if self.zero_references:
            is_off |= (self.size == 0) & (self.absolute > 0)
        is_off[self.unbounded] = True
        return is_off.nonzero()[0]
