"""GGUF. The gguf package finds the tensors and dequantises their blocks."""

import re
import struct
from dataclasses import replace
from typing import Any

import numpy as np

from bf16cli.errors import InputError
from bf16cli.files.disk import DiskFile
from bf16cli.files.extras import library, reporting_damage
from bf16cli.files.request import ReadRequest
from bf16cli.formats.arrays import Array
from bf16cli.formats.scaled import Q8_0
from bf16cli.tensors.storage import Blob
from bf16cli.tensors.tensor import (
    ELEMENTS,
    MAX_TENSORS,
    Quantised,
    Source,
    Tensor,
    computed_from,
    unreadable,
    unscaled,
)

_KIND = "a GGUF file"
# After the magic bytes: the version, and the counts of tensors and of keys.
_HEADER = struct.Struct("<4xIQQ")
# The type of an array's items, and their count.
_ARRAY_HEADER = struct.Struct("<IQ")
# An array with a flag for each block is read, up to this length.
_MOST_FLAGS = 1024
# What tells how llama.cpp's converter has treated the tensors.
_SETTING = re.compile(r"general\.architecture|(?!general\.|tokenizer\.|GGUF\.).*")
_PLAIN = {
    **{name.upper(): ELEMENTS[name] for name in ("bf16", "f16", "f32", "f64")},
    **{f"I{bits}": ELEMENTS[f"int{bits}"] for bits in (8, 16, 32, 64)},
}


def _open(gguf: Any, file: DiskFile) -> Any:
    class Reader(gguf.GGUFReader):  # type: ignore[misc]
        def _get_field_parts(self, offset: int, kind: int) -> Any:
            """Steps over arrays. The library takes seconds and 400 MB to parse a vocabulary."""
            if kind != gguf.GGUFValueType.ARRAY:
                return super()._get_field_parts(offset, kind)
            data, end = memoryview(self.data), offset + _ARRAY_HEADER.size
            item, count = _ARRAY_HEADER.unpack_from(data, offset)
            if item == gguf.GGUFValueType.BOOL and count <= _MOST_FLAGS:
                return super()._get_field_parts(offset, kind)
            if item == gguf.GGUFValueType.STRING:
                for _ in range(count):
                    end += 8 + struct.unpack_from("<Q", data, end)[0]
            elif item == gguf.GGUFValueType.ARRAY:
                for _ in range(count):
                    end += self._get_field_parts(end, item)[0]
            else:
                end += count * np.dtype(self.gguf_scalar_to_np[item]).itemsize
            return end - offset, [self.data[offset:end]], [], [gguf.GGUFValueType.ARRAY]

    return Reader(file.path)


def _tensor(
    gguf: Any, entry: Any, file: DiskFile, request: ReadRequest, is_weighted: bool
) -> Tensor:
    name, label, kind = entry.name, f"{request.path}:{entry.name}", entry.tensor_type
    shape, offset = tuple(reversed(entry.shape.tolist())), int(entry.data_offset)
    if offset + int(entry.n_bytes) > file.size:
        raise InputError(f"{label} is truncated: it ends past the file's end. Download it again.")
    if element := _PLAIN.get(kind.name):
        read = file.reader(offset, element.storage)
        return Tensor(name, label, shape, element, read, is_forkable=True)
    # The weights in a block, and its bytes.
    members, size = gguf.GGML_QUANT_SIZES[kind]
    try:
        gguf.quants.dequantize(np.zeros((1, size), np.uint8), kind)
    except NotImplementedError:
        why = f"{label} is {kind.name}, which the gguf package cannot dequantise."
        return unreadable(name, label, shape, kind.name, why)
    read_bytes = file.reader(offset, np.dtype(np.uint8))

    def values(start: int, stop: int) -> Array:
        first, last = start // members, -(-stop // members)
        blocks = read_bytes(first * size, last * size).reshape(1, -1)
        weights: Array = gguf.quants.dequantize(blocks, kind).ravel()
        return weights[start - first * members : stop - first * members]

    stored = Tensor(name, label, shape, ELEMENTS["uint8"], read_bytes, is_forkable=True)
    quantised = Quantised(kind.name, 8 * int(entry.n_bytes), is_weighted=is_weighted)
    # Q8_0 is always a plain cast. For the other types, llama.cpp may search for the scales.
    if kind.name == Q8_0.name.upper():
        quantised = replace(quantised, block=Q8_0.block, fmt=Q8_0, is_weighted=False)
    return computed_from(stored, values, quantised=quantised)


def read(blob: Blob, request: ReadRequest) -> Source:
    gguf = library("gguf", request.place, _KIND)
    if not isinstance(blob, DiskFile):
        raise InputError(f"{request.place} is {_KIND}, which cannot be read from a stream.")
    with reporting_damage(request.place, _KIND):
        version, *counts = _HEADER.unpack(blob.bytes_at(0, _HEADER.size))
        # Read in the wrong byte order, a small version has only high bits.
        if version and not version & 0xFFFF:
            raise InputError(f"{request.place} is big-endian GGUF, which bf16 cannot read.")
        if max(counts) > MAX_TENSORS:
            raise InputError(f"{request.place} claims over {MAX_TENSORS:,} entries, the limit.")
        reader = _open(gguf, blob)
        is_weighted = any(key.startswith("quantize.imatrix.") for key in reader.fields)
        tensors = {e.name: _tensor(gguf, e, blob, request, is_weighted) for e in reader.tensors}
        if (parts := reader.get_field("split.count")) and (count := parts.parts[-1].item()) > 1:
            request.note(f"it is one of the {count} files of a model, and is read alone.")
        settings = {
            key: None if field.types == [gguf.GGUFValueType.ARRAY] else field.contents()
            for key, field in reader.fields.items()
            if _SETTING.fullmatch(key)
        }
    for name, tensor in tensors.items():
        # NVFP4 is the one type whose blocks leave a scale to another tensor.
        if tensor.dtype == "NVFP4" and (scale := name.removesuffix("weight") + "scale") in tensors:
            tensors[name] = unscaled(
                tensor, f"has a second scale, {scale}, which bf16 cannot apply."
            )
    # The library lists the header's own counts among the keys.
    keys = tuple(key for key in reader.fields if not key.startswith("GGUF."))
    return Source(list(tensors.values()), is_checkpoint=True, gguf_settings=settings, left_out=keys)
