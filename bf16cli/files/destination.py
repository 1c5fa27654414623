"""A file that is written whole or not at all."""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from bf16cli.errors import InputError


def check_destination(path: Path, force: bool, inputs: Iterable[Path]) -> None:
    """Refuses, before any work is done, a path that must not or cannot be written."""
    if not path.exists():
        if not path.parent.is_dir():
            raise InputError(f"Cannot write {path}: there is no folder {path.parent}.")
        return
    if any(source.exists() and path.samefile(source) for source in inputs):
        raise InputError(f"{path} is also an input, and is never overwritten. Choose another name.")
    if not path.is_file():
        raise InputError(f"Cannot write {path}: it is a folder or a device. Use - for stdout.")
    if not force:
        raise InputError(f"{path} exists. Add --force to replace it.")


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A temporary file beside `path`, which takes its name only once it is complete."""
    temporary = path.with_name(f".bf16-{os.urandom(6).hex()}.tmp")
    try:
        with open(temporary, "xb") as file:
            if path.exists():
                shutil.copymode(path, temporary)
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. It is left as it was.") from None
    finally:
        temporary.unlink(missing_ok=True)
