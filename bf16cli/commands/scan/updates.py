"""How much of a tensor of steps arrives in weights that are kept in a format."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from bf16cli.commands.scan.cast import Cast
from bf16cli.errors import InputError
from bf16cli.fast_dataclass import fast_dataclass, mutable_dataclass
from bf16cli.formats.arrays import Array
from bf16cli.stats.mergeable import Stats, merged_by
from bf16cli.stats.sums import how_many, norm
from bf16cli.tensors.pairing import describe, fits
from bf16cli.tensors.tensor import ELEMENTS, Source, Span, Tensor, only_tensor, spans
from bf16cli.text import listed


@mutable_dataclass
class UpdateStats(Stats):
    # The steps that are not zero, and those of them that change nothing.
    steps: int = 0
    stuck: int = 0
    # L2 norms: of the weights' change less the steps, and of the steps.
    error: float = merged_by(math.hypot, 0.0)
    signal: float = merged_by(math.hypot, 0.0)


def paired_steps(weights: Sequence[Tensor], steps: Source) -> list[Tensor | None]:
    """The steps of each weight. A checkpoint of steps may leave weights out, as an adapter does."""
    if len(weights) == len(steps.tensors) == 1:
        found: list[Tensor | None] = [only_tensor(steps)]
    elif not steps.is_checkpoint:
        raise InputError(
            f"`update` is one tensor, but the input has {len(weights):,}. Name one of those, or"
            " give a checkpoint with each step under its weight's name."
        )
    else:
        by_name = {step.name: step for step in steps.tensors if not step.element.is_integer}
        names = {weight.name for weight in weights}
        if unknown := [name for name in by_name if name not in names and len(weights) > 1]:
            raise InputError(
                f"`update` holds {listed(unknown, 2)}, which the input lacks. Give each step under"
                " its weight's name; a LoRA's step is the product of B and A, times its scaling."
            )
        found = [by_name.get(weight.name) for weight in weights]
    if not any(found):
        raise InputError("`update` holds no step under the name of any weight of the input.")
    for weight, step in zip(weights, found, strict=True):
        if step and not fits(only_tensor(Source([step])), weight.shape, weight.has_shape):
            raise InputError(f"Shapes do not match: {describe(weight)}, but {describe(step)}.")
    return found


@fast_dataclass
class Update:
    """The weights are cast, the steps are added exactly, and the sums are cast again."""

    before: Tensor
    steps: Tensor
    after: Tensor

    @classmethod
    def of(cls, weights: Tensor, steps: Tensor, cast: Cast) -> "Update":
        before = cast.result(weights)

        def read(start: int, stop: int) -> Array:
            added = steps.values(start, stop)
            if not np.isfinite(added).all():
                raise InputError(f"{steps.label} holds NaN or inf, which is no step.")
            sums: Array = np.add(before.values(start, stop), added, dtype=np.float64)
            return sums

        is_forkable = before.is_forkable and steps.is_forkable
        sums = replace(before, element=ELEMENTS["f64"], read=read, is_forkable=is_forkable)
        return cls(before, steps, replace(cast, seed_offset=1).result(sums))

    def stats(self, span: Span) -> UpdateStats:
        total = UpdateStats()
        for part in spans(*span):
            before, after, steps = (t.values(*part) for t in (self.before, self.after, self.steps))
            # A weight that is already NaN or inf takes no step.
            is_finite = np.isfinite(before)
            missed = np.where(is_finite, after.astype(np.float64) - before - steps, 0)
            error = norm(missed)
            is_step = (steps != 0) & is_finite
            found = UpdateStats(
                steps=how_many(is_step),
                stuck=how_many((after == before) & is_step),
                error=math.inf if math.isnan(error) else error,
                signal=norm(steps * is_finite),
            )
            total.merge(found)
        return total
