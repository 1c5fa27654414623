"""All that `op` and `eval` gather from the batches."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from bf16cli.commands.op.findings.detector import Elements, Watch
from bf16cli.commands.op.findings.sums import SUMS
from bf16cli.formats.arrays import Array, round_array
from bf16cli.ops.accumulators import Stall
from bf16cli.ops.expression import walk
from bf16cli.ops.op import Compute
from bf16cli.reference.formula.job import Batch
from bf16cli.reference.formula.problem import Problem
from bf16cli.stats.deviation import Deviation, nonfinite_inputs
from bf16cli.stats.error_stats import ErrorStats, Example, Worst
from bf16cli.stats.mergeable import Stats, first, merged_by
from bf16cli.stats.positions import distinct
from bf16cli.stats.profile import ProfileStats, axis_values
from bf16cli.stats.sums import how_many, total
from bf16cli.stats.tolerance import GateStats
from bf16cli.tensors.tensor import CHUNK

# Up to this many results are listed one by one.
FEW = 12


def _may_outgrow_f64(problem: Problem) -> bool:
    """Otherwise an infinite reference is a pole, such as log(0), and so the exact result."""
    return any(node.function in ("exp", "expm1", "pow") for node in walk(problem.exact.root))


def _nonfinite_inputs(problem: Problem, batch: Batch) -> tuple[Array | None, Array | None]:
    """Which elements have a NaN or infinite input as given, and which only once it is cast."""
    size = batch.outputs[0].size
    cast = nonfinite_inputs(batch.rounded.values(), size)
    keeps_infinity = not (
        problem.method.rounding.saturate or math.isfinite(problem.fmt.overflow_value)
    )
    if cast is None and keeps_infinity:
        return None, None
    given = nonfinite_inputs(batch.inputs.values(), size)
    return given, cast if cast is None or given is None else cast & ~given


def _elements(
    batch: Batch, outputs: Mapping[str, Array], d: Deviation, overflowed: Array | None
) -> Elements:
    return Elements(
        result=d.got,
        reference=d.reference,
        exact=outputs["exact"],
        from_output=outputs.get("from output", d.got),
        absolute=d.absolute,
        inputs=list(batch.inputs.values()),
        rounded=list(batch.rounded.values()),
        sums={label: outputs[label] for label in SUMS if label in outputs},
        has_overflowed_input=overflowed,
    )


@dataclass
class AlternativeTally(Stats):
    errors: ErrorStats = field(default_factory=lambda: ErrorStats(Worst(0)))
    few: list[float] = field(default_factory=list)


@dataclass
class OpStats(Stats):
    errors: ErrorStats
    gate: GateStats | None
    profile: ProfileStats | None
    watches: dict[str, Watch]
    alternatives: dict[str, AlternativeTally]
    # The absolute error that comes from the inputs, the arithmetic and the output.
    budget: Array = field(default_factory=lambda: np.zeros(3))
    result_total: float = 0.0
    reference_total: float = 0.0
    few: list[Example] = field(default_factory=list)
    stall: Stall | None = merged_by(first, None)
    stalled_rows: int = 0
    _damaged: list[Elements] = field(default_factory=list)

    def add(self, problem: Problem, batch: Batch, outputs: Mapping[str, Array]) -> None:
        fmt, start, inputs = problem.fmt, batch.start, batch.inputs
        result, reference = outputs["result"], outputs["reference"]
        d = Deviation(result, reference, round_array(reference, fmt), fmt)
        nonfinite, overflowed = _nonfinite_inputs(problem, batch)
        if d.unmeasured is not None and inputs and _may_outgrow_f64(problem):
            outgrown = np.isinf(reference) & (True if nonfinite is None else ~nonfinite)
            d.unbounded = distinct(d.unbounded, np.flatnonzero(outgrown))
        self.errors.add(d, start, inputs)
        self.errors.nonfinite_inputs += 0 if nonfinite is None else how_many(nonfinite)
        self._add_budget(problem, d, outputs["exact"], start)
        self._watch(problem, _elements(batch, outputs, d, overflowed), d)
        if problem.call.reduction or problem.rows:
            self.result_total += total(result)
            self.reference_total += total(reference)
        if self.gate:
            self.gate.add(d)
        if self.profile:
            self.profile.add(d, axis_values(inputs, reference))
        is_few = problem.job.result_count <= FEW
        if is_few:
            self.few += [Example.of(d, at, start, inputs) for at in range(result.size)]
        for label, other in self.alternatives.items():
            other.errors.add(Deviation(outputs[label], reference, d.expected, fmt), start, inputs)
            other.few += outputs[label].tolist() if is_few else []
        for stall in batch.stalls:
            self.stall, self.stalled_rows = self.stall or stall, self.stalled_rows + stall.rows

    def _add_budget(self, problem: Problem, d: Deviation, exact: Array, start: int) -> None:
        method = problem.method
        is_ideal = method.compute is Compute.IDEAL
        best = d.got if is_ideal else round_array(exact, d.fmt, method.rounding, start)
        for part, (later, earlier) in enumerate(
            ((exact, d.reference), (d.got, best), (best, exact))
        ):
            gap = later - earlier
            np.abs(gap, out=gap)
            if d.unmeasured is not None:
                gap[d.unmeasured] = 0
            size = total(gap)
            self.budget[part] += size if size < np.inf else total(gap[np.isfinite(gap)])

    def _watch(self, problem: Problem, seen: Elements, d: Deviation) -> None:
        for watch in self.watches.values():
            if not watch.needs_damage:
                watch.add(seen, problem)
        if (damaged := d.damaged()).size:
            self._damaged.append(seen.at(damaged))
            if sum(part.result.size for part in self._damaged) > CHUNK // 4:
                self.examine_damage(problem)

    def examine_damage(self, problem: Problem) -> None:
        """Damaged elements are few, so those of many batches are examined together."""
        if self._damaged:
            damage, self._damaged = self._damaged[0].followed_by(self._damaged[1:]), []
            for watch in self.watches.values():
                if watch.needs_damage:
                    watch.add(damage, problem)
