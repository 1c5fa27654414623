"""A file on disk, which must stay the same file for as long as it is read."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from bf16cli.errors import InputError
from bf16cli.tensors.storage import Blob


def _identity(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


class DiskFile(Blob):
    """Opened for each read, so that hundreds of shards hold no descriptors."""

    is_forkable = True

    def __init__(self, path: Path) -> None:
        status = path.stat()
        self.path, self.size, self._identity = path, status.st_size, _identity(status)

    @contextmanager
    def opened(self, offset: int = 0) -> Iterator[BinaryIO]:
        with open(self.path, "rb", buffering=0) as file:
            file.seek(offset)
            yield file
            self._confirm(os.fstat(file.fileno()))

    def confirm_unchanged(self) -> None:
        self._confirm(self.path.stat())

    def _confirm(self, status: os.stat_result) -> None:
        if _identity(status) != self._identity:
            raise InputError(
                f"{self.path} changed while it was being read. Wait until its writer is done."
            )
