"""Lists in brackets, whose nesting is their shape, and JSON objects, which name them."""

import json
import re
from contextlib import suppress
from dataclasses import replace
from sys import intern
from typing import Any

import numpy as np

from bf16cli.errors import InputError
from bf16cli.files.request import Request
from bf16cli.files.text.numbers import CellSpool, note_skipped
from bf16cli.files.text.words import choose_words, is_text
from bf16cli.tensors.tensor import MAX_RANK, MAX_TENSORS, Tensor

ELEMENT = re.compile(r"[^\s,\[\]]++")
# A bounded run of whole elements.
_RUN = re.compile(r"[^\[\]]{1,65536}[^\s,\[\]]*")
_FAULTS = {
    r"\.\.\.": "has values left out as '...'. Print with set_printoptions(threshold=sys.maxsize).",
    r"[,\[]\s*+,": "has an empty element between two commas. Write nan there.",
    rf",\s*+{ELEMENT.pattern}\s++[^\s,\]]": "lacks a comma between elements. Remove stray text.",
    rf"\[\s*+({ELEMENT.pattern}\s++)++{ELEMENT.pattern},": "lacks a comma after its first element.",
    r'\A(?:[^"]++|"[^",\s]*+")*+"': "has a comma or a space inside quotes. Write plain numbers.",
    r",\d++,? -?\d++,\d++(?!\.)": "may hold decimal commas. Use points, or space all commas alike.",
}


def read_list(text: str, request: Request) -> Tensor:
    for pattern, problem in _FAULTS.items():
        if re.search(pattern, text):
            raise InputError(f"{request.place} {problem}")
    text = text.replace('""', "null").replace("''", "null").replace('"', "").replace("'", "")
    spool = CellSpool(request, choose_words(ELEMENT.findall(text[:8192]), request, is_list=True))
    for window in re.finditer(r"(?s).{1,500000}[^\s,]*", text):
        spool.add(ELEMENT.findall(window[0]))
    # With a 0 for each element the list is JSON, and small enough for NumPy to tell its shape.
    outline = _RUN.sub(lambda run: "0," * len(run[0].replace(",", " ").split()), text)
    with suppress(ValueError, RecursionError):
        nested = json.loads(outline.replace("]", "],").replace(",]", "]").rstrip(","))
        if len(shape := np.array(nested, bool).shape) <= MAX_RANK:
            return replace(spool.flat(), shape=shape, has_shape=len(shape) > 1)
    problem = f"is ragged, or nested past the limit of {MAX_RANK}"
    raise InputError(f"{request.place} {problem}. Keep one tensor, with rows of one length.")


def _by_name(value: Any) -> dict[str, Any]:
    """Records become one list for each key."""
    if not isinstance(value, list) or dict not in map(type, value):
        return value if isinstance(value, dict) else {"": value}
    records = [_by_name(record) for record in value]
    names = dict.fromkeys(name for record in records for name in record)
    if len(names) * len(records) > 100 * MAX_TENSORS:
        raise ValueError("its records have too many different keys")
    return {name: [record.get(name) for record in records] for name in names}


def _flat_object(pairs: list[tuple[str, Any]]) -> Any:
    """Joins nested keys with dots. Keys 0, 1, 2 are the index of a column."""
    if pairs and all(key.isdecimal() and not isinstance(value, dict) for key, value in pairs):
        return [value for _, value in pairs]
    found: dict[str, Any] = {}
    for key, value in pairs:
        for inner, item in ({"": value} if key == "weight_map" else _by_name(value)).items():
            if (name := f"{key}.{inner}" if inner else key) in found:
                raise ValueError(f"it has the key '{name}' twice")
            found[name] = item
    return found


def parse_json(text: str, request: Request) -> dict[str, Any]:
    """Numbers stay text, so that they are rounded once. JSON Lines are records."""
    note_skipped(request, "as a comment", re.findall(r"(?m)^[ \t]*+(?:#|//).*\d.*", text))
    text = re.sub(r"(?m)^[ \t]*+(#|//|```).*|,(?=\s*+[\]}])", "", text)
    text, joints = re.subn(r"\}(?=[ \t]*+\n\s*+\{)", "},", text)
    decoder = json.JSONDecoder(object_pairs_hook=_flat_object, parse_float=intern, parse_int=intern)
    try:
        return _by_name(decoder.decode(f"[{text}]" if joints else text))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{request.place} is truncated or is not JSON: {error}.") from None


def read_object(values: dict[str, Any], request: Request) -> list[Tensor]:
    if len(values) > MAX_TENSORS:
        raise InputError(f"{request.place} has over {MAX_TENSORS:,} keys, which is the limit.")
    texts, tensors = {}, []
    for name in [name for name in values if name == request.name] or values:
        text = json.dumps(values[name], ensure_ascii=False)
        cells = [cell.strip('"') for cell in re.findall(r'"[^"]*"|\w+', text[:8192])]
        if name == request.name or not (text == "null" or is_text(cells, request)):
            texts[name] = text
    lists = {name: text for name, text in texts.items() if text.startswith("[")} or texts
    skipped = (f"{k}: {v!s:.80}" for k, v in values.items() if k not in lists and not request.name)
    note_skipped(request, "what is not a list of numbers", skipped)
    for name, text in lists.items():
        part = replace(request, path=f"{request.path}:{name}" if name else request.path, name=None)
        tensor = read_list(text if text.startswith("[") else f"[{text}]", part)
        tensors.append(replace(tensor, name=name or request.place))
    return tensors
