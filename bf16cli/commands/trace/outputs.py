"""Which output of a model is measured, and how."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from bf16cli.commands.trace.masks import masked_places
from bf16cli.commands.trace.record import MISMATCH, NamedError
from bf16cli.commands.trace.values import distance, finite_part
from bf16cli.errors import InputError
from bf16cli.fast_dataclass import fast_dataclass

# A later output is measured in place of the first where it is this many times further off.
_MUCH_WORSE = 4
# Chance decides much of the relative error of a few values, and little of that of many.
FEW_VALUES, MANY_VALUES = 16, 1000
# A logit this far under the largest of its row is a mask.
_MASKED = 1e3
# A mask of f32's lowest number stands for -inf, and becomes that in a cast to bf16 or f16.
_LOWEST = torch.finfo(torch.bfloat16).min
_BATCH_VALUES = 2**17


class NothingToMeasure(InputError):
    """The model returns no floating-point tensor."""


class NothingFinite(InputError):
    """The output has no finite value in f32, so there is no error to measure."""

    def __init__(self, message: str, in_f32_too: bool | None = None) -> None:
        super().__init__(message)
        self.in_f32_too = in_f32_too


def _is_logits(name: str) -> bool:
    return name.rpartition(".")[2] == "logits"


@fast_dataclass
class Target:
    """An output, with its values in the f32 run."""

    name: str
    metric: str
    reference: Tensor
    # The places that the error leaves out, since a mask's large values would hide the rest.
    masked: Tensor | None = None

    def _unmasked(self, values: Tensor) -> Tensor:
        return values if self.masked is None else values.masked_fill(self.masked, 0)

    def lost(self, values: Tensor) -> Tensor:
        """Where the values are NaN or inf, and the reference has a number or another infinity."""
        lost = ~values.isfinite() & ~self.reference.isnan() & (values != self.reference)
        if self.metric == "kl":
            # A masked logit has no probability in either.
            is_masked = (self.reference <= _LOWEST) & (self.reference.softmax(-1) == 0)
            lost &= ~(values.isneginf() & is_masked)
        return lost

    def error(self, values: Tensor) -> float:
        if values.shape != self.reference.shape:
            return math.inf
        if not values.sum().isfinite() and self.lost(values).any():
            return math.inf
        if self.metric == "l2":
            return distance(self._unmasked(values), self._unmasked(self.reference))
        total = 0.0
        for got, wanted in zip(_row_batches(values), _row_batches(self.reference), strict=True):
            got, wanted = got.double().log_softmax(-1), wanted.double().log_softmax(-1)
            total += float(finite_part(wanted.exp() * (wanted - got)).sum())
        return float(max(total, 0.0) * values.shape[-1] / values.numel())

    def slope(self, values: Tensor) -> Tensor:
        """Its product with a change of the output is that change's share of the error."""
        difference = self._unmasked(finite_part(values - self.reference))
        slope = difference
        if self.metric == "kl":
            slope = finite_part(values.softmax(-1) - self.reference.softmax(-1))
        slope = finite_part(slope / slope.abs().max())
        return finite_part(slope / (slope * difference).sum())

    def relative(self, error: float) -> float:
        """The error as a fraction of the output's size, whatever the metric."""
        if self.metric == "l2":
            return error
        # Noise of size s in the logits gives a KL of about s*s/2. An offset in them is no signal,
        # and nor are the masked ones.
        rows = next(iter(_row_batches(self.reference)))
        rows = rows.where(rows > rows.amax(-1, keepdim=True) - _MASKED, math.nan)
        spread = float((rows - rows.nanmean(-1, keepdim=True)).square().nanmean().sqrt())
        size = float(rows.square().nanmean().sqrt())
        return math.sqrt(2 * error) / (max(spread, min(size, 1.0)) or 1.0)

    def left(self, after: float, before: float) -> float:
        """The part of the error that is left, on the scale of the shares."""
        if math.isinf(before):
            return float(math.isinf(after))
        return (after / before) ** (2 if self.metric == "l2" else 1)


