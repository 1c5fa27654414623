"""Gives a contraction to the judge, and adds what only a contraction has to say."""

from dataclasses import replace
from typing import Any

import numpy as np

from bf16cli.analysis.detail import Detail
from bf16cli.analysis.judging.contraction import ContractionStandard, as_the_kernel_casts
from bf16cli.analysis.judging.effective_bits import effective_bits
from bf16cli.analysis.judging.findings import NOISE
from bf16cli.analysis.judging.judge import judge
from bf16cli.engine.contraction import Contraction
from bf16cli.engine.executor import Workers
from bf16cli.engine.matmul import Matmul
from bf16cli.engine.problem import Method
from bf16cli.engine.results import Results
from bf16cli.errors import InputError
from bf16cli.formats.arrays import round_array
from bf16cli.formats.elements import F32
from bf16cli.records.verdict import CheckRecord
from bf16cli.tensors.pairing import describe, fits
from bf16cli.tensors.tensor import Span, Tensor
from bf16cli.text import shape_text

_ROUNDED_WEIGHTS = replace(
    NOISE, message="The errors are those of f32 sums and of rounded weights. That is normal."
)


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
    record = replace(record, nonfinite_inputs=given.nonfinite_inputs())
    if record.verdict != "fail":
        record = replace(record, findings=[*standard.weakness(), *record.findings])
    if record.cause == NOISE and not isinstance(contraction, Matmul) and method.fmt is not F32:
        record = replace(record, cause=_ROUNDED_WEIGHTS)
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
