"""Bytes and integers that are really bit patterns: raw dumps, and `@TYPE` on an array."""

from dataclasses import replace
from typing import TYPE_CHECKING, BinaryIO

import numpy as np

from bf16cli.errors import InputError
from bf16cli.files.request import Request
from bf16cli.formats.arrays import Array
from bf16cli.formats.elements import Format
from bf16cli.tensors.storage import Blob
from bf16cli.tensors.tensor import Element, Source, Tensor, may_be_bits
from bf16cli.text import typed

if TYPE_CHECKING:
    from bf16cli.files.outputs import Output


def read(blob: Blob, request: Request) -> Source:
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


def can_hold_bits(tensor: Tensor, element: Element) -> bool:
    same_size = tensor.element.storage.itemsize == element.storage.itemsize
    return same_size and not tensor.element.is_float


def reinterpreted(tensor: Tensor, element: Element, big_endian: bool) -> Tensor:
    """The tensor's integers or untyped bytes as bit patterns of `element`."""
    size = element.storage.itemsize
    has_spare_bits = element.width < 8 * size
    if tensor.element == element and not has_spare_bits:
        return tensor
    is_wider = tensor.element.is_integer and tensor.element.storage.itemsize > size
    if tensor.element != element and not is_wider and not can_hold_bits(tensor, element):
        raise InputError(
            f"{tensor.label} holds {tensor.element.name}, not bit patterns of {element.name}."
            " Drop the @ suffix; `dtype` is what chooses a format to round to."
        )

    def read_patterns(start: int, stop: int) -> Array:
        stored = tensor.read(start, stop)
        if is_wider or has_spare_bits:
            stored = stored if is_wider else stored.view(element.storage)
            # A wider integer may hold a pattern as a signed or as an unsigned number.
            lowest = 0 if has_spare_bits else -(1 << element.width - 1)
            outside = np.flatnonzero((stored < lowest) | (stored >= 1 << element.width))
            if outside.size:
                advice = " Give one pattern to a word, unpacked." if has_spare_bits else ""
                raise InputError(
                    f"{tensor.label}: element {start + outside[0]} is {stored[outside[0]]},"
                    f" which does not fit the {element.width} bits of {element.name}.{advice}"
                )
            stored = stored.astype(f"u{size}")
        words = stored.view(element.storage)
        return words.byteswap() if big_endian and tensor.element != element else words

    return replace(tensor, element=element, read=read_patterns)


def refuse_if_ambiguous(tensor: Tensor, fmt: Format) -> None:
    if not may_be_bits(tensor, fmt):
        return
    width = 8 * tensor.element.storage.itemsize
    likely = fmt.name if fmt.width == width else {16: "bf16", 8: "e4m3"}[width]
    raise InputError(
        f"{tensor.label} holds {tensor.element.name}, which is ambiguous: bit patterns or"
        f" integers? Type {typed(f'{tensor.label}@{likely}')} for bits,"
        f" or {typed(tensor.label + '@int')} for numbers."
    )
