"""NumPy's .npy. The header is read here, because np.load rejects some that np.save writes."""

import ast
import math
import re
from collections.abc import Callable
from dataclasses import replace
from typing import IO, TYPE_CHECKING, Any, BinaryIO, Literal

import numpy as np

from bf16cli.errors import InputError
from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.files.request import ReadRequest, is_shape
from bf16cli.formats.encoding import from_bits, word_type
from bf16cli.tensors.storage import Blob
from bf16cli.tensors.tensor import ELEMENTS, Element, Reader, Source, Tensor, opaque
from bf16cli.tensors.views import transposed
from bf16cli.text import quoted, shape_text

if TYPE_CHECKING:
    from bf16cli.files.outputs import Output

_MAGIC = b"\x93NUMPY"
MAX_HEADER = 1 << 16

_FLOATS = {"f1": "e5m2", "f2": "f16", "f4": "f32", "f8": "f64", "V2": "bf16"}
_NOTES = {
    "V2": "its elements are 2 untyped bytes, which is how NumPy saves bf16. Read as bf16.",
    "f1": "its elements are 1-byte floats, which is how NumPy saves e5m2. Read as e5m2.",
}
_NOT_NUMBERS = {
    "O": "pickled Python objects, which are never loaded. Save a numeric array",
    "c": "complex numbers. Save the real and the imaginary part apart",
    "U": "strings. Save numbers",
    "S": "strings. Save numbers",
}

ByteOrder = Literal["<", ">"]


@fast_dataclass
class Header:
    length: int
    code: str
    byte_order: ByteOrder
    shape: tuple[int, ...]
    is_fortran: bool


def read_header(file: IO[bytes], place: str) -> Header:
    lead = file.read(8)
    if not lead.startswith(_MAGIC):
        raise InputError(f"{place} is not a .npy array.")
    # Version 1 gives the size of its header in two bytes, and later ones in four.
    size_bytes = 2 if lead[6:7] == b"\x01" else 4
    size = int.from_bytes(file.read(size_bytes), "little")
    if size > MAX_HEADER:
        raise InputError(f"{place} claims a header of {size:,} bytes; the limit is {MAX_HEADER:,}.")
    text = file.read(size)
    if not text or len(text) < size:
        raise InputError(f"{place} is truncated: it ends inside its header. Save or copy it again.")
    try:
        fields = ast.literal_eval(text.decode("latin-1"))
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        fields = None
    match fields:
        case {"descr": list()}:
            raise InputError(f"{place} holds records with fields. Save one field as an array.")
        case {"descr": str(descr), "fortran_order": bool(is_fortran), "shape": tuple(shape)}:
            if is_shape(shape):
                byte_order: ByteOrder = ">" if descr.startswith(">") else "<"
                length = len(lead) + size_bytes + size
                return Header(length, descr.lstrip("<>|="), byte_order, shape, is_fortran)
    raise InputError(f"{place} has a damaged .npy header. Save or copy it again.")


def _element(code: str, label: str) -> Element:
    if code in _FLOATS:
        return ELEMENTS[_FLOATS[code]]
    if re.fullmatch(r"[iu][1248]|b1", code):
        return ELEMENTS[np.dtype(code).name]
    if code in ("V1", "V4"):
        return opaque("untyped", int(code[1]))
    problem = _NOT_NUMBERS.get(code[:1], f"elements of type {quoted(code)}. Save f32 or f64")
    raise InputError(f"{label} holds {problem}.")


def as_tensor(
    header: Header,
    size: int,
    name: str,
    label: str,
    request: ReadRequest,
    reader: Callable[[np.dtype[Any]], Reader],
    is_forkable: bool = False,
) -> Tensor:
    """Checks the header against the `size` in bytes of header and data together."""
    element = _element(header.code, label)
    needed, present = math.prod(header.shape) * element.storage.itemsize, size - header.length
    if present < needed:
        raise InputError(
            f"{label} is truncated: shape {shape_text(header.shape)} needs {needed:,} bytes"
            f" of data, but there are {present:,}. Save or copy it again."
        )
    if present > needed:
        raise InputError(
            f"{label} has {present - needed:,} bytes of trailing data after its array, perhaps"
            " from a second np.save. Save one array to a file, or use np.savez."
        )
    if header.code in _NOTES and not request.bits_of:
        request.note(_NOTES[header.code])
    read = reader(element.storage.newbyteorder(header.byte_order))
    stored = Tensor(name, label, header.shape, element, read, lacks_bf16=True)
    if not header.is_fortran:
        return replace(stored, is_forkable=is_forkable)
    return transposed(replace(stored, shape=header.shape[::-1]), range(len(header.shape))[::-1])


def read(blob: Blob, request: ReadRequest) -> Source:
    with blob.opened() as file:
        header = read_header(file, request.place)

    def reader(dtype: np.dtype[Any]) -> Reader:
        return blob.reader(header.length, dtype)

    name, label = request.place, request.path
    return Source([as_tensor(header, blob.size, name, label, request, reader, blob.is_forkable)])


def write(file: BinaryIO, source: Source, output: "Output") -> None:
    dtype = word_type(output.fmt) if output.as_bits else np.dtype("<f4")
    header = {"descr": dtype.str, "fortran_order": False, "shape": source.tensors[0].shape}
    np.lib.format.write_array_header_1_0(file, header)
    for words in output.words(source):
        chunk = words if output.as_bits else from_bits(words, output.fmt)
        file.write(chunk.astype(dtype, copy=False).tobytes())
