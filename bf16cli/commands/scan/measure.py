"""Passes over the tensors in parallel tasks, and merges each tensor's statistics."""

from collections.abc import Iterator, Mapping
from functools import reduce

import numpy as np

from bf16cli.commands.scan.block_cast_stats import BlockCastStats, block_cast_stats
from bf16cli.commands.scan.cast import Cast
from bf16cli.commands.scan.cast_stats import CastStats, cast_stats
from bf16cli.commands.scan.updates import Update, UpdateStats, paired_steps
from bf16cli.stats.workers import TASK, Workers
from bf16cli.tensors.tensor import Source, Span, Tensor, spans

# The tensors to scan, each with its cast. The key is the tensor's number among all tensors.
Casts = Mapping[int, tuple[Tensor, Cast]]


def measure_casts(
    casts: Casts, step: float | None, workers: Workers
) -> Iterator[tuple[int, CastStats]]:
    """For a format without scales. `step` is the size of an update, if one is asked about."""

    def work(number: int, span: Span) -> CastStats:
        tensor, cast = casts[number]
        return cast_stats(tensor, span, cast, step)

    tasks = {n: spans(0, tensor.count, TASK) or [(0, 0)] for n, (tensor, _) in casts.items()}
    for number, parts in workers.by_tensor("scanning", work, tasks):
        yield number, reduce(CastStats.merge, parts)


def measure_scaled_casts(
    casts: Casts, step: float | None, workers: Workers
) -> Iterator[tuple[int, CastStats]]:
    """Where a scale covers more than one piece of a tensor, a first pass finds the maxima."""
    scalings = {n: scaling for n, (t, cast) in casts.items() if (scaling := cast.scaling(t))}
    tasks = {n: scaling.surveyed.spans(TASK) for n, scaling in scalings.items()}
    found = workers.by_tensor("finding maxima", lambda n, span: scalings[n].survey(span), tasks)
    maxima = {n: scalings[n].gathered(parts) for n, parts in found}

    def work(number: int, span: Span) -> BlockCastStats:
        return block_cast_stats(scalings[number], span, maxima.get(number, np.empty(0)), step)

    tasks = {n: scaling.tiling.spans(TASK) or [(0, 0)] for n, scaling in scalings.items()}
    for number, parts in workers.by_tensor("scanning", work, tasks):
        yield number, reduce(BlockCastStats.merge, parts).completed(scalings[number])


def measure_updates(casts: Casts, steps: Source, workers: Workers) -> dict[int, UpdateStats]:
    """Only the tensors that have steps get an entry."""
    paired = paired_steps([tensor for tensor, _ in casts.values()], steps)
    updates = {
        number: Update.of(tensor, step, cast)
        for (number, (tensor, cast)), step in zip(casts.items(), paired, strict=True)
        if step
    }
    workers = workers.reading(update.after for update in updates.values())
    tasks = {n: spans(0, update.steps.count, TASK) for n, update in updates.items()}
    found = workers.by_tensor("updating", lambda n, span: updates[n].stats(span), tasks)
    return {number: reduce(UpdateStats.merge, parts) for number, parts in found}
