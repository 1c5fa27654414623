"""What is kept of one side's run. It is plain data, since it comes from the script's process."""

import linecache
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Flag
from typing import NamedTuple

import numpy as np

from bf16cli.commands.diff.record import Place


class Location(NamedTuple):
    op: str
    module: str
    file: str | None
    line: int | None

    @property
    def place(self) -> Place:
        text = linecache.getline(self.file, self.line or 0).strip() if self.file else ""
        op = "cast" if self.op == "to_copy" else self.op
        return Place(self.module, op, self.file, self.line, text)


def is_within(module: str, outer: str) -> bool:
    return not outer or f"{module}.".startswith(f"{outer}.")


class Constant(NamedTuple):
    """A buffer, or a tensor or a Python float that the model's code spells out."""

    name: str
    # Sorted, since each side may lay them out in its own way. Empty if there are too many.
    values: np.ndarray
    # Whether it came in a narrow format and looks rounded, and its f32 original is gone.
    is_rounded: bool = False


class Fingerprints(NamedTuple):
    """Of a tensor's rows along one axis. Constant rows and those with a mask are left out."""

    width: int
    norms: np.ndarray
    # Random projections of each row over its norm: of its sorted values, and of them as they lie.
    of_sorted: np.ndarray
    in_order: np.ndarray


class TokenAxes(Flag):
    """Where a tensor has one entry for each token of the input."""

    NONE = 0
    # Along any axis but the last.
    ROWS = 1
    COLUMNS = 2


@dataclass(slots=True, eq=False)
class Node:
    location: Location
    # The number of the model call that made it, or that it followed, from 0.
    call: int
    size: int
    parents: tuple[int, ...] = ()
    # Whether it depends on an input, other than a mask or positions.
    is_data: bool = False
    # Whether its values are its parents' values, and whether they are only some of those.
    is_move: bool = False
    is_part: bool = False
    # Whether it came from a kernel that cannot be seen into.
    is_opaque: bool = False
    is_coarse: bool = False
    has_channels: bool = False
    # Whether the model itself computes it in f32, so that its noise says nothing of f32's error.
    is_wide: bool = False
    token_axes: TokenAxes = TokenAxes.NONE
    # Whether the script made it, outside any model call.
    is_the_scripts: bool = False
    # The weights and buffers that its op uses, directly or through tables.
    weights: tuple[str, ...] = ()
    # Of a product with a square weight: the hashes of its first row and column, as it is used.
    edges: tuple[int, ...] = ()
    # The constants that its op uses, directly or through tables.
    constants: tuple[Constant, ...] = ()
    # The innermost module that returned it.
    returned_by: str | None = None
    # A later module that returned it as it was given, other than a dropout.
    passed_by: str | None = None
    noise: float = 0.0
    fingerprints: tuple[Fingerprints, ...] = ()
    # Of a table: figures that stay the same when it is repeated or laid out otherwise.
    moments: tuple[float, ...] = ()
    # Of a single number that the script computes, such as a loss: its value in f32.
    value: float | None = None

    @property
    def rounded(self) -> Constant | None:
        return next((each for each in self.constants if each.is_rounded), None)


def ancestors(nodes: list[Node], numbers: Iterable[int]) -> set[int]:
    """With the nodes themselves."""
    found, pending = set(numbers), list(numbers)
    while pending:
        new = set(nodes[pending.pop()].parents) - found
        found |= new
        pending += new
    return found


@dataclass(eq=False)
class Input:
    name: str
    values: np.ndarray
    # Whether it is a mask, positions or lengths, which each side may spell in its own way.
    is_auxiliary: bool
    # What the f32 run leaves in it or in its place, if that is other values. Empty if it is gone.
    left: np.ndarray | None = None


