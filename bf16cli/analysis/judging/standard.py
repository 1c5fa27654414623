"""What an output is held to: a stream of references, and an allowance around them."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from bf16cli.formats.arrays import Array
from bf16cli.formats.elements import Format
from bf16cli.formats.rounding import Rounding
from bf16cli.records.common import Subject
from bf16cli.tensors.order import Order
from bf16cli.tensors.tensor import Span, Tensor

if TYPE_CHECKING:
    from bf16cli.analysis.judging.scene import Scene


@dataclass(frozen=True)
class References:
    """Consecutive ones. An input is an array of their length, or of one value."""

    start: int
    reference: Array
    # The reference as the output should hold it.
    expected: Array
    inputs: Mapping[str, Array] = field(default_factory=dict)
    rounded: Mapping[str, Array] = field(default_factory=dict)


class Standard(ABC):
    subject: Subject
    fmt: Format
    rounding: Rounding
    order: Order
    # What it reads.
    tensors: list[Tensor]
    # What places an element in a plot or a region.
    axis_name = "reference"
    # How else an output that is not of the format may have come about.
    other_mix_up = ""

    @abstractmethod
    def tasks(self) -> list[Span]: ...

    @abstractmethod
    def references(self, span: Span) -> Iterator[References]: ...

    @abstractmethod
    def allows(self, positions: Array, got: Array) -> Array:
        """Which of these values a sound kernel may give, though they are not the expected ones."""

    @abstractmethod
    def scene(self, positions: Array, got: Array, expected: Array, failing: Array) -> "Scene":
        """Some elements, on which suspects can be tried."""
