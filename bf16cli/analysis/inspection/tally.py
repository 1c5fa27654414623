"""All that `op` and `eval` gather from the batches."""

import numpy as np

from bf16cli.analysis.inspection.evidence import Evidence
from bf16cli.analysis.inspection.findings import FindingTally
from bf16cli.analysis.jobs.job import Batch, Recipe
from bf16cli.analysis.jobs.problem import Problem
from bf16cli.analysis.measures.deviation import Deviation, nonfinite_inputs
from bf16cli.analysis.measures.gate import Wishes
from bf16cli.analysis.measures.profile import ProfileTally, axis_values
from bf16cli.analysis.measures.statistics import ErrorTally, Sample, Sums
from bf16cli.analysis.measures.sums import total
from bf16cli.formats.arrays import Array, round_array
from bf16cli.formats.elements import INTEGER_FORMATS
from bf16cli.ops.accumulators import Stall
from bf16cli.ops.records import Compute

# Up to this many results are listed one by one.
FEW = 12


class OpTally:
    def __init__(self, problem: Problem, wishes: Wishes, alternatives: dict[str, Recipe]) -> None:
        self.gate = wishes.gate
        self.errors = ErrorTally(wishes.top)
        self.findings = FindingTally(problem)
        self.sums = Sums()
        self.others = {label: ErrorTally(0) for label in alternatives}
        self.profile = ProfileTally(problem.fmt) if wishes.profile else None
        self.few: list[Sample] = []
        self.few_others: dict[str, list[float]] = {}
        self.stall: Stall | None = None
        call = problem.call
        self._needs_totals = bool(call and (call.reduction or "row-sum" in call.op.findings))

    def add(self, problem: Problem, batch: Batch, outputs: dict[str, Array]) -> None:
        fmt = problem.fmt
        result = outputs["result"]
        reference, exact = outputs["reference"], outputs["exact"]
        nonfinite_cast = nonfinite_inputs(batch.rounded.values(), result.size)
        is_finite = nonfinite_cast is None and fmt not in INTEGER_FORMATS
        apart = None if is_finite else nonfinite_inputs(batch.inputs.values(), result.size)
        deviation = Deviation(result, reference, round_array(reference, fmt), fmt, apart)
        self.errors.add(deviation, batch.start, batch.inputs)
        self._add_budget(problem, deviation, exact, batch.start)
        from_output = outputs.get("from output")
        self.findings.add(Evidence(problem, batch, deviation, exact, from_output, nonfinite_cast))
        if self._needs_totals:
            self.sums.add(result=total(result), reference=total(reference))
        if self.gate:
            self.gate.count(deviation, self.sums)
        if self.profile:
            self.profile.add(deviation, axis_values(batch.inputs, reference))
        for label, tally in self.others.items():
            other = Deviation(outputs[label], reference, deviation.given_expected, fmt, apart)
            tally.add(other, batch.start, batch.inputs)
        if problem.job.result_count <= FEW:
            self.few += [
                Sample.of(deviation, n, batch.start, batch.inputs) for n in range(result.size)
            ]
            for label in self.others:
                self.few_others.setdefault(label, []).extend(outputs[label].tolist())
        for rows, stall in batch.stalls:
            self.sums.add(stalled_rows=rows)
            self.stall = self.stall or stall

    def _add_budget(self, problem: Problem, d: Deviation, exact: Array, start: int) -> None:
        is_ideal = problem.compute is Compute.IDEAL
        best = d.given_result if is_ideal else round_array(exact, d.fmt, problem.rounding, start)
        parts = {
            "inputs": (exact, d.given_reference),
            "arithmetic": (d.given_result, best),
            "output": (best, exact),
        }
        for name, (later, earlier) in parts.items():
            gap = later - earlier
            np.abs(gap, out=gap)
            if d.unmeasured is not None:
                gap[d.unmeasured] = 0
            size = total(gap)
            self.sums.add(**{name: size if size < np.inf else total(gap[np.isfinite(gap)])})

    def merge(self, later: "OpTally") -> "OpTally":
        self.errors.merge(later.errors)
        self.findings.merge(later.findings)
        self.sums.update(later.sums)
        for label, tally in self.others.items():
            tally.merge(later.others[label])
            self.few_others.setdefault(label, []).extend(later.few_others.get(label, []))
        if self.profile and later.profile:
            self.profile.merge(later.profile)
        self.few += later.few
        self.stall = self.stall or later.stall
        return self
