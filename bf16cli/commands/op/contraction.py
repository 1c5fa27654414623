"""`op` of a matmul or an attention: its error, its budget, and the other ways to compute it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bf16cli.commands.op.record import Alternative, Budget, OpRecord, Reduced
from bf16cli.commands.op.statistics import FEW
from bf16cli.errors import InputError
from bf16cli.formats.arrays import Array, round_array
from bf16cli.formats.elements import F32
from bf16cli.formats.printing import brief
from bf16cli.ops.op import Compute
from bf16cli.reference.blocked import Contraction
from bf16cli.reference.method import Method
from bf16cli.reference.results import Results
from bf16cli.report.records import Errors, Finding
from bf16cli.stats.already_rounded import already_rounded
from bf16cli.stats.deviation import Deviation
from bf16cli.stats.error_stats import ErrorStats, Example, Worst
from bf16cli.stats.mergeable import Stats
from bf16cli.stats.profile import ProfileStats
from bf16cli.stats.report_options import ReportOptions
from bf16cli.stats.sums import ratio
from bf16cli.stats.tolerance import ToleranceStats
from bf16cli.stats.workers import Workers
from bf16cli.tensors.order import Order
from bf16cli.tensors.tensor import Span, Tensor, spans
from bf16cli.text import counted, joined, percent

# A narrow accumulator is a slow loop, so the ways are compared on only so many results. They come
# from at least so many rows, since rows differ in their errors.
_COMPARED, _ROWS = 1024, 128


@dataclass
class _Stats(Stats):
    errors: ErrorStats
    gate: ToleranceStats | None
    profile: ProfileStats | None
    # The absolute error that comes from the inputs, the arithmetic and the output.
    budget: Array = field(default_factory=lambda: np.zeros(3))
    # Every element, if there are few.
    few: list[Example] = field(default_factory=list)

    def add(self, d: Deviation, exact: Array, best: Array, start: int) -> None:
        """`exact` is the result on the cast inputs, and `best` is that, correctly rounded."""
        self.errors.add(d, start, {})
        gaps = np.abs([exact - d.reference, d.got - best, best - exact])
        self.budget += gaps.sum(axis=1, where=np.isfinite(gaps).all(axis=0))
        if self.gate:
            self.gate.add(d)
        if self.profile:
            self.profile.add(d, d.reference)


def _alternatives(
    given: Contraction[Any], cast: Contraction[Any], method: Method, positions: Array
) -> dict[str, Alternative]:
    fmt, ways = method.fmt, cast.ways(method.fmt)
    reference = given.exact_at(positions)
    values = np.empty((len(ways), positions.size))
    for at, piece, picks in cast.pieces(positions):
        values[:, at] = [way(piece).ravel()[picks] for way in ways.values()]
    alternatives = {}
    for label, results in zip(ways, round_array(values, fmt, method.rounding), strict=True):
        stats = ErrorStats(Worst(0))
        stats.add(Deviation(results, reference, round_array(reference, fmt), fmt), 0, {})
        errors = stats.record(fmt, Order.plain(given.shape).index)
        few = results.tolist() if results.size <= FEW else None
        alternatives[label] = Alternative(
            errors.abs_error, errors.rel_error, errors.ulp_error, errors.nonfinite_mismatches, few
        )
    return alternatives


def _findings(
    cast: Contraction[Any], method: Method, errors: Errors, budget: Budget
) -> list[Finding]:
    fmt, findings = method.fmt, []
    if lost := errors.new_inf + errors.new_nan:
        message = (
            f"{counted(lost, 'result')} became inf or NaN: an input, a sum or the result passes"
            f" {brief(fmt.max_value)}, where {fmt.name} ends. Scale the data down."
        )
        findings.append(Finding("overflow", lost, message))
    # On data that does not cancel, the inputs' cast costs under half an epsilon.
    if budget.inputs > 0.5 and errors.rel_error.l2_finite > 2 * fmt.epsilon:
        message = (
            f"{percent(budget.inputs)} of the error comes from the cast of"
            f" {joined(list(cast.casts))} to {fmt.name}, which this data magnifies. No accumulator"
            " helps: keep them wider, or scale or centre them first."
        )
        findings.append(Finding("cancellation", errors.measured, message))
    data = (tensor for name, tensor in cast.given.items() if name not in ("mask", *cast.casts))
    return [*findings, *already_rounded(data, fmt)]


def run_contraction(
    given: Contraction[Any],
    method: Method,
    report_options: ReportOptions,
    workers: Workers,
    results: Results | None = None,
    compares_ways: bool = True,
) -> OpRecord:
    if method.accumulator and method.compute is not Compute.FUSED:
        raise InputError(
            f'`accumulate` goes with `compute="fused"` here, and not with {method.compute}.'
        )
    fmt, order = method.fmt, Order.plain(given.shape)
    cast = given.casting((name for name in given.changed_by(fmt) if name != "mask"), fmt)

    def work(band: Span) -> _Stats:
        stats, block = _Stats(*report_options.empty_stats(fmt)), given.block_of(band)
        exact = cast.exact(block).ravel()
        reference = given.exact(block).ravel() if cast.casts else exact
        held = exact if method.compute is Compute.IDEAL else cast.computed(block, method).ravel()
        for part in (slice(*span) for span in spans(0, exact.size)):
            start = band[0] * given.width + part.start
            got, best = (round_array(x[part], fmt, method.rounding, start) for x in (held, exact))
            d = Deviation(got, reference[part], round_array(reference[part], fmt), fmt)
            stats.add(d, exact[part], best, start)
            if order.count <= FEW:
                stats.few += [Example.of(d, at, start, {}) for at in range(got.size)]
            if results:
                results.put(start, got)
        return stats

    # Worker processes cannot write to the results, so those need threads.
    workers = workers if results else workers.reading(given.operands.values())
    stats = workers.gather(given.name, work, given.bands())
    stats.errors.nonfinite_inputs = given.nonfinite_inputs()
    errors, compared = stats.errors.record(fmt, order.index), given.drawn(_COMPARED, _ROWS)
    if stats.gate and not errors.measured and not errors.nonfinite_mismatches:
        raise InputError("No result is finite, so there is nothing to hold to the tolerance.")
    budget = Budget(*(ratio(part, float(stats.budget.sum())) for part in stats.budget.tolist()))
    return OpRecord(
        **vars(given.subject(method)),
        **vars(errors),
        budget=budget,
        findings=_findings(cast, method, errors, budget),
        reduced=Reduced(stats.few[0].reference, stats.few[0].got) if order.count == 1 else None,
        gate=stats.gate.record() if stats.gate else None,
        elements=[example.record(fmt, order.index) for example in stats.few] or None,
        accumulator=None if method.compute is Compute.IDEAL else (method.accumulator or F32).name,
        alternatives=_alternatives(given, cast, method, compared) if compares_ways else None,
        compared=compared.size if compares_ways and compared.size < order.count else None,
        profile=stats.profile.record("reference") if stats.profile else None,
    )


def run_on(
    contraction: Contraction[Any], workers: Workers, tensors: Mapping[str, Tensor], method: Method
) -> tuple[OpRecord, Tensor]:
    """The same op on other inputs. A scaled format runs it with and without its cast."""
    results = Results(method.fmt, Order.plain(contraction.shape))
    posed = contraction.on(tensors)
    record = run_contraction(posed, method, ReportOptions(), workers, results, compares_ways=False)
    return record, results.tensor()
