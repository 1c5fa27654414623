"""Files on disk, which must stay unchanged for as long as they are read."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from bf16cli.errors import InputError
from bf16cli.tensors.storage import Blob
from bf16cli.text import quoted


def path_beside(index: Path, name: str, kind: str) -> Path:
    """The path of a file that the index names. It must lie in the index's folder."""
    path = index.parent / name
    # A model hub's cache links every file of a folder, the index too, into one store of blobs.
    homes = [index.parent.resolve(), index.resolve().parent]
    is_plain = (
        name.isprintable() and not os.path.isabs(name) and ".." not in re.split(r"[/\\]", name)
    )
    if not is_plain or not any(map(Path(os.path.realpath(path)).is_relative_to, homes)):
        raise InputError(f"{index} names the {kind} {quoted(name)}, which is outside its folder.")
    if not path.is_file():
        raise InputError(f"The {kind} {path} is missing, though {index.name} lists it.")
    return path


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
