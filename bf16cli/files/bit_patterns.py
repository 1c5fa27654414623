"""Reads an array's integers as the bit patterns of a format, as `@TYPE` asks."""

from dataclasses import replace

import numpy as np

from bf16cli.errors import InputError
from bf16cli.formats.arrays import Array
from bf16cli.formats.elements import Format
from bf16cli.tensors.tensor import Element, Tensor, may_be_bits
from bf16cli.text import typed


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
