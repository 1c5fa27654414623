"""Matrix products in bands of rows, with B streamed past each band and BLAS doing the work."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import field, replace
from functools import cached_property

import numpy as np

from bf16cli.errors import InputError
from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.formats.arrays import Array, round_array
from bf16cli.formats.elements import BF16, F16, F32, Format
from bf16cli.formats.running_sums import running_sum
from bf16cli.ops.bounds import UNIT
from bf16cli.ops.op import Compute
from bf16cli.reference import bound_thresholds
from bf16cli.reference.blocked import (
    BLOCK,
    BoundedResult,
    Contraction,
    Costs,
    Placed,
    broadcasts_to,
    stacked,
)
from bf16cli.reference.method import Method
from bf16cli.reference.operand_scales import ONE, SCALE_NAMES, fp8_format_of, scale_of_each_element
from bf16cli.tensors.pairing import describe
from bf16cli.tensors.tensor import Span, Tensor, spans
from bf16cli.tensors.views import sliced, transposed
from bf16cli.text import shape_text

# Tiles this wide keep a band's temporaries small.
_TILE = 1024
# The significant bits of the accumulator of Hopper's and Ada's fp8 tensor cores.
_FP8_SUM_BITS = 14
# Hopper's add this many products at once, and Ada's half as many.
_HOPPER_GROUP = 32
# The exponent that is given to zero, so that it is never the largest.
_NO_EXPONENT = -1000


@fast_dataclass
class Terms:
    """The factors of some results, with a row for each result. Its sums leave out the bias."""

    matmul: "Matmul"
    positions: Array
    a: Array
    b: Array

    @cached_property
    def products(self) -> Array:
        products: Array = self.a.astype(np.float64) * self.b
        return products

    @cached_property
    def total(self) -> Array:
        total: Array = self.products.sum(axis=1)
        return total

    @cached_property
    def bias(self) -> Array:
        return self.matmul.bias_at(self.positions)

    @cached_property
    def unscaled(self) -> "Terms":
        return self.matmul.unscaled.terms(self.positions) if self.matmul.scales else self

    @cached_property
    def scales(self) -> Array:
        """The factor that the operands' scales put on each product."""
        if not self.matmul.scales:
            return np.broadcast_to(1.0, self.a.shape)
        return self.matmul.of_scales.terms(self.positions).products

    @cached_property
    def exponents(self) -> Array:
        """The exponent by which a tensor core aligns each product: the sum of its factors'."""
        exponents: Array = np.zeros(self.a.shape, np.int32)
        for factors, fmt in zip((self.a, self.b), self.matmul.fp8_formats, strict=True):
            # A subnormal value is stored with the exponent of the smallest normal one.
            exponents += np.frexp(np.abs(factors).clip(fmt.min_normal if fmt else 0))[1] - 1
        exponents[self.products == 0] = _NO_EXPONENT
        return exponents

    def sums_of(self, group: int) -> Array:
        """The sums of `group` terms at a time, with a row per group and a column per result."""
        starts = np.arange(0, self.a.shape[1], group)
        sums = self.products if group == 1 else np.add.reduceat(self.products, starts, axis=1)
        return sums.T.astype(np.float32, order="C")


def accumulated(fmt: Format, group: int, terms: Terms) -> Array:
    """The results of an accumulator in this format, which is rounded after every `group` terms."""
    total: Array = running_sum(terms.sums_of(group), fmt) + terms.bias
    return total


def _added_by_tensor_core(held: Array, stored: Terms, span: Span, group: int) -> Array:
    """Aligns `group` products and the sum to the largest exponent, truncates each, and adds.

    That is the model of Khattak and Mikaitis (arXiv 2512.07004).
    """
    groups = spans(*span, group)
    starts = [start for start, _ in groups]
    tops = np.maximum.reduceat(stored.exponents[:, : span[1]], starts, axis=1).T
    for (start, stop), top in zip(groups, tops, strict=True):
        largest = np.maximum(top, np.where(held == 0, _NO_EXPONENT, np.frexp(held)[1] - 1))
        unit = np.ldexp(1.0, largest + 1 - _FP8_SUM_BITS)
        units = np.trunc(stored.products[:, start:stop] / unit[:, None]).sum(axis=1)
        fraction, power = np.frexp((units + np.trunc(held / unit)) * unit)
        held = np.ldexp(np.trunc(fraction * 2**_FP8_SUM_BITS), power - _FP8_SUM_BITS)
    return held


