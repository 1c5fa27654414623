"""The findings of `scan`. Each has one detector, and one whose count is 0 is dropped."""

import math
from collections.abc import Callable, Sequence

from bf16cli.commands.scan import thresholds
from bf16cli.commands.scan.record import Effect, TensorCause, TensorScan
from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.formats.elements import BF16, F16, F32, FloatFormat, Format, find_format
from bf16cli.formats.printing import brief, rough
from bf16cli.formats.scaled import FP8_BLOCK, PER_ROW, PER_TENSOR, AnyFormat, Rule, ScaledFormat
from bf16cli.report.ids import Id
from bf16cli.report.records import Finding
from bf16cli.stats.already_rounded import WhyWhole
from bf16cli.text import counted, listed, percent, shape_text


def cause_of(effect: Effect, fmt: AnyFormat) -> TensorCause | None:
    if effect.overflow or effect.inf_to_nan:
        return "overflow"
    if isinstance(fmt, ScaledFormat) and fmt.element.width < thresholds.MIN_BITS_TO_KEEP_VALUES:
        return None
    if (effect.crushed or 0) > thresholds.MAX_CRUSHED_SHARE * effect.count:
        return "outliers"
    if effect.underflow > thresholds.MAX_ZERO_SHARE * effect.count:
        return "underflow"
    if effect.blocks:
        return "clipping" if (effect.clipping_share or 0) > thresholds.MAX_CLIPPING_SHARE else None
    return "clipping" if effect.clipped else None


@fast_dataclass
class WholeNumbers:
    """A tensor that holds only whole numbers, some of which the cast changes."""

    row: TensorScan
    why: WhyWhole
    # The format that may have made them whole.
    rounded_to: Format | None


@fast_dataclass
class ScanResults:
    rows: Sequence[TensorScan]
    total: Effect
    whole: Sequence[WholeNumbers]
    # The size of a step, or the name of a tensor of steps.
    update: float | str | None
    # Whether some values lie below the normal numbers of bf16.
    has_tiny_values: bool

    @property
    def has_several(self) -> bool:
        """Whether a message has to say which tensor it means."""
        return len(self.rows) > 1

    def values_that(self, verb: str, count_of: Callable[[Effect], int]) -> tuple[int, str]:
        """The count, and words such as '9 values overflow (7 in w)' for the verb 'overflow{s}'."""
        count, worst = count_of(self.total), max(self.rows, key=count_of)
        most = "all" if count_of(worst) == count else f"{count_of(worst):,}"
        where = f" ({most} in {worst.name})" if self.has_several else ""
        return count, f"{counted(count, 'value')} {verb.format(s='s' if count == 1 else '')}{where}"


def findings_of(results: ScanResults, fmt: AnyFormat) -> list[Finding]:
    if not results.total.count:
        return []
    detectors = (
        missing_scale,
        overflow,
        outliers,
        flattered,
        clipped,
        nonfinite_input,
        underflow,
        short_blocks,
        subnormal,
        integers_collide,
        whole_numbers,
        lost_update,
    )
    found = (detect(results, fmt) for detect in detectors)
    return [finding for finding in found if finding and finding.count]


def _or_bf16(results: ScanResults, fmt: Format) -> str:
    """Advises bf16, if its range is larger than the format's and holds all the values."""
    fits = _largest(results.total) <= BF16.max_value and not results.has_tiny_values
    return ", or use bf16" if fits and fmt.max_value < BF16.max_value / 2 else ""


def _range_ends(results: ScanResults, fmt: Format) -> str:
    ends = f"{fmt.name} ends at {brief(fmt.max_value)}."
    if BF16.max_value < _largest(results.total) <= F32.max_value:
        return f"{ends} Keep f32, or scale the data down. A mask should use the end of {fmt.name}."
    return f"{ends} Scale the data down{_or_bf16(results, fmt)}."


def _finer_format(fmt: ScaledFormat) -> str:
    """Advice on a format with smaller blocks or wider elements."""
    is_float = isinstance(fmt.element, FloatFormat)
    if fmt.block in (PER_TENSOR, PER_ROW):
        finer = FP8_BLOCK.name if is_float else f"{fmt.element.name}_g32"
    elif (fmt.is_mx or not is_float) and fmt.element.width >= 8:
        return "keep it in bf16"
    else:
        finer = "nvfp4 or mxfp8" if fmt.is_mx and fmt.element.width == 4 else "mxfp8"
    return f"use {finer} there, or keep bf16"


def _largest(row: Effect) -> float:
    return max(abs(row.min or 0), abs(row.max or 0))


def _likewise(rows: Sequence[TensorScan]) -> str:
    """For a message that has named one of the rows."""
    return f" Likewise {counted(len(rows) - 1, 'other tensor')}." if len(rows) > 1 else ""


def _ends_at_fp8_limit(row: TensorScan) -> bool:
    fmt = find_format(row.dtype)
    return isinstance(fmt, FloatFormat) and fmt.width == 8 and _largest(row) == fmt.max_value


