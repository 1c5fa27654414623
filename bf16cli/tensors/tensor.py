"""The one type that every reader returns and every writer takes."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import field, replace
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from bf16cli.errors import InputError
from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.formats.arrays import Array, is_exact
from bf16cli.formats.elements import (
    F32,
    FLOAT_FORMATS,
    INTEGER_FORMATS,
    Format,
    IntegerFormat,
    find_format,
)
from bf16cli.formats.encoding import from_bits, word_type
from bf16cli.formats.scaled import PER_ROW, Block, ScaledFormat
from bf16cli.text import counted, listed, typed

MAX_TENSORS = 200_000
MAX_RANK = 32
# A chunk's temporaries stay in the caches; smaller chunks lose their time to the interpreter.
CHUNK = 1 << 17
# For work that has few temporaries.
LONG_CHUNK = 2 * CHUNK
# Reading this many unwanted elements takes about as long as starting another read.
_WORTH_SKIPPING = 1 << 13

UNSCALED = "unscaled"

Span = tuple[int, int]
Reader = Callable[[int, int], Array]


def spans(start: int, stop: int, size: int = CHUNK) -> list[Span]:
    return [(first, min(first + size, stop)) for first in range(start, stop, size)]


@fast_dataclass
class Element:
    """What a tensor's elements are. Those of a float format are stored as its bit patterns."""

    name: str
    storage: np.dtype[np.generic]
    fmt: Format | None = None

    @property
    def width(self) -> int:
        return self.fmt.width if self.fmt else 8 * self.storage.itemsize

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
    if isinstance(fmt, IntegerFormat):
        return ELEMENTS[fmt.aliases[0]]
    return Element(fmt.name, word_type(fmt), fmt)


def element_named(dtype: str) -> Element | None:
    """By the name that NumPy, PyTorch or a user gives it."""
    name = dtype.removeprefix("torch.").replace("float64", "f64")
    fmt = find_format(name)
    return element_of(fmt) if fmt else ELEMENTS.get(name)


def _widen_integers(integers: Array) -> Array:
    """Doubles that round as the integers do: past 2^53 the low bits fold into one sticky bit."""
    values = integers.astype(np.float64)
    if integers.size and max(-values.min(), values.max()) >= 2.0**53:
        sticky = (integers & 0xFFF != 0).astype(integers.dtype) << 11
        folded = (integers >> 12 << 12 | sticky).astype(np.float64)
        values = np.where(np.abs(values) >= 2.0**53, folded, values)
    return values


@fast_dataclass
class BadScale:
    name: str
    index: tuple[int, ...]
    value: float
    # How many of the weight's scales are bad. The fields above describe the first of them.
    count: int
    # The median of the weight's scales, where most are good.
    usual: float | None = None
    # They are only tiny, and fill rows or columns, as the scales of dead channels do too.
    may_be_dead: bool = False


@fast_dataclass
class StoredOrder:
    """The order in which a weight was quantised, where its blocks do not lie along its own rows."""

    # Puts the weight, or any tensor of its shape, in that order.
    arranged: Callable[["Tensor"], "Tensor"]
    # The weight's position of an element, from its position in that order.
    position: Callable[[int], int]
    is_transposed: bool


@fast_dataclass
class Quantised:
    """How a dequantised tensor is stored in its file."""

    scheme: str
    bits: int
    # Finds the first bad scale. None where the scales lie among the elements, as in GGUF.
    bad_scale: Callable[[], BadScale | None] | None = None
    # The weights that share a scale. Where that is not known, the most that may.
    block: Block = PER_ROW
    # The format of a plain cast. None for ONNX's integers and for most of GGUF's types.
    fmt: ScaledFormat | None = None
    # Each axis may have been padded with zeros to a multiple of this.
    padded_to: int = 1
    # Its blocks run on from one row into the next.
    is_flat: bool = False
    # Where its scales are quantised too: how far that may have moved the scale of each weight.
    scale_error: "Tensor | None" = None
    # Its grids are placed by a bias, which is rounded, and not by a zero point.
    has_bias: bool = False
    # Its quantiser may have clipped each block on purpose, to make the grid finer.
    may_be_clipped: bool = False
    # Its quantiser gave up some weights for others, as llama.cpp does with an importance matrix.
    is_weighted: bool = False
    # Where an index gives each column's group: the codes of so many rows, group by group, and the
    # scales and zero points of their groups.
    first_rows: Callable[[int], tuple[Array, Array, Array]] | None = None
    stored_order: Callable[[], StoredOrder | None] = lambda: None
    # What its layer stores to quantise its inputs, its outputs or its cache.
    activation_scales: "tuple[Tensor, ...]" = ()


