"""Gives a contraction to the judge, and adds what only a contraction has to say."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from bf16cli.analysis.detail import Detail
from bf16cli.analysis.judging.contraction import ContractionStandard, as_the_kernel_casts
from bf16cli.analysis.judging.effective_bits import effective_bits
from bf16cli.analysis.judging.judge import judge
from bf16cli.engine.contraction import Contraction
from bf16cli.engine.executor import Workers
from bf16cli.engine.matmul import Matmul
from bf16cli.engine.problem import Method
from bf16cli.engine.results import Results
from bf16cli.errors import InputError
from bf16cli.formats.arrays import round_array
from bf16cli.formats.elements import F32, Format
from bf16cli.records.common import Finding
from bf16cli.records.verdict import CheckRecord
from bf16cli.tensors.pairing import describe, fits
from bf16cli.tensors.tensor import Span, Tensor
from bf16cli.text import joined, shape_text

# Room of this share of a typical result can hide a lost tile. At K = 16,384, normal data has 1%.
_WEAK = 1 / 16


def _cancellation(standard: ContractionStandard) -> Iterator[Finding]:
    """What a pass can hide."""
    exact, room, _ = standard.drawn.reach
    # Results without terms are exactly zero, and have no room to speak of.
    usable = np.isfinite(exact) & (room > 2.0**-100)
    if not usable.any():
        return
    typical, allowed = float(np.median(np.abs(exact[usable]))), float(np.median(room[usable]))
    if allowed > _WEAK * typical:
        share = f"{allowed / typical:.0%} of" if allowed < typical else "more than"
        message = (
            f"A pass means little here: the terms cancel so much that a sound kernel may be off by"
            f" {share} a typical result. Check again with shorter sums, or inputs of one sign."
        )
        yield Finding("cancellation", standard.order.count, message)


def _cast_inputs(contraction: Contraction[Any], fmt: Format) -> Iterator[Finding]:
    if contraction.casts and fmt is not F32:
        message = (
            f"The kernel seems to cast {joined(list(contraction.casts))} to {fmt.name} first, so"
            " the reference does too."
        )
        count = sum(contraction.given[name].count for name in contraction.casts)
        yield Finding("cast-inputs", count, message)


def _is_about_rounding(record: CheckRecord) -> bool:
    """Errors that have another cause say nothing of the accumulator."""
    if record.verdict in ("exact", "close") or not record.cause:
        return record.rounding == "nearest-even"
    is_noise = record.cause.id == "unexplained" and record.mismatches > record.count / 10
    return record.cause.id.endswith("accumulator") or (is_noise and record.rel_error.l2 < 0.1)


def check_contraction(
    given: Contraction[Any],
    got: Tensor,
    method: Method,
    detail: Detail,
    workers: Workers,
    results: Results | None = None,
) -> CheckRecord:
    """`results` takes the expected values."""
    if not fits(got, given.shape):
        raise InputError(
            f"Shapes do not match: {describe(got)}, but {given.name} gives"
            f" {shape_text(given.shape)} here."
        )
    contraction = as_the_kernel_casts(given, got, method.fmt)
    standard = ContractionStandard(contraction, method)
    record = judge(standard, got, detail, workers)
    findings = list(record.findings)
    if record.verdict != "fail":
        findings += _cancellation(standard)
    # Beside a gross error, nothing tells whether the inputs were cast.
    if record.verdict != "fail" or record.rel_error.l2 < 4 * method.fmt.epsilon:
        findings += _cast_inputs(contraction, method.fmt)
    record = replace(record, findings=findings, nonfinite_inputs=given.nonfinite_inputs())
    if isinstance(contraction, Matmul) and _is_about_rounding(record):
        values = got.take(standard.drawn.positions).astype(np.float32)
        record = replace(record, effective_bits=effective_bits(contraction, standard.drawn, values))

    def expected(band: Span) -> None:
        assert results
        exact, start = contraction.exact(contraction.block_of(band)), band[0] * contraction.width
        results.put(start, round_array(exact.ravel(), method.fmt, method.rounding, start))

    if results:
        list(workers.map("writing", expected, contraction.bands()))
    return record