def missing_scale(results: ScanResults, fmt: AnyFormat) -> Finding | None:
    rows = [row for row in results.rows if len(row.shape) > 1 and _ends_at_fp8_limit(row)]
    if not rows:
        return None
    return Finding(
        Id.MISSING_SCALE,
        sum(row.count for row in rows),
        f"{rows[0].name} reaches exactly {brief(_largest(rows[0]))}, the end of {rows[0].dtype}, as"
        f" values do that were divided by a scale.{_likewise(rows)} No scale was applied, so these"
        " may not be the weights. If there is one, give the folder that holds it.",
    )


def overflow(results: ScanResults, fmt: AnyFormat) -> Finding | None:
    if isinstance(fmt, ScaledFormat):
        count, which = results.values_that(
            "become{s} NaN or inf", lambda e: e.overflow + e.inf_to_nan
        )
        if results.total.nan or results.total.inf:
            why = "a NaN or an infinity spoils all that shares its scale. Remove it before the cast"
        else:
            end = "their scale passes the end of f16"
            why = end if fmt.scale is F16 else "the cast passes the end of f32"
            why += '. Scale the data down, or add `overflow="saturate"`'
        return Finding(Id.OVERFLOW, count, f"{which}: {why}.")
    if not fmt.has_zero:
        count, which = results.values_that("become{s} NaN", lambda effect: effect.overflow)
        why = f"{fmt.name} holds only positive values, up to {brief(fmt.max_value)}"
        return Finding(Id.OVERFLOW, count, f"{which}: {why}.")
    verb = "overflow{s} to " + fmt.overflow_name
    count, which = results.values_that(verb, lambda effect: effect.overflow)
    return Finding(Id.OVERFLOW, count, f"{which}: {_range_ends(results, fmt)}")


def outliers(results: ScanResults, fmt: AnyFormat) -> Finding | None:
    rows = [row for row in results.rows if row.cause == "outliers"]
    if not rows or not isinstance(fmt, ScaledFormat):
        return None
    worst = max(rows, key=lambda row: (len(row.shape) > 1, row.rel_l2 or 0))
    where = f" of {worst.name}" if results.has_several else ""
    return Finding(
        Id.OUTLIERS,
        sum(row.crushed or 0 for row in rows),
        f"Outliers of up to {rough(worst.outlier or 0)} set their blocks' scales, and turn"
        f" {percent((worst.crushed or 0) / worst.count)} of the values{where} to zero."
        f"{_likewise(rows)} Rotate or smooth the outliers away, {_finer_format(fmt)}.",
    )


def flattered(results: ScanResults, fmt: AnyFormat) -> Finding | None:
    rows = [row for row in results.rows if row.rel_l2_ordinary]
    if not rows:
        return None
    worst = max(rows, key=lambda row: (len(row.shape) > 1, row.rel_l2_ordinary or 0))
    where = f" of {worst.name}" if results.has_several else ""
    return Finding(
        Id.FLATTERED,
        sum(row.count for row in rows),
        f"A few outliers dominate the norm{where}, so its relative L2 error of"
        f" {rough(worst.rel_l2 or 0)} looks too good: on the other values it is"
        f" {rough(worst.rel_l2_ordinary or 0)}.{_likewise(rows)}",
    )


def clipped(results: ScanResults, fmt: AnyFormat) -> Finding | None:
    if isinstance(fmt, Format):
        count, which = results.values_that("get{s} clipped", lambda effect: effect.clipped)
        return Finding(Id.CLIPPED, count, f"{which}: {_range_ends(results, fmt)}")
    total, share = results.total, results.total.clipping_share or 0
    if share < (thresholds.MIN_MX_CLIPPING_SHARE if fmt.is_mx else thresholds.MAX_CLIPPING_SHARE):
        return None
    # With 4 bits, a scale that never clips costs the small values more than it saves.
    advice = {
        Rule.FLOOR: ' `scale_rule="even"` clips less, and `scale_rule="rceil"` never does.',
        Rule.EVEN: ' `scale_rule="rceil"` never clips, but is coarser for the rest.',
    }.get(fmt.rule, "")
    return Finding(
        Id.CLIPPED,
        total.clipped,
        f"{total.clipped_blocks:,} of {counted(total.blocks or 0, 'block')} clip their largest"
        f" values, which makes {percent(share)} of the squared error.{advice}",
    )


def nonfinite_input(results: ScanResults, fmt: AnyFormat) -> Finding | None:
    nan, inf = results.total.nan, results.total.inf
    return Finding(
        Id.NONFINITE_INPUT,
        nan + inf,
        f"The input already holds {nan:,} NaN and {inf:,} inf."
        " Unless that is a mask, the fault lies before the cast.",
    )


