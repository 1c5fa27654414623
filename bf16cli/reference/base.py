"""The interface that says what the right answer is, whatever the computation.

A `Reference` gives the right values in batches, for one pass over a whole output. At chosen
positions it gives a `ReferenceSample`, which says how a kernel's values could have come about.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import field
from enum import IntEnum
from functools import cached_property

import numpy as np

from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.formats.arrays import Array, round_array, spacing
from bf16cli.formats.elements import Format
from bf16cli.formats.rounding import Rounding
from bf16cli.reference import thresholds
from bf16cli.report.records import Finding, Subject
from bf16cli.tensors.order import Order
from bf16cli.tensors.tensor import Span, Tensor


class ErrorClass(IntEnum):
    """The least serious explanation of an element's value. A later class is a worse one.

    The code compares classes, and these are the comparisons that it makes most:

    - `> NOISE`: f32 arithmetic alone does not give the value.
    - `> FLUSHED`: no kernel gives it that computes in f32 and rounds once.
    - `> ROUNDED_STEPS`: it is outside the error bound.
    """

    # It is the correctly rounded reference.
    EXPECTED = 0
    # The f32 arithmetic of any kernel can give it.
    NOISE = 1
    # It errs about as much as a result that the user trusts.
    AS_BASELINE = 2

    # The next five are known behaviours of the frameworks' own kernels.
    # At a kink, a NaN or an infinity, it is another of the values that are in use.
    CONVENTION = 3
    # A common formula gives it, which cancels or overflows in f32.
    F32_FORMULA = 4
    # A subnormal f32 value became zero.
    FLUSHED = 5
    # A constant was rounded to the output's format.
    ROUNDED_CONSTANT = 6
    # Intermediate results were rounded to the output's format.
    ROUNDED_STEPS = 7

    # It is one ULP from any of those. That passes, unless many such errors go one way.
    ONE_ULP_OUTSIDE = 8
    OUTSIDE = 9


@fast_dataclass(kw_only=True)
class Sampling:
    """How to visit the elements of an output, given what their references cost."""

    # A sample is drawn in runs of this many neighbouring elements, and holds at most so many runs.
    run_length: int = 256
    max_runs: int = 512
    # How many runs are classified at once. With more, the work no longer fits a core's cache.
    max_classified_runs: int = 128
    # Whether a reference is cheap to compute a second time. If not, there is only one pass, and
    # each batch's elements are classified at once, by its own `sample_at`.
    is_cheap_to_repeat: bool = True

    def portions(self, positions: Array) -> list[Array]:
        """The places of these rising positions, in groups that can each be classified at once."""
        most, runs = self.max_classified_runs, positions // self.run_length
        run_starts = np.flatnonzero(runs[1:] != runs[:-1]) + 1
        return np.split(np.arange(positions.size), run_starts[most - 1 :: most])


@fast_dataclass(kw_only=True)
class BoundTraits:
    """What an error bound is like, and so which other tests the errors inside it must pass."""

    # The mean error, in ULP, that a correct kernel may have beyond that of the frameworks' kernels.
    # It is infinite where a correct kernel's bias may fill the bound.
    max_bias: float = field(default_factory=lambda: thresholds.MAX_BIAS)
    # A part of the output that errs by under this share of its values may just be noisier than the
    # rest. It is 0 where each result is known to about a ULP, so that any clear error is evidence.
    min_region_error: float = 0.0
    # Whether the bound is so sure that an element fails even if it is only one ULP outside it.
    is_certain: bool = False
    # Whether the bound is a worst case of rounded intermediate results, which then excuse a large
    # error only if the rest of the output shows such rounding too.
    needs_visible_rounding: bool = True
    # Whether the bound follows the op's own roundings, so that the errors inside it may all go one
    # way, as they do after a rounded constant.
    excuses_one_sided_errors: bool = True
    # Whether the bound is only guessed from the output's own noise. A failure that looks like more
    # of that noise may then be the rounding of a long computation.
    is_guessed: bool = False
    # Why a correct kernel's results differ, if f32 arithmetic is not all of it.
    noise_message: str = ""


@fast_dataclass
class ReferenceBatch:
    """The references of consecutive elements, of which the first has the position `start`."""

    start: int
    reference: Array
    # The reference as the output should hold it. None if that is just the nearest value.
    expected: Array | None
    # The inputs as given, and as the kernel casts them. Each has a value for each element, or one
    # value for all.
    inputs: Mapping[str, Array] = field(default_factory=dict)
    cast_inputs: Mapping[str, Array] = field(default_factory=dict)
    # Does what `Reference.at` does for positions in this batch, from what is already computed.
    sample_at: "Callable[[Array], ReferenceSample] | None" = None


class ReferenceSample(ABC):
    """A reference at some positions. Each array that it takes or gives has an entry for each."""

    positions: Array

    @property
    @abstractmethod
    def exact(self) -> Array:
        """The references in f64."""

    @abstractmethod
    def error_classes(self, got: Array) -> Array:
        """The `ErrorClass` of each value, on the assumption that it is not the expected one."""

    @cached_property
    def baseline(self) -> Array | None:
        """A trusted result, if there is one. Errors are then measured against its errors."""
        return None

    @property
    def first_input(self) -> Array:
        """The input that varies with each result, or else the reference."""
        return self.exact

    @property
    def identities(self) -> Array:
        """A key that is equal for elements with the same inputs, which a kernel treats alike."""
        return self.exact

    @property
    def rows(self) -> Array:
        """A key that is equal for elements that may share a rounding, as of a softmax's sum."""
        return self.positions

    @property
    def replay_noise(self) -> Array | float:
        """The most by which the true fault's model can miss the output. Infinite if not known."""
        return math.inf

    def expected(self, reference: "Reference") -> Array:
        """The values that the output should hold. For stochastic rounding they are the nearest."""
        return round_array(self.exact, reference.fmt, reference.repeatable_rounding)

    def error_units(self, fmt: Format) -> Array:
        """A scale for each element, to which a correct kernel's error there is proportional."""
        return spacing(self.exact, fmt)

    def bias_units(self, fmt: Format) -> Array:
        """About how much a correct kernel errs at each element, and at least one ULP."""
        return self.error_units(fmt)

    def framework_results(self) -> Iterator[Array]:
        """The results of the frameworks' own kernels, where those are known to the bit."""
        return iter(())

    def biased_framework_results(self) -> Iterator[Array]:
        """Results that have as much of a bias as a correct kernel may have."""
        return self.framework_results()

    def usual_in(self, error_class: ErrorClass, got: Array) -> str | None:
        """Names the frameworks whose kernels make errors of this class, if they are known."""
        return None


