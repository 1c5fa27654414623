"""Elements of under 8 bits that share bytes or words, lowest bits first."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from bf16cli.formats.arrays import Array
from bf16cli.formats.elements import Format
from bf16cli.tensors.tensor import ELEMENTS, Reader, Tensor, element_of
from bf16cli.tensors.views import cropped

WORD_BITS = 32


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


def as_bytes(words: Tensor) -> Tensor:
    """Each element as its bytes along the last axis, the lowest first."""
    size = words.element.storage.itemsize

    def read(start: int, stop: int) -> Array:
        first = start // size
        stored = np.ascontiguousarray(words.read(first, -(-stop // size))).view(f"u{size}")
        return stored.astype(f"<u{size}", copy=False).view(np.uint8)[start % size :][: stop - start]

    if size == 1 or not words.shape:
        return words
    shape = (*words.shape[:-1], words.shape[-1] * size)
    return replace(words, shape=shape, element=ELEMENTS["uint8"], read=read)


def unpacked_across(words: Tensor, width: int, length: int) -> Tensor:
    """Unsigned integers, of which each row of words holds a row of this length, and padding."""
    packed, rows = as_bytes(words), math.prod(words.shape[:-1])
    size, whole = packed.shape[-1], math.lcm(width, 8) // 8

    def read_padded(start: int, stop: int) -> Array:
        """With each row filled up to a whole number of elements."""
        first, last = start // (size + gap), -(-stop // (size + gap))
        stored = packed.read(first * size, last * size).reshape(-1, size)
        return np.pad(stored, [(0, 0), (0, gap)]).ravel()[start % (size + gap) :][: stop - start]

    gap = -size % whole
    read = unpacking(read_padded if gap else packed.read, width)
    matrix = replace(packed, shape=(rows, (size + gap) * 8 // width), read=read)
    return replace(cropped(matrix, (rows, length)), shape=(*words.shape[:-1], length))


def unpacked_down(words: Tensor, width: int, rows: int, order: Sequence[int] = ()) -> Tensor:
    """Unsigned integers, of which each column of a matrix of words holds a column of `rows`.

    `order` gives the row of each element of a word, where they are not in turn.
    """
    length, group_bits = words.shape[1], math.lcm(width, WORD_BITS)
    # A group is the fewest rows of words that hold a whole number of elements.
    size, members = group_bits // WORD_BITS, group_bits // width

    def read(start: int, stop: int) -> Array:
        first, last = start // (members * length), -(-stop // (members * length))
        stored = words.read(first * size * length, min(last * size * length, words.count))
        if gap := -stored.size % (size * length):
            stored = np.pad(stored, (0, gap))
        groups = stored.view(np.uint32).reshape(-1, size, length)
        codes = np.empty((last - first, members, length), np.uint8)
        for member, row in enumerate(order or range(members)):
            word, shift = divmod(member * width, WORD_BITS)
            code = groups[:, word] >> shift
            if shift + width > WORD_BITS:
                code |= groups[:, word + 1] << (WORD_BITS - shift)
            codes[:, row] = code
        codes &= (1 << width) - 1
        return codes.ravel()[start - first * members * length :][: stop - start]

    return replace(words, shape=(rows, length), element=ELEMENTS["uint8"], read=read)
