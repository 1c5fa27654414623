"""Tells by its content whether a file holds weights, and whether they are a copy of others."""

import re
import zipfile
from pathlib import Path

import numpy as np

from bf16cli.files.readers import READERS
from bf16cli.formats.elements import F32
from bf16cli.tensors.tensor import Source, Tensor

_HEAD_BYTES = 64
_LFS_POINTER = b"version https://git-lfs"
# HDF5 and pickles, which have no reader, and whatever has one.
_SIGNATURES = (rb"\x89HDF|\x80[\x04\x05]\x95", *filter(None, (r.signature for r in READERS)))
_ARRAYS_IN_A_ZIP = (".pkl", ".npy", ".safetensors", ".h5", ".bin", ".pt", ".pth")


def _head(path: Path) -> bytes:
    # Opening a pipe would block.
    if not path.is_file():
        return b""
    with open(path, "rb") as file:
        return file.read(_HEAD_BYTES)


def begins_as_weights(path: Path) -> bool:
    head = _head(path)
    if not head.startswith(b"PK\x03\x04"):
        return any(re.match(signature, head, re.DOTALL) for signature in _SIGNATURES)
    try:
        with zipfile.ZipFile(path) as archive:
            return any(name.endswith(_ARRAYS_IN_A_ZIP) for name in archive.namelist())
    except (zipfile.BadZipFile, ValueError, NotImplementedError):
        return True


def is_placeholder(path: Path) -> bool:
    """Whether it is empty, or stands for a file that Git LFS has not fetched."""
    head = _head(path)
    return not head or head.startswith(_LFS_POINTER)


def _is_same_but_for_a_cast(mine: Tensor, theirs: Tensor) -> bool:
    if mine.shape != theirs.shape or mine.element.is_opaque or theirs.element.is_opaque:
        return False
    share = least = 0.0
    if mine.element != theirs.element and mine.element.is_float and theirs.element.is_float:
        # One cast moves a value by at most half a ULP of the coarser type.
        formats = [tensor.narrow_format or F32 for tensor in (mine, theirs)]
        share = sum(fmt.epsilon for fmt in formats) / 2
        least = max(fmt.min_positive for fmt in formats)
    pairs = zip(mine.chunks(), theirs.chunks(), strict=True)
    return all(np.allclose(a, b, share, least, equal_nan=True) for a, b in pairs)


def is_copy(copy: Source, model: Source) -> bool:
    """Whether the model has all its weights. A tied one may be there under another name."""
    by_name = {tensor.name: [tensor] for tensor in model.tensors}
    return all(
        any(_is_same_but_for_a_cast(mine, t) for t in by_name.get(mine.name, model.tensors))
        for mine in copy.tensors
        # Older files also keep buffers of indexes, which are no weights.
        if mine.name in by_name or not mine.name.endswith(("position_ids", "token_type_ids"))
    )
