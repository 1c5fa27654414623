"""Collects what is read into a tensor, and what is skipped into a note."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np

from bf16cli.errors import InputError
from bf16cli.files.request import Request
from bf16cli.files.text.numbers import GAP, BadCell, Cells, Numbers
from bf16cli.tensors.storage import Spool
from bf16cli.tensors.tensor import Tensor
from bf16cli.text import counted, listed, quoted


def note_skipped(request: Request, what: str, pieces: Iterable[str]) -> None:
    """Pieces with digits come first, and are quoted so that their first number shows."""
    ordered = sorted(pieces, key=lambda piece: not re.search(r"\d", piece))
    shown = [quoted(re.sub(r"^\D+(\D{40}\d)", r"...\1", piece.strip()), 80) for piece in ordered]
    if shown:
        request.note(f"skipped {what}: {listed(shown)}.")


class CellSpool:
    """The one way from cells to a tensor. They are numbers, unless `cells` reads them."""

    def __init__(
        self, request: Request, cells: Cells | None, decimal_comma: bool | None = None
    ) -> None:
        numbers = Numbers(request.options.fmt, decimal_comma, request.options.skips_missing)
        self._cells, self._request, self._spool = cells or numbers, request, Spool()

    @property
    def count(self) -> int:
        return self._spool.size // self._cells.element.storage.itemsize

    def add(self, tokens: Sequence[str], where: Callable[[int], str] | None = None) -> None:
        """`where` tells the place in the file of the token at a position."""
        try:
            self._spool.append(self._cells.read(tokens))
        except BadCell as bad:
            spot = where(bad.position) if where else f"element {self.count + bad.position}"
            raise InputError(f"{self._request.place}, {spot}: {bad.problem}") from None

    def flat(self) -> Tensor:
        request, element = self._request, self._cells.element
        read = self._spool.reader(0, element.storage)
        return Tensor(request.place, request.path, (self.count,), element, read, has_shape=False)


def without_gaps(tensors: list[Tensor], request: Request) -> list[Tensor]:
    """Leaves out the missing cells that `skips_missing` let through."""
    spool, kept, counts = Spool(), [], []
    for tensor in tensors:
        may_have_gaps = request.options.skips_missing and tensor.element.name == "text"
        if may_have_gaps and any((part.view(np.uint64) == GAP).any() for part in tensor.chunks()):
            start = spool.size
            for part in tensor.chunks():
                spool.append(part[part.view(np.uint64) != GAP])
            count, read = (spool.size - start) // 8, spool.reader(start, tensor.element.storage)
            where = f" of {tensor.name}" if len(tensors) > 1 else ""
            counts.append(counted(tensor.count - count, "missing value") + where)
            tensor = replace(tensor, shape=(count,), read=read, has_shape=False)
        kept.append(tensor)
    if counts:
        request.note(f"left out {listed(counts)}.")
    return kept
