"""Finds the layers of a model whose weights a quantiser would cast."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain

import torch
from torch import Tensor, nn

from bf16cli.commands.trace.options import DEFAULT_SKIP
from bf16cli.commands.trace.quantising.patterns import matches, patterns_in
from bf16cli.commands.trace.quantising.record import Weights
from bf16cli.errors import InputError
from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.text import quoted

_WIDE = {torch.float64: "f64", torch.float32: "f32", torch.bfloat16: "bf16", torch.float16: "f16"}
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


@dataclass(eq=False)
class Layer:
    """The weights of a module. Modules that share a weight are one layer."""

    # The first names the layer.
    modules: dict[str, nn.Module]
    weights: list[Tensor]
    # The weights' axis of the outputs. All their other axes make one row of the cast.
    output_axis: int
    # Each weight is a stack of matrices, of which `output_axis` is an axis.
    has_experts: bool

    @property
    def name(self) -> str:
        return next(iter(self.modules))

    @property
    def count(self) -> int:
        return sum(weight.numel() for weight in self.weights)


def channel_axis(module: nn.Module) -> int:
    """The axis of the module's input over which it sums."""
    is_convolution = isinstance(module, _CONVOLUTIONS + _TRANSPOSED)
    return -1 - len(module.kernel_size) if is_convolution else -1


def _experts_axis(module: nn.Module) -> int | None:
    """transformers fuses the linear layers of a mixture's experts, and marks which way they lie."""
    kind = type(module).__name__
    # Llama 4's have no mark.
    mark = getattr(module, "is_transposed", True if kind == "Llama4TextExperts" else None)
    return int(mark) if isinstance(mark, bool) and kind.endswith("Experts") else None


def _has_experts(module: nn.Module) -> bool:
    return _experts_axis(module) is not None


def _output_axis(module: nn.Module) -> int | None:
    """None for what is no linear layer and no convolution."""
    if isinstance(module, (nn.Linear, nn.MultiheadAttention, *_CONVOLUTIONS)):
        return 0
    if _has_experts(module):
        return _experts_axis(module)
    # GPT-2's linear layers, in transformers, have a row for each input.
    is_conv1d = type(module).__name__ == "Conv1D" and hasattr(module, "nf")
    return 1 if is_conv1d or isinstance(module, _TRANSPOSED) else None


def _own_weights(module: nn.Module) -> Iterator[Tensor]:
    """A weight that is computed, as by weight norm, is not among them, nor is a quantised one."""
    for name, tensor in module.named_parameters(recurse=False):
        is_weight = name == "weight" or name.endswith("_proj_weight")
        if _has_experts(module):
            is_weight = name.endswith("_proj") and tensor.dim() == 3
        if is_weight and tensor.dtype in _WIDE and tensor.dim() > 1 and tensor.numel():
            yield tensor


@fast_dataclass
class Selection:
    layers: list[Layer]
    skipped: list[str]
    # The sizes of the other matrices, by name, apart from embeddings and what was skipped.
    uncast: dict[str, int]
    weights: Weights

    def only(self, layers: list[Layer]) -> "Selection":
        weights = replace(self.weights, cast=sum(x.count for x in layers), layers=len(layers))
        return replace(self, layers=layers, weights=weights)


def _named_by(skip: Sequence[str], model: nn.Module) -> Iterator[str]:
    """Raises if a pattern of the user's names no module."""
    modules = dict(model.named_modules(remove_duplicate=False))
    layers = {name for name, module in modules.items() if _output_axis(module) is not None}
    for pattern in chain.from_iterable([t] if t in layers else patterns_in(t) for t in skip):
        # A layer's name is taken as it is, whatever characters it has.
        if pattern in layers:
            yield pattern
        elif found := [name for name in modules if matches(name, pattern, layers)]:
            yield from found
        elif pattern != DEFAULT_SKIP:
            raise InputError(
                f"`skip` has {quoted(pattern)}, which names no module of {type(model).__name__}."
                " Give whole parts of a name, with * for any text, as in down_proj, layers.0 or"
                " *_proj."
            )


def select_layers(model: nn.Module, skip: Sequence[str]) -> Selection:
    """A weight stays wide if any of the modules that share it is skipped."""
    modules = dict(model.named_modules(remove_duplicate=False))
    spared = _named_by(skip, model)
    wide = {id(weight) for name in spared for weight in modules[name].parameters(recurse=False)}
    layers, skipped, owners = list[Layer](), list[str](), dict[int, Layer]()
    for name, module in modules.items():
        axis, own = _output_axis(module), list(_own_weights(module))
        if axis is None or not own:
            continue
        if id(own[0]) in wide:
            skipped.append(name)
        elif layer := owners.get(id(own[0])):
            layer.modules[name] = module
        else:
            layers.append(Layer({name: module}, own, axis, _has_experts(module)))
            owners |= dict.fromkeys(map(id, own), layers[-1])
    if not layers:
        rest = ", apart from what `skip` leaves wide" if skipped else ""
        raise InputError(
            f"There is nothing to cast: {type(model).__name__} has no linear or convolution layer"
            f" with weights in f32, bf16 or f16{rest}."
        )
    embeddings = (m for m in modules.values() if isinstance(m, nn.Embedding | nn.EmbeddingBag))
    known = {*wide, *owners, *(id(weight) for each in embeddings for weight in each.parameters())}
    uncast = {
        name: weight.numel()
        for name, weight in model.named_parameters()
        if weight.dim() > 1 and id(weight) not in known
    }
    types = Counter[str]()
    for layer in layers:
        types[_WIDE[layer.weights[0].dtype]] += layer.count
    total = sum(weight.numel() for weight in model.parameters())
    weights = Weights(total, types.total(), len(layers), max(types, key=types.__getitem__))
    return Selection(layers, skipped, uncast, weights)
