"""`compare` on quantised weights and their original: is the distance what the format costs?"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce

import numpy as np

from bf16cli.analysis.bad_scales import bad_scales
from bf16cli.analysis.detail import Detail
from bf16cli.analysis.distance import Distance
from bf16cli.analysis.judging import quantised_findings as findings
from bf16cli.analysis.judging.checkpoints import (
    Pairing,
    compare_unrounded,
    severity,
    total_figures,
    worst_verdict,
)
from bf16cli.analysis.judging.format_cost import CostTally, Excess, Faults, FormatCost
from bf16cli.analysis.judging.smoothing import without_moved_scales
from bf16cli.analysis.judging.tally import FigureTally
from bf16cli.engine.executor import TASK, Workers
from bf16cli.errors import InputError
from bf16cli.formats.arrays import Array
from bf16cli.formats.elements import BF16, F16, Format
from bf16cli.frozen import frozen
from bf16cli.measures.errors import Largest
from bf16cli.measures.sums import how_many
from bf16cli.records.checkpoints import CheckpointRecord, TensorVerdict
from bf16cli.records.common import ElementError
from bf16cli.records.verdict import PassesWith, Reason
from bf16cli.tensors.order import Order
from bf16cli.tensors.pairing import describe, fits
from bf16cli.tensors.tensor import Source, Span, Tensor, only_tensor, spans
from bf16cli.tensors.views import cropped, padded_shape
from bf16cli.text import shape_text

# A quantiser may load a model in f16 or in bf16, whatever type it then saves. Rounding to bf16
# moves a value by half its epsilon, and a rounding to f16 before that by an eighth as much again.
_ROUNDING = 9 / 16


@dataclass
class _Distance(Distance):
    cost: CostTally = field(default_factory=CostTally)
    # Of a tensor that is not quantised: the elements that differ by more than rounding.
    changed: int = 0


@frozen
class _Outcome:
    got: Tensor
    row: TensorVerdict
    # The part that the format does not explain, or the elements that rounding does not.
    excess: Excess | None = None
    changed: int = 0
    worst_elements: Sequence[ElementError] = ()
    figures: FigureTally | None = None
    looks_calibrated: bool = False
    # Its outcome if the checkpoint is calibrated, where it fails otherwise.
    if_calibrated: "_Outcome | None" = None


@frozen
class _Pair:
    got: Tensor
    original: Tensor
    cost: FormatCost | None
    # The share by which the original itself is uncertain, after moved scales were applied to it.
    slack: float

    @classmethod
    def of(cls, got: Tensor, original: Tensor, slack: float = 0.0) -> "_Pair":
        original = replace(original, shape=got.shape)
        cost = FormatCost(original, got.quantised) if got.quantised else None
        return cls(got, original, cost, slack)

    def _changed(self, got: Array, wanted: Array) -> int:
        own = self.got.narrow_format or F16
        share = _ROUNDING * max(own.epsilon, BF16.epsilon) + self.slack
        least = _ROUNDING * max(own.min_positive, F16.min_positive)
        return how_many(np.abs(got - wanted) > share * np.abs(wanted) + least)

    def tasks(self) -> list[Span]:
        return self.cost.tasks(TASK) if self.cost else spans(0, self.got.count, TASK)

    def distance(self, task: Span, fmt: Format, detail: Detail) -> _Distance:
        distance = _Distance(*detail.tallies(fmt))
        for piece in self.cost.pieces(task) if self.cost else spans(*task):
            got, wanted = self.got.values(*piece), self.original.values(*piece)
            distance.add(got, wanted, piece[0], fmt)
            if self.cost:
                distance.cost.merge(self.cost.tally(got, wanted, piece))
            elif not np.array_equal(got, wanted):
                distance.changed += self._changed(got, wanted)
        return distance

    def outcome(self, distance: _Distance, fmt: Format, allowed: frozenset[str]) -> _Outcome:
        tally = FigureTally(distance.errors, distance.gate, distance.profile, Largest(0), fmt)
        figures = tally.record(Order.plain(self.got.shape).index, "reference")
        cost = self.cost.conclusion(distance.cost) if self.cost else None
        passing = "close" if figures.gate or not cost or cost.is_plain else "usual"

        def outcome(faults: Faults) -> _Outcome:
            counts = {"beyond-the-format": faults.count, "unquantised-differs": distance.changed}
            refused = [count for cause, count in counts.items() if cause not in allowed]
            failures = max(figures.nonfinite_mismatches, 0, *refused)
            verdict = "usual" if any(counts.values()) and not figures.gate else passing
            # A tolerance takes the place of what the format explains.
            failures = figures.gate.failures if figures.gate else failures
            row = TensorVerdict(
                name=self.got.name,
                dtype=self.got.dtype,
                shape=self.got.shape,
                count=self.got.count,
                verdict="fail" if failures else verdict if figures.mismatches else "exact",
                mismatches=figures.mismatches,
                failures=failures,
                rel_l2=figures.rel_error.l2,
                max_abs_error=figures.abs_error.max,
                plain_cast_rel_l2=cost.plain_error if cost else None,
            )
            return _Outcome(self.got, row, faults.worst, distance.changed, figures.worst, tally)

        if cost is None:
            return outcome(Faults())
        return replace(
            outcome(cost.faults[cost.looks_calibrated]),
            looks_calibrated=cost.looks_calibrated,
            if_calibrated=outcome(cost.faults[True]) if cost.faults[False].worst else None,
        )


def _without_padding(got: Source, original: Source) -> Source:
    """Only the original tells which of a padded weight's last rows and columns are its own."""
    shapes = {tensor.name: tensor.shape for tensor in original.tensors}

    def unpadded(weight: Tensor) -> Tensor:
        shape = shapes.get(weight.name, original.tensors[0].shape if len(shapes) == 1 else ())
        multiple = weight.quantised.padded_to if weight.quantised else 1
        if shape == weight.shape or padded_shape(shape, multiple) != weight.shape:
            return weight
        part = cropped(weight, shape)
        held, kept = (sum(how_many(chunk != 0) for chunk in t.chunks()) for t in (weight, part))
        return part if held == kept else weight

    return replace(got, tensors=list(map(unpadded, got.tensors)))


