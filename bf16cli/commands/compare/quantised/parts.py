"""The rule that tells whether a part of a weight is further off than its format explains.

A part is a row, a column, a block or the whole tensor. It is bad if its error is too many times the
explained one, or if it is systematically larger or smaller than the original.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, IntEnum, auto
from functools import cached_property

import numpy as np

from bf16cli.commands.compare import thresholds
from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.formats.arrays import Array
from bf16cli.stats.mergeable import Stats, merged_by
from bf16cli.tensors.tensor import StoredOrder

# The sums that describe a part, where w is the original, e the error, and p the error of the plain
# cast: of w*w, e*e, p*p, e*w, p*w and (e*w)^2, and the number of changed signs. The sum of e*w is
# the bias along the original: divided by that of w*w, it is the part's best factor less 1.
SIGNAL, ERROR, PLAIN_ERROR, BIAS, PLAIN_BIAS, BIAS_VARIANCE, SIGN_FLIPS = range(7)
# Integers have three more: of the squared error that their grid usually makes, of e, and of 1.
GRID_ERROR, OFFSET, COUNT = range(7, 10)
# Outside this range, the fourth powers of the weights may leave f32.
_FITS_F32 = (1e-4, 1e4)


class PartKind(IntEnum):
    """In a report, an earlier kind goes before a later one."""

    TENSOR = auto()
    ROW = auto()
    COLUMN = auto()
    BLOCK = auto()

    @property
    def max_ratio(self) -> float:
        return {
            PartKind.TENSOR: thresholds.MAX_TENSOR_RATIO,
            PartKind.ROW: thresholds.MAX_ROW_RATIO,
            PartKind.COLUMN: thresholds.MAX_COLUMN_RATIO,
            PartKind.BLOCK: thresholds.MAX_BLOCK_RATIO,
        }[self]


class Quantiser(Enum):
    """How the weights were chosen. That is known only at the end, so both are judged."""

    # Each weight is rounded by itself.
    ROUNDING = auto()
    # Each rounding is offset in other weights, as GPTQ does, so one part may be far off.
    CALIBRATED = auto()


@fast_dataclass
class BadPart:
    kind: PartKind
    # Of its first element.
    position: int
    # Relative L2 errors: its own, and that which the format explains.
    error: float
    explained: float
    # The part divided by the original, if one factor makes most of its error.
    factor: float | None
    # One offset makes most of its error, and the format explains the rest.
    is_shifted: bool = False
    # Little of it lies along the original.
    is_unrelated: bool = False
    # Of a tensor: the share of its columns that have the scales of a wrong group.
    misplaced: float = 0.0

    @property
    def ratio(self) -> float:
        return self.error / self.explained if 0 < self.explained < math.inf else math.inf

    def placed(self, order: StoredOrder) -> "BadPart":
        """In the weight's own order, if it was found in the stored one."""
        swaps = {PartKind.ROW: PartKind.COLUMN, PartKind.COLUMN: PartKind.ROW}
        kind = swaps.get(self.kind, self.kind) if order.is_transposed else self.kind
        return replace(self, kind=kind, position=order.position(self.position))


def worse_part(mine: BadPart | None, later: BadPart | None) -> BadPart | None:
    found = filter(None, (mine, later))
    return max(found, key=lambda part: (-part.kind, part.ratio), default=None)


@dataclass
class Damage(Stats):
    """How many elements lie in bad parts, and the worst of those parts."""

    count: int = 0
    worst: BadPart | None = merged_by(worse_part, None)


def terms_of(got: Array, original: Array, plain_error: Array, steps: Array | None) -> Array:
    """Each element's terms of the sums. NaN and inf add nothing, and fail elsewhere.

    `steps` are the gaps between the integers of a plain cast, if it has integers.
    """
    largest = max(original.max(), -original.min())
    fits_f32 = _FITS_F32[0] < largest < _FITS_F32[1]
    parts = [
        part.astype(np.float32 if fits_f32 else np.float64, copy=False)
        for part in (original, got - original, plain_error)
    ]
    w, e, p = parts if np.isfinite(largest) else [np.where(np.isfinite(x), x, 0) for x in parts]
    terms = np.empty(((SIGN_FLIPS if steps is None else COUNT) + 1, *w.shape), w.dtype)
    for term, factors in zip(terms, ((w, w), (e, e), (p, p), (e, w), (p, w)), strict=False):
        np.multiply(*factors, out=term)
    np.square(terms[BIAS], out=terms[BIAS_VARIANCE])
    np.less(terms[BIAS], -terms[SIGNAL], out=terms[SIGN_FLIPS])
    if steps is not None:
        squares = np.square(
            steps if np.isfinite(largest) else np.nan_to_num(steps, posinf=0), dtype=w.dtype
        )
        # A weight that lies nearer to 0 than the grid's usual error loses only itself.
        np.minimum(squares / 12, terms[SIGNAL], out=terms[GRID_ERROR])
        terms[OFFSET], terms[COUNT] = e, 1
        # With 8 bits few signs change, and MLX's zero is not quite 0. But rounding never moves a
        # weight by a whole step, and clipping moves it only toward 0.
        is_not_clipped = (terms[BIAS] > 0) | (terms[SIGN_FLIPS] > 0)
        terms[SIGN_FLIPS] = is_not_clipped & (terms[ERROR] > squares)
    return terms


