"""Collects what is read into a tensor, and what is skipped into a note."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from bf16cli.errors import InputError
from bf16cli.files.request import Request
from bf16cli.files.text.numbers import GAP, BadCell, Cells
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
    def __init__(self, cells: Cells, request: Request) -> None:
        self._cells, self._request, self._spool = cells, request, Spool()

    @property
    def count(self) -> int:
        return self._spool.size // self._cells.element.storage.itemsize

    def add(self, tokens: Sequence[str]) -> None:
        """Raises BadCell, for a caller that can tell the line."""
        self._spool.append(self._cells.read(tokens))

    def add_elements(self, tokens: Sequence[str]) -> None:
        try:
            self.add(tokens)
        except BadCell as bad:
            where = f"{self._request.place}, element {self.count + bad.position}"
            raise InputError(f"{where}: {bad.problem}") from None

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
