"""A loss that is reduced to one number."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from bf16cli.analysis.jobs.elementwise import ElementwiseJob
from bf16cli.analysis.jobs.job import Batch, Job, Recipe, Stream
from bf16cli.formats.arrays import Array, round_array
from bf16cli.formats.elements import Format
from bf16cli.ops.accumulators import LOOP_LIMIT, NarrowRunningSum
from bf16cli.tensors.tensor import Span, Tensor

_STREAM = 1 << 21


def reduced_value(total: float, count: int, reduction: str, recipe: Recipe) -> Array:
    """The mean divides by the count, not by the sum of the weights, and is rounded once."""
    value = np.array([total / count if reduction == "mean" else total])
    policy = recipe.policy
    return round_array(value, policy.fmt, policy.rounding, 0, _STREAM) if recipe.stored else value


@dataclass(frozen=True)
class ReducedLossJob(Job):
    fmt: Format
    tensors: Mapping[str, Tensor]
    shape: tuple[int, ...]
    has_shape: bool
    result_shape: tuple[int, ...]
    losses: ElementwiseJob
    reduction: str

    @classmethod
    def of(cls, job: ElementwiseJob, reduction: str) -> "ReducedLossJob":
        return cls(job.fmt, job.tensors, job.shape, job.has_shape, (), job, reduction)

    def tasks(self) -> list[Span]:
        return [(0, 1)]

    def stream(self, recipes: Sequence[Recipe]) -> Stream:
        losses, count = self.losses.stream(recipes), math.prod(self.shape)

        def batches(span: Span) -> Iterator[Batch]:
            totals = [0.0] * len(recipes)
            narrow = {
                n: NarrowRunningSum(
                    r.accumulator, r.policy.rounding, _STREAM + 1, count > LOOP_LIMIT
                )
                for n, r in enumerate(recipes)
                if r.accumulator
            }
            for batch in losses((0, count)):
                for n, values in enumerate(batch.outputs):
                    if n in narrow:
                        totals[n] = float(narrow[n].add(values[None], batch.start)[0, -1])
                    else:
                        totals[n] += float(values.sum(dtype=np.float64))
            outputs = [
                reduced_value(total, count, self.reduction, recipe)
                for total, recipe in zip(totals, recipes, strict=True)
            ]
            yield Batch(0, span, {}, {}, outputs)

        return batches
