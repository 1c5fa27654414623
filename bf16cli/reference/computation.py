"""An op or a formula, bound to its inputs and to a method: the one thing that commands work with.

`bind` makes a `Computation`. `check` takes its `reference`, and `op` and `eval` its `emulation`.
A computation is never changed. Its `with_...` methods return variants, which `check` tries in order
to find out what a kernel really computes.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple, Self

from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.formats.arrays import Array
from bf16cli.formats.elements import Format
from bf16cli.ops.op import Op
from bf16cli.reference.method import Method, Replay
from bf16cli.reference.results import Results
from bf16cli.report.ids import Id
from bf16cli.stats.workers import Workers
from bf16cli.tensors.order import Order
from bf16cli.tensors.tensor import Span, Tensor

if TYPE_CHECKING:
    from bf16cli.reference.base import Reference
    from bf16cli.reference.emulation import Emulation
    from bf16cli.reference.formula.bound_call import BoundCall
    from bf16cli.reference.formula.loop import Evaluation


class CastChoices(NamedTuple):
    """Which inputs a kernel may keep wide. Each choice names those that it does not cast."""

    # The choice that is tried first, and wins a tie.
    first: tuple[str, ...]
    others: list[tuple[str, ...]]
    # Whether kernels usually make the first choice, so that another needs clear evidence.
    is_first_usual: bool


class KnownBehaviour(NamedTuple):
    """One variant of a known way to give up precision, such as a sum that is split in four.

    It is a fault unless the user allows it or a GPU cannot avoid it.
    """

    id: Id
    description: str
    # The computation of a kernel that has it.
    computation: "Computation"
    replay: Replay
    # The id under which a verdict against its reference reports its errors. `id` then replaces it.
    reported_as: Id = Id.F32_FORMULA
    # A kernel that does not have it, but whose errors fit that error bound too.
    look_alike: "Computation | None" = None


class SumsOfProducts(NamedTuple):
    """Some results that are each one long sum, described well enough to model an accumulator."""

    positions: Array
    exact: Array
    # Each sum without its bias, and the L2 norm of its terms.
    sums: Array
    norms: Array
    term_count: int


@fast_dataclass(kw_only=True, eq=False)
class Computation(ABC):
    op: Op
    # The inputs as the user gave them.
    inputs: Mapping[str, Tensor]
    method: Method

    # What is computed.

    @property
    def fmt(self) -> Format:
        return self.method.fmt

    @property
    @abstractmethod
    def parameters(self) -> Mapping[str, float]: ...

    @property
    @abstractmethod
    def order(self) -> Order:
        """The shape of the result, and the order in which its elements are computed."""

    @property
    def bound_call(self) -> "BoundCall | None":
        """Its formula, whose operations can be followed one by one. None if it has no such form."""
        return None

    @property
    @abstractmethod
    def block_axes(self) -> Mapping[str, int]:
        """The inputs that a scaled format holds, each with the axis along which its blocks lie."""

    @abstractmethod
    def shapes_of_empty_result(self) -> list[tuple[int, ...]]:
        """The shapes that the result may have when an input has no elements."""

    # The ways to compute it.

    def suitable(self, workers: Workers) -> Workers:
        """The workers, limited to as many as help with this computation."""
        return workers

    @property
    @abstractmethod
    def reference(self) -> "Reference":
        """The right answer and its error bound."""

    @abstractmethod
    def emulation(self, probes: Mapping[str, "Evaluation"], has_alternatives: bool) -> "Emulation":
        """The computation in its format, beside the right answer.

        `probes` are further evaluations of its `bound_call` that each batch is to hold.
        """

    @abstractmethod
    def sample_positions(self) -> Array:
        """Some positions in `order`, on which variants are quick to try."""

    @abstractmethod
    def exact_at(self, positions: Array) -> Array:
        """The results in f64."""

    @abstractmethod
    def _result_tasks(self) -> list[Span]: ...

    @abstractmethod
    def _result_batches(self, task: Span) -> Iterator[tuple[int, Array]]:
        """Each batch's first position, and the values that a kernel is expected to store there."""

    def expected_results(self, workers: Workers) -> Tensor:
        results = Results(self.fmt, self.order)

        def write(task: Span) -> None:
            for start, values in self._result_batches(task):
                results.put(start, values)

        list(workers.map("writing", write, self._result_tasks()))
        return results.tensor()

    # Its variants.

    @abstractmethod
    def for_output(self, got: Tensor, wants_equal_shapes: bool) -> Self:
        """The variant whose result has the output's shape. Raises `ShapeError` if there is none."""

    def with_inputs(self, inputs: Mapping[str, Tensor]) -> Self:
        """With some of its inputs replaced."""
        return replace(self, inputs={**self.inputs, **inputs})

    def with_method(self, method: Method) -> Self:
        return replace(self, method=method)

    def with_uncast(self, names: Iterable[str]) -> Self:
        """With just these inputs used as they are given, and the others cast to the format."""
        method = replace(self.method, uncast=tuple(names))
        return self if method == self.method else self.with_method(method)

    def without_casts(self) -> Self:
        """With every input used as it is given."""
        names = (*self.castable_inputs, *self.cast_inputs, *self.method.uncast)
        return self.with_uncast(dict.fromkeys(names))

    def with_pytorch_defaults(self) -> Self | None:
        """With PyTorch's defaults for the parameters that were not given, if those are not ours."""
        return None

    def with_rounded_parameters(self) -> Self | None:
        """With its parameters rounded to the format, if its error bound does not allow for that."""
        return None

    def with_wide_constants(self) -> Self | None:
        """With an error bound that allows for no rounded constant, if its own allows for some."""
        return None

    def with_scales_taken_out(self) -> Self | None:
        """For a kernel that took fp8 inputs, if the wide ones are such values times a scale."""
        return None

    @property
    def has_hidden_scales(self) -> bool:
        """Whether it is a result of `with_scales_taken_out`."""
        return False

    # The known behaviours that its kernels may have.

    @property
    @abstractmethod
    def unavoidable(self) -> Set[Id]:
        """Those that a GPU cannot avoid for such inputs and such an output."""

    @abstractmethod
    def behaviours(self, ids: Set[Id]) -> Iterator[KnownBehaviour]:
        """Every variant of those with these ids."""

    @abstractmethod
    def replays_at(self, variants: Sequence[Self], positions: Array) -> list[Array]:
        """The results of each variant, which must be that of a behaviour that can be replayed."""

    def noise_at(self, positions: Array) -> Array | None:
        """How far a kernel may be from a replay of it. None if a replay gives every bit."""
        return None

    # How kernels cast its inputs. These are asked of the result of `for_output`.

    @abstractmethod
    def cast_choices(self) -> CastChoices: ...

    @property
    @abstractmethod
    def cast_inputs(self) -> Mapping[str, Tensor]:
        """The inputs that its cast to the format changes, as they were given."""

    @property
    @abstractmethod
    def castable_inputs(self) -> Mapping[str, Tensor]:
        """The inputs that a kernel may cast to some other format than the output's."""

    @property
    def runs_on_tensor_cores(self) -> bool:
        """If it does, kernels often cast its inputs to bf16 or tf32 without being asked to."""
        return False

    # What it can add to a verdict. By default it adds nothing.

    def results_with_rounded_constants(self, positions: Array) -> list[Array]:
        """The extremes that rounded constants can give, where the error bound allows for those."""
        return []

    def typical_error_bound(self) -> tuple[float, float] | None:
        """The median error bound and the median result, if cancellation can make them alike."""
        return None

    def sums_of_products(self) -> SumsOfProducts | None:
        """A random sample of the results, if each is a single sum of products."""
        return None

    def nonfinite_inputs(self) -> int | None:
        """How many input values are NaN or infinite. None if batches carry their own inputs."""
        return None

    @property
    def stacked_matrix(self) -> str | None:
        """If the result is a stack of independent matrices, what one of them is called."""
        return None

    @property
    def hint(self) -> str | None:
        """What the user may have got wrong in the call, should most of an output be wrong."""
        return None
