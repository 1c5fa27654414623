"""What `scan` notices by itself. Each finding is one function, listed in FINDINGS."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from bf16cli.formats.elements import BF16, FloatFormat, Format, find_format
from bf16cli.formats.printing import brief, rough
from bf16cli.formats.scaled import PER_ROW, PER_TENSOR, AnyFormat, Rule, ScaledFormat
from bf16cli.records.common import Finding
from bf16cli.records.scan import Effect, TensorScan
from bf16cli.text import counted, listed, percent, shape_text

# A few subnormal values lie in the tail of any healthy tensor.
_SUBNORMAL_SHARE = 0.01
# Normal data has no block in which most values become zero, and 14% of zeros at worst (ceil).
_CRUSHED_SHARE, _ZERO_SHARE = 0.01, 0.25
# On normal data, clipping makes up to a fifth of the squared error (mxfp8 under floor).
_CLIPPING_SHARE = 0.4
# Another scale rule can save no more of the squared error than clipping makes.
_WORTH_A_RULE = 0.01
# Whole blocks spend at most half a bit a value on their scales.
_SCALE_BITS = 1
# An update that arrives this well is as good as a bf16 gradient.
_UPDATE_ERROR = 0.01

Found = tuple[int, str]
_NOTHING = 0, ""


def holds_zero(fmt: Format) -> bool:
    return not isinstance(fmt, FloatFormat) or fmt.has_subnormals


def cause_of(effect: Effect) -> str | None:
    """What harms a tensor beyond plain rounding."""
    causes = {
        "overflow": effect.overflow + effect.inf_to_nan > 0,
        "outliers": (effect.crushed or 0) > _CRUSHED_SHARE * effect.count,
        "underflow": effect.underflow > _ZERO_SHARE * effect.count,
        "clipping": (effect.clipping_share or 0) > _CLIPPING_SHARE
        if effect.blocks
        else effect.clipped,
    }
    return next((cause for cause, applies in causes.items() if applies), None)


@dataclass(frozen=True)
class Scanned:
    rows: Sequence[TensorScan]
    total: Effect
    # The tensors that hold only integers, some of which change.
    integral: Sequence[TensorScan]
    update: float | str | None

    def values(self, count_of: Callable[[Effect], int], what: str) -> Found:
        """`what` is a verb phrase, in which {s} makes the verb agree."""
        count, worst = count_of(self.total), max(self.rows, key=count_of)
        most = "all" if count_of(worst) == count else f"{count_of(worst):,}"
        where = f" ({most} in {worst.name})" * (len(self.rows) > 1)
        return count, f"{counted(count, 'value')} {what.format(s='s' * (count == 1))}{where}"

    def out_of_range(
        self, count_of: Callable[[Effect], int], what: str, why: str, fmt: Format
    ) -> Found:
        count, which = self.values(count_of, what)
        return count, f"{which}{why}{', or use bf16' * (fmt.max_value < BF16.max_value / 2)}."


def _end(fmt: Format) -> str:
    return f": {fmt.name} ends at {brief(fmt.max_value)}. Scale the data down"


def _overflow(seen: Scanned, fmt: AnyFormat) -> Found:
    if isinstance(fmt, ScaledFormat):
        count, which = seen.values(lambda e: e.overflow + e.inf_to_nan, "become{s} NaN or inf")
        why = "a NaN or an infinity spoils all that shares its scale. Remove it before the cast"
        if not seen.total.nan + seen.total.inf:
            why = (
                'they round past the end of f32. Scale the data down, or add `overflow="saturate"`'
            )
        return count, f"{which}: {why}."
    if not holds_zero(fmt):
        count, which = seen.values(lambda effect: effect.overflow, "become{s} NaN")
        held = f"only positive values, up to {brief(fmt.max_value)}"
        return (
            count,
            f"{which}: {fmt.name} holds {held}.",
        )
    what = f"overflow{{s}} to {fmt.overflow_name}"
    return seen.out_of_range(lambda effect: effect.overflow, what, _end(fmt), fmt)


def _clipped(seen: Scanned, fmt: AnyFormat) -> Found:
    if isinstance(fmt, Format):
        return seen.out_of_range(lambda effect: effect.clipped, "get{s} clipped", _end(fmt), fmt)
    total = seen.total
    if (total.clipping_share or 0) < (_WORTH_A_RULE if fmt.is_mx else _CLIPPING_SHARE):
        return _NOTHING
    # With 4 bits, a scale that never clips costs the small values more than it saves.
    advice = {
        Rule.FLOOR: ' `scale_rule="even"` clips less, and `scale_rule="rceil"` never does.',
        Rule.EVEN: ' `scale_rule="rceil"` never clips, but is coarser for the rest.',
    }.get(fmt.rule, "")
    return total.clipped, (
        f"{total.clipped_blocks:,} of {counted(total.blocks or 0, 'block')} clip their largest"
        f" values, which makes {percent(total.clipping_share or 0)} of the squared error.{advice}"
    )


def _remedy(fmt: ScaledFormat) -> str:
    finer = {PER_TENSOR: "fp8_block", PER_ROW: "fp8_block", (128, 128): "mxfp8"}.get(fmt.block)
    finer = finer or ("nvfp4 or mxfp8" if fmt.is_mx and fmt.element.width == 4 else "mxfp8")
    return "keep it in bf16" if finer in fmt.name else f"use {finer} there, or keep bf16"


def _largest(row: TensorScan) -> float:
    return max(abs(row.min or 0), abs(row.max or 0))


def _outliers(seen: Scanned, fmt: AnyFormat) -> Found:
    rows = [row for row in seen.rows if row.cause == "outliers"]
    if not rows or not isinstance(fmt, ScaledFormat):
        return _NOTHING
    worst = max(rows, key=lambda row: (len(row.shape) > 1, row.rel_l2 or 0))
    where = f" of {worst.name}" * (len(seen.rows) > 1)
    others = f", and likewise in {counted(len(rows) - 1, 'other tensor')}" * (len(rows) > 1)
    return sum(row.crushed or 0 for row in rows), (
        f"Outliers of up to {rough(worst.outlier or 0)} own their blocks' scales, and crush"
        f" {percent((worst.crushed or 0) / worst.count)} of the values{where} to zero{others}."
        f" Rotate or smooth them away, {_remedy(fmt)}."
    )


def _nonfinite_input(seen: Scanned, fmt: AnyFormat) -> Found:
    nan, inf = seen.total.nan, seen.total.inf
    held = f"The input already holds {nan:,} NaN and {inf:,} inf."
    return (nan + inf), f"{held} Unless that is a mask, the fault lies before the cast."


def _underflow(seen: Scanned, fmt: AnyFormat) -> Found:
    if isinstance(fmt, Format):
        why = ". If that matters, scale the data up"
        return seen.out_of_range(lambda e: e.underflow, "underflow{s} to zero", why, fmt)
    rows = [row for row in seen.rows if row.cause == "underflow"]
    which = "" if len(seen.rows) == 1 else f" of {listed([row.name for row in rows], 2)}"
    return sum(row.underflow for row in rows), (
        f"Over {percent(_ZERO_SHARE)} of the values{which} become zero, as they lie far below their"
        f" blocks' largest, which reach {rough(max(map(_largest, rows), default=0))}."
        f" Clamp or smooth those, {_remedy(fmt)}."
    )


def _short_blocks(seen: Scanned, fmt: AnyFormat) -> Found:
    if not isinstance(fmt, ScaledFormat) or fmt.block == PER_TENSOR:
        return _NOTHING
    dear = fmt.element.width + _SCALE_BITS
    rows = [row for row in seen.rows if len(row.shape) > 2 and (row.bits_per_weight or 0) > dear]
    if not rows:
        return _NOTHING
    worst = max(rows, key=lambda row: row.count * ((row.bits_per_weight or 0) - dear))
    others = f" Likewise {counted(len(rows) - 1, 'other tensor')}." * (len(rows) > 1)
    return sum(row.count for row in rows), (
        f"{worst.name} {shape_text(worst.shape)} takes {worst.bits_per_weight:.3g} bits a value, as"
        f" blocks lie along the last axes and so hold only {worst.count // (worst.blocks or 1)}."
        f"{others} That also flatters the error. Reshape a convolution's weight to (outputs, -1)."
    )


def _missing_scale(seen: Scanned, fmt: AnyFormat) -> Found:
    rows = [
        row
        for row in seen.rows
        if len(row.shape) > 1 and isinstance(stored := find_format(row.dtype), FloatFormat)
        if stored.width == 8 and _largest(row) == stored.max_value
    ]
    if not rows:
        return _NOTHING
    others = f" Likewise {counted(len(rows) - 1, 'other tensor')}." * (len(rows) > 1)
    return sum(row.count for row in rows), (
        f"{rows[0].name} reaches exactly {brief(_largest(rows[0]))}, the end of {rows[0].dtype}, as"
        f" values do that were divided by a scale.{others} No scale was applied, so these may not"
        " be the weights. If there is one, give the folder that holds it."
    )


def _subnormal(seen: Scanned, fmt: AnyFormat) -> Found:
    if isinstance(fmt, ScaledFormat) or seen.total.subnormal < _SUBNORMAL_SHARE * seen.total.count:
        return _NOTHING
    why = ". Those keep fewer digits, and some hardware flushes them. Scale the data up"
    return seen.out_of_range(lambda effect: effect.subnormal, "become{s} subnormal", why, fmt)


def _integers_collide(seen: Scanned, fmt: AnyFormat) -> Found:
    rows = seen.integral
    if not rows:
        return _NOTHING
    which = "These" if len(seen.rows) == 1 else f"The values of {listed([r.name for r in rows], 3)}"
    skips = (
        f"skips some above {2 / fmt.epsilon:,.0f}" if isinstance(fmt, Format) else "changes some"
    )
    if left := sum(row.distinct_after or 0 for row in rows):
        skips += f": only {counted(left, 'distinct value is', 'distinct values are')} left"
    return sum(row.count for row in rows), (
        f"{which} are integers, and {fmt.name} {skips}."
        " Keep positions and counts in an integer type or f32."
    )


def _lost_update(seen: Scanned, fmt: AnyFormat) -> Found:
    stuck, error = (seen.total.stuck or 0) * bool(seen.update), seen.total.update_error
    if error is None:
        return stuck, (
            f"A step of {brief(float(seen.update or 0))} cannot move"
            f" {percent(stuck / seen.total.count)} of the values ({stuck:,})."
            " Keep master weights in f32, or round stochastically."
        )
    return max(stuck, 1) * (not error < _UPDATE_ERROR), (
        f"The update is {percent(error)} wrong in {fmt.name}, and {counted(stuck, 'step')}"
        f" {'changes' if stuck == 1 else 'change'} nothing. Add it to f32 weights, or keep an"
        " adapter apart from its base."
    )


# Each gives how many values it concerns, perhaps none, and its message.
FINDINGS: dict[str, Callable[[Scanned, AnyFormat], Found]] = {
    "missing-scale": _missing_scale,
    "overflow": _overflow,
    "outliers": _outliers,
    "clipped": _clipped,
    "nonfinite-input": _nonfinite_input,
    "underflow": _underflow,
    "short-blocks": _short_blocks,
    "subnormal": _subnormal,
    "integers-collide": _integers_collide,
    "lost-update": _lost_update,
}


def findings_of(seen: Scanned, fmt: AnyFormat) -> list[Finding]:
    found = (Finding(name, *find(seen, fmt)) for name, find in FINDINGS.items() if seen.total.count)
    return [finding for finding in found if finding.count]
