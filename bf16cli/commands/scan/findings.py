"""What `scan` notices by itself. Each finding is one function, and they are shown in this order."""

from collections.abc import Callable, Sequence

from bf16cli.commands.scan.record import Effect, TensorScan
from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.formats.elements import BF16, F32, FloatFormat, Format, find_format
from bf16cli.formats.printing import brief, rough
from bf16cli.formats.scaled import FP8_BLOCK, PER_ROW, PER_TENSOR, AnyFormat, Rule, ScaledFormat
from bf16cli.report.records import Finding
from bf16cli.stats.already_rounded import WhyWhole
from bf16cli.text import counted, listed, percent, shape_text

# A few subnormal values lie in the tail of any healthy tensor.
_SUBNORMAL_SHARE = 0.01
# Normal data has no block in which most values become zero.
_CRUSHED_SHARE = 0.01
# Up to 14% of normal data becomes zero (mxfp4 under ceil).
_ZERO_SHARE = 0.25
# On normal data, clipping makes up to a fifth of the squared error (mxfp8 under floor).
_CLIPPING_SHARE = 0.4
# If clipping makes less of the squared error than this, another scale rule cannot gain more.
_WORTH_ANOTHER_RULE = 0.01
# Scales cost at most half a bit a value where blocks are full, so this much means short blocks.
_SCALE_BITS = 1
# An update that arrives this well is as good as a bf16 gradient.
_UPDATE_ERROR = 0.01

# How many values a finding concerns, and its message. A count of 0 means no finding.
Found = tuple[int, str]
_NOTHING = 0, ""


def cause_of(effect: Effect) -> str | None:
    """What harms a tensor beyond plain rounding."""
    if effect.overflow or effect.inf_to_nan:
        return "overflow"
    if (effect.crushed or 0) > _CRUSHED_SHARE * effect.count:
        return "outliers"
    if effect.underflow > _ZERO_SHARE * effect.count:
        return "underflow"
    if effect.blocks:
        return "clipping" if (effect.clipping_share or 0) > _CLIPPING_SHARE else None
    return "clipping" if effect.clipped else None


@fast_dataclass
class Scanned:
    rows: Sequence[TensorScan]
    total: Effect
    # The tensors that hold only whole numbers, some of which change. Each has the cause of that,
    # and the format that may have made them whole.
    whole: Sequence[tuple[TensorScan, WhyWhole, Format | None]]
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


Finder = Callable[[Scanned, AnyFormat], Found]
FINDINGS: dict[str, Finder] = {}


def _finding(finding_id: str) -> Callable[[Finder], Finder]:
    return lambda finder: FINDINGS.setdefault(finding_id, finder)


def findings_of(seen: Scanned, fmt: AnyFormat) -> list[Finding]:
    if not seen.total.count:
        return []
    found = (Finding(finding_id, *find(seen, fmt)) for finding_id, find in FINDINGS.items())
    return [finding for finding in found if finding.count]


def _or_bf16(seen: Scanned, fmt: Format) -> str:
    """It helps only where the format has a smaller range than bf16, and the values fit in that."""
    fits = _largest(seen.total) <= BF16.max_value and not seen.has_tiny_values
    return ", or use bf16" if fits and fmt.max_value < BF16.max_value / 2 else ""


def _range_ends(seen: Scanned, fmt: Format) -> str:
    ends = f"{fmt.name} ends at {brief(fmt.max_value)}."
    if BF16.max_value < _largest(seen.total) <= F32.max_value:
        return f"{ends} Keep f32, or scale the data down. A mask should use the end of {fmt.name}."
    return f"{ends} Scale the data down{_or_bf16(seen, fmt)}."


def _finer_format(fmt: ScaledFormat) -> str:
    """Advice on a format with smaller blocks or wider elements."""
    if fmt.block in (PER_TENSOR, PER_ROW):
        finer = FP8_BLOCK.name
    elif fmt.is_mx and fmt.element.width >= 8:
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


@_finding("missing-scale")
def _missing_scale(seen: Scanned, fmt: AnyFormat) -> Found:
    rows = [row for row in seen.rows if len(row.shape) > 1 and _ends_at_fp8_limit(row)]
    if not rows:
        return _NOTHING
    return sum(row.count for row in rows), (
        f"{rows[0].name} reaches exactly {brief(_largest(rows[0]))}, the end of {rows[0].dtype}, as"
        f" values do that were divided by a scale.{_likewise(rows)} No scale was applied, so these"
        " may not be the weights. If there is one, give the folder that holds it."
    )


