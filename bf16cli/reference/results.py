"""Results that are kept to be written out."""

from bf16cli.formats.arrays import Array
from bf16cli.formats.elements import Format
from bf16cli.formats.encoding import to_bits
from bf16cli.tensors.order import Order
from bf16cli.tensors.storage import Spool
from bf16cli.tensors.tensor import Tensor, element_of


class Results:
    """Batches may arrive in any order, from any thread."""

    def __init__(self, fmt: Format, order: Order) -> None:
        self._fmt, self._order, self._spool = fmt, order, Spool()

    def put(self, start: int, values: Array) -> None:
        words = to_bits(values, self._fmt)
        self._spool.write_at(start * words.itemsize, words)

    def tensor(self) -> Tensor:
        element = element_of(self._fmt)
        read = self._spool.reader(0, element.storage)
        return self._order.undone(Tensor("tensor", "tensor", self._order.shape, element, read))