class Reference(ABC):
    """The right values of a whole output, and what its error bound is like."""

    # What is computed, as the report gives it.
    subject: Subject
    # The output's format, and how results are rounded to it.
    fmt: Format
    rounding: Rounding
    # Positions count the elements in this order, which is the quickest to compute them in.
    order: Order
    # The tensors that it reads.
    tensors: list[Tensor]
    sampling: Sampling
    bound: BoundTraits
    # The input by which plots and ranges of values order the elements.
    axis_name = "reference"
    # Ends the error message for an output that holds values which its format does not have.
    advice_on_wrong_format = ""

    @abstractmethod
    def tasks(self) -> list[Span]:
        """Divides the work into parts, which may run at the same time."""

    @abstractmethod
    def batches(self, span: Span) -> Iterator[ReferenceBatch]:
        """The references of one task, in order."""

    def exact_values(self, span: Span) -> Iterator[tuple[int, Array]]:
        """The same without the expected values: each batch's first position, and its references."""
        return ((batch.start, batch.reference) for batch in self.batches(span))

    @abstractmethod
    def at(self, positions: Array) -> ReferenceSample: ...

    @property
    def repeatable_rounding(self) -> Rounding:
        """The rounding, or rounding to nearest if it is stochastic.

        The random numbers of stochastic rounding belong to a batch, so a sample cannot repeat them.
        """
        return self.rounding.for_inputs() if self.rounding.is_random else self.rounding

    def findings(self, mismatches: int) -> list[Finding]:
        """What there is to say of the reference itself."""
        return []
