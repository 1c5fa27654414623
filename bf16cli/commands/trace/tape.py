"""What is kept of a narrow run: each op, the errors that it made, and the memory that it used."""

import linecache
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bf16cli.commands.trace.calls import Call
from bf16cli.commands.trace.outputs import FEW_VALUES


@dataclass(eq=False)
class Site:
    """A place that can be blamed: one call of an op, or the cast of a tensor."""

    op: str
    module: str
    file: str | None = None
    line: int | None = None
    # For a cast, the tensor's name; its `op` is then weight, buffer or input.
    tensor: str | None = None
    share: float = 0.0
    # The format of its result.
    dtype: Any = None
    # The relative error of its result, with all that came before.
    drift: float = 0.0
    sources: list["Site"] = field(default_factory=list, repr=False)
    # Samples of its result in f32, and of what the format made of that.
    exact: Tensor | None = field(default=None, repr=False)
    rounded: Tensor | None = field(default=None, repr=False)
    # How many values left the format's range here, and the largest of them.
    overflows: int = 0
    peak: float = 0.0
    # How many of its decisions differ in f32, and of how many. A decision is an integer result,
    # or the side of a jump on which a value falls, as in floor.
    flips: int = 0
    decisions: int = 0
    # Whether it stands only for the jumps of a call, whose rounding has a site of its own.
    is_jump: bool = False
    # Whether an argument has NaN or inf that f32 does not have.
    gets_not_finite: bool = False
    # Whether it cannot be made or differentiated in f32.
    is_gap: bool = False
    is_random: bool = False
    # For the cast of a complex tensor, of which to() keeps the real part.
    drops_imaginary: bool = False

    def gain(self, floor: float) -> float:
        """How many times further off its result is than its arguments, or than `floor`."""
        return self.drift / max([floor, *(source.drift for source in self.sources)])

    @property
    def text(self) -> str:
        return linecache.getline(self.file or "", self.line or 0).strip()

    @property
    def has_few_values(self) -> bool:
        return self.exact is not None and self.exact.numel() < FEW_VALUES

    def note_overflow(self, exact: Tensor, where: Tensor) -> None:
        if count := int(where.sum()):
            self.overflows += count
            self.peak = max(self.peak, float(exact[where].abs().max()))


@dataclass(eq=False)
class Block:
    """A storage whose values differ between the narrow run and f32."""

    size: int
    dtype: Any
    device: Any
    # The last to write to it.
    writer: Site
    # Where its NaN and inf began, if it has any.
    origin: Site | None = None
    # Until a cast tensor is written to: the site of its cast, for each module that owns it.
    casts: dict[str, Site] = field(default_factory=dict)


class Place(NamedTuple):
    """Where a tensor lies in its block. Views need no record, since they only make new places."""

    block: Block
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    def within(self, flat: Tensor) -> Tensor:
        return flat.as_strided(self.shape, self.strides, flat.storage_offset() + self.offset)

    def add_to(self, flat: Tensor, values: Tensor) -> None:
        """Adds the values in, even where elements share an address, as after expand or unfold."""
        repeated = [axis for axis, stride in enumerate(self.strides) if not stride]
        if repeated:
            values = values.sum(repeated, keepdim=True)
        place, reach = Place(self.block, values.shape, self.strides, self.offset), 0
        for stride, length in sorted(zip(place.strides, place.shape, strict=True)):
            # This axis steps into the addresses that the axes before it cover.
            if length > 1 and stride <= reach:
                addresses = place.within(torch.arange(len(flat), device=flat.device))
                flat.index_add_(0, addresses.flatten(), values.flatten().to(flat.dtype))
                return
            reach += stride * (length - 1)
        place.within(flat).add_(values)


@dataclass
class Operand:
    """A tensor argument that brings an error with it."""

    number: int
    place: Place
    # Its narrow value less its f32 one, where the way back needs that.
    difference: Tensor | None = None
    # The site to charge, if that difference comes straight from a cast.
    cast: Site | None = None


@dataclass
class Result:
    """A floating-point tensor that an op returned or wrote to."""

    number: int
    place: Place
    # Whether the op made the block, or only wrote into it.
    is_new: bool
    # The errors that enter the run here, and who answers for each.
    errors: list[tuple[Site, Tensor]] = field(default_factory=list)
    # Where it is NaN or inf. Whatever that does later is charged to the block's origin.
    lost: Tensor | None = None
    # What the operands' errors do to it, where a derivative would not tell.
    carried: Tensor | None = None


@dataclass
class Step:
    """All that the way back needs of one op."""

    site: Site
    call: Call
    results: list[Result]
    operands: list[Operand]
    # The arguments at which to take its derivative: half way between the two runs.
    midpoint: list[Tensor]
