"""How far one batch of results lies from its reference, element by element."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np

from bf16cli.analysis.measures.sums import how_many, is_blocked, largest
from bf16cli.formats.arrays import Array, spacing
from bf16cli.formats.elements import Format
from bf16cli.formats.encoding import same_values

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
    """Elements that cannot be measured are set to zero on both sides, so positions still hold."""

    def __init__(
        self,
        result: Array,
        reference: Array,
        expected: Array,
        fmt: Format,
        apart: Array | None = None,
    ) -> None:
        self.fmt, self.apart = fmt, apart
        self.given_result, self.given_reference, self.given_expected = result, reference, expected
        self.result, self.reference, self.expected = result, reference, expected
        self.measured = result.size
        self.unmeasured: Array | None = None
        # The positions that have a NaN or an infinity on one side only.
        self.one_sided = NO_POSITIONS
        if apart is None and is_blocked(reference) and self._measure():
            return
        skipped = ~(np.isfinite(result) & np.isfinite(reference))
        if apart is not None or skipped.any():
            differs = skipped & ~same_values(result, reference)
            self.one_sided = np.flatnonzero(differs if apart is None else differs & ~apart)
            self.unmeasured = skipped if apart is None else skipped | apart
            self.measured -= how_many(self.unmeasured)
            self.result, self.reference, self.expected = (
                np.where(self.unmeasured, 0, side) for side in (result, reference, expected)
            )
        self.reference = self.reference.astype(np.float64, copy=False)
        self._measure()

    def _measure(self) -> bool:
        """False if the errors do not fit the reference's own type."""
        self.absolute: Array = self.result - self.reference
        np.abs(self.absolute, out=self.absolute)
        self.size: Array = np.abs(self.reference)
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
    def differs(self) -> Array:
        """Which measured results are not the expected value."""
        differs: Array = self.result != self.expected
        return differs

    @cached_property
    def mismatches(self) -> int:
        return how_many(self.differs)

    @cached_property
    def differing(self) -> Array | slice:
        """Selects the mismatches, and perhaps other elements too if that is quicker."""
        is_sparse = self.mismatches < SPARSE * self.result.size
        return self.differs.nonzero()[0] if is_sparse else slice(None)

    @cached_property
    def damaged(self) -> Array:
        if self.max_relative < DAMAGED and not (self.zero_references and self.max_ulp > 1):
            return self.one_sided
        is_off = self.relative >= DAMAGED
        if self.zero_references:
            is_off |= (self.size == 0) & (self.absolute > 0)
        is_off[self.one_sided] = True
        return is_off.nonzero()[0]
