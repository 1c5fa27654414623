"""What `scan` returns."""

from typing import Literal

from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.report.fields import Omissible
from bf16cli.report.records import Finding

# What harms a tensor beyond plain rounding.
TensorCause = Literal["overflow", "outliers", "underflow", "clipping"]


@fast_dataclass(kw_only=True)
class Effect:
    """What the cast does to one tensor, or to all. docs/scan.md describes each key."""

    count: int
    min: float | None = None
    max: float | None = None
    # The first is infinite if a value overflows. The second covers the values that stay finite.
    rel_l2: float | None = None
    rel_l2_finite: float | None = None
    overflow: int = 0
    inf_to_nan: int = 0
    clipped: int = 0
    underflow: int = 0
    subnormal: int = 0
    nan: int = 0
    inf: int = 0
    exact: bool | None = None
    distinct_after: int | None = None
    # How many values a step of --update cannot change.
    stuck: Omissible[int] = None
    # How many steps of a tensor of steps are not zero.
    steps: Omissible[int] = None
    # The relative L2 error of the weights' change, against the tensor of steps.
    update_error: Omissible[float] = None
    # It includes the scales.
    bits_per_weight: float | None = None
    blocks: Omissible[int] = None
    clipped_blocks: int = 0
    # The share of the squared error that comes from clipped values.
    clipping_share: Omissible[float] = None
    # How many values become zero in blocks that are mostly zeroed, and those blocks' largest value.
    crushed: Omissible[int] = None
    outlier: Omissible[float] = None
    # The error without the outliers, if they make `rel_l2` far smaller.
    rel_l2_ordinary: Omissible[float] = None


@fast_dataclass(kw_only=True)
class TensorScan(Effect):
    name: str
    dtype: str
    shape: tuple[int, ...]
    skipped: bool = False
    cause: TensorCause | None = None


@fast_dataclass(kw_only=True)
class ScanTotal(Effect):
    tensors: int


@fast_dataclass
class ExponentCount:
    exponent: int
    count: int


@fast_dataclass(kw_only=True)
class ScanRecord:
    dtype: str
    rounding: str
    tensors: list[TensorScan]
    total: ScanTotal
    findings: list[Finding]
    exponents: list[ExponentCount]
    # The step, or the name of the steps.
    update: Omissible[float | str] = None
    scale_rule: Omissible[str] = None
    # What the scanned tensors take as they are stored.
    stored_bytes: int
