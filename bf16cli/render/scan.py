"""The reports of `scan` and `convert`."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate

from rich.text import Text

from bf16cli.formats.elements import FloatFormat, find_format
from bf16cli.formats.printing import brief, rough
from bf16cli.formats.scaled import SCALED_FORMATS
from bf16cli.records.common import Finding
from bf16cli.records.scan import ConversionRecord, Effect, ExponentCount, ScanRecord, TensorScan
from bf16cli.render.errors import modes
from bf16cli.render.screen import BAD, FAINT, GOOD, Cell, Screen, spark, styled
from bf16cli.text import counted, listed, percent, shape_text

_HISTOGRAM_WIDTH = 64
_UNITS = ("B", "KiB", "MiB", "GiB", "TiB")


def size_text(size: float) -> str:
    power = min(int(math.log2(max(size, 1))) // 10, 4)
    return f"{rough(size / 1024**power) if power else math.ceil(size)} {_UNITS[power]}"


def error_text(effect: Effect) -> str:
    return "exact" if effect.exact else rough(effect.rel_l2 or 0)


def lead_with_bad_scales(screen: Screen, findings: Sequence[Finding]) -> list[Finding]:
    """No figure of a ruined checkpoint means much. Returns the other findings."""
    for finding in findings:
        if finding.id == "bad-scale":
            screen.paragraph(finding.message, style=BAD)
            screen.gap()
    return [finding for finding in findings if finding.id != "bad-scale"]


def weights_of(report: ScanRecord) -> list[TensorScan]:
    """Those with steps, or else the matrices: quantisers leave norms and biases as they are."""
    rows = [row for row in report.tensors if not row.skipped and row.count]
    updated = [row for row in rows if row.update_error is not None]
    matrices = [row for row in rows if len(row.shape) > 1 or row.overflow]
    return updated or (matrices if report.total.blocks and matrices else rows)


def headline_error(effect: Effect) -> float:
    return (effect.rel_l2 if effect.update_error is None else effect.update_error) or 0


def median_error(report: ScanRecord) -> float:
    """Half of the values lie in tensors that do no worse. One huge constant can own the total."""
    rows = sorted(weights_of(report), key=lambda row: row.rel_l2 or 0)
    counts = list(accumulate(row.count for row in rows))
    return rows[bisect_left(counts, counts[-1] / 2)].rel_l2 or 0


def leaves_out_vectors(report: ScanRecord) -> bool:
    return report.total.update_error is None and len(weights_of(report)) < sum(
        bool(row.count) for row in report.tensors if not row.skipped
    )


def why(row: TensorScan) -> str:
    """A tensor's cause, in a few words."""
    return {
        "overflow": f"{row.overflow + row.inf_to_nan:,} to NaN or inf",
        "outliers": f"outliers zero {percent((row.crushed or 0) / max(row.count, 1))}",
        "underflow": f"{percent(row.underflow / max(row.count, 1))} to zero",
        "clipping": "clipping",
    }.get(row.cause or "", "")


def _answer(total: Effect, dtype: str) -> tuple[str, str]:
    if not total.count:
        return "There are no floating-point values to cast.", ""
    if total.blocks and not total.exact and not total.overflow + total.inf_to_nan:
        return (
            f"The relative L2 error is {error_text(total)}, at {total.bits_per_weight:.3g} bits a"
            f" value. {percent(total.underflow / total.count)} of the values become zero, and"
            f" {total.clipped_blocks:,} of {counted(total.blocks, 'block')} clip."
        ), "bold"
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


def _row(name: Cell, effect: Effect, columns: Sequence[str], has_update: bool) -> list[Cell]:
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
    update = "" if effect.update_error is None else rough(effect.update_error)
    return [name, span, error_text(effect), *[update] * has_update, *counts]


def _name(row: TensorScan) -> Text:
    return Text.assemble(styled(row.name), styled(f" {row.dtype} {shape_text(row.shape)}", FAINT))


