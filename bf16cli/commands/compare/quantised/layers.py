"""A layer's weight beside its original, and least-squares fits of the factors between the two."""

from functools import cached_property

import numpy as np

from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.formats.arrays import Array
from bf16cli.tensors.tensor import Tensor

# Three runs of this many rows fit a column's factor to a tenth of the format's error.
_SAMPLED_ROWS = 32


@fast_dataclass
class Layer:
    got: Tensor
    original: Tensor

    @property
    def module(self) -> str:
        return self.got.name.removesuffix(".weight")

    @property
    def role(self) -> str:
        """The last part of its module's name, such as `q_proj`."""
        return self.module.rpartition(".")[2]

    @property
    def parent(self) -> str:
        """The prefix that it shares with its neighbours. BERT keeps Q, K and V one level down."""
        return self.module.removesuffix(self.role).removesuffix("self.")

    @property
    def is_embedding(self) -> bool:
        """GPT-NeoX calls its head `embed_out`."""
        return "embed" in self.role and self.role != "embed_out"

    @property
    def inputs(self) -> int:
        return self.got.shape[-1]

    @property
    def rows(self) -> int:
        return self.got.count // self.inputs

    def read(self, first: int, last: int) -> tuple[Array, Array]:
        got, original = (
            tensor.values(first * self.inputs, last * self.inputs).reshape(-1, self.inputs)
            for tensor in (self.got, self.original)
        )
        return got.astype(np.float64), original.astype(np.float64)


def fitted_factors(got: Array, original: Array, axis: int) -> Array:
    """The least-squares factor of each row or column. It is 1 where none can be had."""
    factors = (got * original).sum(axis) / np.square(original).sum(axis)
    return np.where((factors > 0) & (factors < np.inf), factors, 1)


@fast_dataclass
class RowSample:
    """Rows from the start, the middle and the end of a layer."""

    layer: Layer

    @cached_property
    def rows(self) -> tuple[Array, Array]:
        count = self.layer.rows
        firsts = {max(count - _SAMPLED_ROWS, 0) * half // 2 for half in range(3)}
        parts = [self.layer.read(first, min(first + _SAMPLED_ROWS, count)) for first in firsts]
        got, original = map(np.concatenate, zip(*parts, strict=True))
        return got, original

    def misfit(self, columns: Array | float) -> float:
        """The squared relative error with these factors, and with the best ones for the rows."""
        got, original = self.rows
        meant = original * columns
        meant *= fitted_factors(got, meant, 1)[:, None]
        return float(np.nanmean(np.square(got - meant).sum(1) / np.square(got).sum(1).clip(1e-300)))

    def completed(self, columns: Array) -> Array:
        """The factors with each NaN fitted from these rows. A norm's weight of 0 gives a NaN."""
        got, original = self.rows
        rows = fitted_factors(got, original * np.nan_to_num(columns), 1)
        return np.where(
            np.isnan(columns), fitted_factors(got, original * rows[:, None], 0), columns
        )
