"""One list in brackets, whose nesting is its shape."""

import re
from dataclasses import replace

from bf16cli.errors import InputError
from bf16cli.files.request import Request
from bf16cli.files.text.numbers import Cells
from bf16cli.files.text.spooling import CellSpool
from bf16cli.files.text.words import choose_words
from bf16cli.tensors.tensor import CHUNK, MAX_RANK, Tensor

# A bracket, or a bounded run of whole elements.
_PIECE = re.compile(r"[\[\]]|[^\[\]]{1,65536}[^\s,\[\]]*")


def read_list(text: str, request: Request, cells: Cells | None = None) -> Tensor:
    place = request.place
    if re.search(r"[\[,]\s*+,", text):
        raise InputError(f"{place} has an empty element between two commas.")
    if '"' in text and not re.fullmatch(r'(?:[^"]++|"[^",]*+")*+', text):
        raise InputError(f"{place} has commas inside quotes. Use a decimal point.")
    text = text.replace('""', "null").replace("''", "null").replace('"', "").replace("'", "")
    cells = cells or choose_words(re.findall(r"[^\s,\[\]]+", text[:8192]), request, is_list=True)
    spool = CellSpool(request, cells)
    # The elements so far of each open list, and the length of every list at each depth.
    counts, lengths, value_depths, pending = [0], dict[int, int](), set(), list[str]()
    for match in _PIECE.finditer(text):
        if (piece := match[0]) == "[":
            counts[-1] += 1
            counts.append(0)
        elif piece == "]" and len(counts) > 1:
            length = counts.pop()
            if (first := lengths.setdefault(len(counts), length)) != length:
                raise InputError(
                    f"{place} is ragged: a list of {length} follows one of {first}."
                    " Keep one tensor, with rows of one length."
                )
        elif tokens := piece.replace(",", " ").split():
            if 0 < piece.strip().strip(",").count(",") < len(tokens) - 1:
                raise InputError(f"{place} lacks a comma between two elements. Remove stray text.")
            counts[-1] += len(tokens)
            value_depths.add(len(counts) - 1)
            pending += tokens
        if len(counts) > MAX_RANK + 1:
            raise InputError(f"{place} is nested over {MAX_RANK} deep, which is the limit.")
        if len(pending) > CHUNK:
            spool.add(pending)
            pending.clear()
    spool.add(pending)
    if counts != [1] or value_depths - {len(lengths)}:
        raise InputError(f"{place} is ragged: it mixes numbers and lists at one depth.")
    shape = tuple(lengths[depth] for depth in sorted(lengths))
    return replace(spool.flat(), shape=shape, has_shape=len(shape) > 1)
