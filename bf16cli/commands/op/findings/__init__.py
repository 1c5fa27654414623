"""What `op` and `eval` notice by themselves.

Each finding of a formula is one `Detector`, listed in `DETECTORS`. A computation without a formula
has no operands to look at element by element, so its findings come from its totals (totals.py).
"""

from dataclasses import field
from typing import Self

from bf16cli.commands.op.findings import digits, losses, ranges, sums
from bf16cli.commands.op.findings.detector import Detector, Elements, Outcome
from bf16cli.commands.op.findings.totals import findings_from_totals
from bf16cli.fast_dataclass import mutable_dataclass
from bf16cli.formats.arrays import Array
from bf16cli.formats.elements import IntegerFormat
from bf16cli.reference.computation import Computation
from bf16cli.reference.emulation import EmulatedBatch
from bf16cli.reference.formula.loop import Evaluation
from bf16cli.report.ids import Id
from bf16cli.report.records import Finding
from bf16cli.stats.deviation import Deviation
from bf16cli.stats.mergeable import Stats
from bf16cli.tensors.tensor import CHUNK

# In the order of a report.
DETECTORS = (
    sums.SumOverflow,
    sums.RowSum,
    sums.StalledSum,
    sums.RoundedNormaliser,
    sums.NarrowTotal,
    losses.NotLogProbabilities,
    losses.CloseDistributions,
    losses.SaturatedProbability,
    losses.EpsilonUnderflow,
    digits.SaturatedOutput,
    digits.VanishingGradient,
    digits.Absorption,
    ranges.IntegerSaturation,
    ranges.InputOverflow,
    ranges.Overflow,
    ranges.NewNan,
    digits.Cancellation,
    ranges.Underflow,
    digits.InputRounding,
)
# Damaged elements are few, so those of many batches are kept until there are this many.
_DAMAGED_AT_ONCE = CHUNK // 4


def probes_for(computation: Computation) -> dict[str, Evaluation]:
    """The values that the detectors need beside the results, by their labels."""
    if not (bound_call := computation.bound_call):
        return {}
    return digits.gradient_from_output(bound_call) | sums.inner_sums(bound_call)


@mutable_dataclass
class Detectors(Stats):
    """The detectors of one computation, with what they have counted."""

    by_id: dict[Id, Detector]
    _damaged: list[Elements] = field(default_factory=list)

    @classmethod
    def of(cls, computation: Computation) -> Self:
        if not computation.bound_call:
            return cls({})
        if isinstance(computation.fmt, IntegerFormat):
            return cls({Id.INTEGER_SATURATION: ranges.IntegerSaturation()})
        asked_for = computation.op.findings
        return cls({d.id: d() for d in DETECTORS if d.is_general or d.id in asked_for})

    def add(
        self,
        batch: EmulatedBatch,
        deviation: Deviation,
        has_overflowed_input: Array | None,
        computation: Computation,
    ) -> None:
        if not self.by_id:
            return
        elements = Elements(
            result=deviation.got,
            reference=deviation.reference,
            exact=batch.exact,
            from_output=batch.probes.get(digits.FROM_OUTPUT, deviation.got),
            absolute=deviation.absolute,
            inputs=list(batch.inputs.values()),
            rounded=list(batch.rounded.values()),
            sums={label: batch.probes[label] for label in sums.SUMS if label in batch.probes},
            has_overflowed_input=has_overflowed_input,
        )
        self._examine(elements, computation, are_damaged=False)
        if (damaged := deviation.damaged()).size:
            self._damaged.append(elements.at(damaged))
            if sum(part.result.size for part in self._damaged) > _DAMAGED_AT_ONCE:
                self.examine_damaged(computation)

    def examine_damaged(self, computation: Computation) -> None:
        """Examines the damaged elements that are waiting. Call it after a task's last batch."""
        if self._damaged:
            elements, self._damaged = self._damaged[0].followed_by(self._damaged[1:]), []
            self._examine(elements, computation, are_damaged=True)

    def _examine(self, elements: Elements, computation: Computation, are_damaged: bool) -> None:
        assert computation.bound_call
        for detector in self.by_id.values():
            if detector.sees_only_damaged is are_damaged:
                detector.add(elements, computation.bound_call)

    def findings(self, outcome: Outcome, computation: Computation) -> list[Finding]:
        if not (bound_call := computation.bound_call):
            return list(findings_from_totals(outcome, computation))
        findings, explained = list[Finding](), set[Id]()
        for detector in self.by_id.values():
            if detector.id not in explained:
                found = list(detector.findings(outcome, bound_call, findings))
                findings += found
                explained.update(detector.explained(found))
        # What only might happen comes after what did.
        return sorted(findings, key=lambda finding: finding.id == Id.OVERFLOW_RISK)
