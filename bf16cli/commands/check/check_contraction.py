"""Gives a contraction to the judge, and adds what only a contraction has to say."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import combinations
from typing import Any

import numpy as np

from bf16cli.commands.check.departures import (
    CLEARLY_BETTER,
    ROUNDED_CONSTANT,
    as_usual,
    failed_by,
    is_gross,
    other_casts,
    with_other_cast,
    with_own_cast,
)
from bf16cli.commands.check.effective_bits import effective_bits
from bf16cli.commands.check.faults.fit import misfit_in_steps
from bf16cli.commands.check.findings import with_hint
from bf16cli.commands.check.record import CheckRecord, Reason
from bf16cli.commands.check.run import judge
from bf16cli.errors import ShapeError
from bf16cli.formats.arrays import round_array
from bf16cli.formats.elements import F32, Format
from bf16cli.formats.printing import brief, rough
from bf16cli.reference.attention import Attention
from bf16cli.reference.blocked import Contraction
from bf16cli.reference.contraction import DRAWN, ContractionReference
from bf16cli.reference.matmul import Matmul
from bf16cli.reference.method import Method
from bf16cli.reference.results import Results
from bf16cli.report.records import Finding, Where
from bf16cli.stats.report_options import ReportOptions
from bf16cli.stats.workers import Workers
from bf16cli.tensors.pairing import describe, fits, is_array
from bf16cli.tensors.tensor import Span, Tensor
from bf16cli.text import shape_text

# A room of this share of a typical result can hide a lost tile. Normal data has 1% at K = 16,384.
_WEAK = 1 / 16
# A result without terms is exactly zero, and its room is below this.
_NO_ROOM = 2.0**-100


def _misfit(contraction: Contraction[Any], got: Tensor, fmt: Format) -> float:
    positions = contraction.drawn(DRAWN)
    values = got.take(positions).astype(np.float32)
    return misfit_in_steps(values, contraction.exact_at(positions), fmt)


def _as_the_kernel_casts(given: Contraction[Any], got: Tensor, fmt: Format) -> Contraction[Any]:
    """A kernel may cast any of its wide inputs to the output's format. The best fit tells which."""
    wide = given.changed_by(fmt)
    if not wide or fmt is F32:
        return given.casting(wide, fmt)
    subsets = (names for count in range(len(wide) + 1) for names in combinations(wide, count))
    candidates = (given.casting(names, fmt) for names in subsets)
    return min(candidates, key=lambda candidate: _misfit(candidate, got, fmt))


def _with_rounded_scale(
    attention: Attention,
    record: CheckRecord,
    got: Tensor,
    method: Method,
    report_options: ReportOptions,
    workers: Workers,
) -> CheckRecord | None:
    """The verdict on a kernel that holds its scale in the output's format, if this one does."""
    fmt = method.fmt
    other = replace(attention, scale=float(round_array(np.array([attention.scale]), fmt)[0]))
    if record.reason in (None, Reason.STRICT) or other.scale == attention.scale:
        return None
    if _misfit(other, got, fmt) >= CLEARLY_BETTER * _misfit(attention, got, fmt):
        return None
    found = judge(ContractionReference(other, method), got, report_options, workers)
    if found.reason not in (None, Reason.STRICT):
        return None
    headline = (
        f"The scale is rounded to {fmt.name}: {brief(attention.scale)} becomes"
        f" {brief(other.scale)}. That makes a relative L2 error of {rough(record.rel_error.l2)}."
    )
    is_refused = report_options.is_strict or is_gross(record.rel_error.l2, fmt)
    if is_refused and ROUNDED_CONSTANT not in report_options.allowed:
        return failed_by(record, ROUNDED_CONSTANT, headline, "Keep the scale in f32.")
    message = "The figures below are for the rounded scale. If its error matters, keep it in f32."
    finding = Finding(ROUNDED_CONSTANT, found.count, message)
    return as_usual(replace(found, findings=[finding, *found.findings]), headline)


