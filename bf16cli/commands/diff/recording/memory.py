"""Ends a recording before it would run out of memory."""

from collections.abc import Sequence

import torch
from torch import Tensor

from bf16cli.commands.diff import thresholds
from bf16cli.commands.trace.measurement import memory
from bf16cli.errors import InputError
from bf16cli.text import shape_text

# Asking how much is free takes a while, so it is done when the need has grown by this much.
_STEP_BYTES = 1 << 24
# A recording is held once more while it is sent, and later beside the other side's.
_COPIES_OF_A_RECORDING = 2


class TooLargeError(InputError):
    pass


class MemoryGuard:
    def __init__(self, shadow_bytes: int = 4) -> None:
        """`shadow_bytes` is the size of one value of a shadow."""
        self._bytes = shadow_bytes
        self._granted, self._calls, self._widest_weight = 0, 0, 0
        self._shape: Sequence[int] | None = None

    def begin_call(self, inputs: Sequence[Tensor], weights: Sequence[Tensor]) -> None:
        self._calls += 1
        self._shape = max(inputs, key=torch.numel).shape if inputs else None
        # An op widens its weight while it runs.
        self._widest_weight = self._bytes * max(map(torch.numel, weights), default=0)
        self._granted = 0

    def before_recording(self, results: Sequence[Tensor], kept_bytes: int) -> None:
        """Call this when an op has run, and before it is repeated in f32."""
        working = self._bytes * thresholds.COPIES_OF_A_RESULT * sum(map(torch.numel, results))
        needed = working + self._widest_weight + _COPIES_OF_A_RECORDING * kept_bytes
        if needed <= self._granted:
            return
        devices = {torch.device("cpu"), *(tensor.device for tensor in results)}
        if needed > (free := min(map(memory.free_bytes, devices))):
            raise TooLargeError(
                f"Recording call {self._calls:,} needs over {memory.size_text(needed)} more, and"
                f" {memory.size_text(free)} is free. {self._advice(working, needed)}"
            )
        self._granted = int(min(needed + _STEP_BYTES, free))

    def _advice(self, working: int, needed: int) -> str:
        if 2 * self._widest_weight > needed:
            return "Most of that is one weight in f32. Compare one block of the model."
        if self._calls > 1 and 2 * working < needed:
            return f"Shorten the script to under {self._calls:,} model calls, or its inputs."
        shape = "" if self._shape is None else f"Its largest input is {shape_text(self._shape)}. "
        return f"{shape}Shorten the batch or the sequence: a few dozen tokens show most bugs."
