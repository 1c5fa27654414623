"""The screens of `encode`, `decode` and `limits`."""

import math
from collections.abc import Mapping, Sequence

from rich.text import Text

from bf16cli.analysis.scalars import Decoded, Encoded
from bf16cli.formats.elements import Format
from bf16cli.formats.limits import Limit, Pattern
from bf16cli.formats.printing import brief, exact, rough
from bf16cli.render.screen import FAINT, NOTICE, Screen, faint, styled

# Up to this many operands each get a card; more share one table.
CARDS = 3
FIELD_STYLES = ("red", "green", "bright_blue")

_LIMIT_NOTES = {
    "max": "largest finite value",
    "min": "smallest normal value",
    "denorm_min": "smallest subnormal",
    "epsilon": "spacing above 1",
    "round_error": "largest error, in ULP",
    "integers_up_to": "all are exact; then gaps",
    "rounds_to_one": "first value that does",
    "digits": "significant bits",
    "digits10": "decimal digits kept",
    "max_digits10": "digits that name a value",
}


def bit_fields(bits: int, fmt: Format, separator: str = " ") -> Text:
    widths = (1, fmt.exponent_bits, fmt.fraction_bits)
    parts = zip(fmt.fields(bits), widths, FIELD_STYLES, strict=True)
    return Text(separator).join(Text(f"{value:0{width}b}", style) for value, width, style in parts)


def _meaning(record: Decoded, fmt: Format) -> str:
    if not math.isfinite(record.value) or not record.value:
        return record.class_
    power = max(record.exponent, 1) - fmt.bias
    significand = exact(math.ldexp(record.value, -power))
    return f"{record.class_}: {significand} * 2^{power}"


def _or_none(value: float | None) -> str:
    return "none" if value is None else brief(value, 9)


def _outcome(record: Encoded) -> str:
    value = record.decoded.value
    if record.direction == "exact":
        return "exact" if not math.isnan(value) else ""
    if not math.isfinite(value):
        return "overflows"
    return "underflows to zero" if not value else f"rounded {record.direction}"


def route_note(screen: Screen, once: str, via_f32: str, fmt: Format, name: str = "it") -> None:
    if once != via_f32:
        first, second = (
            f"{bits} ({brief(fmt.value(int(bits, 16)), 9)})" for bits in (once, via_f32)
        )
        screen.paragraph(
            f"Rounded once, {name} is {first}; via f32, as in PyTorch and MindSpore,"
            f" it is {second}.",
            styled("! ", NOTICE),
        )


def _card(screen: Screen, record: Decoded, encoded: Encoded | None, fmt: Format) -> None:
    value = exact(record.value)
    short = value if len(value) < 30 else repr(record.value)
    if encoded:
        screen.title(f"{record.input} → {record.bits} = {short}", fmt.name, _outcome(encoded))
    else:
        screen.title(f"{record.bits} = {short}", fmt.name)
    legend = f"   sign {record.sign}, exponent {record.exponent}, fraction {record.fraction}"
    rows: list[tuple[str, str | Text] | None] = [
        (
            "bits",
            Text.assemble(
                bit_fields(int(record.bits, 16), fmt), (legend * (fmt.width < 32), FAINT)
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


def show_decoded(screen: Screen, records: Sequence[Decoded], fmt: Format) -> None:
    if len(records) <= CARDS:
        for record in records:
            _card(screen, record, None, fmt)
        return
    rows = (
        (
            r.bits,
            bit_fields(int(r.bits, 16), fmt),
            repr(r.value),
            r.class_,
            rough(r.spacing) if r.spacing else "",
        )
        for r in records
    )
    screen.table(("bits", "fields", "value", "class", "spacing"), rows, "llrlr")


def show_encoded(screen: Screen, records: Sequence[Encoded], fmt: Format) -> None:
    if len(records) <= CARDS:
        for record in records:
            _card(screen, record.decoded, record, fmt)
        return
    rows = [
        (
            d.input,
            d.bits,
            bit_fields(int(d.bits, 16), fmt),
            brief(d.value, 9),
            d.class_,
            rough(r.ulp_error or 0),
        )
        for r in records
        for d in [r.decoded]
    ]
    screen.table(("input", "bits", "fields", "value", "class", "ULP"), rows, "lllrlr")
    for record in records:
        route_note(screen, record.once_bits, record.via_f32_bits, fmt, record.decoded.input)


def _limit_text(limit: Limit, is_crowded: bool = False) -> str:
    if isinstance(limit, Pattern):
        limit = limit.value
    if not isinstance(limit, float):
        return "none" if limit is None else str(limit).lower()
    if not is_crowded:
        return brief(limit, 9)
    whole = repr(limit).removesuffix(".0")
    return whole if len(whole) < 12 else f"{limit:.{8 if 0.9 < limit < 1 else 3}g}"


def show_limits(screen: Screen, tables: Mapping[str, Mapping[str, Limit]]) -> None:
    (name, first), *others = tables.items()
    shared = {
        key: limit
        for key, limit in first.items()
        if isinstance(limit, bool | str) and all(other[key] == limit for _, other in others)
    }
    keys = [key for key in first if key not in shared]
    if others:
        rows = [[key, *(_limit_text(t[key], True) for t in tables.values())] for key in keys]
        screen.table(["", *tables], rows)
    else:
        screen.title(
            name, f"±{_limit_text(first['max'], True)}", f"{first['digits']} significant bits"
        )
        screen.gap()
        facts = [
            (
                key,
                _limit_text(first[key]),
                getattr(first[key], "bits", ""),
                faint(_LIMIT_NOTES.get(key, "")),
            )
            for key in keys
        ]
        screen.table((), facts, "lrl")
    screen.gap()
    truths = [
        (str(t).lower(), " ".join(k for k in shared if shared[k] is t)) for t in (True, False)
    ]
    screen.facts([*truths, ("round_style", str(first["round_style"]))])