def _with_departures(
    reference: ContractionReference,
    got: Tensor,
    method: Method,
    report_options: ReportOptions,
    workers: Workers,
) -> CheckRecord:
    contraction, fmt = reference.contraction, method.fmt
    given = contraction.given

    def on(inputs: Mapping[str, Tensor]) -> Contraction[Any]:
        return contraction.on({**given, **inputs}) if inputs else contraction

    def judged(inputs: Mapping[str, Tensor]) -> CheckRecord:
        return judge(ContractionReference(on(inputs), method), got, report_options, workers)

    record = judge(reference, got, report_options, workers)
    factors = {name: given[name] for name in contraction.summed_axes}
    casts = other_casts(factors, fmt, is_contraction=True)
    if found := with_other_cast(
        record, casts, lambda i: _misfit(on(i), got, fmt), judged, report_options
    ):
        return found
    if isinstance(contraction, Attention):
        record = (
            _with_rounded_scale(contraction, record, got, method, report_options, workers) or record
        )
    cast = {name: given[name] for name in contraction.casts}
    as_given = partial(ContractionReference, contraction.casting((), fmt), method)
    return with_own_cast(record, cast, as_given, got, report_options, workers)


def _cancellation(reference: ContractionReference) -> Iterator[Finding]:
    """A warning where the room is so wide that a pass says little."""
    exact, error_bound, _ = reference.drawn.bounded
    usable = np.isfinite(exact) & (error_bound > _NO_ROOM)
    if not usable.any():
        return
    typical, allowed = (
        float(np.median(np.abs(exact[usable]))),
        float(np.median(error_bound[usable])),
    )
    if allowed > _WEAK * typical:
        share = f"{allowed / typical:.0%} of" if allowed < typical else "more than"
        message = (
            f"A pass means little here: the terms cancel so much that a sound kernel may be off by"
            f" {share} a typical result. Check again with shorter sums, or inputs of one sign."
        )
        yield Finding("cancellation", reference.order.count, message)


def _is_about_rounding(record: CheckRecord) -> bool:
    """Errors that have another cause say nothing of the accumulator."""
    if record.verdict in ("exact", "close") or not record.cause:
        return record.rounding == "nearest-even"
    is_noise = record.cause.id == "unexplained" and record.mismatches > record.count / 10
    return record.cause.id.endswith("accumulator") or (is_noise and record.rel_error.l2 < 0.1)


def _in_each_matrix(where: Where, contraction: Contraction[Any]) -> Where:
    """Rows are counted within each matrix of a stack, while the map shows them all."""
    if math.prod(contraction.shape[:-2]) == 1 or not where.is_by_rows:
        return where
    matrix = "matrix" if isinstance(contraction, Matmul) else "head"
    return replace(where, message=f"in each {matrix}, {where.message}")


def _write_expected(
    contraction: Contraction[Any], method: Method, workers: Workers, results: Results
) -> None:
    def write(band: Span) -> None:
        exact, start = contraction.exact(contraction.block_of(band)), band[0] * contraction.width
        results.put(start, round_array(exact.ravel(), method.fmt, method.rounding, start))

    list(workers.map("writing", write, contraction.bands()))


def check_contraction(
    given: Contraction[Any],
    got: Tensor,
    method: Method,
    report_options: ReportOptions,
    workers: Workers,
    results: Results | None = None,
) -> CheckRecord:
    """`results` takes the expected values."""
    is_exact = report_options.wants_equal_shapes and is_array(got)
    if not fits(got, given.shape) or (is_exact and got.shape != given.shape):
        raise ShapeError(
            f"Shapes do not match: {describe(got)}, but {given.name} gives"
            f" {shape_text(given.shape)} here."
        )
    contraction = _as_the_kernel_casts(given, got, method.fmt)
    reference = ContractionReference(contraction, method)
    record = _with_departures(reference, got, method, report_options, workers)
    findings = list(record.findings)
    if record.verdict != "fail":
        findings += _cancellation(reference)
    record = replace(record, findings=findings, nonfinite_inputs=given.nonfinite_inputs())
    if not isinstance(contraction, Matmul) and len(contraction.shape) > 2:
        record = with_hint(record, "Check that the heads come before the tokens, as in PyTorch.")
    if isinstance(contraction, Matmul) and _is_about_rounding(record):
        values = got.take(reference.drawn.positions).astype(np.float32)
        record = replace(
            record, effective_bits=effective_bits(contraction, reference.drawn, values)
        )
    if record.where:
        record = replace(record, where=_in_each_matrix(record.where, contraction))
    if results:
        _write_expected(contraction, method, workers, results)
    return record
