"""Whether two implementations differ by more than rounding, and from where."""

from dataclasses import field
from enum import StrEnum
from typing import Generic, TypeVar

from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.report.fields import Unlisted
from bf16cli.report.records import Finding

_Value = TypeVar("_Value")


class Verdict(StrEnum):
    ROUNDING = "rounding"
    DIFFERS = "differs"
    LESS_PRECISE = "less-precise"

    def __repr__(self) -> str:
        return repr(self.value)


@fast_dataclass
class Sides(Generic[_Value]):
    a: _Value
    b: _Value


@fast_dataclass
class Place:
    # Empty in the model's own code.
    module: str
    op: str
    file: str | None
    line: int | None
    text: str


@fast_dataclass
class Gap:
    """The relative L2 distance of B's output from A's, as they run and in f32."""

    narrow: float
    f32: float


@fast_dataclass
class OutputGap:
    name: Sides[str]
    # How many values were compared.
    count: int
    agrees: bool
    gap: Gap
    error: Sides[float]
    # The largest gap of one row in f32, and how large it may be.
    worst_row: float
    tolerance: float
    # Of integers or text, the gaps and errors are the shares of the values that differ.
    is_discrete: Unlisted[bool] = False
    # Whether a side ran in f32 only in part, so that its error is understated.
    is_coarse: Unlisted[bool] = False
    # The error of each side's worst row, if only that makes B less precise.
    row_errors: Unlisted[Sides[float] | None] = None
    # Whether the figures are of values that were scaled to one size.
    is_scaled: Unlisted[bool] = False


@fast_dataclass
class Matched:
    """How many of B's tensors have a twin in A."""

    count: int
    of: int


@fast_dataclass
class GapAlong:
    """One of B's tensors, and how far its worst row is from the nearest that A has."""

    module: str
    gap: float
    tolerance: float
    # Whether it is the first that differs, or comes after that.
    has_parted: bool
    # B's model call, from 1.
    call: int


@fast_dataclass(kw_only=True)
class DiffRecord:
    verdict: Verdict
    model: Sides[str]
    dtype: Sides[str]
    # The format of the shadows, and so of `gap.f32`.
    wide_dtype: str
    calls: Sides[int]
    # The numbers of the calls, from 1, that show a verdict other than `rounding`.
    call: Sides[int] | None
    # Those of the first of `outputs`, which decides the verdict.
    gap: Gap
    error: Sides[float]
    # The largest of the outputs'. A bug that moves each row by less is missed.
    tolerance: float
    outputs: list[OutputGap]
    matched: Matched
    last_agreeing: Sides[Place | None] | None = None
    first_differing: Sides[Place | None] | None = None
    # The names of a weight that differs.
    weight: Sides[str | None] | None = None
    findings: list[Finding]
    # For `less-precise`: the tracer's cause and remedy.
    why: str | None = None
    remedy: str | None = None
    along: Unlisted[list[GapAlong]] = field(default_factory=list)