@fast_dataclass
class Parts:
    """All the parts of one kind, judged at once."""

    kind: PartKind
    # The first axis holds the sums.
    sums: Array
    # The squared error that the format explains.
    explained: Array
    # The position of a part's first element, from its number.
    position: Callable[[int], int] = int
    # Of a tensor: its error lies in a minority of its columns.
    is_uneven: bool = False
    # Of blocks and columns: the quantiser may have given them up for more important weights.
    is_weighted: bool = False

    @cached_property
    def are_bad(self) -> dict[Quantiser, Array]:
        is_bad = self._exceed(self.kind.max_ratio) | self._are_scaled
        if self.kind is PartKind.TENSOR:
            most = thresholds.MAX_CALIBRATED_TENSOR_RATIO
            most = thresholds.MAX_UNEVEN_TENSOR_RATIO if self.is_uneven else most
            if_calibrated = self._exceed(most) | self._are_scaled
            return {Quantiser.ROUNDING: is_bad, Quantiser.CALIBRATED: if_calibrated}
        is_doubtful = is_bad | self._exceed(thresholds.MAX_RATIO_OF_A_MULTIPLE)
        is_gross = self._are_gross(is_doubtful) if is_doubtful.any() else is_bad
        if_calibrated = is_gross
        if self.is_weighted:
            is_larger = self.sums[BIAS] > (thresholds.MAX_WEIGHTED_FACTOR - 1) * self.sums[SIGNAL]
            if_calibrated = is_gross & (
                is_larger | self._exceed(thresholds.MAX_CALIBRATED_PART_RATIO)
            )
        return {Quantiser.ROUNDING: is_bad | is_gross, Quantiser.CALIBRATED: if_calibrated}

    def _exceed(self, ratio: float) -> Array:
        exceed: Array = self.sums[ERROR] > ratio**2 * self.explained
        return exceed

    @cached_property
    def _are_scaled(self) -> Array:
        """Which are larger or smaller than the original, by more than a plain cast or chance."""
        signal, error, _, bias, plain_bias, variance = self.sums[:SIGN_FLIPS]
        by_chance = thresholds.CHANCE_DEVIATIONS * np.sqrt(variance)
        bound = thresholds.SCALE_ROUNDING * signal + self.explained + by_chance
        shrinking_error = np.minimum(error, thresholds.MAX_SHRINKING_ERROR * self.explained)
        shrinkage = thresholds.SHRINKAGE_FACTOR * shrinking_error
        # The whole of a weight of integers shrinks by no more than its explained error.
        if self.kind is PartKind.TENSOR and len(self.sums) > COUNT:
            shrinkage = np.zeros_like(shrinkage)
        is_larger = bias > bound + np.maximum(plain_bias, 0)
        is_smaller = bias < np.minimum(plain_bias, 0) - bound - shrinkage
        are_scaled: Array = is_larger | is_smaller
        return are_scaled

    def _are_gross(self, is_doubtful: Array) -> Array:
        """Which have an error that not even calibration explains."""
        signal, error, bias, variance = self.sums[[SIGNAL, ERROR, BIAS, BIAS_VARIANCE]].astype(
            float
        )
        is_one_factor = bias**2 > thresholds.MULTIPLE_SHARE * error * signal
        # The square of a sum over the sum of squares is the effective number of its terms.
        is_multiple = is_one_factor & (bias**2 > thresholds.MULTIPLE_WEIGHTS * variance)
        is_unrelated = self._are_scaled & (np.abs(bias) > thresholds.UNRELATED_FACTOR_GAP * signal)
        is_wild = self._exceed(thresholds.MAX_CALIBRATED_PART_RATIO)
        are_gross: Array = (
            ((is_multiple | self._are_shifted) & is_doubtful) | is_unrelated | is_wild
        )
        return are_gross

    @cached_property
    def _are_shifted(self) -> Array:
        """In which one offset makes most of the error, as a wrong zero point does."""
        if len(self.sums) <= COUNT or self.kind is PartKind.COLUMN:
            return np.zeros(self.explained.shape, bool)
        error, offset, count = self.sums[[ERROR, OFFSET, COUNT]].astype(float)
        is_one_offset = offset**2 > thresholds.OFFSET_SHARE * error * count
        are_shifted: Array = is_one_offset & (count >= thresholds.RUN_LENGTH)
        return are_shifted

    def worst(self, is_bad: Array) -> BadPart | None:
        if not is_bad.any():
            return None
        at = int(np.where(is_bad, np.nan_to_num(self.sums[ERROR] / self.explained), -1).argmax())
        signal, error, bias = (np.float64(self.sums[n].flat[at]) for n in (SIGNAL, ERROR, BIAS))
        is_mostly_a_factor = bias**2 > thresholds.MAJORITY * error * signal
        factor = float(1 + bias / signal) if is_mostly_a_factor else None
        own, explained = np.sqrt(np.array([error, self.explained.flat[at]]) / signal).tolist()
        size, along = signal + 2 * bias + error, (signal + bias) ** 2 / signal
        is_unrelated = bool(along < thresholds.UNRELATED_FACTOR_GAP**2 * size)
        return BadPart(
            self.kind,
            self.position(at),
            own,
            explained,
            factor,
            self._is_right_but_for_an_offset(at),
            is_unrelated,
        )

    def _is_right_but_for_an_offset(self, at: int) -> bool:
        if len(self.sums) <= COUNT:
            return False
        error, offset, count = (float(self.sums[n].flat[at]) for n in (ERROR, OFFSET, COUNT))
        most = thresholds.MAX_CALIBRATED_TENSOR_RATIO**2 * float(self.explained.flat[at])
        rest = error - offset**2 / count
        return count >= thresholds.RUN_LENGTH and rest < min(thresholds.MAJORITY * error, most)
