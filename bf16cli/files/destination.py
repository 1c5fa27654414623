"""A file that is written whole or not at all."""

import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from bf16cli.errors import InputError
from bf16cli.fast_dataclass import fast_dataclass


@fast_dataclass
class Destination:
    path: Path
    may_replace: bool

    def _exists(self) -> InputError:
        return InputError(f"{self.path} exists. Add `force=True` to replace it.")

    def check(self, inputs: Iterable[Path]) -> None:
        """Refuses, before any work is done, a path that must not or cannot be written."""
        path = self.path
        if not path.parent.is_dir():
            raise InputError(f"Cannot write {path}: there is no folder {path.parent}.")
        if path.exists() and any(other.exists() and path.samefile(other) for other in inputs):
            raise InputError(
                f"{path} is also an input, and is never overwritten. Choose another name."
            )
        if path.exists() and not path.is_file():
            raise InputError(f"Cannot write {path}: it is a folder or a device. Use - for stdout.")
        if os.path.lexists(path) and not self.may_replace:
            raise self._exists()

    def _publish(self, temporary: Path) -> None:
        if not self.may_replace:
            # Unlike a rename, a link fails if a file has taken the name in the meantime.
            with suppress(OSError):
                return os.link(temporary, self.path)
            if os.path.lexists(self.path):
                raise self._exists()
        temporary.replace(self.path)

    @contextmanager
    def staged(self) -> Iterator[Path]:
        """A temporary name beside the path, whose file takes the path once the block has ended."""
        temporary = self.path.with_name(f".bf16-{os.urandom(6).hex()}.tmp")
        try:
            yield temporary
            self._publish(temporary)
        except OSError as error:
            raise InputError(
                f"Cannot write {self.path}: {error.strerror}. It is left as it was."
            ) from None
        finally:
            temporary.unlink(missing_ok=True)

    @contextmanager
    def filling(self, temporary: Path) -> Iterator[BinaryIO]:
        with open(temporary, "xb") as file:
            if self.path.exists():
                temporary.chmod(stat.S_IMODE(self.path.stat().st_mode))
            yield file
            file.flush()
            os.fsync(file.fileno())

    @contextmanager
    def writing(self) -> Iterator[BinaryIO]:
        """A temporary file, which takes the path's name only once it is complete."""
        with self.staged() as temporary, self.filling(temporary) as file:
            yield file
