"""Work in forked processes, which only the owner of a process may start."""

import os
import pickle
import signal
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import BinaryIO, NoReturn

from bf16cli.reporter import Item, Result

# Room for a result or two, so that a worker seldom waits for its turn to be read.
_PIPE_BYTES = 1 << 20


def _serve(work: Callable[[Item], Result], items: Sequence[Item], pipe: BinaryIO) -> NoReturn:
    try:
        for item in items:
            try:
                pickle.dump((work(item), None), pipe, pickle.HIGHEST_PROTOCOL)
            except Exception as error:
                pickle.dump((None, error), pipe)
            pipe.flush()
    finally:
        # The parent's clean-up and buffered output are not this process's to run.
        os._exit(0)


def in_processes(
    work: Callable[[Item], Result], items: Sequence[Item], count: int
) -> Iterator[Result]:
    """Forked workers share no GIL, which threads hand over at each of a chunk's short array steps.

    Unlike those of multiprocessing, they take closures, and they die when their reader does.
    """
    import fcntl

    workers: dict[int, BinaryIO] = {}
    try:
        for turn in range(count):
            reading, writing = os.pipe()
            with suppress(OSError):
                fcntl.fcntl(writing, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
            # The only other thread draws the progress bar, whose locks a worker never takes.
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                child = os.fork()
            if not child:
                for descriptor in (reading, *(pipe.fileno() for pipe in workers.values())):
                    os.close(descriptor)
                _serve(work, items[turn::count], os.fdopen(writing, "wb"))
            os.close(writing)
            workers[child] = os.fdopen(reading, "rb")
        pipes = list(workers.values())
        for number in range(len(items)):
            result, error = pickle.load(pipes[number % count])
            if error:
                raise error
            yield result
    except EOFError:
        raise OSError("a worker process was killed") from None
    finally:
        for child, pipe in workers.items():
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
            pipe.close()