def _row_batches(values: Tensor) -> tuple[Tensor, ...]:
    """Small enough to stay in the processor's cache."""
    width = values.shape[-1]
    return tuple(values.reshape(-1, width).split(max(1, _BATCH_VALUES // width)))


def count_saturated(values: Tensor, reference: Tensor, dtype: Any) -> int:
    """How many probabilities are exactly 0 or 1 only in `dtype`. Other outputs have none."""
    if values.shape != reference.shape or reference.min() < 0 or reference.max() > 1:
        return 0
    ones = (values == 1) & (reference < 1)
    # Only an underflow counts. A ReLU gives 0 for larger values too, by an ordinary rounding.
    zeros = (values == 0) & (reference > 0) & (reference < torch.finfo(dtype).tiny)
    return int((ones | zeros).sum())


def _target(name: str, reference: Mapping[str, Tensor], metric: str | None) -> Target:
    """KL is for the logits, or for every output if it is asked for and none has that name."""
    values = reference[name]
    is_meant = _is_logits(name) or (metric == "kl" and not any(map(_is_logits, reference)))
    has_classes = values.dim() > 0 and values.shape[-1] > 1
    return Target(name, "kl" if is_meant and has_classes and metric != "l2" else "l2", values)


def _without_mask(target: Target, values: Tensor) -> Target:
    """A mask is left out only where that gives the larger error, so it can hide nothing."""
    if target.metric != "l2" or (masked := masked_places(target.reference)) is None:
        return target
    return max(target, replace(target, masked=masked), key=lambda each: each.error(values))


def mismatches(got: Mapping[str, Any], reference: Mapping[str, Any]) -> list[NamedError]:
    """For each array of integers, booleans or strings that differs, the part of it that does."""
    found = []
    for name in {**got, **reference}:
        part = 1.0
        if name in got and name in reference and got[name].shape == reference[name].shape:
            part = float((got[name] != reference[name]).sum() / max(got[name].size, 1))
        if part:
            found.append(NamedError(name, MISMATCH, part))
    return found


def measure_outputs(
    got: Mapping[str, Tensor], reference: Mapping[str, Tensor], metric: str | None
) -> tuple[Target, list[NamedError], dict[str, int]]:
    """The output to explain, the error of each, and how many masked values any leaves out."""
    names = [name for name in got if name in reference and got[name].shape == reference[name].shape]
    if not got:
        raise NothingToMeasure(
            "The model returns no floating-point tensor, so there is no error to measure."
            " Trace the part of it that returns the scores."
        )
    if not names:
        raise InputError(
            "The output has another shape in f32, so the two cannot be compared."
            " Trace the part of the model before the step that selects elements."
        )
    targets = {
        name: _without_mask(_target(name, reference, metric), got[name])
        for name in got
        if name in reference
    }
    errors = {name: target.error(got[name]) for name, target in targets.items()}
    sizes = {name: targets[name].relative(errors[name]) for name in names}
    # An output of a few values may be far off by chance, so it is chosen only if none is larger.
    telling = [n for n in names if got[n].numel() >= FEW_VALUES or math.isinf(errors[n])] or names
    name = next(filter(_is_logits, names), telling[0])
    worst = max(telling, key=sizes.__getitem__)
    if metric == "kl" and targets[name].metric != "kl":
        raise InputError(f'`metric="kl"` needs logits of two classes or more, and {name} has one.')
    name = worst if sizes[worst] > _MUCH_WORSE * sizes[name] else name
    measured = [NamedError(n, targets[n].metric, errors[n]) for n in targets]
    # An output that only one of the runs has is as far off as one of another shape.
    unpaired = [NamedError(n, "l2", math.inf) for n in {**got, **reference} if n not in targets]
    masked = {n: int(each.masked.sum()) for n, each in targets.items() if each.masked is not None}
    return targets[name], measured + unpaired, masked


def has_new_not_finite(
    got: Mapping[str, Tensor], reference: Mapping[str, Tensor], errors: Sequence[NamedError]
) -> bool:
    """Whether any output has a NaN or inf that f32 does not have."""

    def has_one(name: str) -> bool:
        if name in reference and got[name].shape == reference[name].shape:
            return True
        is_finite_in_f32 = name not in reference or bool(reference[name].isfinite().all())
        return is_finite_in_f32 and not got[name].isfinite().all()

    return any(has_one(out.name) for out in errors if math.isinf(out.value) and out.name in got)
