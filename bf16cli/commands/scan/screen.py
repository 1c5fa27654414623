"""The report of `scan` in one format."""

import math
from collections.abc import Iterable, Sequence

from rich.text import Text

from bf16cli.commands.scan.ranking import (
    leaves_out_vectors,
    median_error,
    worst_first,
)
from bf16cli.commands.scan.record import Effect, ExponentCount, ScanRecord, TensorScan
from bf16cli.formats.elements import FloatFormat, find_format
from bf16cli.formats.printing import brief, rough
from bf16cli.report.error_lines import modes
from bf16cli.report.finding_lines import lead_with_bad_scales
from bf16cli.report.ids import Id
from bf16cli.report.records import Finding
from bf16cli.report.screen import BAD, FAINT, GOOD, Cell, Column, Screen, spark, styled
from bf16cli.text import counted, listed, percent, shape_text

# The columns that the histogram and the format's name take together.
_HISTOGRAM_WIDTH = 68
# A column for each of these counts that is not zero in total: its field, title and style.
_COUNTS = (
    ("overflow", "overflow", BAD),
    ("clipped", "clipped", ""),
    ("underflow", "to zero", ""),
    ("subnormal", "subnormal", ""),
    ("nan", "NaN", BAD),
    ("inf", "inf", BAD),
    ("stuck", "stuck", ""),
    ("distinct_after", "distinct", ""),
)
# These findings go before the summary, since a small error there would seem to deny them.
_WARNINGS = (Id.MISSING_SCALE, Id.NONFINITE_INPUT, Id.INTEGERS_COLLIDE, Id.WHOLE_NUMBERS)
OF_THE_WEIGHTS = (
    "These are errors of the weights, and do not tell which tensors matter to a model's output."
    " bf16 trace measures that."
)


def lead_with_warnings(
    screen: Screen, findings: Sequence[Finding], reports: Iterable[ScanRecord]
) -> list[Finding]:
    """Shows the findings that go before a summary, and returns the others."""
    findings = lead_with_bad_scales(screen, findings)
    # The answer about an update, or the news of an overflow, matters more.
    if any(report.update or report.total.rel_l2 == math.inf for report in reports):
        return findings
    if warnings := [finding for finding in findings if finding.id in _WARNINGS]:
        screen.findings(warnings)
    return [finding for finding in findings if finding.id not in _WARNINGS]


def error_text(effect: Effect) -> str:
    return "exact" if effect.exact else rough(effect.rel_l2 or 0)


def tensor_count(report: ScanRecord) -> str:
    """For a title."""
    return counted(report.total.tensors, "tensor") if len(report.tensors) > 1 else ""


def cast_summary(report: ScanRecord) -> tuple[str, str]:
    """What the cast does, in a sentence or two, and the style for that."""
    total = report.total
    if not total.count:
        return "There are no floating-point values to cast.", ""
    if total.exact:
        which = "value that is cast" if any(row.skipped for row in report.tensors) else "value"
        return f"Every {which} is already exact in {report.dtype}.", GOOD
    if total.blocks and not total.overflow and not total.inf_to_nan:
        return (
            f"The relative L2 error is {error_text(total)}, at {total.bits_per_weight:.3g} bits a"
            f" value. {percent(total.underflow / total.count)} of the values become zero, and"
            f" {total.clipped_blocks:,} of {counted(total.blocks, 'block')} clip."
        ), "bold"
    outcomes = (
        (total.overflow, "overflows", "overflow"),
        (total.inf_to_nan, "inf becomes NaN", "infs become NaN"),
        (total.clipped, "is clipped", "are clipped"),
    )
    lost = ", ".join(counted(count, one, several) for count, one, several in outcomes if count)
    zeros = "none becomes zero"
    if total.underflow:
        zeros = counted(total.underflow, "becomes zero", "become zero")
    error, finite = rough(total.rel_l2 or 0), rough(total.rel_l2_finite or 0)
    if error != finite and total.count > total.overflow + total.nan + total.inf:
        error += f" ({finite} in the rest)"
    summary = f"{lost or 'None overflows'}, {zeros}, and the relative L2 error is {error}."
    return summary, BAD if lost else "bold"


def _update_summary(report: ScanRecord) -> str:
    total = report.total
    if total.update_error is not None:
        return f"The update arrives with a relative L2 error of {rough(total.update_error)}."
    if not isinstance(report.update, float) or not total.count:
        return ""
    moved = 1 - (total.stuck or 0) / total.count
    which = f"{percent(moved)} of the values" if total.stuck else "every value"
    return f"A step of {brief(report.update)} can move {which}."


