"""What the pairs of models have in common."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import nn


def drawn(name, *shape, scale=1.0):
    """The same values on both sides, whatever else they draw."""
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    return torch.randn(*shape, generator=generator) * scale


def matrix(name, rows, *rest):
    return drawn(name, rows, *rest, scale=torch.Size(rest).numel() ** -0.5)


def gain(name, size):
    return 1 + drawn(name, size, scale=0.1)


def bias(name, size):
    return drawn(name, size, scale=0.1)


def loaded(module, name):
    """One of PyTorch's layers, with the values that `matrix`, `gain` and `bias` give."""
    for key, tensor in module.state_dict().items():
        label = f"{name}.{key}"
        if tensor.ndim > 1:
            tensor.copy_(matrix(label, *tensor.shape))
        elif tensor.ndim:
            is_gain = key.endswith(("weight", "running_var"))
            tensor.copy_((gain if is_gain else bias)(label, len(tensor)))
    return module


class Step(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Affine(nn.Module):
    """One linear layer for those that have `names`."""

    def __init__(self, names, rows, columns, has_bias=True):
        super().__init__()
        names = names.split()
        self.w = nn.Parameter(torch.cat([matrix(f"{n}.weight", rows, columns) for n in names]).T)
        self.b = nn.Parameter(torch.cat([bias(f"{n}.bias", rows) for n in names]))
        self.has_bias = has_bias

    def forward(self, x):
        return x @ self.w + self.b if self.has_bias else x @ self.w


class Standardise(nn.Module):
    def __init__(self, name, size, eps=1e-5, correction=0):
        super().__init__()
        self.g = nn.Parameter(gain(f"{name}.weight", size))
        self.b = nn.Parameter(bias(f"{name}.bias", size))
        self.eps, self.correction = eps, correction

    def forward(self, x):
        variance, mean = torch.var_mean(x.float(), -1, correction=self.correction, keepdim=True)
        return ((x.float() - mean) / (variance + self.eps).sqrt() * self.g + self.b).to(x.dtype)


def tokens(count=2, length=12, vocabulary=50):
    return torch.randint(1, vocabulary, (count, length), generator=torch.Generator().manual_seed(1))


@dataclass
class Family:
    name: str
    reference: Callable[[], nn.Module]
    # It takes the name of a clean variant or of a bug.
    port: Callable[[str], nn.Module]
    inputs: Callable[[], tuple]
    clean: tuple[str, ...]
    # The port's guilty module, by the bug's name.
    bugs: dict[str, str] = field(default_factory=dict)

    def pair(self, variant, dtype=torch.bfloat16):
        """The two models and their arguments."""
        inputs = [x.to(dtype) if x.is_floating_point() else x for x in self.inputs()]
        return self.reference().to(dtype).eval(), self.port(variant).to(dtype).eval(), inputs

    def is_placed(self, bug, report):
        """Whether the first differing op is in the guilty module, or in a child of it."""
        place = report.first_differing and report.first_differing.b
        return bool(place) and f"{place.module}.".startswith(f"{self.bugs[bug]}.")