@dataclass(eq=False)
class Output:
    name: str
    # As the script got it, and in f32.
    real: np.ndarray
    wide: np.ndarray
    # The narrow values whose error is judged. They are `real`, unless that followed a near tie
    # another way than f32, drew other random numbers, or is of an f32 reference.
    judged: np.ndarray
    node: int | None
    is_discrete: bool = False
    # Whether it is coarse for another reason than its node's.
    is_coarse: bool = False
    # Whether `real` came from other code than the ops that were shadowed, such as compiled code.
    has_other_code: bool = False
    # For each sequence and position, whether the call's own mask calls that row padding.
    padding: np.ndarray | None = None
    # False if every way to it sums over the input's tokens, so that its rows are other things.
    has_token_rows: bool = True


@dataclass(eq=False)
class Call:
    model: str
    # Those that no earlier call computed.
    inputs: list[Input]
    outputs: list[Output] = field(default_factory=list)
    # The latest earlier call whose results it reads, as from a cache.
    follows: int | None = None
    # For each sequence, the one of that call that it continues, if the script has reordered them.
    origins: list[int] | None = None
    caches: list[str] = field(default_factory=list)
    # Those of the tensors in its `caches`.
    cached_shapes: set[tuple[int, ...]] = field(default_factory=set)
    # The classes of the torch.distributions that it returns.
    distributions: list[str] = field(default_factory=list)
    unreadable: list[str] = field(default_factory=list)

    @property
    def main_inputs(self) -> list[Input]:
        """The largest comes first."""
        given = [each for each in self.inputs if not each.is_auxiliary]
        return sorted(given, key=lambda each: -each.values.size)


@dataclass(eq=False)
class Weight:
    """A weight or a buffer. A hash is the sum of the values' hashes, so their order is lost."""

    name: str
    shape: tuple[int, ...]
    is_parameter: bool
    total: int
    rows: np.ndarray
    columns: np.ndarray

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(eq=False)
class Storage:
    """How a side holds its weights and inputs."""

    # The narrow format of any of its weights.
    dtype: str | None = None
    # The hashes of the narrow tensors.
    narrow: set[int] = field(default_factory=set)
    # For the hash of each f32 tensor that no narrow format holds, its hash in each of those.
    wide: dict[int, dict[str, int]] = field(default_factory=dict)

    def format_for(self, total: int, other: "Storage") -> str | None:
        """The narrow format in which the other side holds one of `wide`, if it does."""
        if total in other.wide:
            return None
        found = (name for name, rounded in self.wide[total].items() if rounded in other.narrow)
        # Fused or split tensors have other hashes.
        return next(found, None if self.dtype else other.dtype)

    def needs_rounding_for(self, other: "Storage") -> bool:
        return any(self.format_for(total, other) for total in self.wide)


class Blame(NamedTuple):
    """What the tracer says of a call."""

    place: Place
    why: str
    remedy: str | None


@dataclass(eq=False)
class Recording:
    nodes: list[Node] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    weights: dict[str, Weight] = field(default_factory=dict)
    storage: Storage = field(default_factory=Storage)
    # The format that it computes in, and the one whose rounding its noise is.
    dtype: str = "f32"
    noise_dtype: str = "f32"
    # That of the shadows.
    wide_dtype: str = "f32"
    # Whether any op has a narrow result.
    rounds: bool = False
    # Where f32 decided a near tie otherwise than the narrow run, once for each such value.
    flips: dict[Location, int] = field(default_factory=dict)
    first_draw: Location | None = None
    # Whether the script draws random numbers for a call's results, as sampling does.
    samples: bool = False
    # Why each call that has no shadows at all has none.
    unshadowed: dict[int, str] = field(default_factory=dict)
    # A buffer or a constant that only this side has rounded, and that counts as a gap.
    rounded_table: str | None = None
    # A module whose fast path PyTorch may take, as the f32 run never does.
    fused_module: str | None = None
    # What the script did that was not recorded.
    missed: list[str] = field(default_factory=list)
    blame: Blame | None = None


class Request(NamedTuple):
    """What a side's recorder is told of the other side, which may not have run yet."""

    is_reference: bool
    other: Storage | None = None
    # The reference's noise and formats. A call that errs far more goes to the tracer.
    noise: float | None = None
    dtype: str = "f32"
    noise_dtype: str = "f32"
    wide_dtype: str = "f32"
