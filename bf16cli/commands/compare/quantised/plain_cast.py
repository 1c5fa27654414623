"""What a plain cast of an original to a weight's format would cost. It is the yardstick."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from bf16cli.commands.compare import thresholds
from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.formats.arrays import Array
from bf16cli.formats.elements import IntegerFormat
from bf16cli.formats.rounding import NEAREST
from bf16cli.formats.scaled import PER_ROW, PER_TENSOR, ScaledFormat
from bf16cli.formats.scaling import cast_blocks
from bf16cli.tensors.scaling import Scaling
from bf16cli.tensors.tensor import CHUNK, Quantised, Span, Tensor, spans
from bf16cli.tensors.tiling import Tiling


@fast_dataclass
class PlainCast:
    original: Tensor
    stored_as: Quantised

    @property
    def fmt(self) -> ScaledFormat | None:
        """None for a format that this package cannot cast to."""
        return self.stored_as.fmt

    @cached_property
    def rows(self) -> Tiling:
        return Tiling.of(self.original.shape, PER_ROW)

    @cached_property
    def block(self) -> tuple[int, int]:
        """The shape of the blocks that are judged."""
        block = self.stored_as.block
        return block if block[1] <= thresholds.MAX_BLOCK_WIDTH else (1, thresholds.RUN_LENGTH)

    @property
    def _runs_down_columns(self) -> bool:
        """Whether the blocks are parts of columns, as in a weight that is stored transposed."""
        return bool(self.fmt and self.fmt.is_mx and self.block[1] == 1)

    @cached_property
    def _scaling(self) -> Scaling | None:
        if not self.fmt or self._runs_down_columns:
            return None
        shape = (self.original.count,) if self.stored_as.is_flat else self.original.shape
        return Scaling(replace(self.original, shape=shape), self.fmt, NEAREST)

    @cached_property
    def scales(self) -> Tensor | None:
        return self._scaling.scales() if self._scaling else None

    @cached_property
    def result(self) -> Tensor | None:
        return self._scaling.result() if self._scaling else None

    @property
    def has_integers(self) -> bool:
        return self.fmt is not None and isinstance(self.fmt.element, IntegerFormat)

    @cached_property
    def _largest(self) -> float:
        finite = (part[np.isfinite(part)] for part in self.original.chunks())
        return max(float(np.abs(part).max(initial=0)) for part in finite)

    def tasks(self, size: int) -> list[Span]:
        """The weight in runs of whole pieces, each of about `size` elements."""
        if not self._runs_down_columns:
            return self.rows.spans(size)
        band = self.block[0] * self.rows.length
        return spans(0, self.original.count, max(size // band, 1) * band)

    def pieces(self, task: Span) -> Iterator[Span]:
        """Whole rows, or a part of a very long one."""
        if not self._runs_down_columns:
            return self.rows.pieces(*task)
        band = self.block[0] * self.rows.length
        return iter(spans(*task, max(CHUNK // band, 1) * band))

    def error(self, original: Array, piece: Span) -> Array:
        """At each weight. `original` holds the piece's rows."""
        if not self.fmt:
            return self._estimated_error(original)
        if self.result:
            cast = self.result.values(*piece).reshape(original.shape)
        else:
            # The blocks run down the columns, so the bands of rows are laid side by side.
            bands = original.reshape(-1, self.block[0], original.shape[1])
            blocks = np.concatenate(list(bands), axis=1)
            cast = cast_blocks(blocks, np.abs(blocks).max(axis=0), 0, self.fmt).values
            cast = np.concatenate(np.split(cast, len(bands), axis=1))
        error: Array = cast - original
        return error

    def _estimated_error(self, original: Array) -> Array:
        """The rms error of an even grid, which is its spacing over the square root of 12.

        Counting the scales' bits too, that is within a fifth of what GGUF's Q4_0 to Q8_0 cost.
        """
        bits = self.stored_as.bits / self.original.count
        largest = np.fmax.reduce(np.abs(original), axis=1, keepdims=True)
        if self.stored_as.block == PER_TENSOR:
            # One scale serves a whole tensor of ONNX, and its quantiser may leave a bit unused.
            largest = np.full_like(largest, self._largest)
            bits = min(bits, 8) - thresholds.UNUSED_INTEGER_BITS
        return np.broadcast_to(largest / (2**bits * math.sqrt(3)), original.shape)

    def steps(self, piece: Span, shape: tuple[int, ...]) -> Array | None:
        """The gap between the integers of a plain cast, at each weight."""
        if not self.fmt or not self.has_integers or not self.scales:
            return None
        steps = self.scales.values(*piece).reshape(shape)
        # A rounded bias moves the whole grid, which for 8 bits costs as much again.
        shift = thresholds.SCALE_ROUNDING * self.fmt.element.max_value / 2
        return steps * np.float32(math.hypot(1, shift)) if self.stored_as.has_bias else steps
