"""The screen of `encode` in a scaled format: each block's scale, and then its elements."""

import math
from collections.abc import Sequence
from itertools import groupby

from bf16cli.commands.scalar.bit_fields import bit_fields
from bf16cli.commands.scalar.block_record import Scaled
from bf16cli.formats.elements import F32, FloatFormat
from bf16cli.formats.printing import brief
from bf16cli.formats.scaled import Rule, ScaledFormat
from bf16cli.report.screen import FAINT, NOTICE, Cell, Screen, styled
from bf16cli.text import counted, percent

_EXPONENTS = {
    Rule.FLOOR: "floor(log2 {size}) - {emax}",
    Rule.CEIL: "ceil(log2 {size}) - {emax}",
    Rule.RCEIL: "ceil(log2({size} / {top}))",
    Rule.EVEN: "floor(log2 of {size} rounded to {digits} bits) - {emax}",
}


def _is_lost(record: Scaled) -> bool:
    return record.value == 0 and record.abs_error > 0


def _row(record: Scaled, fmt: ScaledFormat) -> list[Cell]:
    error = percent(record.rel_error) if record.rel_error else "exact"
    fate = "clipped" if record.clipped else "to zero" if _is_lost(record) else ""
    bits, element = int(record.bits, 16), fmt.element
    return [
        record.input,
        f"{record.quotient:.5g}",
        bit_fields(bits, element)
        if isinstance(element, FloatFormat)
        else f"{bits:0{element.width}b}",
        brief(record.element),
        brief(record.value),
        error if math.isfinite(record.value) else "",
        styled(fate, NOTICE),
    ]


def _integer_scale_text(block: Sequence[Scaled], fmt: ScaledFormat) -> str:
    first, top = block[0], fmt.element.max_value
    how = {
        Rule.SYMMETRIC: f"the largest magnitude over {top + 0.5:g}",
        Rule.ASYMMETRIC: f"the span of the values and 0 over {top:g}",
        Rule.NF4: "the largest magnitude",
        Rule.Q8_0: f"the largest magnitude over {top:g}",
        Rule.Q4_0: f"the value of the largest magnitude over {-top - 1:g}",
    }[fmt.rule]
    text = f"The scale is {brief(first.scale)} ({fmt.scale.name} {first.scale_bits})"
    if all(record.value == record.abs_error == 0 for record in block):
        return f"{text}. A block of zeros stays zeros."
    if not math.isfinite(first.scale):
        return f"{text}. A scale that is not finite spoils its block."
    if all(record.value == 0 for record in block):
        return f"{text}, since {how} underflows."
    if first.zero_point is None:
        return f"{text}: {how}."
    return (
        f"{text}: {how}. The zero point, {first.zero_point}, is added to each quotient, and is"
        " taken from each element before that is scaled."
    )


def _scale_text(block: Sequence[Scaled], fmt: ScaledFormat) -> str:
    if not isinstance(fmt.element, FloatFormat):
        return _integer_scale_text(block, fmt)
    first, top = block[0], brief(fmt.element.max_value)
    size = max(abs(record.quotient) * record.scale for record in block)
    stored = f"{fmt.scale.name} {first.scale_bits}"
    if size == 0:
        return f"The scale is {brief(first.scale)} ({stored}). A block of zeros stays zeros."
    if not math.isfinite(size):
        return (
            f"The scale is {brief(first.scale)} ({stored}). A NaN or an infinity spoils its block."
        )
    if fmt.is_mx:
        emax, digits = math.frexp(fmt.element.max_value)[1] - 1, fmt.element.fraction_bits + 1
        rule = _EXPONENTS[fmt.rule].format(size=brief(size), emax=emax, top=top, digits=digits)
        power = math.frexp(first.scale)[1] - 1
        return f"The scale is 2^{power} = {brief(first.scale)} ({stored}), from {rule}."
    block_scale = fmt.scale.value(int(first.scale_bits, 16))
    factor = 1 if first.tensor_scale is None else first.tensor_scale
    if block_scale * factor <= F32.min_positive / 2:
        return "These values are so small that their scale underflows in f32, so 1 stands in."
    if first.tensor_scale is None:
        return f"The scale is {brief(size)} / {top} = {brief(first.scale)} ({stored})."
    return (
        f"The scale is {brief(first.scale)}: the tensor's {brief(first.tensor_scale)} times"
        f" {brief(block_scale)} ({stored}), which comes nearest to {brief(size)} / {top}."
    )


def show_blocks(screen: Screen, records: Sequence[Scaled], fmt: ScaledFormat) -> None:
    for number, group in groupby(records, key=lambda record: record.block):
        block = list(group)
        clipped, lost = sum(r.clipped for r in block), sum(map(_is_lost, block))
        name = f"{fmt.name}, rule {fmt.rule.value}" if fmt.is_mx else fmt.name
        screen.title(
            f"block {number} → scale {brief(block[0].scale)}",
            name,
            counted(len(block), "value"),
            f"{clipped or 'none'} clipped",
            f"{lost} to zero" if lost else "",
        )
        screen.paragraph(_scale_text(block, fmt))
        screen.gap()
        titles = ("input", "/ scale", "bits", fmt.element.name, "* scale", "error", "")
        screen.table(titles, [_row(record, fmt) for record in block], "lrrrrrl")
        screen.gap()
    if fmt.rule in (Rule.FLOOR, Rule.EVEN) and any(record.clipped for record in records):
        end = f"{fmt.element.name} ends at {brief(fmt.element.max_value)}."
        screen.paragraph(f'{end} `scale_rule="rceil"` never clips.', style=FAINT)
