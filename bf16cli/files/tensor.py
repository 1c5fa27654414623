"""The one type that every reader returns and every writer takes."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from bf16cli.floats.arrays import Array, is_exact
from bf16cli.floats.encoding import from_bits, word_type
from bf16cli.floats.formats import BF16, F32, FLOAT_FORMATS, S8, U8, Format

MAX_TENSORS = 200_000
MAX_RANK = 32
_COPY_CHUNK = 1 << 18

Reader = Callable[[int, int], Array]
# Called with what is being done, how much of it is done, and the total if that is known.
Progress = Callable[[str, int, int | None], None]


def no_progress(task: str, done: int, total: int | None) -> None:
    """The progress of work that nobody watches."""


@dataclass(frozen=True)
class Element:
    """What a tensor's elements are. Those of a float format are stored as its bit patterns."""

    name: str
    storage: np.dtype[np.generic]
    fmt: Format | None = None

    @property
    def is_integer(self) -> bool:
        return self.fmt is None and self.storage.kind in "biu"

    @property
    def is_opaque(self) -> bool:
        """Bytes that can be copied but not read as numbers."""
        return self.storage.kind == "V"

    @property
    def is_float(self) -> bool:
        return not self.is_integer and not self.is_opaque


def opaque(name: str, size: int) -> Element:
    return Element(name, np.dtype(f"V{size}"))


_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
ELEMENTS = {
    **{fmt.name: Element(fmt.name, word_type(fmt), fmt) for fmt in FLOAT_FORMATS},
    **{name: Element(name, np.dtype(name)) for name in (*_INTEGERS, "bool")},
    "f64": Element("f64", np.dtype(np.float64)),
    "text": Element("text", np.dtype(np.float64)),
}


def element_of(fmt: Format) -> Element:
    return ELEMENTS[{U8: "uint8", S8: "int8"}.get(fmt, fmt.name)]


def _widen_integers(integers: Array) -> Array:
    """Doubles that round as the integers do: past 2^53 the low bits fold into one sticky bit."""
    values = integers.astype(np.float64)
    if integers.size and max(-values.min(), values.max()) >= 2.0**53:
        sticky = (integers & 0xFFF != 0).astype(integers.dtype) << 11
        folded = (integers >> 12 << 12 | sticky).astype(np.float64)
        values = np.where(np.abs(values) >= 2.0**53, folded, values)
    return values


@dataclass(frozen=True)
class Tensor:
    name: str
    # The operand that selects it, for messages.
    label: str
    shape: tuple[int, ...]
    element: Element
    # Stored elements from one position up to another, in C order. Any thread may call it.
    read: Reader
    # False for a raw dump or a column of text, which pairs with any shape of its count.
    has_shape: bool = True
    # Typed on the command line: literal values, or `all`.
    is_typed: bool = False
    # `read` shares no open file and no lazy state, so a forked process may call it.
    is_forkable: bool = False

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def narrow_format(self) -> Format | None:
        return None if self.element.fmt is F32 else self.element.fmt

    def values(self, start: int, stop: int) -> Array:
        """The elements as numbers: f32 where that is exact, and else f64."""
        stored = self.read(start, stop)
        if self.element.fmt:
            return from_bits(stored, self.element.fmt)
        if stored.dtype.kind == "f":
            return stored
        return stored.astype(np.float32) if stored.itemsize <= 2 else _widen_integers(stored)

    def spans(self) -> Iterator[tuple[int, int]]:
        count, size = self.count, _COPY_CHUNK
        return ((start, min(start + size, count)) for start in range(0, count, size))

    def chunks(self) -> Iterator[Array]:
        return (self.values(*span) for span in self.spans())

    def is_exact_in(self, fmt: Format) -> bool:
        return all(is_exact(values, fmt).all() for values in self.chunks())


def in_memory(stored: Array) -> Reader:
    return lambda start, stop: stored[start:stop]


@dataclass(frozen=True)
class Source:
    """All that one operand holds."""

    tensors: list[Tensor]
    # Named tensors, of which the integer ones are indexes and masks rather than data.
    is_checkpoint: bool = False
    metadata: Mapping[str, str] = field(default_factory=dict)
    paths: tuple[Path, ...] = ()


@dataclass(frozen=True)
class ReadOptions:
    fmt: Format = BF16
    header: bool | None = None
    decimal_comma: bool | None = None
    note: Callable[[str], None] = lambda message: None
    progress: Progress = no_progress


@dataclass(frozen=True)
class Request:
    """An operand taken apart: PATH[:NAME][@TYPE]."""

    path: str
    options: ReadOptions
    name: str | None = None
    bits_of: Element | None = None
    big_endian: bool = False
    as_integers: bool = False

    @property
    def label(self) -> str:
        """The operand without its type."""
        return self.path if self.name is None else f"{self.path}:{self.name}"

    @property
    def place(self) -> str:
        return "stdin" if self.path == "-" else self.path

    @property
    def suffix(self) -> str:
        return Path(self.path).suffix.lower()

    def note(self, message: str) -> None:
        self.options.note(f"{self.place}: {message}")
