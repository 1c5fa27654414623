"""JSON objects: lists by name, records and JSON Lines."""

import json
import re
from dataclasses import replace
from sys import intern
from typing import Any

from bf16cli.errors import InputError
from bf16cli.files.request import Request
from bf16cli.files.text.lists import read_list
from bf16cli.files.text.numbers import MISSING, Numbers
from bf16cli.files.text.spooling import note_skipped
from bf16cli.tensors.tensor import MAX_TENSORS, Tensor

COMMENTS = re.compile(r"\s*+(?:(?:#|//|```).*\s*+)*+")
_MAX_CELLS = 100 * MAX_TENSORS


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError("an object has the same key twice")
    return found


def _by_name(value: Any, path: tuple[str, ...] = ()) -> dict[str, Any]:
    """Each list or single value under its dotted name. Records become one list for each key."""
    if isinstance(value, dict) and path != ("weight_map",):
        # Keys 0, 1, 2 are the index of a column.
        if not all(map(str.isdecimal, value)) or dict in map(type, value.values()) or not value:
            return _unique([pair for k in value for pair in _by_name(value[k], (*path, k)).items()])
        value = list(value.values())
    if not isinstance(value, list) or dict not in map(type, value):
        return {".".join(path): value}
    for position, record in enumerate(value):
        value[position] = _by_name(record, path)  # In place, since records take most memory.
    names = dict.fromkeys(name for record in value for name in record)
    if len(names) * len(value) > _MAX_CELLS:
        raise ValueError("its records have too many different keys")
    return {name: [record.get(name) for record in value] for name in names}


def parse_json(text: str, request: Request) -> dict[str, Any]:
    """Numbers stay text, so that they are rounded once. JSON Lines are records."""
    decoder = json.JSONDecoder(object_pairs_hook=_unique, parse_float=intern, parse_int=intern)
    documents, comments, end = [], [], 0
    try:
        while gap := COMMENTS.match(text, end):
            comments += re.findall(r"(?m)^(?=.*\d).+", gap[0])
            if gap.end() == len(text):
                break
            document, end = decoder.raw_decode(text, gap.end())
            documents.append(document)
        note_skipped(request, "as a comment", comments)
        return _by_name(documents if documents[1:] else documents[0])
    except (ValueError, RecursionError) as error:
        raise InputError(f"{request.place} is truncated or is not JSON: {error}.") from None


def _is_numeric(value: Any, numbers: Numbers) -> bool:
    """One number among placeholders is enough, so that a damaged list is not passed over."""
    if not isinstance(value, list):
        return value is not None and numbers.accepts(str(value))
    is_blank = all(item is None or MISSING.fullmatch(str(item)) for item in value[:1000])
    return is_blank or any(_is_numeric(item, numbers) for item in value)


def read_object(values: dict[str, Any], request: Request) -> list[Tensor]:
    numbers = Numbers(request.options.fmt)
    if len(values) > MAX_TENSORS:
        raise InputError(f"{request.place} has over {MAX_TENSORS:,} keys, which is the limit.")
    if request.name in values:
        values = {request.name: values[request.name]}
    numeric = {k: v for k, v in values.items() if k == request.name or _is_numeric(v, numbers)}
    lists = {name: value for name, value in numeric.items() if isinstance(value, list)}
    lists = lists or {name: [value] for name, value in numeric.items()}
    skipped = (f"{name}: {value!s:.80}" for name, value in values.items() if name not in lists)
    note_skipped(request, "what is not a list of numbers", skipped)
    tensors = []
    for name, value in lists.items():
        part = replace(request, path=f"{request.path}:{name}" if name else request.path, name=None)
        tensor = read_list(json.dumps(value, ensure_ascii=False), part)
        tensors.append(replace(tensor, name=name or request.place))
    return tensors
