"""Results that are worked through in another order of their axes than their own."""

import math
from dataclasses import replace

import numpy as np

from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.formats.arrays import Array
from bf16cli.tensors.tensor import Tensor
from bf16cli.tensors.views import transposed


@fast_dataclass
class Order:
    """A position counts through `shape` with its axes in the order of `axes`."""

    shape: tuple[int, ...]
    axes: tuple[int, ...]

    @classmethod
    def plain(cls, shape: tuple[int, ...]) -> "Order":
        return cls(shape, tuple(range(len(shape))))

    @property
    def _moved(self) -> tuple[int, ...]:
        return tuple(self.shape[axis] for axis in self.axes)

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    def flat(self, positions: Array) -> Array:
        """The same elements, counted through `shape` as it is."""
        if self.axes == tuple(sorted(self.axes)):
            return positions
        moved = np.unravel_index(positions, self._moved)
        index = [moved[place] for place in np.argsort(self.axes)]
        return np.asarray(np.ravel_multi_index(index, self.shape))

    def position(self, flat: Array) -> Array:
        """Undoes `flat`."""
        return Order(self._moved, tuple(np.argsort(self.axes).tolist())).flat(flat)

    def index(self, position: int) -> tuple[int, ...]:
        moved = np.unravel_index(position, self._moved)
        return tuple(int(moved[place]) for place in np.argsort(self.axes))

    def applied(self, tensor: Tensor) -> Tensor:
        """The tensor with its axes in this order."""
        return transposed(replace(tensor, shape=self.shape), self.axes)

    def undone(self, tensor: Tensor) -> Tensor:
        return transposed(replace(tensor, shape=self._moved), np.argsort(self.axes).tolist())
