"""JSON objects, records and JSON Lines. Each key that holds numbers is a tensor."""

import json
import re
from dataclasses import replace
from functools import lru_cache, partial
from itertools import chain, islice
from typing import Any

from bf16cli.errors import InputError
from bf16cli.files.request import ReadRequest
from bf16cli.files.text.labels import keep_labels
from bf16cli.files.text.lists import IN_QUOTES, flattened
from bf16cli.files.text.numbers import CellSpool
from bf16cli.files.text.skipping import holds_a_value, left_out, note_skipped
from bf16cli.files.text.words import choose_words, is_text_column
from bf16cli.tensors.tensor import CHUNK, MAX_TENSORS, Tensor
from bf16cli.text import listed, quoted

# An object, or a list of objects, after any comments.
START = re.compile(r'\s*+((#|//|```).*\s*+)*+(\[\s*+)?\{\s*+["}]')
_COMMENT_MARKS = ("#", "//", "```")
_COMMENT = re.compile(r"(?m)^[ \t]*+(?:#|//|```).*")
_TRAILING_COMMA = re.compile(r",(?=\s*+[\]}])")
_END_OF_RECORD = re.compile(r"\}(?=[ \t]*+\n\s*+\{)")
_MAX_RECORD_CELLS = 100 * MAX_TENSORS
_SAMPLE_CELLS = 1000


def _by_name(value: Any) -> dict[str, Any]:
    """Records become one list for each key. What has no key goes under ""."""
    if isinstance(value, dict):
        return value
    if not isinstance(value, list) or dict not in map(type, value):
        return {"": value}
    records = list(map(_by_name, value))
    names = dict.fromkeys(chain.from_iterable(records))
    if len(names) * len(records) > _MAX_RECORD_CELLS:
        raise ValueError("its records have too many different keys")
    return {name: [record.get(name) for record in records] for name in names}


def _check_index(keys: list[str], request: ReadRequest) -> None:
    """A column is read in the order of the file, which its keys may put in doubt."""
    keep_labels(request, "\n".join(keys))
    if keys == list(map(str, range(len(keys)))):
        return
    # Whole numbers without leading zeros rise as their lengths and then their digits do.
    rising, shown = sorted(keys, key=lambda key: (len(key), key)), listed(keys, 12)
    is_sorted_as_text = rising not in (keys, keys[::-1]) and sorted(keys) in (keys, keys[::-1])
    if is_sorted_as_text or (request.options.is_compared and keys != rising):
        cause = "sorted as text" if is_sorted_as_text else "out of order"
        raise InputError(
            f"{request.place} is ambiguous: its keys ({shown}) are {cause}, so the values may be"
            " meant in the order of the file or of the keys. Save them as a list."
        )
    request.note(f"read in the order of the file, without the keys {shown}.")


def _flat_object(request: ReadRequest, pairs: list[tuple[str, Any]]) -> Any:
    """Joins nested keys with dots. Keys 0, 1, 2 are the index of a column, as pandas writes it."""
    may_be_column = pairs and pairs[0][0].isdecimal()
    if may_be_column and all(key.isdecimal() and type(value) is not dict for key, value in pairs):
        _check_index([key for key, _ in pairs], request)
        return [value for _, value in pairs]
    found: dict[str, Any] = {}
    for key, value in pairs:
        if type(value) is str and key not in found:  # Most values, so it pays to be quick.
            found[key] = value
            continue
        # The map of a checkpoint's index stays whole.
        for inner, item in ({"": value} if key == "weight_map" else _by_name(value)).items():
            if (name := f"{key}.{inner}" if inner else key) in found:
                raise ValueError(f"it has the key '{name}' twice")
            found[name] = item
    return found


def parse_json(text: str, request: ReadRequest) -> dict[str, Any]:
    """The values by their dotted names. Numbers stay text, so that they are rounded once."""
    if any(mark in text for mark in _COMMENT_MARKS):
        numbered = filter(re.compile(r"\d").search, _COMMENT.findall(text))
        note_skipped(request, "as a comment", numbered)
        text = _COMMENT.sub("", text)
    text, is_json_lines = _END_OF_RECORD.subn("},", _TRAILING_COMMA.sub("", text))
    # Short numbers recur, and then share one string.
    as_text = lru_cache(1 << 12)(str)
    decoder = json.JSONDecoder(
        object_pairs_hook=partial(_flat_object, request),
        parse_float=as_text,
        parse_int=as_text,
        parse_constant=str,
    )
    try:
        return _by_name(decoder.decode(f"[{text}]" if is_json_lines else text))
    except InputError:
        raise
    except (ValueError, RecursionError) as error:
        raise InputError(f"{request.place} is truncated or is not JSON: {error}.") from None


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _spelled(element: object) -> str:
    return "null" if element is None else str(element).lower()


def _as_cells(elements: list[Any]) -> list[str]:
    return [each if type(each) is str else _spelled(each) for each in elements]


def _first_cells(value: Any) -> list[str]:
    """However ragged its lists are."""
    elements = [value]
    while list in map(type, elements):
        elements = list(islice(chain.from_iterable(map(_as_list, elements)), _SAMPLE_CELLS))
    return _as_cells(elements)


def _tensor(value: Any, request: ReadRequest) -> Tensor:
    elements, shape = flattened(_as_list(value), request.place)
    spool = CellSpool(request, choose_words(_first_cells(value), request, is_list=True))
    for start in range(0, len(elements), CHUNK):
        cells = _as_cells(elements[start : start + CHUNK])
        if "," in (joined := "".join(cells)) or " " in joined:
            raise InputError(f"{request.place} {IN_QUOTES}")
        spool.add(cells)
    return replace(spool.flat(), shape=shape, has_shape=len(shape) > 1)


def _skip_keys(skipped: dict[str, Any], request: ReadRequest) -> None:
    for name, value in sorted(skipped.items()) if request.options.is_compared else ():
        cells = _as_list(value)
        keep_labels(request, name)
        if cells and all(isinstance(cell, str) and cell == cells[0] for cell in cells):
            keep_labels(request, f"{name}: {cells[0]}", is_title=True)
        else:
            keep_labels(request, "\n".join(map(str, cells)))
        for cell in _first_cells(value):
            if holds_a_value(cell, request):
                advice = "Name the key to compare, as in FILE:KEY."
                raise left_out(request, f"key {quoted(name)}", cell, advice)
    pieces = (f"{name}: {value!s:.80}" for name, value in skipped.items())
    note_skipped(request, "what is not a list of numbers", pieces)


def read_object(values: dict[str, Any], request: ReadRequest) -> list[Tensor]:
    """The key that is asked for, or else the lists of numbers, or else the single numbers.

    A comparison takes both the lists and the single numbers.
    """
    if len(values) > MAX_TENSORS:
        raise InputError(f"{request.place} has over {MAX_TENSORS:,} keys, which is the limit.")
    if request.name is not None and request.name in values:
        chosen = {request.name: values[request.name]}
    else:
        numeric = {
            name: value
            for name, value in values.items()
            if value is not None and not is_text_column(_first_cells(value), request)
        }
        lists = {name: value for name, value in numeric.items() if isinstance(value, list)}
        chosen = lists if lists and not request.options.is_compared else numeric
    if not request.name:
        _skip_keys({name: value for name, value in values.items() if name not in chosen}, request)
    tensors = []
    for name, value in chosen.items():
        of_key = replace(
            request, path=f"{request.path}:{name}" if name else request.path, name=None
        )
        tensors.append(replace(_tensor(value, of_key), name=name or request.place))
    return tensors
