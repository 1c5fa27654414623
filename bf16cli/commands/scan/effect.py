"""Turns the statistics of a cast into the figures of the record."""

import math
from collections import Counter
from dataclasses import replace
from functools import cache

import numpy as np

from bf16cli.commands.scan import thresholds
from bf16cli.commands.scan.block_cast_stats import BlockCastStats
from bf16cli.commands.scan.cast_stats import CastStats, by_exponent, is_stuck, is_subnormal
from bf16cli.commands.scan.record import Effect, ExponentCount
from bf16cli.commands.scan.updates import UpdateStats
from bf16cli.formats.arrays import Array
from bf16cli.formats.elements import F32, Format
from bf16cli.formats.encoding import all_values
from bf16cli.stats.sums import how_many, ratio


@cache
def _stuck_patterns(fmt: Format, step: float) -> Array:
    return is_stuck(all_values(fmt), fmt, step)


def _count_distinct(values: Array) -> int:
    """`values` has one entry for each bit pattern. The zeros count as one, and so do the NaNs."""
    zeros, nans = how_many(values == 0), how_many(np.isnan(values))
    return values.size - zeros - nans + bool(zeros) + bool(nans)


def effect_of(stats: CastStats, step: float | None) -> Effect:
    fmt, has_range = stats.fmt, stats.low <= stats.high
    is_unbounded = stats.overflow or stats.inf_to_nan or stats.clips_infinity
    effect = Effect(
        count=stats.count,
        min=stats.low if has_range else None,
        max=stats.high if has_range else None,
        rel_l2=math.inf if is_unbounded else ratio(stats.error, stats.signal),
        rel_l2_finite=ratio(stats.error, stats.signal),
        overflow=stats.overflow,
        inf_to_nan=stats.inf_to_nan,
        clipped=stats.clipped,
        underflow=stats.underflow,
        subnormal=stats.subnormal,
        nan=stats.nan,
        inf=stats.inf,
        exact=not (stats.error or is_unbounded),
        stuck=None if step is None else stats.stuck,
        bits_per_weight=fmt.width,
    )
    if isinstance(stats, BlockCastStats):
        ordinary = ratio(stats.ordinary_error, stats.ordinary_signal)
        is_hidden = ordinary > thresholds.MAX_ERROR_RATIO_WITHOUT_OUTLIERS * (effect.rel_l2 or 0)
        return replace(
            effect,
            bits_per_weight=ratio(stats.bits, stats.count),
            blocks=stats.blocks,
            clipped_blocks=stats.clipped_blocks,
            clipping_share=min(1, ratio(stats.clipping_error, stats.error) ** 2),
            crushed=stats.crushed,
            outlier=stats.outlier or None,
            rel_l2_ordinary=ordinary if is_hidden else None,
        )
    if not fmt.has_table:
        return effect
    present, counts = stats.patterns.present()
    values = all_values(fmt)[present]
    return replace(
        effect,
        subnormal=int(counts[is_subnormal(values, fmt)].sum()),
        distinct_after=_count_distinct(values),
        stuck=None if step is None else int(counts[_stuck_patterns(fmt, step)[present]].sum()),
    )


def with_update(effect: Effect, update: UpdateStats) -> Effect:
    error = ratio(update.error, update.signal)
    return replace(effect, steps=update.steps, stuck=update.stuck, update_error=error)


def exponent_counts(stats: CastStats) -> list[ExponentCount]:
    """How many results there are at each power of two."""
    counts = Counter(stats.exponents)
    if stats.fmt.has_table:
        present, of_each = stats.patterns.present()
        values = all_values(stats.fmt)[present]
        held = np.isfinite(values) & (values != 0)
        counts.update(by_exponent(values[held], of_each[held]))
    if stats.fmt is not F32:
        # A clipped value is counted where it came from, and so not at the largest value too.
        counts[math.frexp(stats.fmt.max_value)[1] - 1] -= stats.clipped
    return [ExponentCount(*entry) for entry in sorted(counts.items()) if entry[1] > 0]
