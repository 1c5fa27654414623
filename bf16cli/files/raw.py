"""Raw dumps: bit patterns without a header."""

from dataclasses import replace
from typing import TYPE_CHECKING, BinaryIO

from bf16cli.errors import InputError
from bf16cli.files.request import ReadRequest
from bf16cli.tensors.storage import Blob
from bf16cli.tensors.tensor import Source, Tensor
from bf16cli.text import typed

if TYPE_CHECKING:
    from bf16cli.files.outputs import Output


def read(blob: Blob, request: ReadRequest) -> Source:
    element = request.bits_of
    if element is None:
        raise InputError(
            f"{request.place} holds raw bytes, which do not tell their type. Name it:"
            f" {typed(request.path + '@bf16')}, or @f32, @f16, or @bf16be for big-endian."
        )
    size = element.storage.itemsize
    if blob.size % size:
        raise InputError(
            f"{request.place} has {blob.size:,} bytes, not a multiple of {size}, the size of"
            f" {element.name}. It is truncated, or of another type."
        )
    stored = blob.reader(0, element.storage.newbyteorder(">" if request.big_endian else "<"))
    shape = (blob.size // size,)
    tensor = Tensor(request.place, request.path, shape, element, stored, has_shape=False)
    return Source([replace(tensor, is_forkable=blob.is_forkable)])


def write(file: BinaryIO, source: Source, output: "Output") -> None:
    for words in output.words(source):
        file.write((words.byteswap() if output.big_endian else words).tobytes())