def _show_answer(screen: Screen, report: ScanRecord) -> None:
    """If an update is given, the answer about it comes first."""
    total = report.total
    summary, style = cast_summary(report)
    if total.blocks and total.tensors > 1 and not total.exact and total.update_error is None:
        summary += f" The median tensor's error is {rough(median_error(report))}."
    is_stored_so = all(row.dtype == report.dtype for row in report.tensors if not row.skipped)
    if total.tensors > 1 and is_stored_so and not report.update and report.dtype != "f32":
        summary += (
            " It is stored in that format, so what the rounding lost cannot be seen here. To see"
            " whether a training step can still move these values, give its size as `update`."
        )
        style = "bold"
    if update := _update_summary(report):
        screen.paragraph(update, style="bold")
    screen.paragraph(summary, style="" if update and style != BAD else style)


def _name(row: TensorScan) -> Text:
    return Text.assemble(styled(row.name), styled(f" {row.dtype} {shape_text(row.shape)}", FAINT))


def _range(effect: Effect) -> str:
    if effect.min is None or effect.max is None:
        return ""
    return f"{rough(effect.min)} to {rough(effect.max)}"


def _show_tensors(screen: Screen, report: ScanRecord, top: int) -> None:
    total, scanned = report.total, worst_first(report)
    names: list[Cell] = [_name(row) for row in scanned[:top]]
    causes = [row.cause or "" for row in scanned[:top]]
    effects: list[Effect] = [*scanned[:top]]
    if len(scanned) > 1:
        names.append(styled("total", "bold"))
        causes.append("")
        effects.append(total)
    columns: list[Column] = [
        ("tensor", names),
        ("range", [*map(_range, effects)]),
        ("rel L2", [*map(error_text, effects)]),
    ]
    if total.update_error is not None:
        errors = [effect.update_error for effect in effects]
        columns.append(("update", ["" if error is None else rough(error) for error in errors]))
    for field, title, style in _COUNTS:
        if getattr(total, field):
            counts = [getattr(effect, field) or 0 for effect in effects]
            columns.append((title, [styled(f"{n:,}", style if n else "") for n in counts]))
    align = "l" + "r" * (len(columns) - 1) + "l"
    if total.blocks and any(causes):
        columns.append(("why", causes))
    screen.columns(columns, align)
    if len(scanned) > top:
        order = ", matrices first" if leaves_out_vectors(report) else ""
        more = f"The worst {top} of {len(scanned):,}{order}; `top={len(scanned)}` shows all."
        screen.paragraph(more, style=FAINT)
    if skipped := [f"{row.name} ({row.dtype})" for row in report.tensors if row.skipped]:
        screen.paragraph(f"Skipped: {listed(skipped, max(top, 1))}.", style=FAINT)


def _show_exponents(screen: Screen, exponents: Sequence[ExponentCount], fmt: FloatFormat) -> None:
    """A histogram of the powers of two, over a line that marks the format's range."""
    lowest, highest = fmt.min_exponent - fmt.fraction_bits, math.frexp(fmt.max_value)[1] - 1
    first, last = min(lowest, exponents[0].exponent), max(highest, exponents[-1].exponent)
    step = math.ceil((last - first + 1) / (_HISTOGRAM_WIDTH - max(4, len(fmt.name))))
    starts = range(first, last + 1, step)
    counts = [
        sum(e.count for e in exponents if start <= e.exponent < start + step) for start in starts
    ]
    # On a log scale, so that a few outliers still show beside millions.
    bars = Text("").join(spark(math.log1p(count), math.log1p(max(counts))) for count in counts)

    def mark(start: int) -> str:
        if start + step <= lowest or start > highest:
            return " "
        return "┄" if start + step <= fmt.min_exponent else "━"

    seen = f"data {exponents[0].exponent} to {exponents[-1].exponent}"
    screen.facts(
        [
            ("magnitudes", bars),
            (f"{fmt.name} range", styled("".join(map(mark, starts)).rstrip())),
            (
                "",
                styled(f"exponents: {seen}; {fmt.name} {lowest} to {highest}, ┄ subnormal", FAINT),
            ),
        ]
    )


def show_scan(screen: Screen, report: ScanRecord, top: int) -> None:
    screen.title(
        "scan",
        tensor_count(report),
        counted(report.total.count, "value"),
        f"cast to {report.dtype}",
        f"scale rule {report.scale_rule}" if report.scale_rule else "",
        modes(report.rounding),
    )
    screen.gap()
    findings = lead_with_warnings(screen, report.findings, [report])
    _show_answer(screen, report)
    screen.findings(findings)
    _show_tensors(screen, report, top)
    screen.gap()
    if report.total.blocks and report.total.tensors > 1 and not report.update:
        screen.paragraph(OF_THE_WEIGHTS, style=FAINT)
    if report.exponents and isinstance(fmt := find_format(report.dtype), FloatFormat):
        _show_exponents(screen, report.exponents, fmt)