def fp8_tensor_core(
    terms: Terms,
    group: int = _HOPPER_GROUP,
    moved_every: int | None = None,
    adds_bias_first: bool = False,
) -> Array:
    """The results of a tensor core that adds `group` products at once.

    A kernel may move the sum to an f32 accumulator every `moved_every` terms, and it applies the
    operands' scales when it does.
    """
    depth = terms.a.shape[1]
    total = np.zeros(terms.positions.size) if adds_bias_first else terms.bias.copy()
    for first, last in spans(0, depth, moved_every or depth):
        held = terms.bias if adds_bias_first and not first else np.zeros(total.size)
        held = _added_by_tensor_core(held, terms.unscaled, (first, last), group)
        total += held * terms.scales[:, first]
    return np.where(np.isfinite(terms.total), total, terms.total + terms.bias)


@fast_dataclass(kw_only=True)
class Matmul(Contraction[Terms]):
    name = "matmul"
    transposes_b: bool
    # For "a" and "b", if they have scales: that of each element, in the shape of the operand.
    scales: Mapping[str, Tensor] = field(default_factory=dict)

    def rows(self, name: str, numbers: Array) -> Array:
        values = super().rows(name, numbers)
        if name not in self.scales:
            return values
        scaled: Array = values.astype(np.float64) * self.of_scales.rows(name, numbers)
        return scaled

    @cached_property
    def unscaled(self) -> "Matmul":
        """The product of the operands as they are stored."""
        return replace(self, scales={})

    @cached_property
    def of_scales(self) -> "Matmul":
        """The product in which each element of A and B is replaced by its scale."""
        ones = {name: stacked(ONE, self.operands[name].shape) for name in "ab"}
        return replace(self, operands={**ones, **self.scales}, scales={}, casts={})

    @cached_property
    def fp8_formats(self) -> tuple[Format | None, ...]:
        """For A and for B, the format of fp8 tensor cores that it has, if any."""
        return tuple(fp8_format_of(self.given[name]) for name in "ab")

    @property
    def has_bias(self) -> bool:
        return "bias" in self.operands

    @property
    def _terms_at_once(self) -> int:
        """How many terms are added at once.

        `bounded` sees the running sum only after each such group. What the sum can gain unseen
        within so few terms is covered by the bound on its noise.
        """
        return max(1, min(max(32, 4 * math.isqrt(self.depth)), BLOCK // self.width))

    @property
    def costs(self) -> Costs:
        return Costs(self.depth + self.width, min(self._terms_at_once, self.depth) * self.width)

    @property
    def summed_axes(self) -> dict[str, int]:
        return {"a": -1, "b": -1 if self.transposes_b else -2}

    def _tiles(self, block: Array) -> Iterator[tuple[slice, Array, Array]]:
        """Some columns of the result, and the parts of A and B for some terms of their sums."""
        a = self.rows("a", block)
        for start, stop in spans(0, self.depth, self._terms_at_once):
            b = self.inner_rows("b", block, start, stop)
            for columns in (slice(*span) for span in spans(0, self.width, _TILE)):
                yield columns, a[..., start:stop], b[..., columns]

    def _summed(self, block: Array, prepare: Callable[[Array], Array], kind: type) -> Array:
        total: Array = np.zeros((*block.shape, self.width), kind)
        for columns, a, b in self._tiles(block):
            total[..., columns] += prepare(a.astype(kind)) @ prepare(b.astype(kind))
        return total

    def _bias(self, block: Array) -> Array | float:
        return self.rows("bias", block) if self.has_bias else 0.0

    def bias_at(self, positions: Array) -> Array:
        if not self.has_bias:
            return np.zeros(positions.size)
        return self.cast("bias", self.operands["bias"].take(positions)).astype(np.float64)

    def exact(self, block: Array) -> Array:
        return self._summed(block, np.asarray, np.float64) + self._bias(block)

    def norms(self, block: Array) -> Array:
        """The L2 norm of each result's terms."""
        return np.sqrt(self._summed(block, np.square, np.float64))

    @cached_property
    def repeats(self) -> float:
        """How often a term recurs in its sum. Equal terms make equal errors."""
        most, scale = 1.0, 2**bound_thresholds.EQUAL_TERM_BITS
        for _, terms, _ in self.pieces(self.drawn(16)):
            fraction, power = np.frexp(terms.products)
            for row in np.ldexp(np.rint(scale * fraction), power):
                counts = np.unique(row[np.isfinite(row) & (row != 0)], return_counts=True)[1]
                most = max(most, float(counts @ counts / max(1, counts.sum())))
        return most

    def bounded(self, block: Array, fmt: Format) -> BoundedResult:
        exact = np.zeros((*block.shape, self.width))
        # The sum of the terms' magnitudes, and the largest magnitude of the running sum.
        mass, peak = np.zeros(exact.shape, np.float32), np.zeros(exact.shape, np.float32)
        for columns, a, b in self._tiles(block):
            so_far = exact[..., columns]
            so_far += a.astype(np.float64) @ b.astype(np.float64)
            mass[..., columns] += np.abs(a) @ np.abs(b)
            np.maximum(peak[..., columns], np.abs(so_far, dtype=np.float32), out=peak[..., columns])
        bias, depth = self._bias(block), self.depth
        # Rounding errors add up as a random walk, which goes further where the same error repeats.
        noise = UNIT * math.sqrt(
            (depth + 1) * max(bound_thresholds.SUM_NOISE_FACTOR**2, self.repeats)
        )
        truncation = bound_thresholds.TRUNCATION_ROUNDINGS * UNIT * depth
        # In any order, no partial sum is larger than (mass + peak) / 2. So the error bound is
        # noise * (mass + peak) / 2 + truncation * peak. It is computed in place.
        error_bound = mass.clip(max=F32.max_value, out=mass)
        error_bound *= noise / 2
        error_bound += np.multiply(peak, noise / 2 + truncation, out=peak)
        # The bias may be in every partial sum, and some kernels flush their subnormal terms.
        error_bound += (noise + truncation) * np.abs(bias) + (depth + 1) * F32.min_normal
        exact += bias
        return BoundedResult(exact, error_bound, exact)

    def computed(self, block: Array, method: Method) -> Array:
        if narrow := method.accumulator:
            total = np.zeros((*block.shape, self.width), np.float32)
            for columns, a, b in self._tiles(block):
                products = (a[:, :, k, None] * b[:, None, k] for k in range(a.shape[2]))
                total[..., columns] = running_sum(products, narrow, total[..., columns])
        else:
            total = self._summed(block, np.asarray, np.float32)
        if method.compute is Compute.STEPWISE and self.has_bias:
            start = int(block[0, 0]) * self.width
            total = round_array(total, method.fmt, method.rounding, start, stream=1)
        return total + self._bias(block)

    def terms(self, positions: Array) -> Terms:
        rows, columns = np.divmod(positions, self.width)
        wanted, row_of = np.unique(rows, return_inverse=True)
        a = self.rows("a", wanted)[row_of]
        # The first row of each matrix is enough to find its B.
        firsts, matrix_of = np.unique(rows - rows % self.height, return_inverse=True)
        b = [
            self.inner_rows("b", firsts[:, None], *span)[matrix_of, :, columns]
            for span in spans(0, self.depth, max(1, BLOCK // (firsts.size * self.width)))
        ]
        return Terms(self, positions, a, np.concatenate(b, axis=1))

    def pieces(self, positions: Array) -> Iterator[Placed[Terms]]:
        for start, stop in spans(0, positions.size, max(1, BLOCK // 2 // self.depth)):
            at = np.arange(start, stop)
            yield at, self.terms(positions[at]), at - start

    def _of_terms(self, span: Span) -> "Matmul":
        """The product that sums only these terms."""

        def cut(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
            axes = {"a": -1, "b": -2}
            return {n: sliced(t, axes[n], span) if n in axes else t for n, t in tensors.items()}

        depth = span[1] - span[0]
        return replace(self, operands=cut(self.operands), scales=cut(self.scales), depth=depth)

    def alternatives(self, positions: Array, fmt: Format) -> dict[str, Array]:
        """All the sums advance together, some terms at a time, so that B is read only once."""
        sums = dict.fromkeys((F32, F16, BF16), np.zeros(positions.size, np.float32))
        exact, held = np.zeros((2, positions.size))
        at_once = _HOPPER_GROUP * max(1, BLOCK // 8 // _HOPPER_GROUP // positions.size)
        for span in spans(0, self.depth, at_once):
            # These terms name the whole product, which has found its operands' formats already.
            part = self._of_terms(span)
            terms = stored = replace(part.terms(positions), matmul=self)
            if self.scales:
                stored = replace(part.unscaled.terms(positions), matmul=self)
            products = terms.sums_of(1)
            sums = {kept: running_sum(products, kept, total) for kept, total in sums.items()}
            held = _added_by_tensor_core(held, stored, (0, len(products)), _HOPPER_GROUP)
            exact += terms.total
        held *= self._of_terms((0, 1)).terms(positions).scales[:, 0]
        totals = {
            "f32 accumulator": sums[F32],
            "14-bit accumulator": np.where(np.isfinite(exact), held, exact),
            "f16 accumulator": sums[F16],
            "bf16 accumulator": sums[BF16],
        }
        bias = self.bias_at(positions)
        return {label: total + bias for label, total in totals.items()}

    @cached_property
    def misread(self) -> "Matmul":
        """The product of a kernel that reads B's memory by columns for rows, or the reverse."""
        b = self.given["b"]
        flipped = replace(b, shape=(*b.shape[:-2], *b.shape[-2:][::-1]))
        other = bind_matmul({**self.given, "b": flipped}, not self.transposes_b)
        return replace(other, casts=self.casts)


def _matrix_shapes(a: Tensor, b: Tensor, transposes_b: bool) -> tuple[tuple[int, ...], ...]:
    """The shapes of the batch, of A and of B. A vector is a row as A, and a column as B."""
    if not a.shape or not b.shape:
        raise InputError(f"matmul needs an axis to sum: {describe(a)}, and {describe(b)}.")
    left = a.shape if len(a.shape) > 1 else (1, *a.shape)
    right = b.shape if len(b.shape) > 1 else (*b.shape, 1)
    if transposes_b and len(b.shape) > 1:
        right = (*right[:-2], right[-1], right[-2])
    mismatch = f"Shapes do not fit a matmul: {describe(a)}, and {describe(b)}."
    if left[-1] != right[-2]:
        advice = ""
        if not a.has_shape or not b.has_shape:
            advice = " Values without a shape count as a vector: save a matrix as .npy."
        elif len(b.shape) > 1 and left[-1] == right[-1]:
            advice = f" They fit {'without' if transposes_b else 'with'} `transpose_b=True`."
        raise InputError(f"{mismatch} It would sum {left[-1]} against {right[-2]} values.{advice}")
    try:
        return np.broadcast_shapes(left[:-2], right[:-2]), left[-2:], right[-2:]
    except ValueError:
        raise InputError(f"{mismatch} Each batch axis must match or be 1.") from None


def bind_matmul(given: Mapping[str, Tensor], transposes_b: bool) -> Matmul:
    a, b = given["a"], given["b"]
    batch, (height, depth), (_, width) = _matrix_shapes(a, b, transposes_b)
    rank = len(b.shape)
    # A vector gives the result no axis.
    shape = (*batch, height) if len(a.shape) > 1 else batch
    shape = (*shape, width) if rank > 1 else shape
    # With one B for all, the batch is only more rows, and B is read far less often.
    if b.count == depth * width:
        batch, height = (), a.count // depth

    def as_operand(name: str, tensor: Tensor) -> Tensor:
        if name == "a":
            return stacked(tensor, (*batch, height, depth))
        if transposes_b and rank > 1:
            tensor = transposed(tensor, (*range(rank - 2), rank - 1, rank - 2))
        matrices = replace(tensor, shape=(*tensor.shape[:-2], depth, width))
        return stacked(matrices, (*batch, depth, width))

    operands = {name: as_operand(name, given[name]) for name in "ab"}
    summed_axes = {"a": -1, "b": -1 if transposes_b or rank == 1 else -2}
    scales = {
        name: as_operand(name, scale_of_each_element(given[key], given[name], summed_axes[name]))
        for name, key in SCALE_NAMES.items()
        if key in given
    }
    if bias := given.get("bias"):
        own = bias.shape if bias.count > 1 else ()
        if not broadcasts_to(own, shape):
            raise InputError(
                f"Shapes do not match: {describe(bias)}, but the product has shape"
                f" {shape_text(shape)}. A bias is broadcast from the last axis back."
            )
        expanded = stacked(replace(bias, shape=own), shape)
        operands["bias"] = replace(expanded, shape=(*batch, height, width))
    return Matmul(
        given=given,
        operands=operands,
        shape=shape,
        height=height,
        width=width,
        depth=depth,
        transposes_b=transposes_b,
        scales=scales,
    )
