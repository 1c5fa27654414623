"""Elements of 4 or 6 bits that share bytes, lowest bits first."""

import math
from dataclasses import replace

import numpy as np

from bf16cli.formats.arrays import Array
from bf16cli.formats.elements import Format
from bf16cli.tensors.tensor import Reader, Tensor, element_of


def packed_size(count: int, width: int) -> int:
    """The bytes that hold `count` elements of `width` bits."""
    return -(-count * width // 8)


def unpacking(read_bytes: Reader, width: int) -> Reader:
    """Reads each element into a byte of its own."""
    # A group is the fewest bytes that hold a whole number of elements.
    group_bits = math.lcm(width, 8)
    size, members = group_bits // 8, group_bits // width

    def read(start: int, stop: int) -> Array:
        first, last = start // members, -(-stop // members)
        groups = read_bytes(first * size, last * size).view(np.uint8).reshape(-1, size)
        codes = np.empty((last - first, members), np.uint8)
        for member in range(members):
            byte, shift = divmod(member * width, 8)
            code = groups[:, byte] >> shift
            if shift + width > 8:
                code |= groups[:, byte + 1] << (8 - shift)
            codes[:, member] = code & ((1 << width) - 1)
        return codes.ravel()[start - first * members : stop - first * members]

    return read


def unpacked(packed: Tensor, fmt: Format) -> Tensor:
    """The elements in a tensor of bytes, whose last axis must hold a whole number of them."""
    shape = (*packed.shape[:-1], packed.shape[-1] * 8 // fmt.width)
    read = unpacking(packed.read, fmt.width)
    return replace(packed, shape=shape, element=element_of(fmt), read=read)