@_finding("overflow")
def _overflow(seen: Scanned, fmt: AnyFormat) -> Found:
    if isinstance(fmt, ScaledFormat):
        count, which = seen.values_that("become{s} NaN or inf", lambda e: e.overflow + e.inf_to_nan)
        if seen.total.nan or seen.total.inf:
            why = "a NaN or an infinity spoils all that shares its scale. Remove it before the cast"
        else:
            why = (
                'the cast passes the end of f32. Scale the data down, or add `overflow="saturate"`'
            )
        return count, f"{which}: {why}."
    if not fmt.has_zero:
        count, which = seen.values_that("become{s} NaN", lambda effect: effect.overflow)
        why = f"{fmt.name} holds only positive values, up to {brief(fmt.max_value)}"
        return count, f"{which}: {why}."
    verb = "overflow{s} to " + fmt.overflow_name
    count, which = seen.values_that(verb, lambda effect: effect.overflow)
    return count, f"{which}: {_range_ends(seen, fmt)}"


@_finding("outliers")
def _outliers(seen: Scanned, fmt: AnyFormat) -> Found:
    rows = [row for row in seen.rows if row.cause == "outliers"]
    if not rows or not isinstance(fmt, ScaledFormat):
        return _NOTHING
    worst = max(rows, key=lambda row: (len(row.shape) > 1, row.rel_l2 or 0))
    where = f" of {worst.name}" if seen.has_several else ""
    return sum(row.crushed or 0 for row in rows), (
        f"Outliers of up to {rough(worst.outlier or 0)} set their blocks' scales, and crush"
        f" {percent((worst.crushed or 0) / worst.count)} of the values{where} to zero."
        f"{_likewise(rows)} Rotate or smooth the outliers away, {_finer_format(fmt)}."
    )


@_finding("flattered")
def _flattered(seen: Scanned, fmt: AnyFormat) -> Found:
    rows = [row for row in seen.rows if row.rel_l2_ordinary]
    if not rows:
        return _NOTHING
    worst = max(rows, key=lambda row: (len(row.shape) > 1, row.rel_l2_ordinary or 0))
    where = f" of {worst.name}" if seen.has_several else ""
    return sum(row.count for row in rows), (
        f"A few outliers dominate the norm{where}, so its relative L2 error of"
        f" {rough(worst.rel_l2 or 0)} flatters this format: on the other values it is"
        f" {rough(worst.rel_l2_ordinary or 0)}.{_likewise(rows)}"
    )


@_finding("clipped")
def _clipped(seen: Scanned, fmt: AnyFormat) -> Found:
    if isinstance(fmt, Format):
        count, which = seen.values_that("get{s} clipped", lambda effect: effect.clipped)
        return count, f"{which}: {_range_ends(seen, fmt)}"
    total, share = seen.total, seen.total.clipping_share or 0
    if share < (_WORTH_ANOTHER_RULE if fmt.is_mx else _CLIPPING_SHARE):
        return _NOTHING
    # With 4 bits, a scale that never clips costs the small values more than it saves.
    advice = {
        Rule.FLOOR: ' `scale_rule="even"` clips less, and `scale_rule="rceil"` never does.',
        Rule.EVEN: ' `scale_rule="rceil"` never clips, but is coarser for the rest.',
    }.get(fmt.rule, "")
    return total.clipped, (
        f"{total.clipped_blocks:,} of {counted(total.blocks or 0, 'block')} clip their largest"
        f" values, which makes {percent(share)} of the squared error.{advice}"
    )


@_finding("nonfinite-input")
def _nonfinite_input(seen: Scanned, fmt: AnyFormat) -> Found:
    nan, inf = seen.total.nan, seen.total.inf
    return nan + inf, (
        f"The input already holds {nan:,} NaN and {inf:,} inf."
        " Unless that is a mask, the fault lies before the cast."
    )


