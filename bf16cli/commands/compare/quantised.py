"""`compare` on quantised weights and their original: is the distance what the format costs?"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, reduce
from operator import gt
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from bf16cli.commands.check.architecture import Architecture
from bf16cli.commands.check.record import PassesWith, Reason
from bf16cli.commands.check.statistics import FigureStats
from bf16cli.commands.compare import quantised_findings as findings
from bf16cli.commands.compare.checkpoints import (
    Pairing,
    compare_unrounded,
    severity,
    total_figures,
    worst_verdict,
)
from bf16cli.commands.compare.format_cost import Cost, CostStats, Excess, Faults, FormatCost
from bf16cli.commands.compare.lost_weights import lost_weights
from bf16cli.commands.compare.record import CheckpointRecord, TensorVerdict
from bf16cli.commands.compare.smoothing import Expected, without_moved_scales
from bf16cli.errors import InputError
from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.formats.arrays import Array
from bf16cli.formats.elements import BF16, F16, Format
from bf16cli.report.records import ElementError
from bf16cli.stats.bad_scales import bad_scales
from bf16cli.stats.distance import Distance
from bf16cli.stats.error_stats import Largest
from bf16cli.stats.report_options import ReportOptions
from bf16cli.stats.sums import how_many
from bf16cli.stats.workers import TASK, Workers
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
    cost: CostStats = field(default_factory=CostStats)
    # Of a tensor that is not quantised: the elements that differ by more than rounding.
    changed: int = 0


@fast_dataclass
class _Outcome:
    got: Tensor
    row: TensorVerdict
    # The part that the format does not explain, or the elements that rounding does not.
    excess: Excess | None = None
    changed: int = 0
    worst_elements: Sequence[ElementError] = ()
    figures: FigureStats | None = None
    looks_calibrated: bool = False
    # Its outcome if the checkpoint is calibrated, where it fails otherwise.
    if_calibrated: "_Outcome | None" = None
    # Its excess shows only once the moved scales are taken out.
    is_lost: bool = False


@fast_dataclass
class _Restored:
    """A smoothed tensor's distance in the original's terms."""

    distance: _Distance
    cost: Cost | None
    # The largest of its factors, divided by the least.
    span: float


@fast_dataclass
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

    def distance(self, task: Span, fmt: Format, report_options: ReportOptions) -> _Distance:
        distance = _Distance(*report_options.empty_stats(fmt))
        for piece in self.cost.pieces(task) if self.cost else spans(*task):
            got, wanted = self.got.values(*piece), self.original.values(*piece)
            distance.add(got, wanted, piece[0], fmt)
            if self.cost:
                distance.cost.merge(self.cost.stats(got, wanted, piece))
            elif not np.array_equal(got, wanted):
                distance.changed += self._changed(got, wanted)
        return distance

    def conclusion(self, distance: _Distance) -> Cost | None:
        return self.cost.conclusion(distance.cost) if self.cost else None

    def _has_bad_scale(self) -> bool:
        find = self.got.quantised.bad_scale if self.got.quantised else None
        return bool(find and find())

    def outcome(
        self,
        distance: _Distance,
        fmt: Format,
        allowed: frozenset[str],
        restored: _Restored | None = None,
    ) -> _Outcome:
        """The format is judged as it was applied, but all figures are in the original's terms."""
        cost = self.conclusion(distance)
        shown, shown_cost = (restored.distance, restored.cost) if restored else (distance, cost)
        stats = FigureStats(shown.errors, shown.tolerance, shown.profile, Largest(0), fmt)
        figures = stats.record(Order.plain(self.got.shape).index, "reference")
        is_plain = all(each.is_plain for each in (cost, shown_cost) if each)
        passing = "close" if figures.gate or is_plain else "usual"
        lost = Faults()
        if restored:
            lost = lost_weights(figures.rel_error.l2, shown_cost, self.got.count, restored.span)

        def outcome(own: Faults) -> _Outcome:
            faults = own if own.worst or distance.changed else lost
            counts = {"beyond-the-format": faults.count, "unquantised-differs": distance.changed}
            refused = [count for cause, count in counts.items() if cause not in allowed]
            # A bad scale is a cause of its own, which cannot be allowed.
            if allowed and faults.count and self._has_bad_scale():
                refused.append(faults.count)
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
                plain_cast_rel_l2=shown_cost.plain_error if shown_cost else None,
            )
            found = _Outcome(self.got, row, faults.worst, distance.changed, figures.worst, stats)
            return replace(found, is_lost=faults is lost)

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
        # A bias may have told the number of rows already.
        is_padded = padded_shape(shape, multiple) == padded_shape(weight.shape, multiple)
        if shape == weight.shape or not is_padded or any(map(gt, shape, weight.shape)):
            return weight
        part = cropped(weight, shape)
        held, kept = (sum(how_many(chunk != 0) for chunk in t.chunks()) for t in (weight, part))
        return part if held == kept else weight

    return replace(got, tensors=list(map(unpadded, got.tensors)))


