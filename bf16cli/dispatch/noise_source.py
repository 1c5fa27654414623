"""Seeded random errors for tensors, at the cost of a few passes that stay in the cache."""

import math
import random
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

# Draws come from a table, in chunks of this many, each from a random place. To draw afresh for each
# element would take ten times as long as most ops do.
_CHUNK_ON_A_CPU, _CHUNK_ELSEWHERE = 1 << 16, 1 << 22


@cache
def _uniform(device: Any) -> Tensor:
    """Twice a chunk of values with mean 0 and variance 1."""
    count = 2 * (_CHUNK_ON_A_CPU if device.type == "cpu" else _CHUNK_ELSEWHERE)
    table = torch.empty(count, dtype=torch.float32, device="cpu")
    table.uniform_(-math.sqrt(3), math.sqrt(3), generator=torch.Generator().manual_seed(0))
    return (table - table.mean()).to(device)


@cache
def _stretches(device: Any) -> Tensor:
    """Factors that span one octave evenly."""
    return torch.exp2(_uniform(device) / (2 * math.sqrt(3)))


class NoiseSource:
    """The errors of one run. Every one is multiplied by `gain`, which may be negative.

    If `is_shared`, equal values in a tensor get equal rounding errors, as they do in real code.
    Otherwise each element's is its own, as when a kernel's values differ a little from ours.
    """

    def __init__(self, seed: int, gain: float, is_shared: bool) -> None:
        self._random, self._gain, self.is_shared = random.Random(seed), gain, is_shared

    def shared_draw(self) -> float:
        """One number of variance 1, for an error that a whole tensor has in common."""
        return self._gain * self._random.gauss(0, 1)

    def _by_chunks(
        self, values: Tensor, table: Tensor, change: Callable[[Tensor, Tensor, Tensor], Any]
    ) -> Tensor:
        """A new tensor, which `change(chunk, draws, out)` fills."""
        if values.is_complex():
            parts = torch.view_as_real(values.resolve_conj().contiguous())
            return torch.view_as_complex(self._by_chunks(parts, table, change))
        result, count, size = torch.empty_like(values), values.numel(), len(table) // 2
        if result.stride() != values.stride():
            values = result.copy_(values)
        flat, out = values.as_strided((count,), (1,)), result.as_strided((count,), (1,))
        for start in range(0, count, size):
            length, place = min(size, count - start), self._random.randrange(size)
            part = slice(start, start + length)
            change(flat[part], table[place : place + length], out[part])
        return result

    def rounded(self, values: Tensor, dtype: Any, times: float = 1) -> Tensor:
        """With the error of a rounding to `dtype`, on a grid that is stretched at random.

        The format's own grid would give the same error in every run. What overflows gets none.
        """
        shared = 2 ** self._random.uniform(-0.5, 0.5)

        def change(chunk: Tensor, stretches: Tensor, out: Tensor) -> None:
            stretch = torch.full_like(stretches[:1], shared) if self.is_shared else stretches
            stretched = chunk * stretch
            error = stretched.to(dtype).to(chunk.dtype).sub_(stretched).nan_to_num_(0, 0, 0)
            torch.addcdiv(chunk, error, stretch, value=self._gain * times, out=out)

        return self._by_chunks(values, _stretches(values.device), change)

    def scaled(self, values: Tensor, rms: float) -> Tensor:
        """With relative errors of this rms."""
        table = _uniform(values.device)

        def factors(draws: Tensor) -> Tensor:
            return (draws * (self._gain * rms)).add_(1)

        # The factors are computed for the table or for each chunk, whichever has fewer elements.
        if values.numel() > len(table):
            return self._by_chunks(values, factors(table), lambda x, f, to: torch.mul(x, f, out=to))
        return self._by_chunks(values, table, lambda x, d, to: torch.mul(x, factors(d), out=to))

    def errors_of(self, sizes: Tensor, rms: float) -> Tensor:
        """Errors alone, each in proportion to its size. A size that is not finite gives none."""

        def change(chunk: Tensor, draws: Tensor, out: Tensor) -> None:
            torch.mul(chunk, draws, out=out).mul_(self._gain * rms).nan_to_num_(0, 0, 0)

        return self._by_chunks(sizes, _uniform(sizes.device), change)
