"""Runs chunked work on threads. The split is fixed, so the thread count never changes a number."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from bf16cli.files.tensor import Progress, no_progress

# A chunk's temporaries stay in the L2 cache; smaller chunks lose their time to the GIL.
CHUNK = 1 << 16
CHUNKS_PER_TASK = 32
# More threads than this only queue for the GIL, and each holds its own temporaries.
_MAX_DEFAULT_THREADS = 4

Span = tuple[int, int]
Item = TypeVar("Item")
Result = TypeVar("Result")


def spans(start: int, stop: int, size: int) -> list[Span]:
    return [(first, min(first + size, stop)) for first in range(start, stop, size)]


def _keep_freed_memory() -> None:
    """After one large free, glibc reuses the chunks' temporaries and no longer unmaps each."""
    np.empty(30 << 20, np.uint8)


@dataclass(frozen=True)
class Workers:
    threads: int | None = None
    progress: Progress = no_progress

    def map(
        self, label: str, work: Callable[[Item], Result], items: Iterable[Item]
    ) -> Iterator[Result]:
        """The results in the order of the items, with few of them waiting at a time."""
        tasks = list(items)
        threads = min(len(tasks), self.threads or min(os.cpu_count() or 1, _MAX_DEFAULT_THREADS))
        _keep_freed_memory()

        def quietly(item: Item) -> Result:
            with np.errstate(all="ignore"):
                return work(item)

        results = _threaded(quietly, tasks, threads) if threads > 1 else map(quietly, tasks)
        for done, result in enumerate(results, 1):
            self.progress(label, done, len(tasks))
            yield result


def _threaded(work: Callable[[Item], Result], items: list[Item], threads: int) -> Iterator[Result]:
    from concurrent.futures import Future, ThreadPoolExecutor

    pool = ThreadPoolExecutor(threads)
    waiting: deque[Future[Result]] = deque()
    try:
        for item in items:
            waiting.append(pool.submit(work, item))
            if len(waiting) > 2 * threads:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
