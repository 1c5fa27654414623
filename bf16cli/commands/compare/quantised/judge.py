"""Is a quantised checkpoint as near to its original as its format allows?"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from bf16cli.commands.check.record import Reason
from bf16cli.commands.check.statistics import FigureStats
from bf16cli.commands.compare import thresholds
from bf16cli.commands.compare.checkpoints import CheckpointJudge, MeasuredRow
from bf16cli.commands.compare.comparison import Comparison
from bf16cli.commands.compare.pairing import Pair
from bf16cli.commands.compare.quantised import findings
from bf16cli.commands.compare.quantised.architecture import architectures_of
from bf16cli.commands.compare.quantised.moves import Assumption, Smoothed
from bf16cli.commands.compare.quantised.pairing import (
    adds_a_bias,
    adds_an_unread_tensor,
    pair_with_original,
    unpaired_not_finite,
)
from bf16cli.commands.compare.quantised.smoothing import smoothed_tensors
from bf16cli.commands.compare.quantised.weight import (
    Measurement,
    WeightPair,
    WeightResult,
    judge_weight,
    measure,
)
from bf16cli.commands.compare.record import CheckpointRecord, TensorVerdict
from bf16cli.formats.elements import BF16
from bf16cli.report.ids import Id
from bf16cli.stats.bad_scales import bad_scales
from bf16cli.tensors.tensor import Tensor


class QuantisedJudge(CheckpointJudge):
    def __init__(self, comparison: Comparison) -> None:
        self.comparison, self.fmt = comparison, comparison.settings.dtype or BF16
        self._options = comparison.report_options
        pairing = pair_with_original(comparison.got, comparison.reference, self._options)
        # Among rows of equal severity, those that had to be equal are listed first.
        pairs = sorted(pairing.pairs, key=lambda pair: self.is_measured(*pair))
        self.pairing = replace(pairing, pairs=pairs)
        self._unpaired_not_finite = unpaired_not_finite(comparison.got, pairing)
        # Both are by the tensor's name.
        self._results: dict[str, WeightResult] = {}
        self._smoothed: dict[str, Smoothed] = {}

    def is_measured(self, got: Tensor, reference: Tensor) -> bool:
        return bool(got.count and got.element.is_float and not reference.element.is_opaque)

    def equality_row(self, got: Tensor, reference: Tensor) -> TensorVerdict:
        row = super().equality_row(got, reference)
        changed = 0 if got.refusal or reference.refusal else row.failures
        if changed and Id.UNQUANTISED_DIFFERS in self._options.allowed:
            row = replace(row, verdict="usual", failures=0)
        self._results[got.name] = WeightResult(got, row, changed=changed)
        return row

    def measured_rows(self, pairs: Sequence[Pair]) -> list[MeasuredRow]:
        """Judges each tensor as it is, and then again if it was smoothed or calibrated."""
        for stored in self._measure([WeightPair.of(*pair) for pair in pairs]):
            self._results[stored.got.name] = judge_weight(stored, self._options.allowed)
        doubtful = [name for name, result in self._results.items() if _is_doubtful(result)]
        architectures = architectures_of(self.comparison.got, self.comparison.reference)
        self._smoothed = smoothed_tensors(pairs, doubtful, architectures)
        self._judge_smoothed([pair for pair in pairs if pair[0].name in self._smoothed])
        if self._is_calibrated():
            self._results = {name: r.if_calibrated or r for name, r in self._results.items()}
        results = (self._results[got.name] for got, _ in pairs)
        return [(result.row, result.stats) for result in results]

    def _measure(self, pairs: Sequence[WeightPair]) -> Iterator[Measurement]:
        return measure(pairs, self.fmt, self._options, self.comparison.session.workers)

    def _judge_smoothed(self, pairs: Sequence[Pair]) -> None:
        taken_out, as_stored = [], []
        for got, original in pairs:
            smoothed = self._smoothed[got.name]
            taken_out.append(WeightPair.of(replace(smoothed.restored, name=got.name), original))
            as_stored.append(WeightPair.of(got, smoothed.expected, smoothed.uncertainty))
        restored = {found.got.name: found for found in self._measure(taken_out)}
        for stored in self._measure(as_stored):
            name = stored.got.name
            span = self._smoothed[name].span
            self._results[name] = judge_weight(stored, self._options.allowed, restored[name], span)

    def _is_calibrated(self) -> bool:
        """Where one input dwarfs the rest, GPTQ changes few columns. Other layers then show it."""
        signs = [r.looks_calibrated for r in self._results.values() if r.got.quantised]
        return sum(signs) > thresholds.MAJORITY * len(signs)

    def _assumptions(self) -> list[Assumption]:
        smoothed = (self._smoothed[name] for name in sorted(self._smoothed))
        return list(dict.fromkeys(each for tensor in smoothed for each in tensor.assumptions))

    def best_verdict(self) -> str:
        pairing = self.pairing
        if pairing.is_complete:
            return "usual" if self._assumptions() else "close" if self._smoothed else "exact"
        # A quantiser may save a buffer that the original lacks.
        is_wrong = pairing.only_in_reference or pairing.shape_mismatches or self._options.tolerance
        got = self.comparison.got
        adds_harm = (
            self._unpaired_not_finite
            or adds_an_unread_tensor(got, pairing)
            or adds_a_bias(got, pairing)
        )
        return "fail" if is_wrong or adds_harm else "usual"

    def explained(self, record: CheckpointRecord, total: FigureStats) -> CheckpointRecord:
        results = [self._results[row.name] for row in record.tensors]
        if record.failures:
            record = replace(record, reason=Reason.DISTANCE)
        if record.verdict == "usual" and self._options.is_strict:
            record = replace(record, verdict="fail", reason=Reason.STRICT)
        if not total.errors.unbounded:
            record = replace(record, passes_with=replace(total.passes_with(), mixed=None))
        # A scale that only looks wrong, such as that of a dead row, leaves its weight undamaged.
        damaged = [result for result in results if result.bad_part or result.row.failures]
        return replace(
            record,
            nonfinite_mismatches=record.nonfinite_mismatches + self._unpaired_not_finite,
            worst=list(results[0].worst_elements),
            findings=[
                *bad_scales((result.got, result.row.rel_l2 == math.inf) for result in damaged),
                *findings.beyond_the_format(results),
                *findings.unquantised_differs(results),
                *findings.moved_scales([r.row for r in results if r.row.name in self._smoothed]),
                *findings.assumed_architecture(self._assumptions()),
            ],
            quantised=sorted({t.dtype for t in self.comparison.got.tensors if t.quantised}),
        )


def _is_doubtful(result: WeightResult) -> bool:
    return bool(result.bad_part or result.changed) or result.row.verdict in ("usual", "fail")
