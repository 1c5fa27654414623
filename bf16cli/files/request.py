"""What every reader is given, and the checks that they share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from bf16cli.errors import InputError
from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.files.disk import DiskFile
from bf16cli.formats.elements import BF16, Format
from bf16cli.reporter import Reporter
from bf16cli.tensors.tensor import MAX_RANK, Element, Source


@dataclass
class Labels:
    """What was skipped beside the values of one text."""

    place: str = ""
    # The lines above a table's header, and the other skipped text. Only a comparison keeps them.
    titles: list[str] = field(default_factory=list)
    pieces: list[str] = field(default_factory=list)
    # Under a header, times are data, where in a log they tell only when it was printed.
    has_header: bool = False
    # The label of the latest row, once there is one.
    last: list[str] = field(default_factory=list)
    # Says where its indexes first fail to count up, if they do.
    miscount: str = ""


@fast_dataclass
class ReadOptions:
    # The format that the values will be rounded to.
    fmt: Format = BF16
    header: bool | None = None
    decimal_comma: bool | None = None
    # Where nothing is paired, a table's missing cells may be left out, with a note.
    skips_missing: bool = False
    reporter: Reporter = field(default_factory=Reporter)
    # An output under test holds values of the format, however few of their digits are printed.
    is_judged: bool = False
    # A comparison speaks for all of a text, so no value of it may be skipped.
    is_compared: bool = False
    # A conversion stands for all of a folder, as a comparison does.
    is_converted: bool = False
    # An output without elements is right if it should have none.
    may_be_empty: bool = False
    # Each text that is read for a comparison adds its labels here.
    compared_labels: list[Labels] = field(default_factory=list)


@fast_dataclass
class ReadRequest:
    """An operand taken apart: PATH[:NAME][@TYPE]."""

    path: str
    options: ReadOptions
    name: str | None = None
    bits_of: Element | None = None
    big_endian: bool = False
    as_integers: bool = False
    # Opens a further file of this input, such as a shard, so that no output can replace it.
    open_file: Callable[[Path], DiskFile] = DiskFile
    labels: Labels = field(default_factory=Labels)

    @property
    def label(self) -> str:
        """The operand without its type."""
        return self.path if self.name is None else f"{self.path}:{self.name}"

    @property
    def place(self) -> str:
        """What messages call the file."""
        return "stdin" if self.path == "-" else self.path

    @property
    def suffix(self) -> str:
        return Path(self.path).suffix.lower()

    def note(self, message: str) -> None:
        self.options.reporter.note(f"{self.place}: {message}")


def refuse_empty(source: Source, label: str, options: ReadOptions) -> None:
    if not any(tensor.count or options.may_be_empty for tensor in source.tensors):
        raise InputError(f"{label} is empty: it has no elements.")


def is_size(value: object) -> bool:
    return type(value) is int and 0 <= value < 1 << 63


def is_shape(sizes: Sequence[object]) -> bool:
    """Whether what a header gives can be the shape of a tensor."""
    return len(sizes) <= MAX_RANK and all(map(is_size, sizes))
