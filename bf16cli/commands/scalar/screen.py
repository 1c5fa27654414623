"""The screens of `encode` and `decode`."""

import math
from collections.abc import Sequence

from bf16cli.commands.scalar.bit_fields import bit_fields, note_double_rounding
from bf16cli.commands.scalar.record import Decoded, Encoded, Rounded
from bf16cli.commands.scalar.round_screen import show_rounding
from bf16cli.formats.elements import TF32, FloatFormat
from bf16cli.formats.printing import brief, exact, rough
from bf16cli.report.screen import FAINT, Cell, Screen

# Up to this many operands each get a full description. More share one table.
_MOST_CARDS = 3
# A longer exact value gets a line of its own.
_TITLE_DIGITS = 29


def _meaning(record: Decoded, fmt: FloatFormat) -> str:
    if not math.isfinite(record.value) or not record.value:
        return record.class_
    power = max(record.exponent - fmt.bias, fmt.min_exponent)
    significand = exact(math.ldexp(record.value, -power))
    return f"{record.class_}: {significand} * 2^{power}"


def _or_none(value: float | None) -> str:
    return "none" if value is None else brief(value, 9)


def _outcome(record: Encoded, fmt: FloatFormat) -> str:
    value = record.value
    if record.direction == "exact":
        return "exact" if not math.isnan(value) else ""
    if not math.isfinite(value):
        return "overflows" if fmt.is_signed else "out of range"
    if value:
        return f"rounded {record.direction}"
    return "flushed to zero" if record.below and record.above else "underflows to zero"


def _card(screen: Screen, record: Decoded, fmt: FloatFormat) -> None:
    encoded = record if isinstance(record, Encoded) else None
    value = exact(record.value)
    short = value if len(value) <= _TITLE_DIGITS else repr(record.value)
    if encoded:
        screen.title(f"{record.input} → {record.bits} = {short}", fmt.name, _outcome(encoded, fmt))
    else:
        screen.title(f"{record.bits} = {short}", fmt.name)
    fields = bit_fields(int(record.bits, 16), fmt)
    if fmt.width <= TF32.width:
        # In a wider format, the table has no space for this.
        legend = f"   sign {record.sign}, exponent {record.exponent}, fraction {record.fraction}"
        fields.append(legend, FAINT)
    rows: list[tuple[str, Cell] | None] = [
        ("bits", fields),
        ("exactly", value) if short != value else None,
        ("class", _meaning(record, fmt)),
    ]
    if encoded and encoded.abs_error and encoded.rel_error and encoded.ulp_error:
        errors = (encoded.abs_error, encoded.rel_error, encoded.ulp_error)
        between = f"{_or_none(encoded.below)} and {_or_none(encoded.above)}"
        rows += [
            ("error", "{} absolute, {} relative, {} ULP".format(*map(rough, errors))),
            ("between", f"{between}; truncated it is {brief(encoded.truncated, 9)}"),
        ]
    if record.spacing:
        rows += [
            ("neighbours", f"{_or_none(record.previous)} and {_or_none(record.next)}"),
            ("spacing", brief(record.spacing, 9)),
        ]
    screen.facts(rows)
    if encoded:
        note_double_rounding(screen, encoded.once_bits, encoded.via_f32_bits, fmt)
    screen.gap()


def _row(record: Decoded, fmt: FloatFormat) -> list[Cell]:
    fields = bit_fields(int(record.bits, 16), fmt)
    if isinstance(record, Encoded):
        error = rough(record.ulp_error or 0)
        return [record.input, record.bits, fields, brief(record.value, 9), record.class_, error]
    spacing = rough(record.spacing) if record.spacing else ""
    return [record.bits, fields, repr(record.value), record.class_, spacing]


def show_numbers(screen: Screen, records: Sequence[Decoded | Rounded], fmt: FloatFormat) -> None:
    """The records are all of one kind."""
    rows = []
    for record in records:
        if isinstance(record, Rounded):
            show_rounding(screen, record, fmt)
        elif len(records) <= _MOST_CARDS:
            _card(screen, record, fmt)
        else:
            rows.append(_row(record, fmt))
    encoded = [record for record in records if isinstance(record, Encoded)]
    if not encoded:
        screen.table(("bits", "fields", "value", "class", "spacing"), rows, "llrlr")
    elif rows:
        screen.table(("input", "bits", "fields", "value", "class", "ULP"), rows, "lllrlr")
        for record in encoded:
            note_double_rounding(screen, record.once_bits, record.via_f32_bits, fmt, record.input)
