"""The parts that several records share."""

from dataclasses import field
from typing import TYPE_CHECKING, Annotated

from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.report.fields import Omissible, Unlisted
from bf16cli.report.ids import Id

if TYPE_CHECKING:
    from bf16cli.formats.arrays import Array


@fast_dataclass
class Finding:
    id: Id
    count: int
    message: str
    # Of `cast-inputs`: the output's relative L2 error against the inputs as given.
    rel_l2: Omissible[float] = None


@fast_dataclass
class ErrorSize:
    max: float
    mean: float
    rms: float


@fast_dataclass
class RelativeError(ErrorSize):
    # Infinite if a NaN or an infinity is on one side only; the second leaves those out.
    l2: float
    l2_finite: float


@fast_dataclass
class UlpError(ErrorSize):
    bias: float


@fast_dataclass
class Bin:
    """The elements whose ULP error is above `low` and at most `high`; the first holds 0 alone."""

    low: float
    high: float
    count: int


@fast_dataclass
class ElementError:
    index: tuple[int, ...]
    inputs: tuple[float, ...]
    reference: float
    result: float
    abs_error: float
    ulp_error: float
    bits: str
    expected: float
    expected_bits: str


@fast_dataclass(kw_only=True)
class Errors:
    measured: int
    abs_error: ErrorSize
    rel_error: RelativeError
    ulp_error: UlpError
    histogram: list[Bin]
    new_nan: int
    new_inf: int
    new_zero: int
    nonfinite_mismatches: int
    nonfinite_inputs: int
    worst: list[ElementError]


@fast_dataclass
class GateResult:
    max_ulp: float | None
    rtol: float | None
    atol: float | None
    failures: int
    # How many elements would fail even if each were correctly rounded.
    floor_failures: int
    passed: bool
    # Of `compare`: one limit, or one for each metric.
    max_error: Omissible[float | dict[str, float]] = None


@fast_dataclass(kw_only=True)
class Subject:
    """What was computed, and on what."""

    op: str
    dtype: str
    compute: str
    rounding: str
    count: int
    shape: tuple[int, ...]
    result_shape: tuple[int, ...]
    input_names: tuple[str, ...] = ()
    parameters: dict[str, float] = field(default_factory=dict)
    direction: str = "forward"
    system: str | None = None
    reduction: str | None = None
    ftz: bool
    is_partly_rounded: Unlisted[bool] = False
    # The inputs that say nothing to a reader, such as a gradient of 1 that was not given.
    implied_inputs: Unlisted[tuple[str, ...]] = ()


@fast_dataclass
class FormulaStep:
    expression: str
    # The same, with the earlier steps that it uses as #1, #2 and so on.
    short: str
    # The name that the formula gives this part, if any.
    label: str | None
    # For one element, the step's value in the reference and in the format.
    reference: float | None
    result: float | None
    # What this step alone adds: for one element signed, and otherwise the largest.
    added_error: float
    added_ulp: float
    # The error so far, this step's included.
    rel_error_max: float
    rel_error_mean: float
    # Its share of the growth in the final error.
    blame: float
    marks: dict[str, int]
    cure: str | None


@fast_dataclass(kw_only=True)
class Steps:
    """A formula, followed step by step if that was asked for."""

    # Inputs and literals, where the cast changes them.
    operands: Omissible[list[FormulaStep]] = None
    steps: Omissible[list[FormulaStep]] = None
    blame: Annotated[str | None, "omitted without steps"] = None


@fast_dataclass
class ErrorProfile:
    """The largest errors at each value of an input, which is what a plot draws."""

    axis: str
    inputs: "Array"
    ulp: "Array"
    absolute: "Array"


@fast_dataclass
class RegionExample:
    input: float
    reference: float
    result: float


@fast_dataclass
class Region:
    low: float
    high: float
    count: int
    max_abs_error: float
    example: RegionExample


@fast_dataclass
class FailureMap:
    """Failures on a coarse grid, whose columns are the last axis and whose rows are the others."""

    counts: "Array"
    shape: tuple[int, ...]


@fast_dataclass
class Where:
    # The first and the last failing index on each axis.
    box: list[tuple[int, int]]
    message: str
    map: Unlisted[FailureMap | None] = None
    # Whether the failures lie in some rows, the same ones in every batch or head.
    is_by_rows: Unlisted[bool] = False


@fast_dataclass
class Baseline:
    rel_l2: float
    # The output's relative L2 error over that.
    ratio: float | None
