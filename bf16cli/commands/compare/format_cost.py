"""Whether a weight is further from its original than quantising explains, as a whole or in a part.

The measure is a plain cast of the original to the same format. Rows, columns and blocks are judged
each by itself, so that a few bad ones cannot hide in the tensor's average.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.formats.arrays import Array
from bf16cli.formats.elements import BF16
from bf16cli.formats.rounding import NEAREST
from bf16cli.formats.scaled import FP8_BLOCK, PER_ROW, PER_TENSOR, ScaledFormat, find_any_format
from bf16cli.formats.scaling import cast_blocks
from bf16cli.stats.mergeable import Stats, merged_by
from bf16cli.stats.sums import how_many
from bf16cli.tensors.scaling import Scaling
from bf16cli.tensors.tensor import CHUNK, Quantised, Span, Tensor, spans
from bf16cli.tensors.tiling import Tiling

# The figures below were measured on 28 layers of SmolLM2-135M, in fp8, MX, NVFP4 and GGUF's types.
# How many times a plain cast's error each may have. Rounding under other scale rules reached
# 1.33 for a tensor, 1.9 for a row, and 2.8 for a column or a block. MXFP8 may clip the one large
# weight of a block by an eighth where a plain cast does not, which is 4.7 times its usual error.
_LIMITS = {"tensor": 2.0, "row": 3.0, "column": 4.0, "block": 5.0}
# The limit for any part that is a multiple of the original, as a wrong scale makes it.
_LIMIT_OF_A_MULTIPLE = 2.5
# The usual scale rules reached 1.04. The MX rule `ceil` and GPTQ go beyond this.
_AS_A_PLAIN_CAST = 1.25
# GPTQ offsets each rounding in other weights. It reached 2.14 for a tensor, but 18 for a row and 87
# for a block, so there a part is bad only if it is a multiple of the original, or unrelated to it.
_CALIBRATED_LIMIT = 2.5
# Or if it is this many times further off than the format explains.
_WILD = 256.0
# Rounding never changes a sign. GPTQ does so in over this share of both the rows and the columns,
# which a few bad rows, columns or blocks do not.
_WIDELY = 1 / 8
# Rounding a value of any size errs by this many epsilons of it, as a root mean square: the step
# over the square root of 12, with sizes spread evenly on a logarithmic scale.
_ROUNDING_COST = math.sqrt(3 / (8 * math.log(2)) / 12)
# Chance gives this many standard deviations once in 10^9 parts.
_BY_CHANCE = 6.0
# A row far smaller than its neighbours counts as having this share of the median row's squared
# cost. If they share a scale, its error is about theirs. If not, it keeps its precision until a
# library's floor on the scales takes hold, and a row under 1/1000 of the others does no work.
_LEAST_WITH_SHARED_SCALE, _LEAST_WITH_OWN_SCALE = 1 / 4, 1 / 4096
# Where a scale spans a row or more, stretches of this length are judged as blocks.
_STRETCH, _WIDEST_BLOCK = 32, 256
# Outside this range, the fourth powers of the weights may leave f32.
_FITS_F32 = (1e-4, 1e4)

# The sums over a part, where w is the original, e the error, and p the error of the plain cast:
# of w*w, e*e, p*p, e*w, p*w and (e*w)^2, and the number of changed signs.
_SIGNAL, _ERROR, _PLAIN, _DRIFT, _PLAIN_DRIFT, _NOISE, _FLIPS = range(7)


@fast_dataclass
class Excess:
    """A part of a weight that is further off than its format explains."""

    kind: str
    # Of its first element.
    position: int
    # Relative L2 errors: its own, and that which the format explains.
    error: float
    explained: float
    # What it is the original's multiple by, if that is most of its error.
    factor: float | None

    @property
    def ratio(self) -> float:
        return self.error / self.explained if 0 < self.explained < math.inf else math.inf


def _worse(mine: Excess | None, later: Excess | None) -> Excess | None:
    """A bad row tells more than any block."""
    kinds = list(_LIMITS)
    found = filter(None, (mine, later))
    return max(found, key=lambda part: (-kinds.index(part.kind), part.ratio), default=None)


@dataclass
class Faults(Stats):
    """The elements in bad parts, and the worst of those parts."""

    count: int = 0
    worst: Excess | None = merged_by(_worse, None)


@dataclass
class CostStats(Stats):
    whole: Array | None = None
    columns: Array | None = None
    rows: int = 0
    rows_with_flips: int = 0
    # The bad rows and blocks, by whether the weight is taken to be calibrated.
    faults: dict[bool, Faults] = field(default_factory=dict)


@fast_dataclass
class Cost:
    """What `FormatCost` concludes."""

    # What is bad, by whether the weight is taken to be calibrated.
    faults: dict[bool, Faults]
    looks_calibrated: bool
    # It is about as near as a plain cast, in every part.
    is_plain: bool
    # The relative L2 error of the plain cast, if bf16 can make one.
    plain_error: float | None
    # The relative L2 error that the format explains.
    explained: float


def _terms(got: Array, original: Array, plain_error: Array) -> Array:
    """What is summed, for each element. NaN and inf are judged elsewhere."""
    largest = max(original.max(), -original.min())
    fits_f32 = _FITS_F32[0] < largest < _FITS_F32[1]
    parts = [
        part.astype(np.float32 if fits_f32 else np.float64, copy=False)
        for part in (original, got - original, plain_error)
    ]
    w, e, p = parts if np.isfinite(largest) else [np.where(np.isfinite(x), x, 0) for x in parts]
    terms = np.empty((_FLIPS + 1, *w.shape), w.dtype)
    for term, factors in zip(terms, ((w, w), (e, e), (p, p), (e, w), (p, w)), strict=False):
        np.multiply(*factors, out=term)
    np.square(terms[_DRIFT], out=terms[_NOISE])
    np.less(terms[_DRIFT], -terms[_SIGNAL], out=terms[_FLIPS])
    return terms


def _stretch_sums(terms: Array, width: int) -> Array:
    """The sums over each run of `width` elements along the rows."""
    if width == 1:
        return terms
    if padding := -terms.shape[2] % width:
        terms = np.concatenate([terms, np.zeros((*terms.shape[:2], padding), terms.dtype)], axis=2)
    sums: Array = terms.reshape(-1, width) @ np.ones(width, terms.dtype)
    return sums.reshape(*terms.shape[:2], -1)


@fast_dataclass
class _Parts:
    """Rows, columns or blocks, or the one whole tensor."""

    kind: str
    sums: Array
    # The squared error that the format explains.
    explained: Array
    # The position of a part's first element, from its number.
    position: Callable[[int], int] = int

    @cached_property
    def _is_scaled(self) -> Array:
        """Whether it is larger or smaller than the original, by more than chance."""
        signal, error, _, drift, plain_drift, noise, _ = self.sums
        # A scale in bf16 moves all its weights alike. What remains must be chance, or else a plain
        # cast has it too.
        error_bound = BF16.epsilon * signal + self.explained + _BY_CHANCE * np.sqrt(noise)
        # Clipping and flushing to zero only shrink, by a few times the squared error.
        shrinkage = 2 * np.minimum(error, 2 * self.explained)
        is_larger = drift > error_bound + np.maximum(plain_drift, 0)
        is_scaled: Array = is_larger | (
            drift < np.minimum(plain_drift, 0) - error_bound - shrinkage
        )
        return is_scaled

    def _exceed(self, limit: float) -> Array:
        exceed: Array = self.sums[_ERROR] > limit**2 * self.explained
        return exceed

    @cached_property
    def are_bad(self) -> dict[bool, Array]:
        """By whether the weight is taken to be calibrated."""
        is_bad = self._exceed(_LIMITS[self.kind]) | self._is_scaled
        if self.kind == "tensor":
            return {False: is_bad, True: self._exceed(_CALIBRATED_LIMIT) | self._is_scaled}
        is_far = self._exceed(_LIMIT_OF_A_MULTIPLE)
        if not is_bad.any() and not is_far.any():
            return {False: is_bad, True: is_bad}
        signal, error, drift, noise = self.sums[[_SIGNAL, _ERROR, _DRIFT, _NOISE]].astype(float)
        # Nine tenths of its error is one factor, and over four weights show that factor.
        is_multiple = (drift**2 > 0.9 * error * signal) & (drift**2 > 4 * noise)
        is_unrelated = self._is_scaled & (np.abs(drift) > signal / 2)
        is_gross = (is_multiple & (is_bad | is_far)) | is_unrelated | self._exceed(_WILD)
        return {False: is_bad | is_gross, True: is_gross}

    def worst(self, is_bad: Array) -> Excess | None:
        if not is_bad.any():
            return None
        at = int(np.where(is_bad, np.nan_to_num(self.sums[_ERROR] / self.explained), -1).argmax())
        signal, error, drift = (
            np.float64(self.sums[n].flat[at]) for n in (_SIGNAL, _ERROR, _DRIFT)
        )
        factor = float(1 + drift / signal) if 2 * drift**2 > error * signal else None
        own, explained = np.sqrt(np.array([error, self.explained.flat[at]]) / signal).tolist()
        return Excess(self.kind, self.position(at), own, explained, factor)


@fast_dataclass
class FormatCost:
    original: Tensor
    stored_as: Quantised

    @cached_property
    def fmt(self) -> ScaledFormat | None:
        """None for integers and for GGUF's codes, to which bf16 cannot cast."""
        if not (element := self.stored_as.element):
            return None
        named = find_any_format(self.stored_as.scheme)
        fmt = named if isinstance(named, ScaledFormat) else FP8_BLOCK
        return replace(fmt, element=element, block=self.stored_as.block)

    @cached_property
    def _rows(self) -> Tiling:
        return Tiling.of(self.original.shape, PER_ROW)

    @cached_property
    def _block(self) -> tuple[int, int]:
        block = self.stored_as.block
        return block if block[1] <= _WIDEST_BLOCK else (1, _STRETCH)

    @property
    def _runs_down_columns(self) -> bool:
        """As the blocks of a weight do that is the transpose of what is stored."""
        return bool(self.fmt and self.fmt.is_mx and self._block[1] == 1)

    @cached_property
    def plain_cast(self) -> Tensor | None:
        if not self.fmt or self._runs_down_columns:
            return None
        return Scaling(self.original, self.fmt, NEAREST).result()

    @cached_property
    def _largest(self) -> float:
        finite = (part[np.isfinite(part)] for part in self.original.chunks())
        return max(float(np.abs(part).max(initial=0)) for part in finite)

    def tasks(self, size: int) -> list[Span]:
        """The weight in runs of whole pieces, each of about `size` elements."""
        if not self._runs_down_columns:
            return self._rows.spans(size)
        band = self._block[0] * self._rows.length
        return spans(0, self.original.count, max(size // band, 1) * band)

    def pieces(self, task: Span) -> Iterator[Span]:
        """Whole rows, or a part of a very long one."""
        if not self._runs_down_columns:
            return self._rows.pieces(*task)
        band = self._block[0] * self._rows.length
        return iter(spans(*task, max(CHUNK // band, 1) * band))

    def _plain_error(self, original: Array, piece: Span) -> Array:
        error: Array
        if self.plain_cast:
            error = self.plain_cast.values(*piece).reshape(original.shape) - original
        elif self.fmt:
            bands = original.reshape(-1, self._block[0], original.shape[1])
            blocks = np.concatenate(list(bands), axis=1)
            cast = cast_blocks(blocks, np.abs(blocks).max(axis=0), 0, self.fmt).values
            error = np.concatenate(np.split(cast, len(bands), axis=1)) - original
        else:
            # Even steps between the extremes err by the step over the square root of 12. With the
            # bits that the scales take, that is within a fifth of what GGUF's Q4_0 to Q8_0 cost.
            # One scale may serve a whole tensor of ONNX, and its quantiser may leave a bit unused.
            bits = self.stored_as.bits / self.original.count
            largest = np.fmax.reduce(np.abs(original), axis=1, keepdims=True)
            if self.stored_as.block == PER_TENSOR:
                largest, bits = np.full_like(largest, self._largest), min(bits, 8) - 1
            error = np.broadcast_to(largest / (2**bits * math.sqrt(3)), original.shape)
        return error

    def _explained(self, sums: Array, least: Array | float = 0.0) -> Array:
        """The squared error that the format explains, even where a plain cast was lucky."""
        rounding = _ROUNDING_COST * self.fmt.element.epsilon if self.fmt else 0
        explained: Array = np.maximum(np.maximum(sums[_PLAIN], rounding**2 * sums[_SIGNAL]), least)
        return explained

    def stats(self, got: Array, original: Array, piece: Span) -> CostStats:
        start, length = piece[0], min(self._rows.length, got.size)
        got, original = got.reshape(-1, length), original.reshape(-1, length)
        terms = _terms(got, original, self._plain_error(original, piece))
        (height, width), numbers = self._block, np.arange(len(got))
        stretches = _stretch_sums(terms, width)
        sums = stretches.sum(axis=2).astype(np.float64)
        has_tensor_scale = self.fmt and self.fmt.has_tensor_scale
        shares_scale = self.stored_as.block[0] > 1 or has_tensor_scale
        share = _LEAST_WITH_SHARED_SCALE if shares_scale else _LEAST_WITH_OWN_SCALE
        least = share * float(np.sort(self._explained(sums))[(len(got) - 1) // 2])
        rows = _Parts("row", sums, self._explained(sums, least), lambda row: start + row * length)

        in_matrix = (start // self._rows.length + numbers) % self._rows.rows
        tops = np.flatnonzero((in_matrix % height == 0) | (numbers == 0))
        in_blocks = np.add.reduceat(stretches, tops, axis=1) if height > 1 else stretches
        # A block of small weights may share a scale with the rest of its row, and so its error.
        inherited = np.add.reduceat(np.maximum(sums[_PLAIN], least), tops) * width / length
        across = in_blocks.shape[2]
        blocks = _Parts(
            "block",
            in_blocks,
            self._explained(in_blocks, inherited[:, None].astype(in_blocks.dtype)),
            lambda at: start + int(tops[at // across]) * length + at % across * width,
        )

        def faults(is_calibrated: bool) -> Faults:
            bad_rows, bad_blocks = rows.are_bad[is_calibrated], blocks.are_bad[is_calibrated]
            if not bad_rows.any() and not bad_blocks.any():
                return Faults()
            spoiled = (bad_blocks.sum(axis=1) * width).repeat(np.diff(tops, append=len(got)))
            # A row that is bad only in some of its blocks is named by the worst of those.
            is_whole = bad_rows & ((spoiled == 0) | (2 * spoiled > length))
            count = np.where(is_whole, length, np.minimum(spoiled, length)).sum()
            return Faults(int(count), _worse(rows.worst(is_whole), blocks.worst(bad_blocks)))

        columns = np.ones(len(got), terms.dtype) @ terms
        return CostStats(
            whole=sums.sum(axis=1, keepdims=True),
            columns=columns.astype(np.float64) if self._rows.length <= CHUNK else None,
            rows=len(got),
            rows_with_flips=how_many(sums[_FLIPS]),
            faults={is_calibrated: faults(is_calibrated) for is_calibrated in (False, True)},
        )

    def _faults(self, stats: CostStats, whole: _Parts, is_calibrated: bool) -> Faults:
        """Those that describe the damage with the fewest elements."""
        found, count, length = stats.faults[is_calibrated], self.original.count, self._rows.length
        if stats.columns is not None and count >= _STRETCH * length:
            # A column of small weights shares its scales, and so may have the usual one's error.
            least = whole.sums[_PLAIN] / length * _LEAST_WITH_SHARED_SCALE
            explained = self._explained(stats.columns, least)
            columns = _Parts("column", stats.columns, explained)
            is_bad = columns.are_bad[is_calibrated]
            # A few bad rows or blocks spoil every column that they cross, and the reverse.
            if 0 < (spoiled := how_many(is_bad) * count // length) <= (found.count or count):
                found = Faults(spoiled, columns.worst(is_bad))
        excess = whole.worst(whole.are_bad[is_calibrated])
        if excess and (excess.factor is not None or not 0 < 2 * found.count <= count):
            return Faults(count, excess)
        return found

    def conclusion(self, stats: CostStats) -> Cost:
        assert stats.whole is not None
        whole = _Parts("tensor", stats.whole, self._explained(stats.whole))
        faults = {reading: self._faults(stats, whole, reading) for reading in (False, True)}
        is_near = whole.sums[_ERROR] <= _AS_A_PLAIN_CAST**2 * whole.explained or not self.fmt
        in_columns = 0 if stats.columns is None else np.mean(stats.columns[_FLIPS] > 0)
        flips_widely = min(stats.rows_with_flips / stats.rows, float(in_columns)) > _WIDELY
        signal, plain = whole.sums[_SIGNAL].item(), whole.sums[_PLAIN].item()
        return Cost(
            faults,
            # Integers with a zero point change signs too.
            looks_calibrated=bool(self.fmt and flips_widely and not faults[True].worst),
            is_plain=bool(is_near and not faults[False].worst),
            plain_error=math.sqrt(plain / (signal or 1)) if self.fmt else None,
            explained=math.sqrt(whole.explained.item() / (signal or 1)),
        )
