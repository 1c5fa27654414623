"""Runs chunked work in parallel. The split is fixed, so the worker count never changes a number."""

import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import field, replace
from functools import reduce
from itertools import groupby
from typing import TypeVar

import numpy as np

from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.reporter import Item, Reporter, Result
from bf16cli.stats.mergeable import Stats
from bf16cli.tensors.tensor import CHUNK, Span, Tensor, spans

TASK = 32 * CHUNK
# Each worker holds its own temporaries, and more than this many mostly wait for memory.
_MAX_DEFAULT_WORKERS = 4


Merged = TypeVar("Merged", bound=Stats)


def tasks_of(count: int, size: int = 1) -> list[Span]:
    """Cuts `count` items of `size` elements into equal tasks, as many as workers share evenly."""
    tasks = math.ceil(count * size / TASK)
    tasks += -tasks % _MAX_DEFAULT_WORKERS if tasks > 1 else 0
    in_a_chunk = max(1, CHUNK // size)
    return spans(0, count, in_a_chunk * max(1, math.ceil(count / in_a_chunk / max(1, tasks))))


def _keep_freed_memory() -> None:
    """After one large free, glibc reuses the chunks' temporaries and no longer unmaps each."""
    np.empty(30 << 20, np.uint8)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


@fast_dataclass
class Workers:
    count: int | None = None
    reporter: Reporter = field(default_factory=Reporter)
    forks: bool = False

    def gather(self, label: str, work: Callable[[Item], Merged], items: Sequence[Item]) -> Merged:
        return reduce(Stats.merge, self.map(label, work, items))

    def by_tensor(
        self, label: str, work: Callable[[int, Span], Result], cuts: Mapping[int, Sequence[Span]]
    ) -> Iterator[tuple[int, Iterator[Result]]]:
        """Works on the spans of several tensors at once, and groups the results by tensor.

        `cuts` gives the spans of each tensor, by its number.
        """
        tasks = [(number, span) for number, parts in cuts.items() for span in parts]
        parts = self.map(label, lambda task: (task[0], work(*task)), tasks)
        for number, group in groupby(parts, key=lambda part: part[0]):
            yield number, (part for _, part in group)

    def reading(self, tensors: Iterable[Tensor]) -> "Workers":
        """Workers for work that only reads these tensors and returns plain data, so may fork."""
        inputs = list(tensors)
        is_large = sum(tensor.count for tensor in inputs) > TASK
        can_fork = all(tensor.is_forkable for tensor in inputs)
        return replace(self, forks=is_large and can_fork)

    def beside_blas(self) -> "Workers":
        """Workers for work that is mostly BLAS, which takes every core unless told not to."""
        limit = os.environ.get("OPENBLAS_NUM_THREADS") or os.environ.get("OMP_NUM_THREADS")
        return self if self.count or limit == "1" else replace(self, count=1)

    def map(
        self, label: str, work: Callable[[Item], Result], items: Sequence[Item]
    ) -> Iterator[Result]:
        """The results in the order of the items, with few of them waiting at a time."""
        count = min(len(items), self.count or min(_cores(), _MAX_DEFAULT_WORKERS))
        _keep_freed_memory()

        def quietly(item: Item) -> Result:
            with np.errstate(all="ignore"):
                return work(item)

        results = (
            self.reporter.in_parallel(quietly, items, count, self.forks)
            if count > 1
            else map(quietly, items)
        )
        for done, result in enumerate(results, 1):
            self.reporter.progress(label, done, len(items))
            yield result
