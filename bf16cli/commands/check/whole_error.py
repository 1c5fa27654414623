"""The relative L2 error of an output as a whole, for the limits that are set on that."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

import numpy as np

from bf16cli.commands.check import thresholds
from bf16cli.formats.arrays import Array, round_array, spacing
from bf16cli.formats.encoding import same_values
from bf16cli.reference.base import Reference
from bf16cli.reference.tensor import TensorReference
from bf16cli.stats.deviation import Deviation
from bf16cli.stats.mergeable import Stats, merged_by
from bf16cli.stats.report_options import ReportOptions
from bf16cli.stats.sums import norm, ratio
from bf16cli.stats.typical_size import outlier_bound, typical_sizes
from bf16cli.stats.workers import Merged, Workers
from bf16cli.tensors.tensor import Span, Tensor


@dataclass
class L2(Stats):
    error: float = merged_by(math.hypot, 0.0)
    size: float = merged_by(math.hypot, 0.0)

    @property
    def relative(self) -> float:
        return math.inf if self.error and not self.size else ratio(self.error, self.size)


@dataclass
class WholeError(Stats):
    of_all: L2
    # The same, with each error less one subnormal ULP, which a tiny result loses by rounding.
    without_underflow: L2
    # The same, without the outliers, whose size can hide any error in the rest.
    without_outliers: L2
    mismatches: int = 0
    # NaN or inf on one side, where correct rounding does not overflow.
    unbounded: int = 0


@dataclass
class _WithAndWithoutMasks(Stats):
    whole: L2
    without_masks: L2


def _total(
    reference: Reference, got: Tensor, workers: Workers, measure: Callable[[Array, Array], Merged]
) -> Merged:
    """`measure` takes a batch of the output, and its references."""
    in_order = reference.order.applied(got)

    def work(span: Span) -> Merged:
        batches = reference.exact_values(span)
        parts = (measure(in_order.values(at, at + exact.size), exact) for at, exact in batches)
        return reduce(lambda total, later: total.merge(later), parts)

    workers = workers.reading([in_order, *reference.tensors])
    return workers.gather("measuring", work, reference.tasks())


def whole_error(reference: Reference, got: Tensor, workers: Workers) -> WholeError:
    fmt = reference.fmt
    least_ulp = spacing(np.zeros(1, np.float32), fmt)

    def measure(values: Array, exact: Array) -> WholeError:
        expected = round_array(exact, fmt, reference.repeatable_rounding)
        d = Deviation(values.astype(np.float32, copy=False), exact, expected, fmt, True)
        errors, size = (d.absolute - least_ulp).clip(0), norm(d.size)
        is_ordinary = d.size <= outlier_bound(d.size)
        return WholeError(
            L2(norm(d.absolute), size),
            L2(norm(errors), size),
            L2(norm(errors * is_ordinary), norm(d.size * is_ordinary)),
            d.mismatches,
            d.unbounded.size,
        )

    return _total(reference, got, workers, measure)


def limited_error(
    reference: TensorReference, got: Tensor, report_options: ReportOptions, workers: Workers
) -> float | None:
    """The relative L2 error that is compared with `max_error`.

    Masked logits hold huge values, such as -1e9, whose size would hide any error in the rest. So it
    is the larger of the errors with and without them. An overflow of the rest makes it infinite.
    """
    if not report_options.has_max_error:
        return None
    drawn = reference.random_sample.exact
    is_small = np.abs(drawn) < thresholds.MIN_MASK_SIZE
    typical = float(typical_sizes(np.where(is_small, drawn, 0)[None])[0])
    least_mask = max(thresholds.MIN_MASK_SIZE, thresholds.MIN_MASK_RATIO * typical)
    if not is_small.any():
        # Where all values are that large, they are no masks.
        least_mask = math.inf

    def measure(values: Array, exact: Array) -> _WithAndWithoutMasks:
        is_mask = np.abs(exact) >= least_mask
        # The format's largest number and infinity make the same mask.
        ends = (
            side.clip(-reference.fmt.max_value, reference.fmt.max_value) for side in (values, exact)
        )
        is_end = is_mask & np.equal(*ends)
        is_same = is_end | same_values(values, exact)
        errors = np.where(is_same, 0, values - exact.astype(np.float64))
        sizes = np.where(np.isfinite(exact) & ~is_end, exact, 0)
        if not np.isfinite(errors).all():
            return _WithAndWithoutMasks(L2(math.inf), L2(math.inf))
        without = L2(norm(errors[~is_mask]), norm(sizes[~is_mask]))
        return _WithAndWithoutMasks(L2(norm(errors), norm(sizes)), without)

    total = _total(reference, got, workers, measure)
    return max(total.whole.relative, total.without_masks.relative)
