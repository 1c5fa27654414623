"""The screen of `limits`."""

from collections.abc import Mapping

from bf16cli.commands.scalar.record import Limit, Pattern
from bf16cli.formats.printing import brief
from bf16cli.report.screen import Screen, faint
from bf16cli.text import counted

# As many formats as fit in 80 columns.
_ABREAST = 5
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


def _limit_text(limit: Limit, is_crowded: bool = False) -> str:
    if isinstance(limit, Pattern):
        limit = limit.value
    if not isinstance(limit, float):
        return "none" if limit is None else str(limit).lower()
    if not is_crowded:
        return brief(limit, 9)
    # A value just under 1 needs more digits, or it would read as 1.
    whole = repr(limit).removesuffix(".0")
    return whole if len(whole) < 12 else f"{limit:.{8 if 0.9 < limit < 1 else 3}g}"


def show_limits(screen: Screen, tables: Mapping[str, Mapping[str, Limit]]) -> None:
    (name, first), *others = tables.items()
    # The flags on which all formats agree are listed once, below the table.
    shared = {
        key: limit
        for key, limit in first.items()
        if isinstance(limit, bool | str) and all(other[key] == limit for _, other in others)
    }
    keys = [key for key in first if key not in shared]
    if others:
        every = list(tables)
        for names in (every[n : n + _ABREAST] for n in range(0, len(every), _ABREAST)):
            rows = [
                [key, *(_limit_text(tables[n][key], is_crowded=True) for n in names)]
                for key in keys
            ]
            screen.table(["", *names], rows)
            screen.gap()
    else:
        screen.title(
            name,
            ("±" if first["is_signed"] else "up to ") + _limit_text(first["max"], is_crowded=True),
            counted(int(str(first["digits"])), "significant bit"),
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
    true = " ".join(key for key, limit in shared.items() if limit is True)
    false = " ".join(key for key, limit in shared.items() if limit is False)
    screen.facts([("true", true), ("false", false), ("round_style", str(first["round_style"]))])
