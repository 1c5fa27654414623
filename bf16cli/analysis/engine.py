"""Runs chunked work in parallel. The split is fixed, so the worker count never changes a number."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from bf16cli.analysis.pools import Item, Result, in_processes, in_threads
from bf16cli.files.tensor import Progress, Tensor, no_progress

# A chunk's temporaries stay in the L2 cache; smaller chunks lose their time to the interpreter.
CHUNK = 1 << 16
TASK = 64 * CHUNK
# Each worker holds its own temporaries, and more than this many mostly wait for memory.
_MAX_DEFAULT_WORKERS = 4

Span = tuple[int, int]


def spans(start: int, stop: int, size: int) -> list[Span]:
    return [(first, min(first + size, stop)) for first in range(start, stop, size)]


def _keep_freed_memory() -> None:
    """After one large free, glibc reuses the chunks' temporaries and no longer unmaps each."""
    np.empty(30 << 20, np.uint8)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


@dataclass(frozen=True)
class Workers:
    count: int | None = None
    progress: Progress = no_progress
    forks: bool = False

    def reading(self, tensors: Iterable[Tensor]) -> "Workers":
        """For work that only reads these tensors and returns plain data, which processes can do."""
        inputs = list(tensors)
        is_large = sum(tensor.count for tensor in inputs) > TASK
        can_fork = sys.platform == "linux" and all(tensor.is_forkable for tensor in inputs)
        return replace(self, forks=is_large and can_fork)

    def map(
        self, label: str, work: Callable[[Item], Result], items: Sequence[Item]
    ) -> Iterator[Result]:
        """The results in the order of the items, with few of them waiting at a time."""
        count = min(len(items), self.count or min(_cores(), _MAX_DEFAULT_WORKERS))
        _keep_freed_memory()

        def quietly(item: Item) -> Result:
            with np.errstate(all="ignore"):
                return work(item)

        pool = in_processes if self.forks else in_threads
        results = pool(quietly, items, count) if count > 1 else map(quietly, items)
        for done, result in enumerate(results, 1):
            self.progress(label, done, len(items))
            yield result
