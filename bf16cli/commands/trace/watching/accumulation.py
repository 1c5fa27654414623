"""Measures what is lost when the gradients of micro-batches are added up in a narrow format."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor
from torch.linalg import vector_norm

from bf16cli.commands.trace import thresholds
from bf16cli.commands.trace.record import Phase, RemedyKind
from bf16cli.commands.trace.sites import Site, rounding_error, sample
from bf16cli.commands.trace.watching.faults import Fault, Rank
from bf16cli.dispatch.source import Place
from bf16cli.dispatch.values import NARROW, is_plain
from bf16cli.report.ids import Id
from bf16cli.report.records import Finding
from bf16cli.text import percent


class Accumulation:
    """The sums of one step. It keeps only samples of the gradients."""

    def __init__(self) -> None:
        # By a weight's id: the weight with the f32 result of the addition under way, the errors
        # of all the additions so far, and the narrow sum with the weight's size.
        self._exact: dict[int, tuple[Tensor, Tensor]] = {}
        self._errors: dict[int, Tensor] = {}
        self._sums: dict[int, tuple[Tensor, int]] = {}
        self._terms = 0
        self._place: Place = None, None
        self._dtype: Any = None

    @contextmanager
    def measuring(self, weights: Sequence[Tensor], place: Place) -> Iterator[None]:
        """Stands around one backward pass."""
        adding = {
            id(weight): weight
            for weight in weights
            if weight.grad is not None and weight.grad.dtype in NARROW and is_plain(weight.grad)
            if is_plain(weight) and weight.numel()
        }
        with ExitStack() as hooks:
            for key, weight in adding.items():
                before = weight.register_hook(partial(self._before, key, weight))
                after = weight.register_post_accumulate_grad_hook(lambda w: self.note_sum(w.grad))
                hooks.callback(before.remove)
                hooks.callback(after.remove)
            yield
        self._terms, self._place = self._terms + 1, place

    def _before(self, key: int, weight: Tensor, term: Tensor | None) -> None:
        if term is not None and weight.grad is not None and is_plain(term):
            self._exact[key] = weight, sample(weight.grad.detach()).float() + sample(term.detach())

    def note_sum(self, gradient: Tensor | None) -> None:
        """A weight's gradient has been added to. Call it before a script's hook changes that."""
        for key, (weight, exact) in list(self._exact.items()):
            if gradient is not None and weight.grad is gradient:
                del self._exact[key]
                total, self._dtype = sample(gradient.detach()).float(), gradient.dtype
                self._errors[key] = self._errors.get(key, 0) + (total - exact)
                self._sums[key] = total, weight.numel()

    def fault(self) -> Fault | None:
        error = size = 0.0
        for key, (total, count) in self._sums.items():
            scale = math.sqrt(count / max(len(total), 1))
            error = math.hypot(error, scale * float(vector_norm(self._errors[key])))
            size = math.hypot(size, scale * float(vector_norm(total - self._errors[key])))
        if not size or not error >= size * thresholds.MIN_ROUNDINGS * rounding_error(self._dtype):
            return None
        message = (
            f"The gradients of {self._terms:,} backward passes are added up in"
            f" {NARROW[self._dtype]}, and their sum is {percent(error / size)} off the f32 sum of"
            " the same terms."
        )
        site = Site("add", "", *self._place, phase=Phase.BACKWARD, is_outside=True)
        finding = Finding(Id.STALLED_SUM, self._terms, message)
        return Fault.at(site, Rank.GRADIENT_SUM, finding, RemedyKind.F32_WEIGHTS)
