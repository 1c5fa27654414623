"""The tolerances that a user sets."""

import numpy as np

from bf16cli.fast_dataclass import fast_dataclass, mutable_dataclass
from bf16cli.formats.arrays import Array
from bf16cli.report.records import GateResult
from bf16cli.stats.deviation import Deviation
from bf16cli.stats.mergeable import Stats, first, merged_by


@fast_dataclass
class Tolerance:
    max_ulp: float | None = None
    rtol: float | None = None
    atol: float | None = None

    def failures(self, d: Deviation) -> Array:
        """The positions that fail. The limits are f64, so that none is rounded to f32."""
        fails = np.zeros(d.got.size, bool)
        fails[d.unbounded] = True
        if self.max_ulp is not None:
            fails |= d.ulp > np.float64(self.max_ulp)
        if self.rtol is not None or self.atol is not None:
            fails |= d.absolute > np.float64(self.rtol or 0) * d.size + (self.atol or 0)
        return np.flatnonzero(fails)


@mutable_dataclass
class ToleranceStats(Stats):
    tolerance: Tolerance = merged_by(first)
    failures: int = 0
    # How many elements would fail even if each were correctly rounded.
    floor_failures: int = 0

    def add(self, d: Deviation, may_overflow: bool = False) -> Array:
        """Counts the failures, and how many a correctly rounded output would have.

        Returns the places of the failures.
        """
        failures = self.tolerance.failures(d)
        correctly_rounded = Deviation(d.expected, d.reference, d.expected, d.fmt, may_overflow)
        self.failures += failures.size
        self.floor_failures += self.tolerance.failures(correctly_rounded).size
        return failures

    def record(self) -> GateResult:
        return GateResult(
            **vars(self.tolerance),
            failures=self.failures,
            floor_failures=self.floor_failures,
            passed=not self.failures,
        )
