"""Attention in blocks of queries, so that the whole matrix of scores is never held."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np
from numpy.typing import DTypeLike

from bf16cli.errors import InputError
from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.formats.arrays import Array, round_array
from bf16cli.formats.elements import BF16, F16, F32, TF32, FloatFormat, Format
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
from bf16cli.tensors.pairing import describe
from bf16cli.tensors.tensor import Tensor, spans
from bf16cli.text import joined, shape_text


def exponentials(scores: Array) -> Array:
    """exp of each score minus its row's largest. All are zero in a row that sees no key."""
    top = scores.max(axis=-1, keepdims=True)
    shifted: Array = scores - np.where(top == -np.inf, 0, top)
    return np.exp(shifted, out=shifted)


def totals(weights: Array) -> Array:
    """Each row's sum, or 1 for a row of zeros."""
    total: Array = weights.sum(axis=-1, keepdims=True)
    return np.where(total == 0, 1, total)


def softmax(scores: Array) -> Array:
    weights = exponentials(scores)
    weights /= totals(weights)
    return weights


@fast_dataclass
class QueryBlock:
    """A block's queries, with the keys and values of their heads."""

    attention: "Attention"
    block: Array
    q: Array
    k: Array
    v: Array
    # What is added to the scores: -inf hides a key.
    mask: Array | None
    # A query sees the keys up to its own place plus this. None hides none.
    diagonal: int | None

    @cached_property
    def products(self) -> Array:
        products: Array = self.q @ self.k.mT
        return products

    @property
    def places(self) -> Array:
        """Each query's place in its own head."""
        return self.block[..., None] % self.attention.height

    @cached_property
    def hidden(self) -> Array | None:
        hidden = None if self.mask is None else self.mask == -np.inf
        if self.diagonal is None:
            return hidden
        is_later: Array = np.arange(self.k.shape[1]) > self.places + self.diagonal
        return is_later if hidden is None else hidden | is_later

    def masked(self, scores: Array | None = None) -> Array:
        """The scores with the masks applied. They are the right ones, unless others are given."""
        scores = self.products * self.attention.scale if scores is None else scores.copy()
        if self.mask is not None:
            scores += self.mask
        if self.hidden is not None:
            np.copyto(scores, -np.inf, where=self.hidden)
        return scores

    def mixed(self, weights: Array) -> Array:
        """weights @ V, where a NaN or inf in V reaches only the queries that can see it."""
        mixed: Array = weights @ self.v
        if self.hidden is None or (is_finite := np.isfinite(self.v)).all():
            return mixed
        sees_one = (~self.hidden).astype(np.float32) @ ~is_finite > 0
        return np.where(sees_one, mixed, weights @ np.where(is_finite, self.v, 0))

    def output(self, scores: Array | None = None) -> Array:
        return self.mixed(softmax(self.masked(scores)))


def flash(fmt: Format, query_block: QueryBlock) -> Array:
    """As flash attention: the weights are rounded first, and divided by their sum at the end."""
    weights = exponentials(query_block.masked())
    output: Array = query_block.mixed(round_array(weights, fmt)) / totals(weights)
    return output


def cast_softmax(fmt: Format, query_block: QueryBlock) -> Array:
    """The softmax is exact, and its result is rounded."""
    return query_block.mixed(round_array(softmax(query_block.masked()), fmt))


def stepwise(fmt: Format, query_block: QueryBlock) -> Array:
    """As eager code: the products, the scores and the weights are each rounded."""
    scores = round_array(round_array(query_block.products, fmt) * query_block.attention.scale, fmt)
    return query_block.mixed(
        round_array(softmax(round_array(query_block.masked(scores), fmt)), fmt)
    )


def accumulated(fmt: Format, query_block: QueryBlock) -> Array:
    """The product with V is added up in an accumulator of this format."""
    weights, v = softmax(query_block.masked()), query_block.v
    return running_sum((weights[:, :, n, None] * v[:, None, n] for n in range(v.shape[1])), fmt)