@fast_dataclass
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
    # Written out by the user, as 1,2,3 or `all` is, and not saved from a run.
    is_literal: bool = False
    # It comes from NumPy or from text, where bf16 values have to be kept in a wider type.
    lacks_bf16: bool = False
    # It comes from text whose first numbers have no decimal point or exponent.
    is_written_whole: bool = False
    # `read` shares no open file and no lazy state, so a forked process may call it.
    is_forkable: bool = False
    # How far the true values may lie from these, where they were printed with too few digits.
    uncertainty: float = 0.0
    # Why it cannot be read, if it cannot.
    refusal: str | None = None
    quantised: Quantised | None = None

    @property
    def dtype(self) -> str:
        return self.quantised.scheme if self.quantised else self.element.name

    @property
    def array(self) -> Array | None:
        """The stored elements, if they lie in memory. The reader holds it, so none is stale."""
        return getattr(self.read, "array", None)

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def stored_bits(self) -> int:
        return self.quantised.bits if self.quantised else self.count * self.element.width

    @property
    def narrow_format(self) -> Format | None:
        return None if self.element.fmt is F32 else self.element.fmt

    def as_numbers(self, stored: Array) -> Array:
        """Decodes stored elements, to f32 where that is exact and otherwise to f64."""
        if self.element.fmt:
            return from_bits(stored, self.element.fmt)
        if stored.dtype.kind == "f":
            return stored
        return stored.astype(np.float32) if stored.itemsize <= 2 else _widen_integers(stored)

    def values(self, start: int, stop: int) -> Array:
        return self.as_numbers(self.read(start, stop))

    def take(self, positions: Array) -> Array:
        """The values at any positions, of which there is at least one."""
        if self.array is not None and self.array.flags.c_contiguous and self.array.flags.aligned:
            return self.as_numbers(self.array.take(positions).astype(self.element.storage))
        order = np.argsort(positions, kind="stable")
        rising = positions[order]
        cuts = np.flatnonzero((np.diff(rising) > _WORTH_SKIPPING) | (np.diff(rising // CHUNK) > 0))
        stored = np.empty(positions.size, self.element.storage)
        stored[order] = np.concatenate(
            [
                self.read(int(part[0]), int(part[-1]) + 1)[part - part[0]]
                for part in np.split(rising, cuts + 1)
            ]
        )
        return self.as_numbers(stored)

    def spans(self) -> list[Span]:
        return spans(0, self.count, LONG_CHUNK)

    def chunks(self) -> Iterator[Array]:
        return (self.values(*span) for span in self.spans())

    def is_exact_in(self, fmt: Format) -> bool:
        return self.element.fmt is fmt or all(is_exact(part, fmt).all() for part in self.chunks())


def unreadable(name: str, label: str, shape: tuple[int, ...], dtype: str, why: str) -> Tensor:
    """A tensor that is listed like any other, but raises `why` when its elements are read."""

    def read(start: int, stop: int) -> Array:
        raise InputError(why)

    return Tensor(name, label, shape, opaque(dtype, 1), read, refusal=why)


def unscaled(tensor: Tensor, why: str) -> Tensor:
    """Stored values whose scale cannot be applied. An input that holds any is refused."""
    return unreadable(tensor.name, tensor.label, tensor.shape, UNSCALED, f"{tensor.label} {why}")


def computed_from(tensor: Tensor, values: Reader, **changes: Any) -> Tensor:
    """A tensor like this one, of the f32 values that a function gives."""

    def read(start: int, stop: int) -> Array:
        with np.errstate(all="ignore"):
            return values(start, stop).view(np.uint32) if start < stop else np.empty(0, np.uint32)

    return replace(tensor, element=element_of(F32), read=read, **changes)


@fast_dataclass
class Source:
    """All that one input holds."""

    tensors: list[Tensor]
    # Named tensors, of which the integer ones are indexes and masks rather than data.
    is_checkpoint: bool = False
    # What it holds beside its tensors, as text.
    metadata: Mapping[str, str] = field(default_factory=dict)
    # The file that holds each tensor of a sharded checkpoint.
    shards: Mapping[str, str] = field(default_factory=dict)
    # What the index of a sharded checkpoint has under "metadata".
    index_metadata: Mapping[str, object] = field(default_factory=dict)
    # Reads the config.json of a model's checkpoint. It gives nothing where there is none.
    config: Callable[[], Mapping[str, Any]] = dict
    # Sentences on where that config contradicts the quantised tensors.
    config_faults: tuple[str, ...] = ()
    # Of a GGUF file: its architecture and the settings of that, by their keys.
    gguf_settings: Mapping[str, Any] | None = None
    # The names of what else it holds, which no output gets.
    left_out: tuple[str, ...] = ()
    # Of a folder: each checkpoint in it as it is by itself, by the path of its file or index.
    parts: Mapping[PurePosixPath, "Source"] = field(default_factory=dict)
    # Of a folder: the files that hold no weights, such as configs, by their paths within it.
    other_files: Mapping[PurePosixPath, Path] = field(default_factory=dict)


def may_be_bits(tensor: Tensor, fmt: Format) -> bool:
    """People dump bf16 as int16 and fp8 as uint8, so such integers may not be numbers."""
    if tensor.element.name not in ("int16", "uint16", "uint8") or fmt in INTEGER_FORMATS:
        return False
    return not all(np.isin(tensor.read(*span), (0, 1)).all() for span in tensor.spans())


def only_tensor(source: Source, other_way: str = "") -> Tensor:
    """The source's tensor. It refuses a source with several, or one that holds no numbers."""
    tensor = source.tensors[0]
    if len(source.tensors) > 1:
        kind = "tensor" if tensor.has_shape else "column"
        example = next((t for t in source.tensors if t.element.is_float), tensor)
        raise InputError(
            f"{tensor.label.removesuffix(':' + tensor.name)} has"
            f" {counted(len(source.tensors), kind)}: {listed([t.name for t in source.tensors])}."
            f" Name one, as in {typed(example.label)}{other_way and ' ' + other_way}"
        )
    if tensor.refusal:
        raise InputError(tensor.refusal)
    if tensor.element.name == "untyped":
        types = "@e4m3 or @e5m2" if tensor.element.storage.itemsize == 1 else "@f32"
        raise InputError(
            f"{tensor.label} holds untyped bytes, which is ambiguous: several formats are saved so."
            f" Name the type: {typed(tensor.label)}{types}"
        )
    if tensor.element.is_opaque:
        raise InputError(f"{tensor.label} holds {tensor.element.name}, which bf16 cannot read.")
    return tensor
