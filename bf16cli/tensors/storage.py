"""Bytes that can be read in any order by any thread."""

import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import IO, Any, BinaryIO, cast

import numpy as np

from bf16cli.errors import InputError
from bf16cli.formats.arrays import Array
from bf16cli.reporter import Reporter
from bf16cli.tensors.tensor import Reader

BLOCK = 1 << 20


class Blob(ABC):
    size: int
    is_forkable = False

    @abstractmethod
    def opened(self, offset: int = 0) -> AbstractContextManager[BinaryIO]:
        """The bytes as a file that is the caller's alone until the block ends."""

    def bytes_at(self, offset: int, count: int) -> bytes:
        with self.opened(offset) as file:
            return file.read(count)

    def reader(self, offset: int, dtype: np.dtype[Any]) -> Reader:
        """Reads the elements that begin at `offset`, in this machine's byte order."""

        def read(start: int, stop: int) -> Array:
            stored = np.empty(stop - start, dtype)
            with self.opened(offset + start * dtype.itemsize) as file:
                if cast(Any, file).readinto(stored.view(np.uint8)) != stored.nbytes:
                    raise InputError(f"{file.name} shrank while it was being read.")
            return stored if dtype.isnative else stored.astype(dtype.newbyteorder("="))

        return read


class Spool(Blob):
    """In memory while small, and then in a file without a name, which no crash leaves behind."""

    def __init__(self) -> None:
        import tempfile

        self.size = 0
        self._file = cast(BinaryIO, tempfile.SpooledTemporaryFile(BLOCK))  # noqa: SIM115
        self._lock = threading.RLock()
        weakref.finalize(self, self._file.close)

    @contextmanager
    def opened(self, offset: int = 0) -> Iterator[BinaryIO]:
        with self._lock:
            self._file.seek(offset)
            yield self._file

    def write_at(self, offset: int, data: bytes | Array) -> None:
        raw = data if isinstance(data, bytes) else data.tobytes()
        try:
            with self._lock:
                if offset > BLOCK:
                    # Asking for the descriptor moves the spool to disk, where a gap costs nothing.
                    self._file.fileno()
                self._file.seek(offset)
                self._file.write(raw)
                self.size = max(self.size, offset + len(raw))
        except OSError as error:
            import tempfile

            raise InputError(
                f"Cannot write a temporary file in {tempfile.gettempdir()}: {error.strerror}."
                " Set TMPDIR to a folder with more room."
            ) from None

    def append(self, data: bytes | Array) -> None:
        self.write_at(self.size, data)

    def append_stream(self, stream: IO[bytes], reporter: Reporter, task: str) -> int:
        """Copies a whole stream in, and returns the offset at which it begins."""
        with self._lock:
            offset = self.size
            while block := stream.read(BLOCK):
                self.append(block)
                reporter.progress(task, self.size - offset, None)
            return offset


def deferred(prepare: Callable[[], Reader]) -> Reader:
    """A reader whose costly preparation runs once, at the first read, in whichever thread."""
    lock, prepared = threading.Lock(), cache(prepare)

    def read(start: int, stop: int) -> Array:
        with lock:
            ready = prepared()
        return ready(start, stop)

    return read
