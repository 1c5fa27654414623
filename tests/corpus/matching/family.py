"""A family is a class with a reference, a kernel that has styles and faults, and inputs."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch


class Family:
    # A fused kernel computes in f32. An eager one stays in its inputs' dtype. The faults are
    # planted in both, and a family may add other correct styles.
    styles = ("fused", "eager")
    # For each fault, a text that marks the lines of the reference that it concerns, if any does.
    faults = ()
    # The faults that only other inputs show, and the lengths of axes that may be shortened.
    latent = ()
    free_lengths = ()

    def __init__(self, dtype, seed):
        self.dtype, self.generator = dtype, torch.Generator().manual_seed(seed)

    def normal(self, *shape, scale=1.0, mean=0.0, dtype=None, grad=True):
        values = torch.randn(shape, generator=self.generator) * scale + mean
        return values.to(dtype or self.dtype).requires_grad_(grad)

    def integers(self, high, *shape):
        return torch.randint(high, shape, generator=self.generator)


@dataclass
class Case:
    name: str
    kernel: Callable
    reference: Callable
    inputs: tuple
    # None for a correct kernel.
    fault: str | None
    lines: list[int]
    # The family's eager kernel, which the rules that need a baseline take for one.
    baseline: Callable
    free_lengths: tuple[int, ...]


def cases_of(family, dtype, seed, latent):
    inputs = family(dtype, seed).inputs()
    source, first = inspect.getsourcelines(family.reference)
    faults = dict.fromkeys(family.latent, "") if latent else dict(family.faults)
    planted = [(style, fault) for fault in faults for style in family.styles[: 1 if latent else 2]]
    for style, fault in [*((style, None) for style in family.styles), *planted]:
        mark = faults.get(fault)
        yield Case(
            f"{family.__name__}/{style}/{fault or 'correct'}",
            partial(family.kernel, style, fault),
            family.reference,
            inputs,
            fault,
            [first + n for n, text in enumerate(source) if mark and mark in text],
            partial(family.kernel, "eager", None),
            family.free_lengths,
        )


def loaded(style, *tensors):
    return [tensor if style == "eager" else tensor.float() for tensor in tensors]


def with_gradient(values, change, when=True):
    """The same values, whose gradient is changed on its way back."""
    if when and values.requires_grad:
        values = values.clone()
        values.register_hook(change)
    return values


def without_last(values, count, axis=-1):
    """The last `count` entries along an axis are 0."""
    values = values.clone()
    values.narrow(axis, values.shape[axis] - count, int(count)).zero_()
    return values


def through(values, dtype):
    """Rounded to `dtype` and back, with the gradient as it was."""
    return values + (values.detach().to(dtype).to(values.dtype) - values.detach())
