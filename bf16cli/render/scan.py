"""The reports of `scan` and `convert`."""

import math
from collections.abc import Sequence

from rich.text import Text

from bf16cli.formats.elements import FLOAT_FORMATS, FloatFormat, choose_format
from bf16cli.formats.printing import brief, rough
from bf16cli.records.scan import ConversionRecord, Effect, ExponentCount, ScanRecord, TensorScan
from bf16cli.render.errors import modes
from bf16cli.render.screen import BAD, FAINT, GOOD, Cell, Screen, spark, styled
from bf16cli.text import counted, listed, shape_text

_HISTOGRAM_WIDTH = 64


def _answer(total: Effect, dtype: str) -> tuple[str, str]:
    if not total.count:
        return "There are no floating-point values to cast.", ""
    if total.exact:
        return f"Every value is already exact in {dtype}.", GOOD
    overflow, clipped, underflow = total.overflow, total.clipped, total.underflow
    parts = [counted(overflow, "overflows", "overflow")] * bool(overflow)
    parts += [counted(total.inf_to_nan, "inf becomes NaN", "infs become NaN")] * bool(
        total.inf_to_nan
    )
    parts += [counted(clipped, "is clipped", "are clipped")] * bool(clipped)
    zeros = counted(underflow, "becomes zero", "become zero") if underflow else "none becomes zero"
    l2, finite = rough(total.rel_l2 or 0), rough(total.rel_l2_finite or 0)
    has_rest = l2 != finite and total.count > overflow + total.nan + total.inf
    answer = f"{', '.join(parts) or 'None overflows'}, {zeros}, and the relative L2 error is {l2}"
    return answer + f" ({finite} in the rest)" * has_rest + ".", BAD if parts else "bold"


def _row(name: Cell, effect: Effect, columns: Sequence[str]) -> list[Cell]:
    span = (
        ""
        if effect.min is None or effect.max is None
        else f"{rough(effect.min)} to {rough(effect.max)}"
    )
    counts = [
        styled(f"{count:,}", BAD if count and column in ("overflow", "nan", "inf") else "")
        for column in columns
        for count in [getattr(effect, column) or 0]
    ]
    return [name, span, "exact" if effect.exact else rough(effect.rel_l2 or 0), *counts]


def _name(row: TensorScan) -> Text:
    return Text.assemble(styled(row.name), styled(f" {row.dtype} {shape_text(row.shape)}", FAINT))


def _show_exponents(screen: Screen, exponents: Sequence[ExponentCount], fmt: FloatFormat) -> None:
    lowest, highest = fmt.min_exponent - fmt.fraction_bits, math.frexp(fmt.max_value)[1] - 1
    first, last = min(lowest, exponents[0].exponent), max(highest, exponents[-1].exponent)
    step = math.ceil((last - first + 1) / _HISTOGRAM_WIDTH)
    starts = range(first, last + 1, step)
    counts = [
        sum(e.count for e in exponents if start <= e.exponent < start + step) for start in starts
    ]
    # On a log scale, so that a few outliers still show beside millions.
    bars = Text("").join(spark(math.log1p(count), math.log1p(max(counts))) for count in counts)
    reach = "".join(
        " "
        if start + step <= lowest or start > highest
        else "┄"
        if start + step <= fmt.min_exponent
        else "━"
        for start in starts
    )
    seen = f"2^{exponents[0].exponent} to 2^{exponents[-1].exponent}"
    screen.facts(
        [
            ("magnitudes", bars),
            (f"{fmt.name} range", styled(reach.rstrip())),
            ("", styled(f"data {seen}; {fmt.name} 2^{lowest} to 2^{highest}, ┄ subnormal", FAINT)),
        ]
    )


def show_scan(screen: Screen, report: ScanRecord, top: int) -> None:
    total = report.total
    tensors = counted(report.total.tensors, "tensor") if len(report.tensors) > 1 else ""
    screen.title(
        "scan",
        tensors,
        counted(total.count, "value"),
        f"cast to {report.dtype}",
        modes(report.rounding),
    )
    screen.gap()
    answer, style = _answer(total, report.dtype)
    screen.paragraph(answer, style=style)
    screen.findings(report.findings)
    titles = {
        "overflow": "overflow",
        "clipped": "clipped",
        "underflow": "to zero",
        "subnormal": "subnormal",
        "nan": "NaN",
        "inf": "inf",
        "stuck": "stuck",
        "distinct_after": "distinct",
    }
    columns = [column for column in titles if getattr(total, column)]
    scanned = [row for row in report.tensors if not row.skipped]
    rows = [_row(_name(row), row, columns) for row in scanned[:top]]
    if len(scanned) > 1:
        rows.append(_row(styled("total", "bold"), total, columns))
    screen.table(["tensor", "range", "rel L2", *map(titles.__getitem__, columns)], rows)
    if len(scanned) > top:
        screen.paragraph(
            f"The worst {top} of {len(scanned):,}; `top={len(scanned)}` shows all.", style=FAINT
        )
    if skipped := [f"{row.name} ({row.dtype})" for row in report.tensors if row.skipped]:
        screen.paragraph(f"Skipped: {listed(skipped, max(top, 1))}.", style=FAINT)
    if report.update is not None and not total.stuck:
        screen.paragraph(f"A step of {brief(report.update)} can move every value.")
    screen.gap()
    if report.exponents:
        _show_exponents(screen, report.exponents, choose_format(report.dtype, FLOAT_FORMATS))


def show_conversion(screen: Screen, report: ConversionRecord) -> None:
    total = report.total
    tensors = counted(total.tensors, "tensor") if len(report.tensors) > 1 else ""
    values = f"{counted(total.count, 'value')} in {report.dtype}"
    screen.title(f"wrote {report.output}", tensors, values, modes(report.rounding))
    screen.paragraph(_answer(total, report.dtype)[0])
    others = {
        "Copied unchanged": [f"{row.name} ({row.dtype})" for row in report.tensors if row.skipped],
        "Kept as text in the metadata": report.metadata,
        "Left out, as this output holds no metadata": report.left_out,
    }
    for label, names in others.items():
        if names:
            screen.paragraph(f"{label}: {listed(names)}.")
    screen.findings([finding for finding in report.findings if finding.id == "integers-collide"])
