"""The tolerances that a user sets, and what else is asked of a run."""

from dataclasses import dataclass, field

import numpy as np

from bf16cli.analysis.measures.deviation import Deviation
from bf16cli.analysis.measures.statistics import Sums
from bf16cli.analysis.records import GateResult
from bf16cli.formats.arrays import Array


@dataclass(frozen=True)
class Gate:
    max_ulp: float | None = None
    rtol: float | None = None
    atol: float | None = None

    def __bool__(self) -> bool:
        return self != Gate()

    def failures(self, deviation: Deviation) -> Array:
        """The positions that fail. The limits are f64, so that none is rounded to f32."""
        fails = np.zeros(deviation.result.size, bool)
        fails[deviation.one_sided] = True
        if self.max_ulp is not None:
            fails |= deviation.ulp > np.float64(self.max_ulp)
        if self.rtol is not None or self.atol is not None:
            allowed = np.float64(self.rtol or 0) * deviation.size + (self.atol or 0)
            fails |= deviation.absolute > allowed
        return np.flatnonzero(fails)

    def count(self, deviation: Deviation, sums: Sums) -> Array:
        """Counts the failures, and those that correct rounding would have too."""
        d, failures = deviation, self.failures(deviation)
        floor = Deviation(d.given_expected, d.given_reference, d.given_expected, d.fmt, d.apart)
        sums.add(failures=failures.size, floor_failures=self.failures(floor).size)
        return failures

    def record(self, sums: Sums) -> GateResult | None:
        if not self:
            return None
        failures = sums["failures"]
        return GateResult(
            self.max_ulp, self.rtol, self.atol, failures, sums["floor_failures"], not failures
        )


@dataclass(frozen=True)
class Wishes:
    """What is wanted beside the statistics."""

    top: int = 5
    gate: Gate = field(default_factory=Gate)
    results: bool = False
    profile: bool = False
