"""Finds an overflow of f16 in a value that is kept from call to call, such as a running variance.

It seldom shows in an output, since whatever is divided by an inf is 0. And it cannot be replayed
later, since the value is overwritten. So the value is copied before each change, and checked after.
"""

from collections.abc import Callable, Iterable
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import Tensor

from bf16cli.commands.trace.measurement.traced_call import TracedCall
from bf16cli.commands.trace.sites import Site
from bf16cli.commands.trace.watching.overflows import Overflows, overflow_of
from bf16cli.commands.trace.watching.past_call import PastCall
from bf16cli.commands.trace.watching.quiet import unnoticed
from bf16cli.dispatch.op_call import results_of, traits, written_tensors
from bf16cli.dispatch.runs import NarrowRun
from bf16cli.dispatch.source import Place
from bf16cli.dispatch.switches import shadowing_switches
from bf16cli.dispatch.values import first_not_finite, is_plain, mapped

# A larger buffer is a mask or a cache, and would take too long to copy at each call.
_LARGEST_BUFFER = 1 << 20


def _is_f16(tensor: Tensor) -> bool:
    return tensor.dtype == torch.float16 and is_plain(tensor)


def _before_writes(op: Any, args: Any, kwargs: Any) -> Any:
    """The op's arguments, with a copy of each that it is about to write to."""
    written = {id(tensor) for tensor in written_tensors(op, args, kwargs)}
    return mapped(lambda arg: arg.clone() if id(arg) in written else arg, (args, kwargs))


def checking_op(
    op: Any, args: Any, kwargs: Any, place: Place, on_not_finite: Callable[[Site | None], None]
) -> Callable[[Any], None]:
    """For an op between calls that changes a kept value. Call what it returns with the result.

    `on_not_finite` gets the op's site if the op itself overflowed.
    """
    old_args, old_kwargs = _before_writes(op, args, kwargs)

    def check(returned: Any) -> None:
        results = list(filter(_is_f16, results_of(returned, written_tensors(op, args, kwargs))))
        if first_not_finite(results) is not None:
            on_not_finite(overflow_of(op, old_args, old_kwargs, results, place))

    return check


class _OverflowSearch(NarrowRun):
    """Finds the overflow that a call leaves in its state."""

    def __init__(self, state: Callable[[], list[Tensor]]) -> None:
        super().__init__()
        self._state, self._overflows = state, Overflows()
        self.site: Site | None = None

    def compute(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        before = _before_writes(op, args, kwargs)
        returned = super().compute(op, args, kwargs)
        location = self.locate(traits(op).name)
        place = location.file, location.line
        if site := self._overflows.note(op, args, kwargs, returned, place, before):
            site.module, site.is_outside = location.module, False
        return returned

    def finish(self, outputs: Any) -> None:
        self.site = self._overflows.behind(self._state())


def _joined(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().reshape(-1).to(tensors[0].device) for tensor in tensors])


class ModelState:
    """A model's f16 buffers, and the other f16 tensors that its calls write to, as hooks do."""

    def __init__(self) -> None:
        self._written: WeakKeyDictionary[type, WeakValueDictionary[int, Tensor]]
        self._written = WeakKeyDictionary()
        self._before: Tensor | None = None

    def note_written(self, model: torch.nn.Module, tensors: Iterable[Tensor]) -> None:
        """An examined call has written to these."""
        known = self._written.setdefault(type(model), WeakValueDictionary())
        known.update({id(tensor): tensor for tensor in tensors if _is_f16(tensor)})

    def _tensors(self, model: torch.nn.Module) -> list[Tensor]:
        tensors = {id(buffer): buffer for buffer in model.buffers() if _is_f16(buffer)}
        tensors.update(self._written.get(type(model), {}))
        return [tensor for tensor in tensors.values() if tensor.numel() <= _LARGEST_BUFFER]

    def before_call(self, call: PastCall) -> None:
        tensors = self._tensors(call.model)
        self._before = _joined(tensors) if tensors else None

    def overflow_in(self, call: PastCall) -> Site | None:
        """Ask after the call. If its state has a new inf, it is run again from the old state."""
        before, self._before = self._before, None
        if before is None or not (tensors := self._tensors(call.model)):
            return None
        after = _joined(tensors)
        if after.shape != before.shape or first_not_finite([after]) is None:
            return None
        if not (before.isfinite() & ~after.isfinite()).any():
            return None
        try:
            _overwrite(tensors, before)
            args, kwargs = call.arguments
            traced = TracedCall(call.model, args, kwargs, call.method)
            search = _OverflowSearch(lambda: [*tensors, *call.model.buffers()])
            with unnoticed(), call.drawing_as_then(), shadowing_switches(call.device.type):
                traced.run(search)
            return search.site
        finally:
            _overwrite(tensors, after)


def _overwrite(tensors: list[Tensor], values: Tensor) -> None:
    """Through `data`, so that autograd does not notice."""
    for tensor, part in zip(tensors, values.split([t.numel() for t in tensors]), strict=True):
        tensor.data.copy_(part.view(tensor.shape))
