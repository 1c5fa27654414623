"""Measures one tensor of a quantised checkpoint against its original, and gives its verdict."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce

import numpy as np

from bf16cli.commands.check.statistics import FigureStats
from bf16cli.commands.compare import thresholds
from bf16cli.commands.compare.quantised.format_cost import Cost, CostStats, FormatCost
from bf16cli.commands.compare.quantised.lost_weights import lost_weights
from bf16cli.commands.compare.quantised.parts import BadPart, Damage, Quantiser
from bf16cli.commands.compare.record import TensorVerdict
from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.formats.arrays import Array
from bf16cli.formats.elements import BF16, F16, Format
from bf16cli.report.ids import Id
from bf16cli.report.records import ElementError
from bf16cli.stats.distance import Distance
from bf16cli.stats.error_stats import Largest
from bf16cli.stats.report_options import ReportOptions
from bf16cli.stats.sums import how_many
from bf16cli.stats.workers import TASK, Workers
from bf16cli.tensors.order import Order
from bf16cli.tensors.tensor import Span, StoredOrder, Tensor, spans


@dataclass
class _WeightStats(Distance):
    cost: CostStats = field(default_factory=CostStats)
    # Of a tensor that is not quantised: the elements that differ by more than rounding.
    changed: int = 0


@fast_dataclass
class WeightPair:
    got: Tensor
    original: Tensor
    # None for a tensor that is not quantised.
    cost: FormatCost | None
    # The relative uncertainty of the original itself, after moved scales were applied to it.
    uncertainty: float
    # The order in which `cost` judges the weight, if that is not its own, and `got` in that order.
    order: StoredOrder | None = None
    arranged: Tensor | None = None

    @classmethod
    def of(cls, got: Tensor, original: Tensor, uncertainty: float = 0.0) -> "WeightPair":
        original = replace(original, shape=got.shape)
        if not got.quantised:
            return cls(got, original, None, uncertainty)
        if not (order := got.quantised.stored_order()):
            return cls(got, original, FormatCost(original, got.quantised), uncertainty)
        cost = FormatCost(order.arranged(original), got.quantised)
        return cls(got, original, cost, uncertainty, order, order.arranged(got))

    def tasks(self) -> list[Span]:
        return self.cost.plain.tasks(TASK) if self.cost else spans(0, self.got.count, TASK)

    def stats(self, task: Span, fmt: Format, report_options: ReportOptions) -> _WeightStats:
        stats = _WeightStats(*report_options.empty_stats(fmt))
        for piece in self.cost.plain.pieces(task) if self.cost else spans(*task):
            got, wanted = self.got.values(*piece), self.original.values(*piece)
            stats.add(got, wanted, piece[0], fmt)
            if self.cost and self.arranged:
                got, wanted = self.arranged.values(*piece), self.cost.original.values(*piece)
            if self.cost:
                stats.cost.merge(self.cost.stats(got, wanted, piece))
            elif not np.array_equal(got, wanted):
                stats.changed += self._count_changed(got, wanted)
        return stats

    def conclusion(self, stats: CostStats) -> Cost | None:
        cost = self.cost.conclusion(stats) if self.cost else None
        if not cost or not (order := self.order):
            return cost
        placed = {
            quantiser: Damage(damage.count, damage.worst and damage.worst.placed(order))
            for quantiser, damage in cost.damage.items()
        }
        return replace(cost, damage=placed)

    def _count_changed(self, got: Array, wanted: Array) -> int:
        own, epsilons = self.got.narrow_format or F16, thresholds.UNQUANTISED_EPSILONS
        share = epsilons * max(own.epsilon, BF16.epsilon) + self.uncertainty
        least = epsilons * max(own.min_positive, F16.min_positive)
        return how_many(np.abs(got - wanted) > share * np.abs(wanted) + least)


@fast_dataclass
class Measurement:
    got: Tensor
    stats: FigureStats
    # None for a tensor that is not quantised.
    cost: Cost | None
    # Of such a tensor: the elements that differ by more than rounding.
    changed: int


def measure(
    pairs: Sequence[WeightPair], fmt: Format, report_options: ReportOptions, workers: Workers
) -> Iterator[Measurement]:
    """One for each pair, in their order. `fmt` only says what a ULP is."""

    def work(number: int, span: Span) -> _WeightStats:
        return pairs[number].stats(span, fmt, report_options)

    cuts = {number: pair.tasks() for number, pair in enumerate(pairs)}
    read = [pair.got for pair in pairs]
    read += [(pair.cost and pair.cost.plain.result) or pair.original for pair in pairs]
    for number, parts in workers.reading(read).by_tensor("comparing", work, cuts):
        pair, stats = pairs[number], reduce(_WeightStats.merge, parts)
        figures = FigureStats(stats.errors, stats.tolerance, stats.profile, Largest(0), fmt)
        yield Measurement(pair.got, figures, pair.conclusion(stats.cost), stats.changed)


@fast_dataclass
class WeightResult:
    """A tensor's row of the report, with what the checkpoint's findings need."""

    got: Tensor
    row: TensorVerdict
    # The worst part that the format does not explain.
    bad_part: BadPart | None = None
    # Whether that part shows only once the moved scales are taken out.
    is_lost: bool = False
    # Of a tensor that is not quantised: the elements that differ by more than rounding.
    changed: int = 0
    worst_elements: Sequence[ElementError] = ()
    stats: FigureStats | None = None
    looks_calibrated: bool = False
    # The result to use instead if the checkpoint as a whole turns out to be calibrated.
    if_calibrated: "WeightResult | None" = None


def judge_weight(
    stored: Measurement,
    allowed: frozenset[str],
    restored: Measurement | None = None,
    span: float = 1,
) -> WeightResult:
    """`stored` measures the tensor as it is, against the original with any moved scales applied.

    For a smoothed tensor, `restored` measures it with those scales taken out, and `span` is their
    range. The format is judged by the first, and the figures come from the second.
    """
    shown, got = restored or stored, stored.got
    figures = shown.stats.record(Order.plain(got.shape).index, "reference")
    is_plain = all(cost.is_plain for cost in (stored.cost, shown.cost) if cost)
    lost = lost_weights(figures.rel_error.l2, shown.cost, got.count, span) if restored else Damage()

    def result(own: Damage) -> WeightResult:
        damage = own if own.worst or stored.changed else lost
        if figures.gate:
            # A tolerance takes the place of what the format explains.
            failures, passing = figures.gate.failures, "close"
        else:
            failures = max(figures.nonfinite_mismatches, _failures(stored, damage, allowed))
            passing = "close" if is_plain and not damage.count and not stored.changed else "usual"
        row = TensorVerdict(
            name=got.name,
            dtype=got.dtype,
            shape=got.shape,
            count=got.count,
            verdict="fail" if failures else passing if figures.mismatches else "exact",
            mismatches=figures.mismatches,
            failures=failures,
            rel_l2=figures.rel_error.l2,
            max_abs_error=figures.abs_error.max,
            plain_cast_rel_l2=shown.cost.plain_error if shown.cost else None,
        )
        return WeightResult(
            got, row, damage.worst, damage is lost, stored.changed, figures.worst, shown.stats
        )

    if (cost := stored.cost) is None:
        return result(Damage())
    if_rounded, if_calibrated = cost.damage[Quantiser.ROUNDING], cost.damage[Quantiser.CALIBRATED]
    return replace(
        result(if_calibrated if cost.looks_calibrated else if_rounded),
        looks_calibrated=cost.looks_calibrated,
        if_calibrated=result(if_calibrated) if if_rounded.worst else None,
    )


def _failures(stored: Measurement, damage: Damage, allowed: frozenset[str]) -> int:
    """The elements that neither the format nor an allowed cause explains."""
    changed = 0 if Id.UNQUANTISED_DIFFERS in allowed else stored.changed
    # A bad scale is a cause of its own, which cannot be allowed.
    is_excused = damage.count and Id.BEYOND_THE_FORMAT in allowed and not _has_bad_scale(stored.got)
    return max(changed, 0 if is_excused else damage.count)


def _has_bad_scale(weight: Tensor) -> bool:
    find = weight.quantised.bad_scale if weight.quantised else None
    return bool(find and find())
