"""The safetensors format: an 8-byte length, a JSON header, then the tensors' bytes."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, BinaryIO

from bf16cli.errors import InputError
from bf16cli.files.request import ReadRequest, is_shape, is_size
from bf16cli.formats.elements import F32, Format
from bf16cli.reporter import Reporter
from bf16cli.tensors.packing import packed_size, unpacking
from bf16cli.tensors.storage import Blob
from bf16cli.tensors.tensor import (
    ELEMENTS,
    MAX_TENSORS,
    Source,
    Tensor,
    computed_from,
    element_of,
    opaque,
    unreadable,
)
from bf16cli.text import quoted, shape_text

if TYPE_CHECKING:
    from bf16cli.files.outputs import Output

# About 150 bytes describe a tensor, so this leaves room for MAX_TENSORS.
MAX_HEADER = 32 << 20
_METADATA = "__metadata__"

_ELEMENTS = {
    **{name.upper(): ELEMENTS[name] for name in ("bf16", "f16", "f32", "f64", "bool")},
    **{
        f"F8_{name.upper()}": ELEMENTS[name]
        for name in ("e4m3", "e5m2", "e4m3fnuz", "e5m2fnuz", "e8m0")
    },
    **{f"I{bits}": ELEMENTS[f"int{bits}"] for bits in (8, 16, 32, 64)},
    **{f"U{bits}": ELEMENTS[f"uint{bits}"] for bits in (8, 16, 32, 64)},
    "C64": opaque("C64", 8),
}
_CODES = {element: code for code, element in _ELEMENTS.items()}
# Packed, with a shape that counts elements. These are read but not written.
_ELEMENTS["F4"] = ELEMENTS["e2m1"]


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entries = dict(pairs)
    if len(entries) < len(pairs):
        raise ValueError("a name occurs twice")
    return entries


def _read_header(blob: Blob, place: str) -> tuple[dict[str, Any], int]:
    size = int.from_bytes(blob.bytes_at(0, 8), "little")
    if size > blob.size - 8:
        raise InputError(
            f"{place} is truncated or is not safetensors: it claims a header of {size:,} bytes"
            f" but has {blob.size:,} in all."
        )
    if size > MAX_HEADER:
        raise InputError(f"{place} has a header of {size:,} bytes; the limit is {MAX_HEADER:,}.")
    try:
        header = json.loads(blob.bytes_at(8, size), object_pairs_hook=_unique_keys)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{place} has a damaged safetensors header: {error}.") from None
    if not isinstance(header, dict):
        raise InputError(f"{place} has a damaged safetensors header: it is not a JSON object.")
    if len(header) > MAX_TENSORS:
        raise InputError(f"{place} has over {MAX_TENSORS:,} tensors, which is the limit.")
    return header, 8 + size


def _checked_entry(label: str, entry: object) -> tuple[str, tuple[int, ...], int, int]:
    match entry:
        case {"dtype": str(code), "shape": list(shape), "data_offsets": [begin, end]} if (
            is_shape(shape) and is_size(begin) and is_size(end)
        ):
            known = _ELEMENTS.get(code)
            needed = packed_size(math.prod(shape), known.width) if known else abs(end - begin)
            if needed != end - begin:
                raise InputError(
                    f"{label}: the header is damaged. Shape {shape_text(shape)} of {code} needs"
                    f" {needed:,} bytes, but its offsets span {end - begin:,}."
                )
            return code, tuple(shape), begin, end
    raise InputError(f"{label}: the header lacks a valid dtype, shape or data_offsets.")


def _check_extents(extents: list[tuple[int, int, str]], present: int, place: str) -> None:
    """The tensors must cover the `present` bytes of data exactly."""
    covered = 0
    for begin, end, label in sorted(extents):
        if begin != covered:
            problem = "overlap another tensor" if begin < covered else "leave a gap"
            raise InputError(f"{label}: the header is damaged. Its offsets {problem}.")
        covered = end
    if covered != present:
        problem = "is truncated" if covered > present else "has trailing data"
        raise InputError(
            f"{place} {problem}: its header describes {covered:,} bytes of data,"
            f" but there are {present:,}. Download or save it again."
        )


def read(blob: Blob, request: ReadRequest) -> Source:
    header, data_start = _read_header(blob, request.place)
    metadata = header.pop(_METADATA, None) or {}
    if not isinstance(metadata, dict) or not all(isinstance(v, str) for v in metadata.values()):
        raise InputError(f"{request.place} has a damaged header: its metadata must be strings.")
    tensors, extents = [], []
    for name, entry in header.items():
        label = f"{request.path}:{name}"
        code, shape, begin, end = _checked_entry(label, entry)
        if element := _ELEMENTS.get(code):
            stored = blob.reader(data_start + begin, element.storage)
            stored = unpacking(stored, element.width) if element.width < 8 else stored
            tensor = Tensor(name, label, shape, element, stored, is_forkable=blob.is_forkable)
        else:
            why = f"{label} has dtype {quoted(code)}, which bf16 cannot read."
            tensor = unreadable(name, label, shape, code, why)
        tensors.append(tensor)
        extents.append((begin, end, label))
    _check_extents(extents, blob.size - data_start, request.place)
    return Source(tensors, is_checkpoint=True, metadata=metadata)


def stored_format(fmt: Format) -> Format:
    """The type in which values of a format are written."""
    return fmt if element_of(fmt) in _CODES else F32


def widened(source: Source, reporter: Reporter) -> Source:
    """With f32 values for each tensor whose format safetensors has no dtype for."""

    def storable(tensor: Tensor) -> Tensor:
        if not tensor.element.fmt or tensor.element in _CODES:
            return tensor
        reporter.note(f"values of {tensor.element.name} go into safetensors as F32.")
        return computed_from(tensor, tensor.values)

    return replace(source, tensors=list(map(storable, source.tensors)))


def write_tensors(file: BinaryIO, tensors: Sequence[Tensor], metadata: Mapping[str, str]) -> None:
    # Widest first, so that every tensor is aligned for readers that map the file.
    ordered = sorted(tensors, key=lambda tensor: -tensor.element.storage.itemsize)
    header: dict[str, object] = {_METADATA: dict(metadata)} if metadata else {}
    begin = 0
    for tensor in ordered:
        if tensor.element not in _CODES or tensor.name == _METADATA:
            raise InputError(f"{tensor.label} ({tensor.element.name}) cannot go in safetensors.")
        end = begin + tensor.count * tensor.element.storage.itemsize
        code = _CODES[tensor.element]
        header[tensor.name] = {"dtype": code, "shape": tensor.shape, "data_offsets": [begin, end]}
        begin = end
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    file.write(len(text).to_bytes(8, "little") + text)
    for tensor in ordered:
        for span in tensor.spans():
            file.write(tensor.read(*span).tobytes())


def write(file: BinaryIO, source: Source, output: "Output") -> None:
    write_tensors(file, widened(source, output.reporter).tensors, source.metadata)
