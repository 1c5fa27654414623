"""Picks which of many like events are examined, so that a long run has few of them."""

from collections import Counter
from collections.abc import Hashable
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

import torch

from bf16cli.commands.trace import thresholds
from bf16cli.commands.trace.watching.past_call import PastCall
from bf16cli.dispatch.values import is_plain, tensors_in


def is_in_spread(count: int) -> bool:
    """True of 1, 2, 4, 8 and 16, and from there of the midpoints too: 24, 32, 48, 64, 96, ..."""
    odd_part = count // (count & -count)
    return odd_part == 1 or (odd_part == 3 and count > thresholds.SPREAD_MIDPOINTS_FROM)


class Spread:
    """Counts each kind of event apart, so that a rare kind is not hidden by a common one."""

    def __init__(self) -> None:
        self._counts: Counter[Hashable] = Counter()
        self._periods: dict[Hashable, int] = {}
        self._owed: set[Hashable] = set()

    def is_due(self, kind: Hashable, period: int) -> bool:
        """Only the first event of a kind in each period, such as a step, counts."""
        if self._periods.get(kind) == period:
            return False
        self._periods[kind] = period
        self._counts[kind] += 1
        is_due = kind in self._owed or is_in_spread(self._counts[kind])
        self._owed.discard(kind)
        return is_due

    def postpone(self, kind: Hashable) -> None:
        """For an event that was due and could not be examined. The next of its kind is due."""
        self._owed.add(kind)


class _ModelHistory:
    def __init__(self) -> None:
        self.spread = Spread()
        # The most elements and the largest value that the inputs of an examined call have had.
        self.size = self.peak = 0.0


def _size_and_peak(arguments: Any) -> tuple[float, float]:
    tensors = [t.detach() for t in tensors_in(arguments) if is_plain(t) and t.numel()]
    peak = 0.0
    # Under vmap the values cannot be read, and 8-bit floats have no such kernel.
    with suppress(RuntimeError):
        ends = [float(end) for t in tensors if t.is_floating_point() for end in t.aminmax()]
        # A mask's values say nothing of the others.
        peak = max((abs(end) for end in ends if end > torch.finfo(torch.bfloat16).min), default=0)
    return sum(tensor.numel() for tensor in tensors), peak


class CallSpread:
    """A spread for each model and mode, the early calls of a small model, and any larger input."""

    def __init__(self) -> None:
        self._models: WeakKeyDictionary[Any, _ModelHistory] = WeakKeyDictionary()
        self._work = 0.0

    def is_due(self, call: PastCall) -> bool:
        weight = next(call.model.parameters(), None)
        # A module without weights may be made afresh for each call.
        has_own = weight is not None and isinstance(call.model, Hashable)
        owner = call.model if has_own else type(call.model)
        history = self._models.get(owner) or self._models.setdefault(owner, _ModelHistory())
        dtype = None if weight is None else weight.dtype
        kind = call.method, call.model.training, call.autocast, dtype, torch.is_grad_enabled()
        size, peak = _size_and_peak(call.arguments)
        factor = thresholds.LARGER_INPUT_FACTOR
        is_due = (
            history.spread.is_due(kind, call.number)
            or (call.number <= thresholds.EARLY_CALLS and self._work < thresholds.EARLY_WORK)
            or size > factor * history.size
            or peak > factor * history.peak
        )
        if is_due:
            history.size, history.peak = max(history.size, size), max(history.peak, peak)
        return is_due

    def note_examined(self, model: torch.nn.Module, ops: int) -> None:
        """Each tensor is saved, cast and restored, which costs as much as an op."""
        sizes = [weight.numel() for weight in model.parameters()]
        self._work += ops + len(sizes) + sum(sizes) / thresholds.WEIGHTS_PER_OP
