"""The computation of a matmul or an attention."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import replace
from functools import cached_property
from itertools import combinations
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from bf16cli.errors import ShapeError
from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.formats.arrays import Array, round_array
from bf16cli.formats.elements import F32, Format
from bf16cli.reference.accumulator_formats import ACCUMULATOR_IDS
from bf16cli.reference.attention import Attention, bind_attention
from bf16cli.reference.blocked import Contraction, KnownKernel
from bf16cli.reference.computation import CastChoices, Computation, KnownBehaviour, SumsOfProducts
from bf16cli.reference.formula.loop import Evaluation
from bf16cli.reference.matmul import Matmul, bind_matmul
from bf16cli.reference.operand_scales import (
    SCALE_NAMES,
    fp8_format_of_heads,
    has_many_magnitudes,
    with_scale_taken_out,
)
from bf16cli.report.ids import Id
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
_AXES_HINT = (
    "Check that the heads come before the tokens, as in PyTorch. flash-attn has them after, so give"
    " its inputs and its output with `.transpose(1, 2)`."
)


@fast_dataclass(kw_only=True, eq=False)
class ContractionComputation(Computation):
    # What one matrix of the result is called.
    matrix_noun: ClassVar[str]
    # A way to give up precision that the kernel is known to have.
    kernel: KnownKernel | None = None
    # Whether its wide inputs were found to be fp8 values times a scale.
    has_hidden_scales: bool = False

    @property
    @abstractmethod
    def _uncast(self) -> Contraction[Any]:
        """The contraction of the inputs as they are given."""

    def _is_wide(self, name: str) -> bool:
        """Whether a cast would change the input. A narrow one or a scale keeps its format."""
        tensor = self.inputs[name]
        is_wide_type = tensor.element.is_float and not tensor.narrow_format
        is_wide_type &= name not in SCALE_NAMES.values()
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
        """It is loaded on demand, since `op` needs no error bound."""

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

    @property
    def unavoidable(self) -> Set[Id]:
        return set()

    @abstractmethod
    def _known_kernels(self, ids: Set[Id]) -> Iterator[KnownKernel]:
        """Every variant with one of these ids. Few checks need any, so they load on demand."""

    def behaviours(self, ids: Set[Id]) -> Iterator[KnownBehaviour]:
        for kernel in self._known_kernels(ids) if ids else ():
            variant = replace(self, kernel=kernel)
            yield KnownBehaviour(kernel.id, kernel.description, variant, kernel.replay)

    def replays_at(self, variants: Sequence[Self], positions: Array) -> list[Array]:
        runs = [variant.kernel.run for variant in variants if variant.kernel]
        values = np.empty((len(runs), positions.size))
        # To read a piece takes longer than to replay it.
        for at, piece, picks in self._contraction.pieces(positions):
            values[:, at] = [run(piece).ravel()[picks] for run in runs]
        return list(values)

    def noise_at(self, positions: Array) -> Array:
        return self.reference.at(positions).bounded.error_bound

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

        return MatmulReference(self._contraction, self.method, self.kernel)

    def shapes_of_empty_result(self) -> list[tuple[int, ...]]:
        return self._empty_shapes(self.transposes_b)

    def with_scales_taken_out(self) -> Self | None:
        if self._uncast.scales or all(self._uncast.fp8_formats):
            return None
        inputs = {}
        for name, fp8 in zip("ab", self._uncast.fp8_formats, strict=True):
            if not fp8:
                if not (parts := with_scale_taken_out(self.inputs[name])):
                    return None
                inputs[name], inputs[SCALE_NAMES[name]] = parts
        return replace(self.with_inputs(inputs), has_hidden_scales=True)

    @property
    def unavoidable(self) -> Set[Id]:
        return {Id.SHORT_ACCUMULATOR} if all(self._uncast.fp8_formats) else set()

    def _known_kernels(self, ids: Set[Id]) -> Iterator[KnownKernel]:
        from bf16cli.reference import known_kernels

        matmul, depth = self._uncast, self._uncast.depth
        if Id.SHORT_ACCUMULATOR in ids:
            yield from known_kernels.fp8_sums(matmul)
            # With fp8 inputs it passes unasked, so only what the hardware does may count.
            yield from () if self.unavoidable else known_kernels.short_sums(depth)
        for fmt, cause in ACCUMULATOR_IDS.items():
            yield from known_kernels.narrow_sums(fmt, depth) if cause in ids else ()
        if Id.SPLIT_K_ROUNDED in ids:
            yield from known_kernels.rounded_parts(depth, known_kernels.part_lengths(depth))
            if self.fmt in ACCUMULATOR_IDS:
                yield from known_kernels.parts_added_in_place(depth, self.fmt)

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
    # The format that V had before it was scaled, if it is known to have had one.
    stored_v: Format | None = None

    @cached_property
    def _uncast(self) -> Attention:
        attention = bind_attention(self.inputs, self.scale, self.is_causal)
        return replace(attention, stored_v=self.stored_v)

    @cached_property
    def reference(self) -> "ContractionReference":
        from bf16cli.reference.contraction import AttentionReference

        return AttentionReference(self._contraction, self.method, self.kernel)

    def shapes_of_empty_result(self) -> list[tuple[int, ...]]:
        return self._empty_shapes(is_transposed=False)

    def with_scales_taken_out(self) -> Self | None:
        """An fp8 kernel casts its softmax weights to V's format, which widens the bound greatly.

        So this is assumed only if Q, K and V are all fp8 values times a scale.
        """
        v = self.inputs["v"]
        if v.narrow_format or not has_many_magnitudes(v):
            return None
        formats = [fp8_format_of_heads(self.inputs[name]) for name in "qkv"]
        if not all(formats):
            return None
        return replace(self.without_casts(), stored_v=formats[-1], has_hidden_scales=True)

    def _known_kernels(self, ids: Set[Id]) -> Iterator[KnownKernel]:
        from bf16cli.reference import known_kernels

        if Id.SCORES_ROUNDED in ids:
            yield from known_kernels.rounded_scores()
        for fmt in (fmt for fmt, cause in ACCUMULATOR_IDS.items() if cause in ids):
            yield from known_kernels.narrow_outputs(fmt, self._uncast.depth, self.fmt)

    def with_rounded_parameters(self) -> Self | None:
        scale = self._uncast.scale
        rounded = float(round_array(np.array([scale]), self.fmt)[0])
        return replace(self, scale=rounded) if rounded != scale and math.isfinite(rounded) else None

    @property
    def hint(self) -> str | None:
        has_heads = len(self._uncast.shape) > 2
        return _AXES_HINT if has_heads else None
