"""Measures two ways to lose a change to a weight that no shadow of an update sees."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from bf16cli.commands.trace import thresholds
from bf16cli.commands.trace.sites import sample
from bf16cli.commands.trace.watching.updates import Address, Label, Role, Update, measure_change
from bf16cli.dispatch.op_call import traits
from bf16cli.dispatch.source import Place
from bf16cli.dispatch.values import NARROW, is_plain, widened


class MasterWeights:
    """An optimizer's f32 weights, which a script may overwrite with their own narrow copies."""

    def __init__(self, weights: Mapping[str, Tensor], step: int) -> None:
        """Make it before that step."""
        self.step = step
        # By name, the line that has made a weight narrow for a while.
        self._casts: dict[str, Place] = {}
        self._weights = {
            name: weight
            for name, weight in weights.items()
            if weight.dtype == torch.float32 and is_plain(weight) and weight.numel()
        }
        self._before, self._after = self._samples(), dict[str, Tensor]()

    def _samples(self) -> dict[str, Tensor]:
        return {name: sample(weight.detach()).clone() for name, weight in self._weights.items()}

    def end_step(self) -> None:
        self._after = self._after or self._samples()

    def note_casts(self, line_of: Callable[[Tensor], Place]) -> None:
        narrow = (item for item in self._weights.items() if item[1].dtype in NARROW)
        self._casts.update({name: line_of(weight) for name, weight in narrow})

    def rounded(self, line_of: Callable[[Tensor], Place], step_line: Place) -> Iterator[Update]:
        """Ask before the next step. Gives the updates of those that have been rounded since."""
        for name, now in self._samples().items() if self._after else ():
            after, weight = self._after[name], self._weights[name]
            if now.shape != after.shape or now.device != after.device or now.equal(after):
                continue
            dtype = next((each for each in NARROW if now.equal(after.to(each).float())), None)
            if dtype and (change := measure_change(self._before[name], now, after)):
                label, place = Label(Role.WEIGHT, name), self._casts.get(name) or line_of(weight)
                place = place if place[0] else step_line
                size = weight.numel()
                yield Update(label, "copy", place, dtype, size, *change, is_copied_back=True)


class Merges:
    """Sums that become a model's weights without training, as when an adapter is merged."""

    def __init__(self) -> None:
        self._sums: WeakKeyDictionary[Any, dict[Address, Update]] = WeakKeyDictionary()

    def prepare(
        self, op: Any, args: Any, kwargs: Any, place: Place
    ) -> Callable[[Any], None] | None:
        """Call it before the op runs, and what it returns with the op's result."""
        name, terms = traits(op).name, args[:2]
        if name not in ("add", "sub") or not all(torch.is_tensor(t) and is_plain(t) for t in terms):
            return None
        if len({t.shape for t in terms}) > 1 or terms[0].numel() < thresholds.FEW_VALUES:
            return None
        if terms[0].dtype not in NARROW or not terms[1].is_floating_point():
            return None
        old, term = (widened(sample(tensor.detach())) for tensor in terms)
        shadow = old + kwargs.get("alpha", 1) * (term if name == "add" else -term)

        def finish(result: Tensor) -> None:
            change = measure_change(old, widened(sample(result.detach())), shadow)
            if change and result.dtype in NARROW and math.isfinite(change[1]):
                label, size = Label(Role.WEIGHT, ""), result.numel()
                sums = self._sums.setdefault(result.untyped_storage(), {})
                sums[Address.of(result)] = Update(label, name, place, result.dtype, size, *change)

        return finish

    def take(self, model: torch.nn.Module) -> list[Update]:
        """The sums that are weights of the model."""
        found = []
        for name, weight in model.named_parameters() if self._sums else ():
            sums = self._sums.get(weight.untyped_storage(), {}) if is_plain(weight) else {}
            if sums and (update := sums.pop(Address.of(weight), None)):
                found.append(update._replace(label=Label(Role.WEIGHT, name)))
        return found
