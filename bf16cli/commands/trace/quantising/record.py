"""What quantising a model in one format does to its output."""

from collections.abc import Mapping
from dataclasses import field

from bf16cli.commands.trace.record import Remedy, TraceRecord
from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.report.fields import Unlisted


@fast_dataclass(kw_only=True)
class KeptWide(Remedy):
    """Its `keep_f32` are the layers that stay as they are, whatever their type."""

    # Their share of the weights that would be cast, and the figures with them kept.
    kept_share: float
    bits_per_weight: float
    top1_flips: int | None


@fast_dataclass
class Weights:
    """How many values the model's parameters have."""

    total: int
    cast: int
    # The layers that hold the cast ones, and the type that most of those have.
    layers: int
    dtype: str


@fast_dataclass(kw_only=True)
class QuantisedRecord(TraceRecord):
    """Its `error` is over the `rows` of `pooled_calls` calls, and its shares are those of one."""

    remedy: KeptWide | None = None
    # Of the cast weights, with their scales.
    bits_per_weight: float
    # The rows whose largest value has moved. None if the output has no rows.
    top1_flips: int | None
    rows: int
    pooled_calls: int
    weights: Weights
    # The layers that `skip` left as they are.
    skipped: list[str]
    activations: str | None
    # The share of the cast weights that a remedy may keep, and the share that each layer has.
    keep: Unlisted[float]
    sizes: Unlisted[Mapping[str, float]] = field(default_factory=dict)
