"""Follows an overflow of f16 between a backward pass and its update, as in gradient clipping.

An inf there often leaves no trace: a gradient that is divided by it is 0. Nor can it be replayed,
since the gradients are changed in place. So each f16 result is checked as it is made.
"""

import math
from collections.abc import Iterable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from bf16cli.commands.trace.record import Phase
from bf16cli.commands.trace.sites import Site
from bf16cli.dispatch.op_call import OpCall, results_of, traits, written_tensors
from bf16cli.dispatch.source import Place
from bf16cli.dispatch.values import first_not_finite, is_plain, tensors_in, widened


class Overflows:
    """Those of one step."""

    def __init__(self) -> None:
        # The lines that have computed in f16 since the backward pass.
        self.lines: set[Place] = set()
        # For each storage that is computed from an overflow, where that was.
        self._sites: WeakKeyDictionary[Any, Site] = WeakKeyDictionary()
        # An overflow that the script has read as a number.
        self._read: Site | None = None

    @property
    def has_any(self) -> bool:
        return bool(self._sites)

    def behind(self, tensors: Iterable[Tensor | None]) -> Site | None:
        """The overflow from which one of the tensors was computed."""
        plain = (t for t in tensors if t is not None and is_plain(t)) if self._sites else ()
        return next(filter(None, (self._sites.get(t.untyped_storage()) for t in plain)), None)

    def concerns(self, args: Any, kwargs: Any) -> bool:
        """Whether an op may overflow, or pass an overflow on."""
        if self._sites or self._read or kwargs.get("dtype") is torch.float16:
            return True
        return torch.float16 in [tensor.dtype for tensor in tensors_in(args)]

    def note(
        self, op: Any, args: Any, kwargs: Any, returned: Any, place: Place, before: Any = None
    ) -> Site | None:
        """Returns the op's site if it has overflowed.

        An op that works in place is checked only with `before`, which has its old arguments.
        """
        self.lines.add(place)
        if traits(op).makes_no_values:
            return None
        inputs, written = tensors_in((args, kwargs)), written_tensors(op, args, kwargs)
        results = [tensor for tensor in results_of(returned, written) if is_plain(tensor)]
        site = self.behind(inputs)
        if isinstance(returned, float) and not math.isfinite(returned):
            self._read = site or self._read
        elif self._read and any(isinstance(a, float) and not 0 < abs(a) < math.inf for a in args):
            site = site or self._read
        own = None
        if not (site or op.is_view) and (before or not written):
            old_args, old_kwargs = before or (args, kwargs)
            site = own = overflow_of(op, old_args, old_kwargs, results, place)
        if site:
            self._sites.update({tensor.untyped_storage(): site for tensor in results})
        return own


def overflow_of(
    op: Any, args: Any, kwargs: Any, results: list[Tensor], place: Place
) -> Site | None:
    """The op's site, if an f16 result is inf where f32 would be finite on the same arguments."""
    inputs = tensors_in((args, kwargs))
    bad = first_not_finite(tensor for tensor in results if tensor.dtype == torch.float16)
    if bad is None or first_not_finite(inputs) is not None or traits(op).is_random:
        return None
    call = OpCall(op, args, kwargs, torch.float32)
    site = Site(call.name, "", *place, dtype=bad.dtype, phase=Phase.UPDATE, is_outside=True)
    for result, wide in zip(results, call.repeat(list(map(widened, inputs))), strict=False):
        if result.dtype == torch.float16 and result.shape == wide.shape:
            site.note_overflow(wide, result.isinf() & wide.isfinite())
    return site if site.overflows else None
