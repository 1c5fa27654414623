"""What an output is held to: a stream of references, and an allowance around them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import field
from enum import IntEnum
from functools import cached_property

from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.formats.arrays import Array, round_array, spacing
from bf16cli.formats.elements import Format
from bf16cli.formats.rounding import Rounding
from bf16cli.report.records import Finding, Subject
from bf16cli.tensors.order import Order
from bf16cli.tensors.tensor import Span, Tensor


class ErrorClass(IntEnum):
    """The least that must be granted to account for an element's value."""

    EXPECTED = 0
    # What f32 arithmetic does in any kernel.
    NOISE = 1
    AS_BASELINE = 2
    # The habits of the frameworks' own kernels.
    CONVENTION = 3
    F32_FORMULA = 4
    FLUSHED = 5
    ROUNDED_CONSTANT = 6
    ROUNDED_STEPS = 7
    # One step from any of those. Many such are a fault if they lean one way.
    ONE_STEP_OUTSIDE = 8
    OUTSIDE = 9


# Under 16 results, chance can put all errors on one side (once in 30,000 outputs), so they show
# neither noise nor bias. They may then err by 4 roundings, each of half an epsilon at worst. In
# bf16 that is 1.6%, the tolerance of torch.testing.assert_close.
FEW_RESULTS, EPSILONS_OF_FEW = 16, 2


@fast_dataclass
class ReferenceBatch:
    """Consecutive ones. An input is an array of their length, or of one value."""

    start: int
    reference: Array
    # The reference as the output should hold it. None if that is just the nearest value.
    expected: Array | None
    inputs: Mapping[str, Array] = field(default_factory=dict)
    rounded: Mapping[str, Array] = field(default_factory=dict)


class ReferenceSample(ABC):
    """A standard at some positions."""

    positions: Array

    @property
    @abstractmethod
    def exact(self) -> Array:
        """The references in f64."""

    @abstractmethod
    def error_classes(self, got: Array) -> Array:
        """The class of each value's error, were it not the expected one."""

    @cached_property
    def baseline(self) -> Array | None:
        """A trusted result, whose errors then take the place of the format's as the measure."""
        return None

    @property
    def first_input(self) -> Array:
        """The input that varies with each result, or else the reference."""
        return self.exact

    @property
    def identities(self) -> Array:
        """Equal where two elements are the same problem, and so have the same error."""
        return self.exact

    @property
    def rows(self) -> Array:
        """Equal where two elements may share a rounding, such as that of a softmax's sum."""
        return self.positions

    @property
    def noise(self) -> Array | float:
        """The most that a kernel's own rounding adds to a mistake, if that is known."""
        return math.inf

    def expected(self, reference: "Reference") -> Array:
        """A stochastic draw belongs to a stream of batches, so here it is the nearest value."""
        return round_array(self.exact, reference.fmt, reference.repeatable_rounding)

    def error_units(self, fmt: Format) -> Array:
        """What a sound kernel's error at each position is in proportion to."""
        return spacing(self.exact, fmt)

    def bias_units(self, fmt: Format) -> Array:
        """About what a sound kernel errs at each position, and no less than a step."""
        return self.error_units(fmt)

    def framework_results(self) -> Iterator[Array]:
        """The values that their own kernels give, where those are known to the bit."""
        return iter(())

    def biased_framework_results(self) -> Iterator[Array]:
        """Results that have as much of a bias as a sound kernel may."""
        return self.framework_results()

    def usual_in(self, error_class: ErrorClass, got: Array) -> str | None:
        """The frameworks that have this habit."""
        return None


class Reference(ABC):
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
    # Without the op, only the errors' size suggests what is rounding.
    knows_the_op = True
    # The mean error, in steps, that the allowance may hide beyond that of the frameworks' kernels.
    # Infinite where a sound kernel's bias may fill the allowance.
    most_bias = 0.1
    # A part that errs by under this share of its values may only be noisier than the rest, and not
    # misplaced. Where each result is known to about a step, any clear error is evidence.
    most_noise = 0.0
    # Why a sound kernel's results differ, if f32 arithmetic is not all of it.
    noise_message = ""
    # Whether the allowance is so sure that an error of one step beyond it fails by itself.
    holds_each_step = False
    # A sample is drawn in stretches of this many outputs, and may hold this many stretches.
    run_length, most_sampled_runs = 256, 512
    # Whether elements can be graded after their batch has passed, and how many stretches at once.
    can_classify_later, most_classified_runs = True, 128

    @abstractmethod
    def tasks(self) -> list[Span]: ...

    @abstractmethod
    def batches(self, span: Span) -> Iterator[ReferenceBatch]: ...

    def exact_values(self, span: Span) -> Iterator[tuple[int, Array]]:
        """The references alone, each batch with its first position."""
        return ((batch.start, batch.reference) for batch in self.batches(span))

    @abstractmethod
    def at(self, positions: Array) -> ReferenceSample: ...

    @property
    def repeatable_rounding(self) -> Rounding:
        return self.rounding.for_inputs() if self.rounding.is_random else self.rounding

    def findings(self, mismatches: int) -> list[Finding]:
        """What there is to say of the standard itself."""
        return []