def _paired(got: Source, original: Source, report_options: ReportOptions) -> Pairing:
    if got.is_checkpoint and original.is_checkpoint:
        pairing = Pairing.by_name(got, original, report_options)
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


def _distances(
    pairs: Sequence[_Pair], fmt: Format, report_options: ReportOptions, workers: Workers
) -> Iterator[tuple[_Pair, _Distance]]:
    def work(number: int, span: Span) -> _Distance:
        return pairs[number].distance(span, fmt, report_options)

    cuts = {number: pair.tasks() for number, pair in enumerate(pairs)}
    read = [pair.got for pair in pairs]
    read += [(pair.cost and pair.cost.plain_cast) or pair.original for pair in pairs]
    for number, parts in workers.reading(read).by_tensor("comparing", work, cuts):
        yield pairs[number], reduce(_Distance.merge, parts)


def _config_of(source: Source, subfolder: str) -> Mapping[str, Any]:
    parts = {entry.parent: part for entry, part in source.parts.items()}
    return parts.get(PurePosixPath(subfolder), source).config()


def _moved_scales(
    got: Source, original: Source, pairs: Sequence[tuple[Tensor, Tensor]], suspects: Sequence[str]
) -> Mapping[str, Expected]:
    config = cache(lambda prefix: _config_of(original, prefix) or _config_of(got, prefix))

    def architecture_of(block: str) -> Architecture:
        prefix = block[: block.rfind("/") + 1]
        return Architecture.of(config(prefix), block.removeprefix(prefix))

    return without_moved_scales(pairs, suspects, architecture_of)


def _smoothed_outcomes(
    pairs: Sequence[tuple[Tensor, Tensor]],
    moved: Mapping[str, Expected],
    fmt: Format,
    report_options: ReportOptions,
    workers: Workers,
) -> Iterator[tuple[str, _Outcome]]:
    smoothed = [(mine, theirs, moved[mine.name]) for mine, theirs in pairs if mine.name in moved]
    taken_out = [
        _Pair.of(replace(e.restored, name=mine.name), theirs) for mine, theirs, e in smoothed
    ]
    restored = {
        pair.got.name: _Restored(distance, pair.conclusion(distance), moved[pair.got.name].span)
        for pair, distance in _distances(taken_out, fmt, report_options, workers)
    }
    as_stored = [_Pair.of(mine, e.tensor, e.slack) for mine, _, e in smoothed]
    for pair, distance in _distances(as_stored, fmt, report_options, workers):
        yield (
            pair.got.name,
            pair.outcome(distance, fmt, report_options.allowed, restored[pair.got.name]),
        )


def _adds_a_bias(got: Source, pairing: Pairing) -> bool:
    """Whether a layer of the original has gained a bias, which changes what it computes."""
    layers = {mine.name.removesuffix("weight") for mine, _ in pairing.pairs}
    added = {f"{layer}bias" for layer in layers}.intersection(pairing.only_in_got)
    biases = (tensor for tensor in got.tensors if tensor.name in added)
    return any(bias.refusal or any(part.any() for part in bias.chunks()) for bias in biases)


