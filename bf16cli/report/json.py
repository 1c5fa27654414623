"""Records as strict JSON."""

import json
import math
from dataclasses import Field, fields, is_dataclass
from enum import Enum
from typing import Any


def _is_listed(record: Any, field: Field[Any]) -> bool:
    """A field's annotation can keep it out of the JSON: see fields.py."""
    (mark,) = getattr(field.type, "__metadata__", [None])
    if mark is None:
        return True
    deciding = field.name if mark == "omissible" else mark.removeprefix("omitted without ")
    return mark != "unlisted" and getattr(record, deciding) is not None


def plain(value: Any) -> Any:
    """Only the types that JSON has, with non-finite numbers as strings."""
    if is_dataclass(value):
        return {
            field.name.removesuffix("_"): plain(getattr(value, field.name))
            for field in fields(value)
            if _is_listed(value, field)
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


def to_json(record: Any, indent: int | None = 2) -> str:
    return json.dumps(plain(record), indent=indent, allow_nan=False)
