"""One list in brackets, whose nesting is its shape."""

import re
from collections.abc import Iterator
from dataclasses import replace

from bf16cli.errors import InputError
from bf16cli.files.request import Request
from bf16cli.files.text.numbers import Cells, Numbers
from bf16cli.files.text.spooling import CellSpool
from bf16cli.files.text.words import choose_words
from bf16cli.tensors.tensor import MAX_RANK, Tensor

_MARK = re.compile(r'"(?:[^"\\]++|\\.)*+"|([\[(])|([\])])')
_BRACKET = re.compile(r"[\[\]]")
_GAP = re.compile(r"[\s,]")
_BATCH = 1 << 16


def list_end(text: str, start: int, place: str) -> int:
    """The position after the bracket that closes the one at `start`."""
    depth = 0
    for mark in _MARK.finditer(text, start):
        depth += bool(mark[1]) - bool(mark[2])
        if depth > MAX_RANK:
            raise InputError(f"{place} is nested over {MAX_RANK} deep, which is the limit.")
        if not depth:
            return mark.end()
    raise InputError(f"{place} is truncated: a bracket is never closed.")


def _windows(text: str, start: int, stop: int, place: str) -> Iterator[list[str]]:
    """The elements of a stretch without brackets, a bounded number at a time."""
    while start < stop:
        gap = _GAP.search(text, min(start + 4 * _BATCH, stop), stop)
        end = gap.end() if gap else stop
        window, start = text[start:end].strip().strip(","), end
        tokens = window.replace(",", " ").split()
        if "," in window and window.count(",") < len(tokens) - 1:
            raise InputError(f"{place} lacks a comma between two elements. Remove any stray text.")
        yield tokens


def read_list(text: str, request: Request, cells: Cells | None = None) -> Tensor:
    place, options = request.place, request.options
    if re.search(r"[\[,]\s*+,", text):
        raise InputError(f"{place} has an empty element between two commas.")
    if '"' in text and any("," in cell[0] for cell in re.finditer(r'"[^"]*"', text)):
        raise InputError(f"{place} has commas inside quotes. Use a decimal point.")
    text = text.replace('""', "null").replace("''", "null").replace('"', "").replace("'", "")
    sample = _BRACKET.sub(" ", text[:_BATCH]).replace(",", " ").split()[:1000]
    cells = cells or choose_words(sample, request, is_list=True)
    spool = CellSpool(cells or Numbers(options.fmt, None, options.skips_missing), request)
    # The elements so far of each open list, and the length of every list at each depth.
    counts, lengths, value_depths, pending = [0], dict[int, int](), set(), list[str]()
    start = 0
    for bracket in _BRACKET.finditer(text):
        for tokens in filter(None, _windows(text, start, bracket.start(), place)):
            counts[-1] += len(tokens)
            value_depths.add(len(counts) - 1)
            pending += tokens
            if len(pending) > _BATCH:
                spool.add_elements(pending)
                pending.clear()
        start = bracket.end()
        if bracket[0] == "[":
            counts[-1] += 1
            counts.append(0)
        elif len(counts) > 1:
            length = counts.pop()
            if (first := lengths.setdefault(len(counts), length)) != length:
                raise InputError(
                    f"{place} is ragged: a list of {length} follows one of {first}."
                    " Keep one tensor, with rows of one length."
                )
    spool.add_elements(pending)
    if counts != [1] or value_depths - {len(lengths)} or text[start:].strip():
        raise InputError(f"{place} is ragged: it mixes numbers and lists at one depth.")
    shape = tuple(lengths[depth] for depth in sorted(lengths))
    return replace(spool.flat(), shape=shape, has_shape=len(shape) > 1)
