"""All that `op` and `eval` gather from the batches of an emulation."""

import math
from dataclasses import field

import numpy as np

from bf16cli.commands.op.findings import Detectors
from bf16cli.commands.op.record import Alternative, Budget
from bf16cli.fast_dataclass import mutable_dataclass
from bf16cli.formats.arrays import Array, round_array
from bf16cli.ops.accumulators import Stall
from bf16cli.ops.op import Compute
from bf16cli.reference.computation import Computation
from bf16cli.reference.emulation import EmulatedBatch, Emulation
from bf16cli.reference.method import Method
from bf16cli.stats.deviation import Deviation, nonfinite_inputs
from bf16cli.stats.error_stats import ErrorStats, Example, Worst
from bf16cli.stats.mergeable import Stats, first, merged_by
from bf16cli.stats.positions import distinct
from bf16cli.stats.profile import ProfileStats, axis_values
from bf16cli.stats.sums import how_many, ratio, total
from bf16cli.stats.tolerance import ToleranceStats

# Up to this many results are listed one by one.
_MAX_LISTED = 12


def _nonfinite_inputs(batch: EmulatedBatch, method: Method) -> tuple[Array | None, Array | None]:
    """Which elements have a NaN or infinite input as given, and which only once it is cast."""
    size = batch.result.size
    cast = nonfinite_inputs(batch.rounded.values(), size)
    keeps_infinity = not (method.rounding.saturate or math.isfinite(method.fmt.overflow_value))
    if cast is None and keeps_infinity:
        return None, None
    given = nonfinite_inputs(batch.inputs.values(), size)
    return given, cast if cast is None or given is None else cast & ~given


@mutable_dataclass
class BudgetStats(Stats):
    """The total absolute error from each of its three sources."""

    inputs: float = 0.0
    arithmetic: float = 0.0
    output: float = 0.0

    def add(self, batch: EmulatedBatch, deviation: Deviation, method: Method) -> None:
        def distance(later: Array, earlier: Array) -> float:
            gaps = later - earlier
            np.abs(gaps, out=gaps)
            if deviation.unmeasured is not None:
                gaps[deviation.unmeasured] = 0
            size = total(gaps)
            return size if size < np.inf else total(gaps[np.isfinite(gaps)])

        # The best that a kernel can do with the cast inputs is to round their exact result once.
        best = batch.result
        if method.compute is not Compute.IDEAL:
            best = round_array(batch.exact, method.fmt, method.rounding, batch.start)
        self.inputs += distance(batch.exact, batch.reference)
        self.arithmetic += distance(batch.result, best)
        self.output += distance(best, batch.exact)

    def record(self) -> Budget:
        parts = self.inputs, self.arithmetic, self.output
        whole = self.inputs + self.arithmetic + self.output
        return Budget(*(ratio(part, whole) for part in parts))


@mutable_dataclass
class AlternativeStats(Stats):
    """The errors of another way to compute the results."""

    errors: ErrorStats = field(default_factory=lambda: ErrorStats(Worst(0)))
    # Every result, if there are few.
    listed: list[float] = field(default_factory=list)

    def add(self, deviation: Deviation, computation: Computation) -> None:
        self.errors.add(deviation, 0, {})
        if computation.order.count <= _MAX_LISTED:
            self.listed += deviation.got.tolist()

    def record(self, computation: Computation) -> Alternative:
        errors = self.errors.record(computation.fmt, computation.order.index)
        sizes = errors.abs_error, errors.rel_error, errors.ulp_error
        return Alternative(*sizes, errors.nonfinite_mismatches, self.listed or None)


@mutable_dataclass
class OpStats(Stats):
    errors: ErrorStats
    tolerance: ToleranceStats | None
    profile: ProfileStats | None
    detectors: Detectors
    budget: BudgetStats = field(default_factory=BudgetStats)
    alternatives: dict[str, AlternativeStats] = field(default_factory=dict)
    result_total: float = 0.0
    reference_total: float = 0.0
    # Every element, if there are few.
    listed: list[Example] = field(default_factory=list)
    # The first sum that stops growing, and the number of rows in which one does.
    stall: Stall | None = merged_by(first, None)
    stalled_rows: int = 0

    def add(self, batch: EmulatedBatch, computation: Computation, emulation: Emulation) -> None:
        fmt, start, inputs, reference = computation.fmt, batch.start, batch.inputs, batch.reference
        deviation = Deviation(batch.result, reference, round_array(reference, fmt), fmt)
        nonfinite, overflowed = _nonfinite_inputs(batch, computation.method)
        if deviation.unmeasured is not None and inputs and emulation.may_overflow_f64:
            # The true result is finite there, so an infinite one is wrong although both agree.
            outgrown = np.isinf(reference) & (True if nonfinite is None else ~nonfinite)
            deviation.unbounded = distinct(deviation.unbounded, np.flatnonzero(outgrown))
        self.errors.add(deviation, start, inputs)
        self.errors.nonfinite_inputs += 0 if nonfinite is None else how_many(nonfinite)
        self.budget.add(batch, deviation, computation.method)
        self.detectors.add(batch, deviation, overflowed, computation)
        if emulation.has_totals:
            self.result_total += total(batch.result)
            self.reference_total += total(reference)
        if self.tolerance:
            self.tolerance.add(deviation)
        if self.profile:
            self.profile.add(deviation, axis_values(inputs, reference))
        if computation.order.count <= _MAX_LISTED:
            self.listed += [Example.of(deviation, n, start, inputs) for n in range(reference.size)]
        for label, results in batch.alternatives.items():
            other = Deviation(results, reference, deviation.expected, fmt)
            self.add_alternative(label, other, computation)
        for stall in batch.stalls:
            self.stall, self.stalled_rows = self.stall or stall, self.stalled_rows + stall.rows

    def add_alternative(self, label: str, deviation: Deviation, computation: Computation) -> None:
        self.alternatives.setdefault(label, AlternativeStats()).add(deviation, computation)
