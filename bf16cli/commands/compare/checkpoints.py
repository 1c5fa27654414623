"""`compare` on two checkpoints, which pairs their tensors by name."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from bf16cli.commands.check.findings import right_overflows
from bf16cli.commands.check.output_format import format_of_output, stored_as
from bf16cli.commands.check.record import VERDICTS, Figures, Judgement, PassesWith
from bf16cli.commands.check.run import Judge, refuse_if_nothing_is_judged
from bf16cli.commands.check.statistics import FigureStats
from bf16cli.commands.check.whole_error import limited_error
from bf16cli.commands.compare.record import CheckpointRecord, ShapeMismatch, TensorVerdict
from bf16cli.errors import InputError
from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.formats.elements import BF16, F32, Format
from bf16cli.formats.encoding import same_values
from bf16cli.formats.rounding import Rounding
from bf16cli.reference.base import FEW_RESULTS
from bf16cli.reference.baseline import BaselineReference
from bf16cli.reference.tensor import TensorReference
from bf16cli.report.records import ElementError
from bf16cli.stats.deviation import Deviation
from bf16cli.stats.report_options import ReportOptions
from bf16cli.stats.sums import how_many, norm
from bf16cli.stats.tolerance import Tolerance
from bf16cli.stats.workers import Workers
from bf16cli.tensors.pairing import differ_in_shape, fits
from bf16cli.tensors.tensor import Source, Tensor
from bf16cli.text import listed


def pairs_by_name(got: Source, reference: Source) -> bool:
    """True of two checkpoints, unless each holds only the same tensor, which gets a full report."""
    mine, theirs = ([(t.name, t.shape) for t in source.tensors] for source in (got, reference))
    is_one_pair = mine == theirs and len(mine) == 1 and got.tensors[0].element.is_float
    return got.is_checkpoint and reference.is_checkpoint and not is_one_pair


@fast_dataclass
class Pairing:
    pairs: list[tuple[Tensor, Tensor]]
    only_in_got: list[str]
    only_in_reference: list[str]
    shape_mismatches: list[ShapeMismatch]

    @classmethod
    def by_name(cls, got: Source, reference: Source, report_options: ReportOptions) -> "Pairing":
        def pairs(a: Tensor, b: Tensor) -> bool:
            return fits(a, b.shape) and not (
                report_options.wants_equal_shapes and differ_in_shape(a, b)
            )

        theirs, mine = ({t.name: t for t in source.tensors} for source in (reference, got))
        common = [(mine[name], theirs[name]) for name in mine if name in theirs]
        return cls(
            [(a, b) for a, b in common if pairs(a, b)],
            [name for name in mine if name not in theirs],
            [name for name in theirs if name not in mine],
            [ShapeMismatch(a.name, a.shape, b.shape) for a, b in common if not pairs(a, b)],
        )

    @property
    def is_whole(self) -> bool:
        return not (self.only_in_got or self.only_in_reference or self.shape_mismatches)


def compare_unrounded(got: Tensor, reference: Tensor, tolerance: Tolerance | None) -> TensorVerdict:
    """Integers must be equal. So must floats that have no format, unless a tolerance is given."""
    mismatches = failures = 0
    error = size = 0.0
    is_opaque = got.element.is_opaque or reference.element.is_opaque
    for span in got.spans():
        if got.refusal or reference.refusal or (is_opaque and got.element != reference.element):
            differs = np.ones(span[1] - span[0], bool)
        elif got.element == reference.element and not got.element.is_float:
            differs = got.read(*span) != reference.read(*span)
        else:
            differs = ~same_values(got.values(*span), reference.values(*span))
        mismatches += how_many(differs)
        if got.element.is_float and not is_opaque:
            theirs = reference.values(*span).astype(np.float64, copy=False)
            d = Deviation(got.values(*span), theirs, theirs, F32)
            error = math.inf if d.unbounded.size else math.hypot(error, norm(d.absolute))
            size = math.hypot(size, norm(d.size))
            failures += tolerance.failures(d).size if tolerance else how_many(differs)
        else:
            failures += how_many(differs)
    verdict = "fail" if failures else "close" if mismatches else "exact"
    row = TensorVerdict(
        got.name, got.element.name, got.shape, got.count, verdict, mismatches, failures
    )
    return replace(row, rel_l2=error / size if size else math.inf) if error else row


def severity(row: TensorVerdict) -> tuple[int, bool, float]:
    """Of the failures, those of tensors that had to be equal are the worst."""
    is_unequal = row.verdict == "fail" and row.rel_l2 is None
    return VERDICTS.index(row.verdict), is_unequal, row.rel_l2 or 0


def worst_verdict(rows: Sequence[TensorVerdict], of_pairing: str) -> str:
    return max([of_pairing, *(row.verdict for row in rows)], key=VERDICTS.index)


def total_figures(
    total: FigureStats, rows: Sequence[TensorVerdict], worst: list[ElementError]
) -> Figures:
    """The counts come from the rows, since `total` leaves out some tensors, such as integers."""
    figures = total.record(lambda at: (at,), "reference")
    failures = sum(row.failures for row in rows)
    return replace(
        figures,
        worst=worst,
        mismatches=sum(row.mismatches for row in rows),
        gate=figures.gate and replace(figures.gate, failures=failures, passed=not failures),
    )


def _row(
    tensor: Tensor, fmt: Format, judgement: Judgement, given_reference: TensorReference
) -> TensorVerdict:
    return TensorVerdict(
        name=tensor.name,
        dtype=fmt.name,
        shape=tensor.shape,
        count=tensor.count,
        verdict=judgement.verdict,
        mismatches=judgement.mismatches,
        failures=judgement.failures,
        max_steps=judgement.max_steps,
        rel_l2=judgement.rel_error.l2,
        bias=judgement.ulp_error.bias,
        cause=judgement.cause,
        baseline=given_reference.baseline_record(judgement.rel_error.l2),
    )


def format_to_judge(tensor: Tensor, chosen: Format | None) -> Format | None:
    """None for integers, for f64, and for decimals that no format holds."""
    if not tensor.element.is_float or chosen:
        return chosen if tensor.element.is_float else None
    fmt = format_of_output(tensor)
    return None if tensor.element.name == "text" and not tensor.is_exact_in(BF16) else fmt


def _formats(got: Source, chosen: Format | None) -> dict[str, Format | None]:
    """What each tensor is judged in. None where it must be equal."""
    formats = {tensor.name: format_to_judge(tensor, chosen) for tensor in got.tensors}
    # Beside true f32 tensors, a step count or a loss is more likely f32 too, whatever its value.
    for tensor in got.tensors if F32 in formats.values() and not chosen else ():
        if tensor.element.fmt is F32 and tensor.count < FEW_RESULTS:
            formats[tensor.name] = F32
    return formats


def _trusted(baseline: Source | None, names: list[str]) -> dict[str, Tensor]:
    if baseline is None:
        return {}
    trusted = {tensor.name: tensor for tensor in baseline.tensors}
    if lacking := [name for name in names if name not in trusted]:
        raise InputError(f"The baseline lacks {listed(lacking)}. It needs each of the outputs.")
    return trusted


def compare_checkpoints(
    got: Source,
    reference: Source,
    baseline: Source | None,
    chosen: Format | None,
    rounding: Rounding,
    report_options: ReportOptions,
    workers: Workers,
) -> CheckpointRecord:
    pairing, formats = Pairing.by_name(got, reference, report_options), _formats(got, chosen)
    judged = [
        a for a, b in pairing.pairs if a.count and formats[a.name] and not b.element.is_opaque
    ]
    trusted = _trusted(baseline, [tensor.name for tensor in judged])
    # The total figures cover the tensors of one format: that of the largest narrow tensor.
    largest = max(judged, key=lambda t: (formats[t.name] is not F32, t.count), default=None)
    main = (largest and formats[largest.name]) or chosen or BF16
    rows, total = [], FigureStats.empty(main, report_options)
    worst: tuple[TensorVerdict, Judgement] | None = None
    for done, (tensor, other) in enumerate(pairing.pairs):
        workers.reporter.progress("comparing", done, len(pairing.pairs))
        if refusal := tensor.refusal or other.refusal:
            workers.reporter.note(f"{tensor.name} fails, since it cannot be compared: {refusal}")
        fmt = formats[tensor.name]
        if not fmt or not tensor.count or other.element.is_opaque:
            rows.append(compare_unrounded(tensor, other, report_options.tolerance))
            continue
        given_reference = (
            BaselineReference(tensor, other, trusted[tensor.name], fmt, rounding)
            if trusted
            else TensorReference(tensor, other, fmt, rounding)
        )
        judge = Judge(given_reference, tensor, report_options)
        # These workers have no host, as the progress is counted in tensors.
        stats = judge.stats(Workers(workers.count))
        judgement = judge.judgement(stats, Workers(workers.count))
        limited = limited_error(given_reference, tensor, report_options, Workers(workers.count))
        rows.append(replace(_row(tensor, fmt, judgement, given_reference), limited_l2=limited))
        if worst is None or severity(rows[-1]) > severity(worst[0]):
            worst = rows[-1], judgement
        if fmt is main:
            total.merge(stats.figures)
    count = sum(row.count for row in rows)
    if count:
        refuse_if_nothing_is_judged(total, count)
    verdict = worst_verdict(rows, "exact" if pairing.is_whole else "fail")
    figures = total_figures(total, rows, worst[1].worst if worst else [])
    # The cause, the place and the findings are those of the worst tensor.
    summary = Judgement(**vars(figures), verdict=verdict, passes_with=PassesWith(), findings=[])
    if worst:
        summary = replace(worst[1], **vars(figures))
    others = [finding for finding in summary.findings if finding.id != "overflow"]
    summary = replace(
        summary,
        verdict=verdict,
        failures=sum(row.failures for row in rows),
        passes_with=PassesWith() if verdict == "fail" else total.passes_with(),
        findings=[*others, *right_overflows(total.right_overflows, main)],
    )
    guessed = (stored_as(tensor, formats[tensor.name]) for tensor in judged if not chosen)
    return CheckpointRecord(
        **vars(replace(summary, stored_as=next(filter(None, guessed), None))),
        dtype=main.name,
        count=count,
        tensors=sorted(rows, key=severity, reverse=True),
        only_in_got=pairing.only_in_got,
        only_in_reference=pairing.only_in_reference,
        shape_mismatches=pairing.shape_mismatches,
    )
