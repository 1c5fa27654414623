"""What a call may ask of the program that makes it."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


class Reporter:
    """A caller whose process is left alone: nothing is printed, and work runs in threads."""

    def __init__(self) -> None:
        self.notes: list[str] = []

    def note(self, message: str) -> None:
        """Tells the user something about how an input was read."""
        if message not in self.notes:
            self.notes.append(message)

    def progress(self, task: str, done: int, total: int | None) -> None:
        """Tells how much of a task is done, and of how much if that is known."""

    def in_parallel(
        self, work: Callable[[Item], Result], items: Sequence[Item], count: int, may_fork: bool
    ) -> Iterator[Result]:
        """The results of `count` workers in the order of the items, few waiting at a time."""
        from concurrent.futures import Future, ThreadPoolExecutor

        pool = ThreadPoolExecutor(count)
        waiting: deque[Future[Result]] = deque()
        try:
            for item in items:
                waiting.append(pool.submit(work, item))
                if len(waiting) > 2 * count:
                    yield waiting.popleft().result()
            while waiting:
                yield waiting.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)
