"""The screens of `encode` and `decode`."""

import math
from collections.abc import Sequence

from rich.text import Text

from bf16cli.formats.elements import FloatFormat
from bf16cli.formats.printing import brief, exact, rough
from bf16cli.records.scalars import Decoded, Encoded, Rounded
from bf16cli.render.bits import bit_fields, route_note
from bf16cli.render.rounding import show_rounding
from bf16cli.render.screen import FAINT, Cell, Screen

# Up to this many operands each get a card; more share one table.
CARDS = 3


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
    return "underflows to zero" if not value else f"rounded {record.direction}"


def _card(screen: Screen, record: Decoded, fmt: FloatFormat) -> None:
    encoded = record if isinstance(record, Encoded) else None
    value = exact(record.value)
    short = value if len(value) < 30 else repr(record.value)
    if encoded:
        screen.title(f"{record.input} → {record.bits} = {short}", fmt.name, _outcome(encoded, fmt))
    else:
        screen.title(f"{record.bits} = {short}", fmt.name)
    legend = f"   sign {record.sign}, exponent {record.exponent}, fraction {record.fraction}"
    rows: list[tuple[str, str | Text] | None] = [
        (
            "bits",
            Text.assemble(
                bit_fields(int(record.bits, 16), fmt), (legend * (fmt.width <= 19), FAINT)
            ),
        ),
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
        route_note(screen, encoded.once_bits, encoded.via_f32_bits, fmt)
    screen.gap()


def show_numbers(screen: Screen, records: Sequence[Decoded | Rounded], fmt: FloatFormat) -> None:
    rows: list[list[Cell]] = []
    encoded = [record for record in records if isinstance(record, Encoded)]
    for r in records:
        if isinstance(r, Rounded):
            show_rounding(screen, r, fmt)
        elif len(records) <= CARDS:
            _card(screen, r, fmt)
        elif isinstance(r, Encoded):
            fields = bit_fields(int(r.bits, 16), fmt)
            rows.append(
                [r.input, r.bits, fields, brief(r.value, 9), r.class_, rough(r.ulp_error or 0)]
            )
        else:
            gap = rough(r.spacing) if r.spacing else ""
            rows.append([r.bits, bit_fields(int(r.bits, 16), fmt), repr(r.value), r.class_, gap])
    if not encoded:
        screen.table(("bits", "fields", "value", "class", "spacing"), rows, "llrlr")
    elif rows:
        screen.table(("input", "bits", "fields", "value", "class", "ULP"), rows, "lllrlr")
        for record in encoded:
            route_note(screen, record.once_bits, record.via_f32_bits, fmt, record.input)
