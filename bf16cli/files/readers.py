"""The table of readers, and how a file is matched to one."""

import re
from importlib import import_module
from typing import NamedTuple

from bf16cli.errors import InputError
from bf16cli.files.disk import DiskFile
from bf16cli.files.request import ReadRequest
from bf16cli.tensors.storage import Blob
from bf16cli.tensors.tensor import Source
from bf16cli.text import typed

_HEAD_BYTES = 4096


class FileReader(NamedTuple):
    # A module of this package with `read(blob, request) -> Source`, imported when a file needs it.
    module: str
    # A regular expression for the first bytes of the file.
    signature: bytes | None = None
    # For a format without a signature: the ending of a file on disk.
    suffix: str | None = None


READERS = (
    FileReader("npy", rb"\x93NUMPY"),
    # The header's length, then its JSON. No encoding of text has four zero bytes in a row.
    FileReader("safetensors", rb'.{4}\x00{4}\s*\{["} \n]'),
    # Any zip archive. It passes those of torch.save to the PyTorch reader.
    FileReader("npz", rb"PK\x03\x04|PK\x05\x06"),
    # The pickled magic number of torch.save before PyTorch 1.6.
    FileReader("pytorch", rb".{0,20}\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"),
    FileReader("gguf", rb"GGUF"),
    FileReader("onnx", suffix=".onnx"),
)

_FOREIGN_SIGNATURES = {
    b"version https://git-lfs": "a Git LFS pointer, not the data itself. Run: git lfs pull",
    b"\x1f\x8b\x08": "compressed with gzip. Unpack it first, or use: <(gunzip -c FILE)",
    b"\x89HDF": "an HDF5 file, which bf16 cannot read. Save the array as .npy",
    b"PAR1": "a Parquet file, which bf16 cannot read. Save the column as .npy or CSV",
    b"ARROW1": "an Arrow file, which bf16 cannot read. Save the column as .npy or CSV",
    b"MATLAB 5.0": "a MATLAB file, which bf16 cannot read. Save the array as CSV",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it first, or use: <(zstdcat FILE)",
    b"\xfd7zXZ\x00": "compressed with xz. Unpack it first, or use: <(xzcat FILE)",
    **dict.fromkeys(
        (b"\x80\x04\x95", b"\x80\x05\x95"),
        "a pickle, and loading it could run code. Save its tensors as safetensors or .npz",
    ),
    b"\x89PNG": "a picture, which bf16 cannot read. Save its pixels as .npy",
}
# These have no signature, and their headers would pass for values in a raw dump.
_FOREIGN_SUFFIXES = {
    ".pb": "a protobuf",
    ".tflite": "a LiteRT model",
    ".msgpack": "a Flax checkpoint",
    ".ckpt": "a checkpoint that torch.save did not write",
    ".pkl": "a pickle",
    ".pickle": "a pickle",
}


def _reader_for(head: bytes, blob: Blob, request: ReadRequest) -> str | None:
    """The module that reads the file, if the table has one. Its content counts before its name."""
    for reader in READERS:
        if reader.signature and re.match(reader.signature, head, re.DOTALL):
            return reader.module
    for signature, kind in _FOREIGN_SIGNATURES.items():
        if head.startswith(signature):
            raise InputError(f"{request.place} is {kind}")
    for reader in READERS:
        if isinstance(blob, DiskFile) and reader.suffix == blob.path.suffix.lower():
            return reader.module
    if kind_by_name := _FOREIGN_SUFFIXES.get(request.suffix):
        raise InputError(
            f"{request.place} is {kind_by_name}, which bf16 cannot read."
            " Save its tensors as safetensors or .npz."
        )
    return None


def _fallback_for(head: bytes, request: ReadRequest) -> str:
    """What no entry of the table claims is text, damaged, or a raw dump."""
    from bf16cli.files.text.detection import is_text

    if is_text(head, request):
        return "text.reader"
    if request.suffix == ".safetensors":
        return "safetensors"  # It tells what is wrong with the header.
    if request.suffix in (".npy", ".npz", ".pt", ".pth") and not request.bits_of:
        raise InputError(
            f"{request.place} is truncated or damaged: it does not begin as a {request.suffix} file"
            f" does. If it is a raw dump, name its type: {typed(request.path + '@bf16')}"
        )
    return "raw"


def read(blob: Blob, request: ReadRequest, fallback: str | None = None) -> Source:
    """`fallback` is the module for a file that no entry of the table claims."""
    head = blob.bytes_at(0, _HEAD_BYTES)
    if not head:
        raise InputError(f"{request.place} is empty.")
    module = _reader_for(head, blob, request) or fallback or _fallback_for(head, request)
    source: Source = import_module(f"bf16cli.files.{module}").read(blob, request)
    return source