def _finite_sizes(values: Array) -> Array:
    """The magnitudes in f32, with 0 for NaN and inf."""
    sizes: Array = np.abs(values, dtype=np.float32)
    return sizes if sizes.max(initial=0) < np.inf else np.nan_to_num(sizes, posinf=0)


def _repeats(keys: Array) -> Array:
    """How often each key occurs in its head. Equal keys make equal rounding errors."""
    blend = np.random.default_rng(0).random((len(keys), keys.shape[2]))
    hashes = np.einsum("hkf,hf->hk", keys, blend).ravel()
    _, kind, counts = np.unique(hashes, return_inverse=True, return_counts=True)
    return counts[kind].reshape(len(keys), -1, 1)


@fast_dataclass(kw_only=True)
class Attention(Contraction[QueryBlock]):
    name = "attention"
    scale: float
    is_causal: bool
    # The format that V had before it was scaled, if it is known to have had one.
    stored_v: Format | None = None

    @property
    def parameters(self) -> dict[str, float]:
        return {"scale": self.scale}

    @property
    def costs(self) -> Costs:
        # A row of scores has several temporaries.
        features = self.given["q"].shape[-1] + self.width
        return Costs(3 * (self.depth + features), 2 * self.depth * features)

    @property
    def summed_axes(self) -> dict[str, int]:
        return {"q": -1, "k": -1, "v": -2}

    def query_block(
        self, block: Array, kind: DTypeLike = np.float64, skips: bool = False
    ) -> QueryBlock:
        """With `skips`, a causal attention leaves out the keys that none of these queries sees."""
        keys = self.depth
        if skips and self.is_causal:
            keys = min(keys, int((block % self.height).max()) + 1)
        k, v = (self.inner_rows(name, block, 0, keys).astype(kind) for name in "kv")
        mask = self.rows("mask", block)[..., :keys] if "mask" in self.operands else None
        if mask is not None and self.given["mask"].element.is_integer:
            mask = np.where(mask, np.float32(0), np.float32(-np.inf))
        q = self.rows("q", block).astype(kind)
        return QueryBlock(self, block, q, k, v, mask, 0 if self.is_causal else None)

    def exact(self, block: Array) -> Array:
        return self.query_block(block, skips=True).output()

    def weights_format(self, fmt: Format) -> Format:
        """The format that a kernel may cast the weights to: that of V, which they multiply."""
        own = self.stored_v or self.given["v"].narrow_format
        return own if isinstance(own, FloatFormat) else fmt

    def _cast_error(self, fmt: Format) -> float:
        """The largest relative error of that cast. Tensor cores truncate to tf32."""
        narrow = self.weights_format(fmt)
        return narrow.epsilon if narrow is TF32 else narrow.epsilon / 2

    def _weight_errors(self, query_block: QueryBlock, weights: Array, fmt: Format) -> Array:
        """The most that each weight may err, by the f32 noise of its score and by its cast."""
        narrow = self.weights_format(fmt)
        # An absolute error of a score is a relative one of its weight.
        roundings = bound_thresholds.SCORE_NOISE_FACTOR * (math.sqrt(query_block.q.shape[2]) + 1)
        factor = UNIT * abs(self.scale) * roundings
        q, k = _finite_sizes(query_block.q), _finite_sizes(query_block.k)
        errors: Array = (factor * q) @ k.mT
        of_top_score = bound_thresholds.TOP_SCORE_SHARE * errors.max(axis=2, keepdims=True)
        errors += bound_thresholds.EXP_ROUNDINGS * UNIT + self._cast_error(fmt) + of_top_score
        if query_block.mask is not None:
            mask_sizes = np.abs(query_block.mask).clip(max=1 / UNIT)
            errors += bound_thresholds.MASK_ROUNDINGS * UNIT * mask_sizes
        errors *= weights
        # Small weights underflow. In 8 bits they must be cast before they are divided by the sum.
        top = weights.max(axis=2, keepdims=True) if narrow.width <= 8 else 1
        errors += np.minimum(weights, max(narrow.min_positive / 2, F32.min_normal) * top)
        return errors

    def _error_bound(
        self, query_block: QueryBlock, weights: Array, exact: Array, fmt: Format
    ) -> Array:
        errors = self._weight_errors(query_block, weights, fmt)
        # In units of each column's largest value, so that f32 can hold the squares.
        v = _finite_sizes(query_block.v)
        unit = v.max(axis=1, keepdims=True).astype(np.float64) + F32.min_normal
        v, size = v / unit.astype(np.float32), np.abs(exact) / unit
        # A weight's error moves the result through its value, and through the sum of the weights.
        summed = errors @ v + errors.sum(axis=2, keepdims=True) * size
        squares, repeats = np.square(errors, out=errors), _repeats(query_block.k).astype(np.float32)
        norm = np.sqrt(squares @ (repeats * v * v) + squares @ repeats * size**2)
        # The squares of tiny errors underflow, and then their sum must decide.
        norm += math.sqrt(self.depth * F32.min_normal)
        # Weights that are nearly equal round the same way.
        common = self._cast_error(fmt) * size
        of_weights = np.minimum(
            bound_thresholds.WEIGHT_ERROR_NORMS * norm + common,
            bound_thresholds.WEIGHT_ERROR_SUMS * summed,
        )
        # The product with V is a matmul, with a matmul's truncation and noise.
        truncation = bound_thresholds.TRUNCATION_ROUNDINGS * self.depth * size
        noise = bound_thresholds.SUM_NOISE_FACTOR * math.sqrt(self.depth) * (weights @ v)
        of_sums = UNIT * (truncation + noise)
        # Any weight, and any product, may be flushed once it is near the end of f32's range.
        of_flushes = F32.min_normal * (2 * unit * v.sum(axis=1, keepdims=True) + self.depth)
        error_bound: Array = unit * (of_weights + of_sums) + of_flushes
        return error_bound

    def bounded(self, block: Array, fmt: Format) -> BoundedResult:
        query_block = self.query_block(block, skips=not self._has_nonfinite_inputs)
        weights = softmax(query_block.masked())
        exact = query_block.mixed(weights)
        conventional, weights = exact.copy(), weights.astype(np.float32)
        if (sees_none := ~weights.any(axis=2)).any():
            # JAX hides keys by a large finite number, so a query that sees none takes their mean.
            means = self.inner_rows("v", block, 0, self.depth).mean(axis=1, dtype=np.float64)
            conventional[sees_none] = means[np.nonzero(sees_none)[0]]
        if self._has_nonfinite_inputs:
            # A hidden NaN or inf may spread, unless a kernel skips its block. 0 times it is NaN.
            hidden = query_block.v.sum(axis=1, keepdims=True) + query_block.k.sum(
                (1, 2), keepdims=True
            )
            conventional += 0 * hidden
        return BoundedResult(
            exact, self._error_bound(query_block, weights, exact, fmt), conventional
        )

    @cached_property
    def _has_nonfinite_inputs(self) -> bool:
        return self.nonfinite_inputs() > 0

    def computed(self, block: Array, method: Method) -> Array:
        query_block = self.query_block(block, np.float32, skips=True)
        if method.accumulator:
            return accumulated(method.accumulator, query_block)
        return (
            stepwise(method.fmt, query_block)
            if method.compute is Compute.STEPWISE
            else query_block.output()
        )

    def pieces(self, positions: Array) -> Iterator[Placed[QueryBlock]]:
        return ((at, self.query_block(block), picks) for at, block, picks in self.blocks(positions))

    def alternatives(self, positions: Array, fmt: Format) -> dict[str, Array]:
        rows, row_of = np.unique(positions // self.width, return_inverse=True)
        weights, rounded = np.empty((rows.size, self.depth)), np.empty((2, positions.size))
        for at, query_block, picks in self.pieces(positions):
            rounded[:, at] = [way(fmt, query_block).ravel()[picks] for way in (flash, stepwise)]
            weights[rows.searchsorted(query_block.block)] = softmax(query_block.masked())
        # All the narrow sums advance together, some keys at a time.
        firsts, head_of = np.unique((rows - rows % self.height)[row_of], return_inverse=True)
        sums = dict.fromkeys((F32, F16, BF16), np.zeros(positions.size, np.float32))
        at_once = max(1, BLOCK // 8 // max(positions.size, firsts.size * self.width))
        for start, stop in spans(0, self.depth, at_once):
            v = self.inner_rows("v", firsts[:, None], start, stop)
            terms = weights[row_of, start:stop] * v[head_of, :, positions % self.width]
            by_key = np.ascontiguousarray(terms.T)
            sums = {kept: running_sum(by_key, kept, total) for kept, total in sums.items()}
        return {
            "f32 accumulator": sums[F32],
            "rounded weights (flash)": rounded[0],
            "rounded scores (eager)": rounded[1],
            "f16 accumulator": sums[F16],
            "bf16 accumulator": sums[BF16],
        }

    @cached_property
    def interleaved(self) -> "Attention":
        """The attention in which query head h uses key head h % groups, as a faulty kernel may."""
        batch = self.shape[:-2]
        heads = {n: _for_each_head(self.given[n], batch, is_interleaved=True) for n in "kv"}
        return replace(self, operands={**self.operands, **heads})


def _for_each_head(tensor: Tensor, batch: tuple[int, ...], is_interleaved: bool = False) -> Tensor:
    """K or V, with each of its heads repeated for the query heads that share it."""
    if len(tensor.shape) < 3:
        return stacked(tensor, (*batch, *tensor.shape))
    *outer, groups, keys, features = tensor.shape
    sharing = batch[-1] // groups
    own, full = (groups, 1), (groups, sharing)
    if is_interleaved:
        own, full = (1, groups), (sharing, groups)
    grouped = replace(tensor, shape=(*outer, *own, keys, features))
    return stacked(grouped, (*batch[:-1], *full, keys, features))


def _batch_shape(q: Tensor, k: Tensor, v: Tensor) -> tuple[int, ...]:
    def refusal(why: str) -> InputError:
        shapes = joined([describe(tensor) for tensor in (q, k, v)])
        return InputError(
            f"Shapes do not fit attention: {shapes}. {why} The axes are (batch, heads, tokens,"
            " features)."
        )

    if min(len(tensor.shape) for tensor in (q, k, v)) < 2:
        raise refusal("Each needs two axes or more.")
    if q.shape[-1] != k.shape[-1]:
        raise refusal("Queries and keys must have as many features.")
    if k.shape[-2] != v.shape[-2]:
        raise refusal("Keys and values must have as many tokens.")
    heads = q.shape[-3] if len(q.shape) > 2 else 1
    # Key heads that divide the query heads count as that many.
    shared = [
        (*t.shape[:-3], heads) if len(t.shape) > 2 and heads % t.shape[-3] == 0 else t.shape[:-2]
        for t in (k, v)
    ]
    try:
        return np.broadcast_shapes(q.shape[:-2], *shared)
    except ValueError:
        raise refusal(
            "The key heads must divide the query heads, and each batch axis must match or be 1."
        ) from None


def bind_attention(given: Mapping[str, Tensor], scale: float | None, is_causal: bool) -> Attention:
    q, k, v = given["q"], given["k"], given["v"]
    batch, (height, features), (depth, width) = _batch_shape(q, k, v), q.shape[-2:], v.shape[-2:]
    if scale is not None and not math.isfinite(scale):
        raise InputError(f"`scale` must be finite, not {scale}.")
    operands = {"q": stacked(q, (*batch, height, features))}
    operands |= {name: _for_each_head(given[name], batch) for name in "kv"}
    if mask := given.get("mask"):
        if not broadcasts_to(mask.shape, scores := (*batch, height, depth)):
            raise InputError(
                f"Shapes do not match: {describe(mask)}, but the scores have shape"
                f" {shape_text(scores)}. A mask is broadcast from the last axis back."
            )
        operands["mask"] = stacked(mask, scores)
    return Attention(
        given=given,
        operands=operands,
        shape=(*batch, height, width),
        height=height,
        width=width,
        depth=depth,
        scale=features**-0.5 if scale is None else scale,
        is_causal=is_causal,
    )
