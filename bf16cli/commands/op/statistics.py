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
from bf16cli.reference.formula.bound_call import BoundCall
from bf16cli.reference.formula.loop import Batch
from bf16cli.stats.deviation import Deviation, nonfinite_inputs
from bf16cli.stats.error_stats import ErrorStats, Example, Worst
from bf16cli.stats.mergeable import Stats, first, merged_by
from bf16cli.stats.positions import distinct
from bf16cli.stats.profile import ProfileStats, axis_values
from bf16cli.stats.sums import how_many, total
from bf16cli.stats.tolerance import ToleranceStats
from bf16cli.tensors.tensor import CHUNK

# Up to this many results are listed one by one.
FEW = 12


def _may_outgrow_f64(bound_call: BoundCall) -> bool:
    """Otherwise an infinite reference is a pole, such as log(0), and so the exact result."""
    return any(node.function in ("exp", "expm1", "pow") for node in walk(bound_call.exact.root))


def _nonfinite_inputs(bound_call: BoundCall, batch: Batch) -> tuple[Array | None, Array | None]:
    """Which elements have a NaN or infinite input as given, and which only once it is cast."""
    size = batch.outputs[0].size
    cast = nonfinite_inputs(batch.rounded.values(), size)
    keeps_infinity = not (
        bound_call.method.rounding.saturate or math.isfinite(bound_call.fmt.overflow_value)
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
    gate: ToleranceStats | None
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

    def add(self, bound_call: BoundCall, batch: Batch, outputs: Mapping[str, Array]) -> None:
        fmt, start, inputs = bound_call.fmt, batch.start, batch.inputs
        result, reference = outputs["result"], outputs["reference"]
        d = Deviation(result, reference, round_array(reference, fmt), fmt)
        nonfinite, overflowed = _nonfinite_inputs(bound_call, batch)
        if d.unmeasured is not None and inputs and _may_outgrow_f64(bound_call):
            outgrown = np.isinf(reference) & (True if nonfinite is None else ~nonfinite)
            d.unbounded = distinct(d.unbounded, np.flatnonzero(outgrown))
        self.errors.add(d, start, inputs)
        self.errors.nonfinite_inputs += 0 if nonfinite is None else how_many(nonfinite)
        self._add_budget(bound_call, d, outputs["exact"], start)
        self._watch(bound_call, _elements(batch, outputs, d, overflowed), d)
        if bound_call.call.reduction or bound_call.rows:
            self.result_total += total(result)
            self.reference_total += total(reference)
        if self.gate:
            self.gate.add(d)
        if self.profile:
            self.profile.add(d, axis_values(inputs, reference))
        is_few = bound_call.loop.result_count <= FEW
        if is_few:
            self.few += [Example.of(d, at, start, inputs) for at in range(result.size)]
        for label, other in self.alternatives.items():
            other.errors.add(Deviation(outputs[label], reference, d.expected, fmt), start, inputs)
            other.few += outputs[label].tolist() if is_few else []
        for stall in batch.stalls:
            self.stall, self.stalled_rows = self.stall or stall, self.stalled_rows + stall.rows

    def _add_budget(self, bound_call: BoundCall, d: Deviation, exact: Array, start: int) -> None:
        method = bound_call.method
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

    def _watch(self, bound_call: BoundCall, seen: Elements, d: Deviation) -> None:
        for watch in self.watches.values():
            if not watch.needs_damage:
                watch.add(seen, bound_call)
        if (damaged := d.damaged()).size:
            self._damaged.append(seen.at(damaged))
            if sum(part.result.size for part in self._damaged) > CHUNK // 4:
                self.examine_damage(bound_call)

    def examine_damage(self, bound_call: BoundCall) -> None:
        """Damaged elements are few, so those of many batches are examined together."""
        if self._damaged:
            damage, self._damaged = self._damaged[0].followed_by(self._damaged[1:]), []
            for watch in self.watches.values():
                if watch.needs_damage:
                    watch.add(damage, bound_call)
