"""Records as strict JSON."""

import json
import math
from dataclasses import Field, fields, is_dataclass
from enum import Enum
from functools import cache
from typing import Any

_PLAIN_TYPES = frozenset({str, int, bool, type(None)})


def _mark(field: Field[Any]) -> str:
    """A field's annotation can keep it out of the JSON: see fields.py."""
    (mark,) = getattr(field.type, "__metadata__", [""])
    return f"omitted without {field.name}" if mark == "omissible" else str(mark)


@cache
def _listed_fields(kind: type) -> list[tuple[str, str, str]]:
    """Each one's name, its key, and the name of any field that must not be None."""
    return [
        (field.name, field.name.removesuffix("_"), _mark(field).removeprefix("omitted without "))
        for field in fields(kind)
        if _mark(field) != "unlisted"
    ]


def plain(value: Any) -> Any:
    """Only the types that JSON has, with non-finite numbers as strings."""
    kind: type = type(value)
    if kind in _PLAIN_TYPES or (kind is float and math.isfinite(value)):
        return value
    if is_dataclass(value):
        return {
            key: plain(getattr(value, name))
            for name, key, needed in _listed_fields(kind)
            if not needed or getattr(value, needed) is not None
        }
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, Enum):
        return value.value
    if hasattr(value, "item"):
        value = value.item()
    return repr(value) if isinstance(value, float) and not math.isfinite(value) else value


def to_json(record: Any) -> str:
    return json.dumps(plain(record), indent=2, allow_nan=False)
