"""What `op` and `eval` measure: a computation done in its format, beside the right answer."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import field
from typing import NamedTuple

from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.formats.arrays import Array
from bf16cli.formats.elements import Format
from bf16cli.ops.accumulators import Stall
from bf16cli.report.records import Subject
from bf16cli.tensors.tensor import Span, Tensor


@fast_dataclass
class EmulatedBatch:
    """Consecutive results, from position `start` on."""

    start: int
    # As the format holds them.
    result: Array
    # The right answer for the inputs as given, and for the inputs as cast.
    reference: Array
    exact: Array
    # The results of the other ways to compute it, and of the probes, by their labels.
    alternatives: Mapping[str, Array] = field(default_factory=dict)
    probes: Mapping[str, Array] = field(default_factory=dict)
    # Each result's own inputs, as given and as cast. An array is as long as the batch, or holds one
    # value for all. Both are empty where a result depends on many values of an input.
    inputs: Mapping[str, Array] = field(default_factory=dict)
    rounded: Mapping[str, Array] = field(default_factory=dict)
    stalls: Sequence[Stall] = ()


class SampledAlternatives(NamedTuple):
    reference: Array
    alternatives: Mapping[str, Array]


class ReducedLoss(NamedTuple):
    reference: float
    result: float
    # The stalls of the reduction's own sum. None if it was added up in f64.
    stalls: Sequence[Stall] | None


class Emulation(ABC):
    subject: Subject
    # The tensors that it reads.
    tensors: list[Tensor]
    # The inputs that are measurements, unlike targets and masks, which are exact by nature.
    data: list[Tensor]
    # The format of its sums, if it has any.
    accumulator: Format | None
    # What places a result on a plot's x axis.
    axis_name = "reference"
    # Whether the results are worth listing one by one when there are few.
    lists_results = True
    # Whether the totals of all results and of all references mean something, as they do for a loss.
    has_totals = False
    # Whether finite inputs can overflow f64. If not, an infinite reference is a pole, like log(0).
    may_overflow_f64 = False

    @abstractmethod
    def tasks(self) -> list[Span]: ...

    @abstractmethod
    def batches(self, task: Span) -> Iterator[EmulatedBatch]: ...

    def sampled_alternatives(self) -> SampledAlternatives | None:
        """The other ways to compute it, where they are too slow to run in every batch."""
        return None

    def reduced_loss(self, result_total: float, reference_total: float) -> ReducedLoss | None:
        """The one number that a loss is reduced to, given the totals of all its batches."""
        return None
