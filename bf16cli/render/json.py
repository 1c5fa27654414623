"""Records as strict JSON."""

import json
import math
from dataclasses import fields, is_dataclass
from typing import Any


def plain(value: Any) -> Any:
    """Only the types that JSON has, with non-finite numbers as strings."""
    if is_dataclass(value):
        entries: dict[str, Any] = {}
        for field in fields(value):
            (role,) = getattr(field.type, "__metadata__", [None])
            item = getattr(value, field.name)
            deciding = getattr(value, role.removeprefix("omitted without "), item) if role else True
            if role != "unlisted" and deciding is not None:
                entries[field.name.removesuffix("_")] = plain(item)
        return entries
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if hasattr(value, "item"):
        value = value.item()
    return repr(value) if isinstance(value, float) and not math.isfinite(value) else value


def to_json(record: Any, indent: int | None = 2) -> str:
    return json.dumps(plain(record), indent=indent, allow_nan=False)
