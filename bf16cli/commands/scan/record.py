"""What `scan` returns."""

from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.report.fields import Omissible
from bf16cli.report.records import Finding


@fast_dataclass(kw_only=True)
class Effect:
    count: int
    min: float | None = None
    max: float | None = None
    # Infinite if a value overflows; the second is of the values that stay finite.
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
    # The relative L2 error of a tensor of steps, as they arrive.
    update_error: Omissible[float] = None
    # With the scales.
    bits_per_weight: float | None = None
    blocks: Omissible[int] = None
    clipped_blocks: int = 0
    # The share of the squared error that comes from clipped values.
    clipping_share: Omissible[float] = None
    # The values that become zero where most of a block's do, and the largest in such a block.
    crushed: Omissible[int] = None
    outlier: Omissible[float] = None
    # The error of the other values, if outliers make `rel_l2` far smaller than that.
    rel_l2_ordinary: Omissible[float] = None


@fast_dataclass(kw_only=True)
class TensorScan(Effect):
    name: str
    dtype: str
    shape: tuple[int, ...]
    skipped: bool = False
    # What harms it beyond plain rounding, if anything does.
    cause: str | None = None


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


@fast_dataclass(kw_only=True)
class ConversionRecord(ScanRecord):
    output: str
    # The names of what is no tensor, such as an epoch: in the output's metadata, or left out.
    metadata: list[str]
    left_out: list[str]
    # The files without weights that went from the input's folder to the output's.
    copied: list[str]
    # How many tensors had scales applied.
    dequantised: int