def _is_suspect(outcome: _Outcome) -> bool:
    return bool(outcome.excess or outcome.changed) or outcome.row.verdict in ("usual", "fail")


def compare_quantised(
    got: Source, original: Source, fmt: Format, report_options: ReportOptions, workers: Workers
) -> CheckpointRecord:
    """`fmt` only says what a ULP is."""
    pairing = _paired(_without_padding(got, original), original, report_options)
    numeric, outcomes = list[tuple[Tensor, Tensor]](), dict[str, _Outcome]()
    for mine, theirs in pairing.pairs:
        if mine.count and mine.element.is_float and not theirs.element.is_opaque:
            numeric.append((mine, theirs))
            continue
        row = compare_unrounded(mine, theirs, report_options.tolerance)
        if refusal := mine.refusal or theirs.refusal:
            workers.reporter.note(f"{mine.name} fails, since it cannot be compared: {refusal}")
        changed = 0 if refusal else row.failures
        if changed and "unquantised-differs" in report_options.allowed:
            row = replace(row, verdict="usual", failures=0)
        outcomes[mine.name] = _Outcome(mine, row, changed=changed)
    for pair, distance in _distances(
        [_Pair.of(*pair) for pair in numeric], fmt, report_options, workers
    ):
        outcomes[pair.got.name] = pair.outcome(distance, fmt, report_options.allowed)

    suspects = [name for name, found in outcomes.items() if _is_suspect(found)]
    moved = _moved_scales(got, original, numeric, suspects)
    outcomes.update(_smoothed_outcomes(numeric, moved, fmt, report_options, workers))
    assumed = list(dict.fromkeys(a for name in sorted(moved) for a in moved[name].assumptions))

    # Where one input dwarfs the others, GPTQ changes few columns, and only other layers show it.
    signs = [found.looks_calibrated for found in outcomes.values() if found.got.quantised]
    if 2 * sum(signs) > len(signs):
        outcomes = {name: found.if_calibrated or found for name, found in outcomes.items()}

    ranked = sorted(outcomes.values(), key=lambda found: severity(found.row), reverse=True)
    rows, total = [found.row for found in ranked], FigureStats.empty(fmt, report_options)
    for found in outcomes.values():
        if found.figures:
            total.merge(found.figures)
    # A quantiser may save a tied weight under its second name too, which the original then lacks.
    must_pair = pairing.only_in_reference or pairing.shape_mismatches or report_options.tolerance
    least = "usual" if assumed else "close" if moved else "exact"
    if not pairing.is_whole:
        least = "fail" if must_pair or _adds_a_bias(got, pairing) else "usual"
    verdict = worst_verdict(rows, least)
    failures = sum(row.failures for row in rows)
    reason = Reason.DISTANCE if failures else None
    if verdict == "usual" and report_options.is_strict:
        verdict, reason = "fail", Reason.STRICT
    # The original clears a scale that only looks wrong, such as that of a dead row.
    spoiled = [(f.got, f.row.rel_l2 == math.inf) for f in ranked if f.excess or f.row.failures]
    is_bounded = not total.errors.unbounded
    return CheckpointRecord(
        **vars(total_figures(total, rows, list(ranked[0].worst_elements))),
        verdict=verdict,
        reason=reason,
        failures=failures,
        passes_with=replace(total.passes_with(), mixed=None) if is_bounded else PassesWith(),
        findings=[
            *bad_scales(spoiled),
            *findings.beyond_the_format([(f.row, f.excess, f.is_lost) for f in ranked if f.excess]),
            *findings.unquantised_differ([(f.row, f.changed) for f in ranked if f.changed]),
            *findings.moved_scales([row for row in rows if row.name in moved]),
            *findings.assumed_architecture(assumed),
        ],
        dtype=fmt.name,
        count=sum(row.count for row in rows),
        tensors=rows,
        quantised=sorted({tensor.dtype for tensor in got.tensors if tensor.quantised}),
        only_in_got=pairing.only_in_got,
        only_in_reference=pairing.only_in_reference,
        shape_mismatches=pairing.shape_mismatches,
    )
