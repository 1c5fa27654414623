"""The computation of a matmul or an attention."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from itertools import combinations
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from bf16cli.errors import ShapeError
from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.formats.arrays import Array, round_array
from bf16cli.formats.elements import F32
from bf16cli.reference.attention import Attention, bind_attention
from bf16cli.reference.blocked import Contraction
from bf16cli.reference.computation import CastChoices, Computation, SumsOfProducts
from bf16cli.reference.formula.loop import Evaluation
from bf16cli.reference.matmul import Matmul, bind_matmul
from bf16cli.stats.workers import Workers
from bf16cli.tensors.order import Order
from bf16cli.tensors.pairing import describe, fits, is_array
from bf16cli.tensors.tensor import Span, Tensor
from bf16cli.text import shape_text

if TYPE_CHECKING:
    from bf16cli.reference.contraction import ContractionReference
    from bf16cli.reference.emulation import Emulation

# How many results each variant is tried on.
_SAMPLE_SIZE = 8192
# A sum without terms has only the bound for flushed subnormals, 2**-126 for each zero that it adds.
_EMPTY_SUM_BOUND = 2.0**-100


@fast_dataclass(kw_only=True, eq=False)
class ContractionComputation(Computation):
    # What one matrix of the result is called.
    matrix_noun: ClassVar[str]

    @property
    @abstractmethod
    def _uncast(self) -> Contraction[Any]:
        """The contraction of the inputs as they are given."""

    def _is_wide(self, name: str) -> bool:
        """Whether a cast would change the input. One in a narrow format keeps that format."""
        tensor = self.inputs[name]
        is_wide_type = tensor.element.is_float and not tensor.narrow_format
        return is_wide_type and not tensor.is_exact_in(self.fmt)

    @cached_property
    def _wide_names(self) -> list[str]:
        return list(filter(self._is_wide, self.inputs))

    @cached_property
    def _cast_names(self) -> list[str]:
        names = (name for name in self.inputs if name not in self.method.uncast)
        return list(filter(self._is_wide, names))

    @cached_property
    def _contraction(self) -> Contraction[Any]:
        return self._uncast.casting(self._cast_names, self.fmt)

    @property
    def parameters(self) -> Mapping[str, float]:
        return self._uncast.parameters

    @property
    def order(self) -> Order:
        return Order.plain(self._uncast.shape)

    @property
    def block_axes(self) -> Mapping[str, int]:
        return self._uncast.summed_axes

    def _empty_shapes(self, is_transposed: bool) -> list[tuple[int, ...]]:
        first, last = (self.inputs[self.op.inputs[at].name].shape for at in (0, -1))
        width = last[-2:-1] if is_transposed else last[-1:]
        return [first[:-1] + width * (len(last) > 1)]

    def suitable(self, workers: Workers) -> Workers:
        return workers.beside_blas()

    @property
    @abstractmethod
    def reference(self) -> "ContractionReference":
        """`op` needs no error bound, and `check` no emulation, so each is loaded on demand."""

    def emulation(self, probes: Mapping[str, Evaluation], has_alternatives: bool) -> "Emulation":
        from bf16cli.reference.contraction_emulation import ContractionEmulation

        return ContractionEmulation(self._contraction, self.method, has_alternatives)

    def sample_positions(self) -> Array:
        return self._uncast.drawn(_SAMPLE_SIZE)

    def exact_at(self, positions: Array) -> Array:
        return self._contraction.exact_at(positions)

    def _result_tasks(self) -> list[Span]:
        return self._contraction.bands()

    def _result_batches(self, task: Span) -> Iterator[tuple[int, Array]]:
        contraction = self._contraction
        exact, start = contraction.exact(contraction.block_of(task)), task[0] * contraction.width
        yield start, round_array(exact.ravel(), self.fmt, self.method.rounding, start)

    def for_output(self, got: Tensor, wants_equal_shapes: bool) -> Self:
        shape = self._uncast.shape
        if not fits(got, shape) or (wants_equal_shapes and is_array(got) and got.shape != shape):
            raise ShapeError(
                f"Shapes do not match: {describe(got)}, but {self.op.name} gives"
                f" {shape_text(shape)} here."
            )
        return self

    def cast_choices(self) -> CastChoices:
        """Kernels cast any of their wide inputs. With an f32 output, they cast all of them."""
        wide = self._wide_names
        sizes = [len(wide)] if self.fmt is F32 else range(len(wide) + 1)
        first, *others = (
            tuple(name for name in self.inputs if name not in cast)
            for size in sizes
            for cast in combinations(wide, size)
        )
        return CastChoices(first, others, is_first_usual=False)

    @property
    def cast_inputs(self) -> Mapping[str, Tensor]:
        return {name: self.inputs[name] for name in self._cast_names}

    @property
    def castable_inputs(self) -> Mapping[str, Tensor]:
        return {name: self.inputs[name] for name in self._uncast.summed_axes}

    @property
    def runs_on_tensor_cores(self) -> bool:
        return True

    def typical_error_bound(self) -> tuple[float, float] | None:
        exact, error_bound, _ = self.reference.random_sample.bounded
        has_terms = np.isfinite(exact) & (error_bound > _EMPTY_SUM_BOUND)
        if not has_terms.any():
            return None
        return float(np.median(error_bound[has_terms])), float(np.median(np.abs(exact[has_terms])))

    def nonfinite_inputs(self) -> int:
        return self._uncast.nonfinite_inputs()

    @property
    def stacked_matrix(self) -> str | None:
        return self.matrix_noun if math.prod(self._uncast.shape[:-2]) > 1 else None


@fast_dataclass(kw_only=True, eq=False)
class MatmulComputation(ContractionComputation):
    matrix_noun = "matrix"
    transposes_b: bool

    @cached_property
    def _uncast(self) -> Matmul:
        return bind_matmul(self.inputs, self.transposes_b)

    @cached_property
    def reference(self) -> "ContractionReference":
        from bf16cli.reference.contraction import MatmulReference

        return MatmulReference(self._contraction, self.method)

    def shapes_of_empty_result(self) -> list[tuple[int, ...]]:
        return self._empty_shapes(self.transposes_b)

    def sums_of_products(self) -> SumsOfProducts:
        matmul = self._uncast.casting(self._cast_names, self.fmt)
        sample = self.reference.random_sample
        (norms,) = matmul.gathered(lambda block: [matmul.norms(block)], sample.positions)
        sums = sample.exact - matmul.bias_at(sample.positions)
        return SumsOfProducts(sample.positions, sample.exact, sums, norms, matmul.depth)


@fast_dataclass(kw_only=True, eq=False)
class AttentionComputation(ContractionComputation):
    matrix_noun = "head"
    # None stands for 1/sqrt(head size).
    scale: float | None
    is_causal: bool

    @cached_property
    def _uncast(self) -> Attention:
        return bind_attention(self.inputs, self.scale, self.is_causal)

    @cached_property
    def reference(self) -> "ContractionReference":
        from bf16cli.reference.contraction import AttentionReference

        return AttentionReference(self._contraction, self.method)

    def shapes_of_empty_result(self) -> list[tuple[int, ...]]:
        return self._empty_shapes(is_transposed=False)

    def with_rounded_parameters(self) -> Self | None:
        scale = self._uncast.scale
        rounded = float(round_array(np.array([scale]), self.fmt)[0])
        return replace(self, scale=rounded) if rounded != scale and math.isfinite(rounded) else None

    @property
    def hint(self) -> str | None:
        has_heads = len(self._uncast.shape) > 2
        return "Check that the heads come before the tokens, as in PyTorch." if has_heads else None