@_finding("underflow")
def _underflow(seen: Scanned, fmt: AnyFormat) -> Found:
    if isinstance(fmt, Format):
        count, which = seen.values_that("underflow{s} to zero", lambda effect: effect.underflow)
        return count, f"{which}. If that matters, scale the data up{_or_bf16(seen, fmt)}."
    rows = [row for row in seen.rows if row.cause == "underflow"]
    where = f" of {listed([row.name for row in rows], 2)}" if seen.has_several else ""
    return sum(row.underflow for row in rows), (
        f"Over {percent(_ZERO_SHARE)} of the values{where} become zero, as they lie far below their"
        f" blocks' largest, which reach {rough(max(map(_largest, rows), default=0))}."
        f" Clamp or smooth those, {_finer_format(fmt)}."
    )


@_finding("short-blocks")
def _short_blocks(seen: Scanned, fmt: AnyFormat) -> Found:
    if not isinstance(fmt, ScaledFormat) or fmt.block == PER_TENSOR:
        return _NOTHING
    limit = fmt.element.width + _SCALE_BITS
    rows = [row for row in seen.rows if len(row.shape) > 2 and (row.bits_per_weight or 0) > limit]
    if not rows:
        return _NOTHING
    worst = max(rows, key=lambda row: row.count * ((row.bits_per_weight or 0) - limit))
    return sum(row.count for row in rows), (
        f"{worst.name} {shape_text(worst.shape)} takes {worst.bits_per_weight:.3g} bits a value, as"
        f" blocks lie along the last axes and so hold only {worst.count // (worst.blocks or 1)}."
        f"{_likewise(rows)} That also flatters the error."
        " Reshape a convolution's weight to (outputs, -1)."
    )


@_finding("subnormal")
def _subnormal(seen: Scanned, fmt: AnyFormat) -> Found:
    if isinstance(fmt, ScaledFormat) or seen.total.subnormal < _SUBNORMAL_SHARE * seen.total.count:
        return _NOTHING
    count, which = seen.values_that("become{s} subnormal", lambda effect: effect.subnormal)
    return count, (
        f"{which}. Those keep fewer digits, and some hardware flushes them."
        f" Scale the data up{_or_bf16(seen, fmt)}."
    )


@_finding("integers-collide")
def _integers_collide(seen: Scanned, fmt: AnyFormat) -> Found:
    rows = [row for row, cause, _ in seen.whole if cause is WhyWhole.INTEGERS]
    names = listed([row.name for row in rows], 3)
    which = f"The values of {names}" if seen.has_several else "These"
    harm = f"skips some above {2 / fmt.epsilon:,.0f}" if isinstance(fmt, Format) else "changes some"
    left = rows[0].distinct_after if len(rows) == 1 and rows[0].count > 1 else None
    lead = (
        f"Only {counted(left, 'distinct value is', 'distinct values are')} left. " if left else ""
    )
    fits_f32 = fmt is not F32 and max(map(_largest, rows), default=0) <= 2 / F32.epsilon
    return sum(row.count for row in rows), (
        f"{lead}{which} are integers, and {fmt.name} {harm}."
        f" Keep positions and counts in an integer type{' or f32' if fits_f32 else ''}."
    )


@_finding("whole-numbers")
def _whole_numbers(seen: Scanned, fmt: AnyFormat) -> Found:
    found = [(row, half) for row, cause, half in seen.whole if cause is WhyWhole.UNKNOWN and half]
    if not found:
        return _NOTHING
    rows, half = [row for row, _ in found], found[0][1].name
    which = f"The values of {rows[0].name}" if seen.has_several else "These"
    return sum(row.count for row in rows), (
        f"{which} are whole numbers, and {fmt.name} changes some.{_likewise(rows)} The values"
        f" cannot tell whether they are integers, or were rounded to {half} before they were"
        " saved. If they are positions or counts, keep them in an integer type."
    )


@_finding("lost-update")
def _lost_update(seen: Scanned, fmt: AnyFormat) -> Found:
    stuck, error = seen.total.stuck or 0, seen.total.update_error
    if not seen.update or (error is not None and error < _UPDATE_ERROR):
        return _NOTHING
    if error is None:
        return stuck, (
            f"A step of {brief(float(seen.update))} cannot move"
            f" {percent(stuck / seen.total.count)} of the values ({stuck:,})."
            " Keep master weights in f32, or round stochastically."
        )
    return max(stuck, 1), (
        f"The update is {percent(error)} wrong in {fmt.name}, and"
        f" {counted(stuck, 'step changes', 'steps change')} nothing. Add it to f32 weights, or keep"
        " an adapter apart from its base."
    )
