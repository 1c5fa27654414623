"""JSON objects: lists by name, records, JSON Lines, and what pandas' to_json writes."""

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from bf16cli.errors import InputError
from bf16cli.files.request import Request
from bf16cli.files.text.lists import read_list
from bf16cli.formats.parsing import try_number
from bf16cli.tensors.tensor import MAX_RANK, MAX_TENSORS, Source


def load(text: str, place: str) -> Any:
    """Numbers stay text, so that they are rounded once, from their digits."""
    decoder = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=str)
    documents, position = [], 0
    try:
        while position < len(text):
            if text[position].isspace():
                position += 1
            else:
                document, position = decoder.raw_decode(text, position)
                documents.append(document)
    except json.JSONDecodeError as error:
        raise InputError(f"{place}, line {error.lineno}: this is not JSON ({error.msg}).") from None
    except RecursionError:
        raise InputError(f"{place} is nested over {MAX_RANK} deep, which is the limit.") from None
    return documents[0] if len(documents) == 1 else documents


def _is_numeric(value: Any) -> bool:
    while isinstance(value, list) and value:
        value = next((item for item in value if item is not None), None)
    return isinstance(value, bool) or (isinstance(value, str) and try_number(value) is not None)


def _entries(value: Any, path: tuple[str, ...], place: str) -> Iterator[tuple[str, Any]]:
    if len(path) > MAX_RANK:
        raise InputError(f"{place} is nested over {MAX_RANK} deep, which is the limit.")
    if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
        keys = dict.fromkeys(key for record in value for key in record)
        if len(keys) * len(value) > 100 * MAX_TENSORS:
            raise InputError(f"{place} has too many different keys in its records.")
        value = {key: [record.get(key) for record in value] for key in keys}
    if isinstance(value, dict) and value and all(key.isdecimal() for key in value):
        value = list(value.values()) if not isinstance(next(iter(value.values())), dict) else value
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _entries(item, (*path, key), place)
    elif _is_numeric(value):
        yield ".".join(path), value


def read_object(document: Any, request: Request) -> Source:
    entries = dict(_entries(document, (), request.place))
    lists = {name: value for name, value in entries.items() if isinstance(value, list)}
    wanted = {request.name: entries[request.name]} if request.name in entries else lists or entries
    if len(wanted) > MAX_TENSORS:
        raise InputError(f"{request.place} has over {MAX_TENSORS:,} entries, which is the limit.")
    tensors = []
    for name, value in wanted.items():
        part = replace(request, path=f"{request.path}:{name}" if name else request.path, name=None)
        (tensor,) = read_list(json.dumps(value), part).tensors
        tensors.append(replace(tensor, name=name or request.place))
    return Source(tensors, is_checkpoint=len(tensors) > 1)