def _paired(got: Source, original: Source, detail: Detail) -> Pairing:
    if got.is_checkpoint and original.is_checkpoint:
        pairing = Pairing.by_name(got, original, detail)
        if any(mine.count for mine, _ in pairing.pairs):
            return pairing
        if pairing.shape_mismatches:
            odd = pairing.shape_mismatches[0]
            swap = " It is transposed: swap the original's last two axes."
            advice = swap if odd.is_transposed else ""
            raise InputError(
                f"Nothing can be compared: {odd.name} is {shape_text(odd.got)}, but"
                f" {shape_text(odd.reference)} in the original.{advice}"
            )
        raise InputError(
            f"The two have no tensor name in common: one has {got.tensors[0].name}, and the"
            f" other {original.tensors[0].name}. Name one tensor of each, as FILE:NAME."
        )
    mine, theirs = only_tensor(got), only_tensor(original)
    if not fits(mine, theirs.shape, theirs.has_shape):
        raise InputError(f"Shapes do not match: {describe(mine)}, but {describe(theirs)}.")
    return Pairing([(mine, theirs)], [], [], [])


def _outcomes(
    pairs: Sequence[_Pair], fmt: Format, detail: Detail, workers: Workers
) -> Iterator[tuple[str, _Outcome]]:
    def work(number: int, span: Span) -> _Distance:
        return pairs[number].distance(span, fmt, detail)

    cuts = {number: pair.tasks() for number, pair in enumerate(pairs)}
    read = [pair.got for pair in pairs]
    read += [(pair.cost and pair.cost.plain_cast) or pair.original for pair in pairs]
    for number, parts in workers.reading(read).by_tensor("comparing", work, cuts):
        pair = pairs[number]
        yield pair.got.name, pair.outcome(reduce(_Distance.merge, parts), fmt, detail.allowed)


