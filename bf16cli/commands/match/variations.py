"""Other inputs, made from the user's, each with the words that make them again."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import field, replace
from typing import Any

import torch
from torch import Tensor

from bf16cli.dispatch.unpacking import tensors_within
from bf16cli.dispatch.values import is_float8, mapped
from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.text import joined


@fast_dataclass
class Change:
    # What to do to the tensors that `{}` names.
    words: str
    apply: Callable[[Tensor], Tensor]
    # Whether it changes only the strides, which a kernel may refuse.
    is_of_layout: bool = False
    changes_sign: bool = False


def _in_f32(change: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda x: change(x.float()).to(x.dtype)


def _times(factor: float) -> Change:
    return Change(f"multiply {{}} by {factor:g}", _in_f32(lambda x: x * factor))


def _offset(x: Tensor) -> Tensor:
    shift = 30 * x[x.isfinite()].std()
    return x + shift if (x > 0).any() else x - shift


def _with_outliers(x: Tensor) -> Tensor:
    flat = x.flatten().clone()
    flat[::97] *= 50
    return flat.view(x.shape)


def _with_a_zero_row(x: Tensor) -> Tensor:
    x = x.clone()
    x[(0,) * max(1, x.ndim - 1)] = 0
    return x


def _with_gaps(x: Tensor) -> Tensor:
    return torch.cat([x, x.flip(-1)], -1)[..., : x.shape[-1]]


def _transposed(x: Tensor) -> Tensor:
    return x.mT.contiguous().mT if x.ndim > 1 else x


# From the mildest on, since the first that fails is reported.
CHANGES = (
    Change("make {} a slice: torch.cat([x, x.flip(-1)], -1)[..., :x.shape[-1]]", _with_gaps, True),
    Change("store {} transposed: x.mT.contiguous().mT", _transposed, True),
    *map(_times, (0.02, 8)),
    Change("set the first row of {} to 0", _with_a_zero_row),
    Change("multiply every 97th element of {} by 50, from the first on", _in_f32(_with_outliers)),
    Change("move {} away from 0 by 30 times x.std()", _in_f32(_offset)),
    *map(_times, (1e-4, 100)),
    replace(_times(-8), changes_sign=True),
)


def _can_change(change: Change, x: Tensor) -> bool:
    """Probabilities, masks and single numbers have a meaning that other values would not have."""
    if not x.is_floating_point() or is_float8(x) or x.numel() < 2:
        return False
    if change.is_of_layout or ((x > 0).any() and (x < 0).any()):
        return not change.changes_sign
    sizes = x.float().abs()
    if sizes.max() <= 1 or sizes.min() == 0:
        return False
    # Values of one sign that crowd against 0, as those of softplus do, are meant to have that sign.
    return not change.changes_sign or bool(sizes.min() > sizes.std() / 2)


@fast_dataclass
class Variation:
    # For some lengths of axes, what they are cut to.
    lengths: Mapping[int, int] = field(default_factory=dict)
    change: Change | None = None
    # The inputs that get the change.
    names: tuple[str, ...] = ()
    # Whether the gradients that flow into the outputs are stored transposed.
    transposes_gradients: bool = False

    @property
    def is_of_layout(self) -> bool:
        return self.transposes_gradients or bool(self.change and self.change.is_of_layout)

    def upstream(self, gradients: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {n: _transposed(g) if self.transposes_gradients else g for n, g in gradients.items()}

    def of(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        changed = {id(x) for name, x in tensors_of(inputs).items() if name in self.names}
        made: dict[int, Tensor] = {}

        def varied(value: Any) -> Any:
            if isinstance(value, Tensor) and id(value) not in made:
                x = value.detach()
                if any(length in self.lengths for length in x.shape):
                    x = x[tuple(slice(self.lengths.get(length)) for length in x.shape)]
                    x = x.clone(memory_format=torch.contiguous_format)
                if self.change and id(value) in changed:
                    x = self.change.apply(x)
                made[id(value)] = x.requires_grad_(value.requires_grad)
            return made.get(id(value), value)

        return {name: mapped(varied, value) for name, value in inputs.items()}

    def singly(self) -> list["Variation"]:
        """The same change to one input at a time, if it is to several."""
        return [replace(self, names=(name,)) for name in self.names] if self.names[1:] else []

    @property
    def words(self) -> str:
        steps = [f"cut every axis of length {old} to {new}" for old, new in self.lengths.items()]
        steps += [self.change.words.format(joined(self.names))] if self.change else []
        steps += ["store the incoming gradients transposed"] if self.transposes_gradients else []
        return ", then ".join(steps) or "the inputs as given"


def tensors_of(inputs: Mapping[str, Any]) -> dict[str, Tensor]:
    return dict(tensors_within(dict(inputs), ""))


def variations(
    inputs: Mapping[str, Any], upstream: Mapping[str, Tensor], free_lengths: tuple[int, ...]
) -> Iterator[Variation]:
    for length in free_lengths:
        for shorter in dict.fromkeys((length - 1, length // 2 + 1, 1)):
            if shorter < length:
                yield Variation({length: shorter})
    tensors = tensors_of(inputs)
    if any(x.ndim > 1 for x in upstream.values()):
        yield Variation(transposes_gradients=True)
    for change in CHANGES:
        if names := tuple(name for name, x in tensors.items() if _can_change(change, x.detach())):
            yield Variation({}, change, names)
