"""Looks for scales of a quantised weight that cannot be right."""

from collections.abc import Iterator

import numpy as np

from bf16cli.formats.arrays import Array
from bf16cli.formats.elements import F32, FloatFormat, Format
from bf16cli.stats import thresholds
from bf16cli.tensors.dequantiser import Dequantiser
from bf16cli.tensors.tensor import BadScale, Tensor
from bf16cli.tensors.tiling import Tiling


def _sizes(scales: Array, element: Format) -> Array:
    """Integers may have a scale of either sign, as in MLX and AutoRound.

    Their scales are often f16, so one of 0 may have underflowed. It counts as tiny.
    """
    return scales if isinstance(element, FloatFormat) else np.abs(scales).clip(min=F32.min_positive)


def _chunks(weight: Dequantiser, element: Format) -> Iterator[Array]:
    return (_sizes(weight.with_tensor_scale(part), element) for part in weight.scale.chunks())


def _usual_scale(chunks: Iterator[Array]) -> float:
    """The median of the medians of the chunks."""
    valid = (part[(part > F32.min_positive) & (part < np.inf)] for part in chunks)
    medians = [np.quantile(part, 0.5, method="lower") for part in valid if part.size]
    return float(np.median(medians)) if medians else 0.0


def _in_dead_lines(is_tiny: Array, tiling: Tiling) -> Array:
    """Which of the tiny blocks fill most of a row or a column, as those of dead channels do."""
    grid = is_tiny.reshape(-1, *tiling.grid)
    is_dead = grid.mean(axis=2, keepdims=True) > thresholds.DEAD_LINE_SHARE
    if grid.shape[1] > 1:
        is_dead = is_dead | (grid.mean(axis=1, keepdims=True) > thresholds.DEAD_LINE_SHARE)
    in_lines: Array = (grid & is_dead).ravel()
    return in_lines


def _doubtful_blocks(
    weight: Dequantiser, element: Format, low: float, high: float
) -> tuple[Array, Array]:
    """Which blocks are bad, and which are tiny.

    A bad block has an invalid scale, or many weights over `high`. A tiny one has a scale of `low`
    or less. A block of zeros may have any finite scale: libraries give it 0, 1 or an epsilon.
    """
    is_bad, is_tiny = np.zeros((2, weight.tiling.blocks), bool)
    for piece in weight.tiling.pieces(0, weight.elements.count):
        elements, numbers, scales = weight.factors(piece)
        sizes, scales = np.abs(elements), _sizes(scales, element)
        largest = np.fmax.reduce(sizes, axis=0)
        is_absurd = (largest > 0) & ((scales <= 0) | (largest * scales > thresholds.MAX_WEIGHT))
        most_outliers = max(len(elements) * thresholds.MAX_HUGE_WEIGHT_SHARE, 1)
        is_too_large = (sizes * scales > high).sum(axis=0) > most_outliers
        is_bad[numbers[is_absurd | is_too_large | ~np.isfinite(scales)]] = True
        is_tiny[numbers[(largest > 0) & (scales <= low)]] = True
    return is_bad, is_tiny


def _first_not_finite(biases: Tensor) -> BadScale | None:
    places = np.concatenate(
        [span[0] + np.flatnonzero(~np.isfinite(biases.values(*span))) for span in biases.spans()]
    )
    if not places.size:
        return None
    index = tuple(map(int, np.unravel_index(places[0], biases.shape)))
    return BadScale(biases.name, index, biases.take(places[:1]).item(), places.size)


@np.errstate(all="ignore")
def first_bad_scale(weight: Dequantiser, element: Format) -> BadScale | None:
    """The first scale that cannot be right, if there is one."""
    scale, tensor_scale = weight.scale, weight.tensor_scale
    if tensor_scale and not 0 < (factor := tensor_scale.values(0, 1).item()) < np.inf:
        return BadScale(tensor_scale.name, (), factor, 1)
    if not weight.elements.count:
        return None
    if weight.bias and (bad := _first_not_finite(weight.bias)):
        return bad
    usual, top = _usual_scale(_chunks(weight, element)), element.max_value
    chunks = _chunks(weight, element)
    least, most = np.array([(part.min(), part.max()) for part in chunks]).T
    is_all_tiny = bool(most.max() * top < thresholds.MIN_LARGEST_WEIGHT)
    low = np.inf if is_all_tiny else usual * thresholds.TINY_SCALE_FACTOR
    high = max(usual * top * thresholds.HUGE_WEIGHT_FACTOR, thresholds.MIN_HUGE_WEIGHT)
    high = min(high, thresholds.MAX_WEIGHT)
    # The scales alone show that most weights are in range, without reading the elements.
    if least.min() > low and most.max() * top <= high:
        return None
    is_bad, is_tiny = _doubtful_blocks(weight, element, low, high)
    in_lines = is_tiny if is_all_tiny else _in_dead_lines(is_tiny, weight.tiling)
    is_bad |= is_tiny & ~in_lines
    may_be_dead = not is_bad.any()
    if may_be_dead and (is_all_tiny or in_lines.mean() < thresholds.COMMONLY_DEAD_SHARE):
        is_bad = in_lines
    if not (count := int(is_bad.sum())):
        return None
    # If every block is wrong, the scale that they share is to blame.
    if tensor_scale and count == is_bad.size > 1:
        return BadScale(tensor_scale.name, (), factor, 1, None, may_be_dead)
    first = int(is_bad.argmax())
    index = tuple(map(int, np.unravel_index(first, scale.shape)))
    value = scale.values(first, first + 1).item()
    # The median is worth showing only if most scales are good, and if it is in the stored units.
    others = usual / weight.unit if 2 * count < is_bad.size and not tensor_scale else None
    return BadScale(scale.name, index, value, count, others, may_be_dead)
