"""Lists in brackets, whose nesting is their shape."""

import json
import re
from dataclasses import replace
from itertools import chain
from typing import Any

from bf16cli.errors import InputError
from bf16cli.files.request import ReadRequest
from bf16cli.files.text.index import index_beside_decimals
from bf16cli.files.text.numbers import CellSpool, Integers
from bf16cli.files.text.words import choose_words
from bf16cli.tensors.tensor import MAX_RANK, Element, Tensor
from bf16cli.text import listed

ELEMENT = re.compile(r"[^\s,\[\]]++")
IN_QUOTES = "has a comma or a space inside quotes. Write plain numbers."
_SAMPLE_CHARACTERS = 8192
_WIDEST_INDEXED_ROW = 5
# Stretches of bounded length that cut no element in two. A run also holds no bracket.
_WINDOW = re.compile(r"(?s).{1,500000}[^\s,]*")
_RUN = re.compile(r"[^\[\]]{1,65536}[^\s,\[\]]*")
_FAULTS = {
    r"\.\.\.": "has values left out as '...'. Print with set_printoptions(threshold=sys.maxsize),"
    " or in gdb after: set print elements unlimited",
    "<repeats ": "has values left out as <repeats>. Print after: set print repeats unlimited",
    r"[,\[]\s*+,": "has an empty element between two commas. Write nan there.",
    rf",\s*+{ELEMENT.pattern}\s++[^\s,\]]": "lacks a comma between elements. Remove stray text.",
    rf"\[\s*+({ELEMENT.pattern}\s++)++{ELEMENT.pattern},": "lacks a comma after its first element.",
    r'\A(?:[^"]++|"[^",\s]*+")*+"': IN_QUOTES,
    r",\d++,? -?\d++,\d++(?!\.)": "may hold decimal commas. Use points, or space all commas alike.",
}


def _ragged(place: str) -> InputError:
    return InputError(
        f"{place} is ragged, or nested past the limit of {MAX_RANK}."
        " Keep one tensor, with rows of one length."
    )


def flattened(nested: list[Any], place: str) -> tuple[list[Any], tuple[int, ...]]:
    """The elements of nested lists in order, and their shape."""
    elements, shape = nested, [len(nested)]
    while list in (types := set(map(type, elements))):
        if len(types) > 1 or len(set(map(len, elements))) > 1 or len(shape) == MAX_RANK:
            raise _ragged(place)
        shape.append(len(elements[0]))
        elements = list(chain.from_iterable(elements))
    return elements, tuple(shape)


def shape_of(text: str, place: str) -> tuple[int, ...]:
    # With a 0 for each element the list is JSON, whatever parted its elements.
    outline = _RUN.sub(lambda run: "0," * len(run[0].replace(",", " ").split()), text)
    try:
        nested = json.loads(outline.replace("]", "],").replace(",]", "]").rstrip(","))
    except (ValueError, RecursionError):
        raise _ragged(place) from None
    return flattened(nested, place)[1]


def refuse_indexes(cells: list[str], shape: tuple[int, ...], request: ReadRequest) -> None:
    """A list of short rows, as enumerate gives, may hold indexes beside its values."""
    if len(shape) == 2 and 1 < (width := shape[1]) <= _WIDEST_INDEXED_ROW:
        rows = [cells[start : start + width] for start in range(0, len(cells) - width + 1, width)]
        if request.options.header is None and (place := index_beside_decimals(rows)) is not None:
            raise InputError(
                f"{request.place}: the column that begins {listed([r[place] for r in rows[:3]])}"
                " looks like an index. Keep only the values. If it is data, add `header=False`."
            )


def read_list(
    text: str, request: ReadRequest, has_wide_words: bool = False, integers: Element | None = None
) -> Tensor:
    """`has_wide_words` says that the text states a dtype whose elements are not bytes.

    `integers` is the type of a tensor of integers, unless they are bit patterns.
    """
    for pattern, problem in _FAULTS.items():
        if re.search(pattern, text):
            raise InputError(f"{request.place} {problem}")
    text = text.replace('""', "null").replace("''", "null").replace('"', "").replace("'", "")
    sample = ELEMENT.findall(text[:_SAMPLE_CHARACTERS])
    words = choose_words(sample, request, True, has_wide_words)
    spool = CellSpool(request, Integers(integers) if integers and not words else words)
    for window in _WINDOW.finditer(text):
        spool.add(ELEMENT.findall(window[0]))
    shape = shape_of(text, request.place)
    return replace(spool.flat(), shape=shape, has_shape=len(shape) > 1)
