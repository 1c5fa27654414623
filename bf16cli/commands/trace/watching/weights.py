"""Names the weights of a run, and the tensors that belong to them."""

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from bf16cli.commands.trace.watching.updates import Address, Label, Role
from bf16cli.dispatch.values import is_plain


def weights_of(optimizer: Any) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def state_of(optimizer: Any, weight: Tensor) -> dict[str, Tensor]:
    state = getattr(optimizer, "state", {}).get(weight)
    items = state.items() if isinstance(state, dict) else ()
    return {str(key): value for key, value in items if torch.is_tensor(value) and is_plain(value)}


class WeightNames:
    """Those of the first model that is trained are its own. A later model's have a prefix."""

    def __init__(self) -> None:
        self._models: dict[int, tuple[weakref.ref[torch.nn.Module], str]] = {}

    def add(self, model: torch.nn.Module) -> None:
        known = self._models.get(id(model))
        if (known and known[0]() is model) or not any(w.requires_grad for w in model.parameters()):
            return
        self._models = {key: pair for key, pair in self._models.items() if pair[0]() is not None}
        count = len(self._models)
        prefix = f"{type(model).__name__}#{count + 1}." if count else ""
        self._models[id(model)] = weakref.ref(model), prefix

    def all_weights(self) -> list[Tensor]:
        models = (reference() for reference, _ in self._models.values())
        return [weight for model in models if model is not None for weight in model.parameters()]

    def named(self, weights: Iterable[Tensor]) -> dict[str, Tensor]:
        names: dict[int, str] = {}
        for reference, prefix in self._models.values():
            model = reference()
            for name, weight in () if model is None else model.named_parameters():
                names.setdefault(id(weight), prefix + name)
        unique = {id(weight): weight for weight in weights}
        others = [key for key in unique if key not in names]
        names |= {
            key: f"tensor {number} outside the models" for number, key in enumerate(others, 1)
        }
        return {names[key]: weight for key, weight in unique.items()}

    def labels(self, weights: Iterable[Tensor], optimizer: Any = None) -> dict[Address, Label]:
        labels, groups = {}, optimizer.param_groups if optimizer else ()
        rates = {id(w): id(group) for group in groups for w in group["params"]}
        for name, weight in self.named(filter(is_plain, weights)).items():
            for key, tensor in state_of(optimizer, weight).items():
                labels[Address.of(tensor)] = Label(Role.STATE, key, id(weight))
            if weight.is_leaf and weight.grad is not None and is_plain(weight.grad):
                labels[Address.of(weight.grad)] = Label(Role.GRADIENT, name)
            labels[Address.of(weight)] = Label(Role.WEIGHT, name, rates.get(id(weight), 0))
        return labels
