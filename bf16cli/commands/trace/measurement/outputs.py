"""Which output of a model is measured, and how."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from bf16cli.commands.trace import thresholds
from bf16cli.commands.trace.measurement.masks import masked_elements
from bf16cli.commands.trace.measurement.padding import Padding
from bf16cli.commands.trace.record import MISMATCH, NamedError
from bf16cli.dispatch.values import distance, finite_part, in_f64
from bf16cli.errors import InputError
from bf16cli.fast_dataclass import fast_dataclass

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


def is_logits(name: str) -> bool:
    return name.rpartition(".")[2] == "logits"


@fast_dataclass
class MeasuredOutput:
    """An output, with its values in the f32 run."""

    name: str
    metric: str
    reference: Tensor
    # The elements that the error leaves out, since a mask's large values would hide the rest.
    masked: Tensor | None = None
    # The rows that the call's own mask hides. They count only if they have a new NaN or inf.
    padding: Tensor | None = None

    def counted(self, values: Tensor) -> Tensor:
        """Without the padding. It takes anything that has the output's leading axes."""
        return values if self.padding is None else values[~self.padding]

    def _unmasked(self, values: Tensor) -> Tensor:
        if self.padding is not None:
            values = values.masked_fill(self.padding[..., None], 0)
        return values if self.masked is None else values.masked_fill(self.masked, 0)

    def new_not_finite(self, values: Tensor) -> Tensor:
        """Where the values are NaN or inf, and the reference has a number or another infinity."""
        is_new = ~values.isfinite() & ~self.reference.isnan() & (values != self.reference)
        if self.metric == "kl":
            # A masked logit has no probability in either.
            is_masked = (self.reference <= _LOWEST) & (self.reference.softmax(-1) == 0)
            is_new &= ~(values.isneginf() & is_masked)
        return is_new

    def error(self, values: Tensor) -> float:
        if values.shape != self.reference.shape:
            return math.inf
        if not values.sum().isfinite() and self.new_not_finite(values).any():
            return math.inf
        if self.metric == "l2":
            return distance(self._unmasked(values), self._unmasked(self.reference))
        total, values, reference = 0.0, self.counted(values), self.counted(self.reference)
        for got, wanted in zip(_row_batches(values), _row_batches(reference), strict=True):
            got, wanted = in_f64(got).log_softmax(-1), in_f64(wanted).log_softmax(-1)
            total += float(finite_part(wanted.exp() * (wanted - got)).sum())
        return float(max(total, 0.0) * values.shape[-1] / values.numel())

    def gradient(self, values: Tensor) -> Tensor:
        """The gradient of the error, scaled so that its dot product with a change is a share."""
        if self.metric == "kl":
            return self._kl_gradient(values)
        difference = self._unmasked(finite_part(values - self.reference))
        gradient = finite_part(difference / difference.abs().max())
        return finite_part(gradient / (gradient * difference).sum())

    def _kl_gradient(self, values: Tensor) -> Tensor:
        """In batches of rows, as logits are large."""
        gradient, total = values.new_empty(values.shape), 0.0
        batches = map(
            _row_batches, (gradient, self._unmasked(values), self._unmasked(self.reference))
        )
        for part, got, wanted in zip(*batches, strict=True):
            part.copy_(finite_part(got.softmax(-1) - wanted.softmax(-1)))
            total += float((part * finite_part(got - wanted)).sum(dtype=torch.float64))
        return gradient.div_(total).nan_to_num_(0.0, 0.0, 0.0)

    def relative(self, error: float) -> float:
        """The error as a fraction of the output's size, whatever the metric."""
        if self.metric == "l2":
            return error
        # Noise of size s in the logits gives a KL of about s*s/2. That noise is compared with
        # their standard deviation, since neither an offset nor a masked logit affects the KL.
        rows = next(iter(_row_batches(self.counted(self.reference))))
        rows = rows.where(
            rows > rows.amax(-1, keepdim=True) - thresholds.MASKED_LOGIT_DISTANCE, math.nan
        )
        deviation = float((rows - rows.nanmean(-1, keepdim=True)).square().nanmean().sqrt())
        size = float(rows.square().nanmean().sqrt())
        scale = max(deviation, min(size, thresholds.MIN_LOGIT_DEVIATION))
        return math.sqrt(2 * error) / (scale or 1.0)

    def fraction_left(self, after: float, before: float) -> float:
        """The fraction of the error that is left, on the scale of the shares: squared L2, or KL."""
        if math.isinf(before):
            return float(math.isinf(after))
        return (after / before) ** (2 if self.metric == "l2" else 1)


def _row_batches(values: Tensor) -> tuple[Tensor, ...]:
    """Its rows, in batches that are small enough to stay in the processor's cache."""
    width = values.shape[-1]
    return tuple(values.reshape(-1, width).split(max(1, _BATCH_VALUES // width)))


def _measured_output(
    name: str, reference: Mapping[str, Tensor], metric: str | None, padding: Padding | None
) -> MeasuredOutput:
    """The metric is KL for logits. If KL is asked for and no output has that name, all get it."""
    values = reference[name]
    wants_kl = is_logits(name) or (metric == "kl" and not any(map(is_logits, reference)))
    has_classes = values.dim() > 0 and values.shape[-1] > 1
    metric = "kl" if wants_kl and has_classes and metric != "l2" else "l2"
    return MeasuredOutput(name, metric, values, padding=padding and padding.of(name, values))


def _without_mask(target: MeasuredOutput, values: Tensor) -> MeasuredOutput:
    """A mask is left out only where that gives the larger error, so it can hide nothing."""
    if target.metric != "l2" or (masked := masked_elements(target.reference)) is None:
        return target
    return max(target, replace(target, masked=masked), key=lambda each: each.error(values))


def mismatches(got: Mapping[str, Any], reference: Mapping[str, Any]) -> list[NamedError]:
    """The fraction that differs of each array of integers, booleans or strings, unless 0."""
    found = []
    for name in {**got, **reference}:
        part = 1.0
        if name in got and name in reference and got[name].shape == reference[name].shape:
            part = float((got[name] != reference[name]).sum() / max(got[name].size, 1))
        if part:
            found.append(NamedError(name, MISMATCH, part))
    return found


def measure_outputs(
    got: Mapping[str, Tensor],
    reference: Mapping[str, Tensor],
    metric: str | None,
    padding: Padding | None = None,
) -> tuple[MeasuredOutput, list[NamedError], dict[str, int]]:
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
        name: _without_mask(_measured_output(name, reference, metric, padding), got[name])
        for name in got
        if name in reference
    }
    errors = {name: target.error(got[name]) for name, target in targets.items()}
    sizes = {name: targets[name].relative(errors[name]) for name in names}
    # An output of a few values may be far off by chance, so it is chosen only if none is larger.
    eligible = [
        n for n in names if got[n].numel() >= thresholds.FEW_VALUES or math.isinf(errors[n])
    ] or names
    name = next(filter(is_logits, names), eligible[0])
    worst = max(eligible, key=sizes.__getitem__)
    if metric == "kl" and targets[name].metric != "kl":
        raise InputError(f'`metric="kl"` needs logits of two classes or more, and {name} has one.')
    name = worst if sizes[worst] > thresholds.OTHER_OUTPUT_FACTOR * sizes[name] else name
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
