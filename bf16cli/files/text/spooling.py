"""Collects parsed cells into a tensor, for every kind of text."""

from collections.abc import Sequence

from bf16cli.errors import InputError
from bf16cli.files.request import Request
from bf16cli.files.text.numbers import BadCell, Cells
from bf16cli.tensors.storage import Spool
from bf16cli.tensors.tensor import Tensor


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
        """For text in which a fault is placed by its element."""
        try:
            self.add(tokens)
        except BadCell as bad:
            where = f"{self._request.place}, element {self.count + bad.position}"
            raise InputError(f"{where}: {bad.problem}") from None

    def flat(self) -> Tensor:
        request, element = self._request, self._cells.element
        read = self._spool.reader(0, element.storage)
        return Tensor(request.place, request.path, (self.count,), element, read, has_shape=False)