def _is_suspect(outcome: _Outcome) -> bool:
    return bool(outcome.excess or outcome.changed) or outcome.row.verdict in ("usual", "fail")


def compare_quantised(
    got: Source, original: Source, fmt: Format, detail: Detail, workers: Workers
) -> CheckpointRecord:
    """`fmt` only says what a ULP is."""
    pairing = _paired(_without_padding(got, original), original, detail)
    numeric, outcomes = list[tuple[Tensor, Tensor]](), dict[str, _Outcome]()
    for mine, theirs in pairing.pairs:
        if mine.count and mine.element.is_float and not theirs.element.is_opaque:
            numeric.append((mine, theirs))
            continue
        row = compare_unrounded(mine, theirs, detail.tolerance)
        if refusal := mine.refusal or theirs.refusal:
            workers.host.note(f"{mine.name} fails, since it cannot be compared: {refusal}")
        changed = 0 if refusal else row.failures
        if changed and "unquantised-differs" in detail.allowed:
            row = replace(row, verdict="usual", failures=0)
        outcomes[mine.name] = _Outcome(mine, row, changed=changed)
    outcomes.update(_outcomes([_Pair.of(*pair) for pair in numeric], fmt, detail, workers))

    moved = without_moved_scales(
        numeric, [n for n, found in outcomes.items() if _is_suspect(found)]
    )
    again = [_Pair.of(outcomes[name].got, e.tensor, e.slack) for name, e in moved.items()]
    outcomes.update(_outcomes(again, fmt, detail, workers))

    # Where one input dwarfs the others, GPTQ changes few columns, and only other layers show it.
    signs = [found.looks_calibrated for found in outcomes.values() if found.got.quantised]
    if 2 * sum(signs) > len(signs):
        outcomes = {name: found.if_calibrated or found for name, found in outcomes.items()}

    ranked = sorted(outcomes.values(), key=lambda found: severity(found.row), reverse=True)
    rows, total = [found.row for found in ranked], FigureTally.empty(fmt, detail)
    for found in outcomes.values():
        if found.figures:
            total.merge(found.figures)
    # A quantiser may save a tied weight under its second name too, which the original then lacks.
    must_pair = pairing.only_in_reference or pairing.shape_mismatches or detail.tolerance
    least = "close" if moved else "exact"
    verdict = worst_verdict(rows, least if pairing.is_whole else "fail" if must_pair else "usual")
    failures = sum(row.failures for row in rows)
    reason = Reason.DISTANCE if failures else None
    if verdict == "usual" and detail.is_strict:
        verdict, reason = "fail", Reason.STRICT
    # The original clears a scale that only looks wrong, such as that of a dead row.
    spoiled = [(found.got, found.row.rel_l2 == math.inf) for found in ranked if _is_suspect(found)]
    is_bounded = not total.errors.unbounded
    return CheckpointRecord(
        **vars(total_figures(total, rows, list(ranked[0].worst_elements))),
        verdict=verdict,
        reason=reason,
        failures=failures,
        passes_with=replace(total.passes_with(), mixed=None) if is_bounded else PassesWith(),
        findings=[
            *bad_scales(spoiled),
            *findings.beyond_the_format([(f.row, f.excess) for f in ranked if f.excess]),
            *findings.unquantised_differ([(f.row, f.changed) for f in ranked if f.changed]),
            *findings.moved_scales([row for row in rows if row.name in moved]),
        ],
        dtype=fmt.name,
        count=sum(row.count for row in rows),
        tensors=rows,
        quantised=sorted({tensor.dtype for tensor in got.tensors if tensor.quantised}),
        only_in_got=pairing.only_in_got,
        only_in_reference=pairing.only_in_reference,
        shape_mismatches=pairing.shape_mismatches,
    )