def underflow(results: ScanResults, fmt: AnyFormat) -> Finding | None:
    if isinstance(fmt, Format):
        count, which = results.values_that("underflow{s} to zero", lambda effect: effect.underflow)
        return Finding(
            Id.UNDERFLOW,
            count,
            f"{which}. If that matters, scale the data up{_or_bf16(results, fmt)}.",
        )
    rows = [row for row in results.rows if row.cause == "underflow"]
    where = f" of {listed([row.name for row in rows], 2)}" if results.has_several else ""
    largest = max(map(_largest, rows), default=0)
    why = (
        f"they lie far below their blocks' largest, which reach {rough(largest)}."
        f" Clamp or smooth those, {_finer_format(fmt)}."
    )
    if fmt.scale is F16 and largest < F16.min_normal * fmt.element.max_value:
        why = f"they reach only {rough(largest)}, and their scales underflow in f16. Scale them up."
    return Finding(
        Id.UNDERFLOW,
        sum(row.underflow for row in rows),
        f"Over {percent(thresholds.MAX_ZERO_SHARE)} of the values{where} become zero, as {why}",
    )


def short_blocks(results: ScanResults, fmt: AnyFormat) -> Finding | None:
    if not isinstance(fmt, ScaledFormat) or fmt.block == PER_TENSOR:
        return None
    when_full = fmt.bits_per_block / math.prod(fmt.block)
    limit = fmt.element.width + max(thresholds.MAX_SCALE_BITS, 2 * when_full)
    rows = [
        row for row in results.rows if len(row.shape) > 2 and (row.bits_per_weight or 0) > limit
    ]
    if not rows:
        return None
    worst = max(rows, key=lambda row: row.count * ((row.bits_per_weight or 0) - limit))
    return Finding(
        Id.SHORT_BLOCKS,
        sum(row.count for row in rows),
        f"{worst.name} {shape_text(worst.shape)} takes {worst.bits_per_weight:.3g} bits a value, as"
        f" blocks lie along the last axes and so hold only {worst.count // (worst.blocks or 1)}."
        f"{_likewise(rows)} That also makes the error look too good."
        " Reshape a convolution's weight to (outputs, -1).",
    )


def subnormal(results: ScanResults, fmt: AnyFormat) -> Finding | None:
    if (
        isinstance(fmt, ScaledFormat)
        or results.total.subnormal < thresholds.MIN_SUBNORMAL_SHARE * results.total.count
    ):
        return None
    count, which = results.values_that("end{s} up subnormal", lambda effect: effect.subnormal)
    return Finding(
        Id.SUBNORMAL,
        count,
        f"{which}. Those keep fewer digits, and some hardware flushes them."
        f" Scale the data up{_or_bf16(results, fmt)}.",
    )


def integers_collide(results: ScanResults, fmt: AnyFormat) -> Finding | None:
    rows = [whole.row for whole in results.whole if whole.why is WhyWhole.INTEGERS]
    names = listed([row.name for row in rows], 3)
    which = f"The values of {names}" if results.has_several else "These"
    loss = f"skips some above {2 / fmt.epsilon:,.0f}" if isinstance(fmt, Format) else "changes some"
    left = rows[0].distinct_after if len(rows) == 1 and rows[0].count > 1 else None
    lead = (
        f"Only {counted(left, 'distinct value is', 'distinct values are')} left. " if left else ""
    )
    fits_f32 = fmt is not F32 and max(map(_largest, rows), default=0) <= 2 / F32.epsilon
    return Finding(
        Id.INTEGERS_COLLIDE,
        sum(row.count for row in rows),
        f"{lead}{which} are integers, and {fmt.name} {loss}."
        f" Keep positions and counts in an integer type{' or f32' if fits_f32 else ''}.",
    )


def whole_numbers(results: ScanResults, fmt: AnyFormat) -> Finding | None:
    found = [
        (w.row, w.rounded_to) for w in results.whole if w.why is WhyWhole.UNKNOWN and w.rounded_to
    ]
    if not found:
        return None
    rows, half = [row for row, _ in found], found[0][1].name
    which = f"The values of {rows[0].name}" if results.has_several else "These"
    return Finding(
        Id.WHOLE_NUMBERS,
        sum(row.count for row in rows),
        f"{which} are whole numbers, and {fmt.name} changes some.{_likewise(rows)} The values"
        f" cannot tell whether they are integers, or were rounded to {half} before they were"
        " saved. If they are positions or counts, keep them in an integer type.",
    )


def lost_update(results: ScanResults, fmt: AnyFormat) -> Finding | None:
    stuck, error = results.total.stuck or 0, results.total.update_error
    if not results.update or (error is not None and error < thresholds.MIN_UPDATE_ERROR):
        return None
    if error is None:
        return Finding(
            Id.LOST_UPDATE,
            stuck,
            f"A step of {brief(float(results.update))} cannot move"
            f" {percent(stuck / results.total.count)} of the values ({stuck:,})."
            " Keep master weights in f32, or round stochastically.",
        )
    return Finding(
        Id.LOST_UPDATE,
        max(stuck, 1),
        f"The update is {percent(error)} wrong in {fmt.name}, and is lost whole in"
        f" {counted(stuck, 'value')}. Add it to f32 weights, or keep"
        " an adapter apart from its base.",
    )
