"""What the analyses return. Field names are the JSON keys."""

from dataclasses import dataclass
from typing import Annotated, TypeAlias, TypeVar

T = TypeVar("T")
# A field whose keys stand among its parent's in JSON.
Inline: TypeAlias = Annotated[T, "inline"]
# A field that JSON leaves out while it is None.
Omissible: TypeAlias = Annotated[T | None, "omissible"]


@dataclass(frozen=True)
class Finding:
    id: str
    count: int
    message: str


@dataclass(frozen=True)
class AbsoluteError:
    max: float
    mean: float
    rms: float


@dataclass(frozen=True)
class RelativeError:
    max: float
    mean: float
    rms: float
    l2: float


@dataclass(frozen=True)
class UlpError:
    max: float
    mean: float
    rms: float
    bias: float


@dataclass(frozen=True)
class Bin:
    """The elements whose ULP error is above `low` and at most `high`; the first holds 0 alone."""

    low: float
    high: float
    count: int


@dataclass(frozen=True)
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


@dataclass(frozen=True)
class Errors:
    measured: int
    abs_error: AbsoluteError
    rel_error: RelativeError
    ulp_error: UlpError
    histogram: list[Bin]
    new_nan: int
    new_inf: int
    new_zero: int
    nonfinite_mismatches: int
    nonfinite_inputs: int
    worst: list[ElementError]


@dataclass(frozen=True)
class GateResult:
    max_ulp: float | None
    rtol: float | None
    atol: float | None
    failures: int
    # How many elements would fail even if each were correctly rounded.
    floor_failures: int
    passed: bool


@dataclass(frozen=True)
class Subject:
    """What was computed, and on what."""

    op: str
    dtype: str
    compute: str
    rounding: str
    count: int
    shape: tuple[int, ...]
    result_shape: tuple[int, ...]
    input_names: tuple[str, ...]
    parameters: dict[str, float]
    direction: str
    system: str | None
    reduction: str | None
    ftz: bool


@dataclass(frozen=True)
class TraceStep:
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


@dataclass(frozen=True)
class Trace:
    # Inputs and literals, where the cast changes them.
    operands: list[TraceStep]
    steps: list[TraceStep]
    blame: str | None
