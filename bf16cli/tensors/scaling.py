"""A tensor, cast to a scaled format piece by piece."""

from collections.abc import Callable, Iterable
from functools import cached_property

import numpy as np

from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.formats.arrays import Array
from bf16cli.formats.blocks import ScaledBlocks, column_maxima
from bf16cli.formats.elements import BF16
from bf16cli.formats.rounding import Rounding
from bf16cli.formats.scaled import PER_TENSOR, ScaledFormat
from bf16cli.formats.scaling import cast_blocks
from bf16cli.tensors.storage import deferred
from bf16cli.tensors.tensor import CHUNK, Reader, Span, Tensor, computed_from
from bf16cli.tensors.tiling import Tiling

# The number of the first block that a span meets, and the `column_maxima` of each from there.
Maxima = tuple[int, Array]


@fast_dataclass
class Scaling:
    tensor: Tensor
    fmt: ScaledFormat
    rounding: Rounding
    # Gives each tensor its own draws under stochastic rounding.
    stream: int = 0

    @cached_property
    def tiling(self) -> Tiling:
        return Tiling.of(self.tensor.shape, self.fmt.block)

    @cached_property
    def surveyed(self) -> Tiling:
        """The blocks whose maxima no single piece tells, so that a first pass must find them."""
        if self.fmt.has_tensor_scale:
            return Tiling.of(self.tensor.shape, PER_TENSOR)
        nothing = Tiling.of((0,), PER_TENSOR)
        return nothing if self.tiling.strips_are_blocks else self.tiling

    def _strip_maxima(self, piece: Span) -> Array:
        tensor, strips = self.tensor, self.surveyed.strips
        if tensor.element.fmt is BF16 and not self.fmt.has_zero_point:
            # Patterns without their sign are in the order of their magnitudes, with NaN last.
            return tensor.as_numbers(strips(tensor.read(*piece) & 0x7FFF).max(axis=0))
        return column_maxima(strips(tensor.values(*piece)), self.fmt)

    def _no_maxima(self, blocks: int) -> Array:
        return np.zeros((2, blocks) if self.fmt.has_zero_point else blocks, np.float32)

    def survey(self, span: Span) -> Maxima:
        """The first pass over one span."""
        pieces = list(self.surveyed.pieces(*span))
        numbers = np.concatenate([self.surveyed.block_numbers(piece) for piece in pieces])
        first = int(numbers.min())
        maxima = self._no_maxima(int(numbers.max()) + 1 - first)
        found = np.concatenate(list(map(self._strip_maxima, pieces)), axis=-1, dtype=np.float32)
        np.maximum.at(maxima.T, numbers - first, found.T)
        return first, maxima

    def gathered(self, surveys: Iterable[Maxima]) -> Array:
        """The maxima of each surveyed block."""
        maxima = self._no_maxima(self.surveyed.blocks)
        for first, found in surveys:
            part = maxima[..., first : first + found.shape[-1]]
            np.maximum(part, found, out=part)
        return maxima

    def first_pass(self) -> Array:
        return self.gathered(map(self.survey, self.surveyed.spans(32 * CHUNK)))

    def cast(
        self, strips: Array, piece: Span, first_pass_maxima: Array
    ) -> tuple[Array, ScaledBlocks]:
        """The largest magnitude of each strip's block, and the cast."""
        fmt, tiling = self.fmt, self.tiling
        if tiling.strips_are_blocks:
            maxima = column_maxima(strips, fmt)
        else:
            maxima = first_pass_maxima[..., tiling.block_numbers(piece)]
        largest = float(first_pass_maxima[0]) if fmt.has_tensor_scale else 0.0
        # Padding at most doubles a piece of whole rows, so no two pieces share their draws.
        draws = 2 * piece[0], self.stream
        cast = cast_blocks(strips, maxima, largest, fmt, self.rounding, *draws)
        return maxima.max(axis=0) if fmt.has_zero_point else maxima, cast

    def result(self) -> Tensor:
        """The values after the cast. The first read makes the first pass, if one is needed."""
        return self._of_each_value(lambda cast: cast.values)

    def scales(self) -> Tensor:
        """The scale that each value gets."""
        return self._of_each_value(lambda cast: np.broadcast_to(cast.scales, cast.values.shape))

    def _of_each_value(self, pick: Callable[[ScaledBlocks], Array]) -> Tensor:
        def prepare() -> Reader:
            surveyed = self.first_pass()

            def strips_of(piece: Span) -> Array:
                strips = self.tiling.strips(self.tensor.values(*piece))
                return pick(self.cast(strips, piece, surveyed)[1])

            return self.tiling.reader(strips_of)

        # Each forked worker would repeat the first pass.
        is_forkable = self.tensor.is_forkable and not self.surveyed.count
        return computed_from(
            self.tensor, deferred(prepare), is_forkable=is_forkable, quantised=None
        )
