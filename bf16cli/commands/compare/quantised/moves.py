"""The factors that smoothing has moved within one of a model's repeated blocks."""

from collections.abc import Iterator, Sequence
from enum import Enum, auto

import numpy as np

from bf16cli.commands.compare.quantised.architecture import Architecture
from bf16cli.commands.compare.quantised.layers import Layer
from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.formats.arrays import Array
from bf16cli.tensors.tensor import Tensor, computed_from


class Assumed(Enum):
    NORM_BY_WEIGHT = auto()
    NORM_BY_ONE_PLUS_WEIGHT = auto()
    RELU = auto()
    HEAD_SIZE = auto()


@fast_dataclass
class Assumption:
    """What must be true of a module for the scales to offset, though nothing shows that it is."""

    what: Assumed
    module: str
    head_size: int | None = None


@fast_dataclass
class Smoothed:
    """A tensor that moved scales have changed."""

    # The original with the moved scales applied, which is what the tensor should be.
    expected: Tensor
    # How far the factors may be from those that were used, as a share of them.
    uncertainty: float
    # The tensor with the scales taken out, which can be compared with the original.
    restored: Tensor
    # The largest factor, divided by the least.
    span: float = 1.0
    assumptions: Sequence[Assumption] = ()


def _scaled(tensor: Tensor, rows: Array | None, columns: Array | None) -> Tensor:
    length = tensor.shape[-1]

    def values(start: int, stop: int) -> Array:
        first, last = start // length, -(-stop // length)
        part = tensor.values(first * length, last * length).reshape(-1, length)
        part = part if columns is None else part * columns
        part = part if rows is None else part * rows[first:last, None]
        return part.astype(np.float32).ravel()[start - first * length : stop - first * length]

    return computed_from(tensor, values)


class Moves:
    """The searches of norm_moves.py and layer_moves.py fill it in."""

    def __init__(self, layers: Sequence[Layer], model: Architecture) -> None:
        self.layers, self.model = {layer.got.name: layer for layer in layers}, model
        weights = [layer for layer in layers if not layer.got.name.endswith("bias")]
        self.norms = [layer for layer in weights if len(layer.got.shape) == 1]
        self.matrices = [x for x in weights if len(x.got.shape) > 1 and not x.is_embedding]
        # By the name of a tensor: the factors of its rows and columns, and their uncertainty.
        self.rows: dict[str, Array] = {}
        self.columns: dict[str, Array] = {}
        self.uncertainty: dict[str, float] = {}
        self.assumptions: dict[str, list[Assumption]] = {}
        # The norms whose change is explained by those factors.
        self.new_norms: set[str] = set()

    def assume(self, layer: Layer, what: Assumed, head_size: int | None = None) -> None:
        assumption = Assumption(what, layer.module, head_size)
        self.assumptions.setdefault(layer.got.name, []).append(assumption)

    def scale_bias(self, layer: Layer, factors: Array, uncertainty: float) -> None:
        bias = self.layers.get(f"{layer.module}.bias")
        if bias and bias.got.shape == factors.shape:
            self.columns[bias.got.name], self.uncertainty[bias.got.name] = factors, uncertainty

    def smoothed(self) -> Iterator[tuple[str, Smoothed]]:
        for name in self.new_norms:
            norm = self.layers[name]
            yield name, Smoothed(norm.got, 0, norm.original, 1, self.assumptions.get(name, ()))
        for name, uncertainty in self.uncertainty.items():
            layer, factors = self.layers[name], (self.rows.get(name), self.columns.get(name))
            inverses = [None if part is None else 1 / part for part in factors]
            smoothed = Smoothed(
                _scaled(layer.original, *factors),
                float(uncertainty),
                _scaled(layer.got, *inverses),
                max(float(part.max() / part.min()) for part in factors if part is not None),
                self.assumptions.get(name, ()),
            )
            yield name, smoothed