def _show_exponents(screen: Screen, exponents: Sequence[ExponentCount], fmt: FloatFormat) -> None:
    lowest, highest = fmt.min_exponent - fmt.fraction_bits, math.frexp(fmt.max_value)[1] - 1
    first, last = min(lowest, exponents[0].exponent), max(highest, exponents[-1].exponent)
    step = math.ceil((last - first + 1) / (_HISTOGRAM_WIDTH - max(0, len(fmt.name) - 4)))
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
        f"scale rule {report.scale_rule}" if report.scale_rule else "",
        modes(report.rounding),
    )
    screen.gap()
    findings = lead_with_bad_scales(screen, report.findings)
    answer, style = _answer(total, report.dtype)
    has_update = total.update_error is not None
    if total.blocks and total.tensors > 1 and not total.exact and not has_update:
        answer += f" The median tensor's error is {rough(median_error(report))}."
    if has_update:
        wrong = f"The update arrives with a relative L2 error of {rough(total.update_error or 0)}."
        screen.paragraph(wrong, style="bold")
    screen.paragraph(answer, style="" if has_update and style != BAD else style)
    screen.findings(findings)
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
    if total.blocks:
        # An outlier can hide what it does to its block, since it is most of the norm itself.
        weights = {row.name for row in weights_of(report)}
        scanned.sort(key=lambda row: (row.name not in weights, not row.cause))
    scanned.sort(key=lambda row: row.update_error is None)
    has_causes = bool(total.blocks) and any(row.cause for row in scanned[:top])
    rows = [
        _row(_name(r), r, columns, has_update) + [r.cause or ""] * has_causes for r in scanned[:top]
    ]
    if len(scanned) > 1:
        rows.append(_row(styled("total", "bold"), total, columns, has_update) + [""] * has_causes)
    header = [
        "tensor",
        "range",
        "rel L2",
        *["update"] * has_update,
        *map(titles.__getitem__, columns),
    ]
    screen.table(header + ["why"] * has_causes, rows, "l" + "r" * (len(header) - 1) + "l")
    if len(scanned) > top:
        screen.paragraph(
            f"The worst {top} of {len(scanned):,}{', matrices first' * leaves_out_vectors(report)};"
            f" `top={len(scanned)}` shows all.",
            style=FAINT,
        )
    if skipped := [f"{row.name} ({row.dtype})" for row in report.tensors if row.skipped]:
        screen.paragraph(f"Skipped: {listed(skipped, max(top, 1))}.", style=FAINT)
    if isinstance(report.update, float) and not total.stuck:
        screen.paragraph(f"A step of {brief(report.update)} can move every value.")
    screen.gap()
    if report.exponents and isinstance(fmt := find_format(report.dtype), FloatFormat):
        _show_exponents(screen, report.exponents, fmt)


def show_conversion(screen: Screen, report: ConversionRecord) -> None:
    total = report.total
    tensors = counted(total.tensors, "tensor") if len(report.tensors) > 1 else ""
    values = f"{counted(total.count, 'value')} in {report.dtype}"
    screen.title(f"wrote {report.output}", tensors, values, modes(report.rounding))
    findings = lead_with_bad_scales(screen, report.findings)
    screen.paragraph(_answer(total, report.dtype)[0])
    if report.dequantised:
        # GGUF and ONNX name their schemes otherwise, and have no such file.
        has_config = {row.dtype for row in report.tensors} & {fmt.name for fmt in SCALED_FORMATS}
        advice = " If you copy the model's config.json, drop its quantization_config."
        count = counted(report.dequantised, "tensor")
        screen.paragraph(f"Dequantised: {count}.{advice * bool(has_config)}")
    others = {
        "Copied unchanged": [f"{row.name} ({row.dtype})" for row in report.tensors if row.skipped],
        "Kept as text in the metadata": report.metadata,
        "Left out, as this output cannot hold it": report.left_out,
    }
    for label, names in others.items():
        if names:
            screen.paragraph(f"{label}: {listed(names)}.")
    screen.findings(
        [finding for finding in findings if finding.id in ("missing-scale", "integers-collide")]
    )
