"""All that comes of one call: its outputs, its gradients, and what it changes in place."""

from dataclasses import dataclass, field
from enum import StrEnum

from torch import Tensor


class Role(StrEnum):
    OUTPUT = "output"
    GRADIENT = "gradient"
    IN_PLACE = "in-place"


# A result's role, and the name of the output or of the tensor that it belongs to.
Key = tuple[Role, str]
# A tensor for each result.
ByResult = dict[Key, Tensor]


def name_of(key: Key) -> str:
    role, name = key
    return {Role.GRADIENT: f"gradient of {name}", Role.IN_PLACE: f"{name} in place"}.get(role, name)


@dataclass
class Results:
    tensors: dict[Key, Tensor] = field(default_factory=dict)
    # The gradient that each differentiable output was given, by its name.
    upstream: dict[str, Tensor] = field(default_factory=dict)
    # Every tensor that went in, by name. That covers a module's, and those that closures hold.
    given: dict[str, Tensor] = field(default_factory=dict)
    # The outputs that have a gradient, and whether the backward pass was run.
    differentiable: frozenset[str] = frozenset()
    has_backward: bool = False
    # The tensors that are views of more memory, where the call wrote to the rest of it.
    spilled: list[str] = field(default_factory=list)
    # The entries that the call took out of its inputs, and the gradients that it set to None.
    removed: frozenset[str] = frozenset()
    # The attributes of a module that the first run set, other than its tensors in `given`.
    other_state: list[str] = field(default_factory=list)

    @property
    def outputs(self) -> dict[str, Tensor]:
        return {name: t for (role, name), t in self.tensors.items() if role is Role.OUTPUT}

    def value_of(self, key: Key) -> Tensor | None:
        """A tensor that was not changed in place has the value that it was given with."""
        role, name = key
        if key not in self.tensors and role is Role.IN_PLACE:
            return self.given[name].detach()
        return self.tensors.get(key)
