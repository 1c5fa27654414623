"""`scan`: what a cast would do to each tensor of a file or a checkpoint."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, reduce

import numpy as np

from bf16cli.commands.scan.block_cast_stats import BlockCensus, take_block_census
from bf16cli.commands.scan.cast import Cast
from bf16cli.commands.scan.cast_stats import (
    Census,
    by_exponent,
    is_stuck,
    is_subnormal,
    take_census,
)
from bf16cli.commands.scan.findings import Scanned, cause_of, findings_of
from bf16cli.commands.scan.record import Effect, ExponentCount, ScanRecord, ScanTotal, TensorScan
from bf16cli.commands.scan.updates import Arrival, Update, paired_steps
from bf16cli.formats.arrays import Array
from bf16cli.formats.elements import BF16, F32, Format
from bf16cli.formats.encoding import all_values
from bf16cli.formats.scaled import ScaledFormat
from bf16cli.stats.already_rounded import HALF_FORMATS, already_rounded, why_whole
from bf16cli.stats.bad_scales import bad_scales
from bf16cli.stats.sums import how_many, ratio
from bf16cli.stats.workers import TASK, Workers
from bf16cli.tensors.tensor import Source, Span, Tensor, spans

# The tensors to scan, each with its cast, by their place among all tensors.
Casts = Mapping[int, tuple[Tensor, Cast]]
# Outliers flatter a format if the other values' error is over this many times that of all.
_FLATTERY = 1.5
# As optimizers name it: state.0.step in PyTorch, count in Optax, iterations in Keras.
_COUNTER = re.compile(r"(?:^|[._/])(?:steps?|count|iterations?)$")


@cache
def _stuck_patterns(fmt: Format, step: float) -> Array:
    return is_stuck(all_values(fmt), fmt, step)


def _count_distinct(values: Array) -> int:
    """Of the values of distinct patterns. The zeros count as one, and so do the NaNs."""
    zeros, nans = how_many(values == 0), how_many(np.isnan(values))
    return values.size - zeros - nans + bool(zeros) + bool(nans)


def _effect(census: Census, step: float | None) -> Effect:
    fmt, has_range = census.fmt, census.low <= census.high
    is_unbounded = census.overflow or census.inf_to_nan or census.clips_infinity
    effect = Effect(
        count=census.count,
        min=census.low if has_range else None,
        max=census.high if has_range else None,
        rel_l2=math.inf if is_unbounded else ratio(census.error, census.signal),
        rel_l2_finite=ratio(census.error, census.signal),
        overflow=census.overflow,
        inf_to_nan=census.inf_to_nan,
        clipped=census.clipped,
        underflow=census.underflow,
        subnormal=census.subnormal,
        nan=census.nan,
        inf=census.inf,
        exact=not (census.error or is_unbounded),
        stuck=None if step is None else census.stuck,
        bits_per_weight=fmt.width,
    )
    if isinstance(census, BlockCensus):
        ordinary = ratio(census.ordinary_error, census.ordinary_signal)
        is_flattered = ordinary > _FLATTERY * (effect.rel_l2 or 0)
        return replace(
            effect,
            bits_per_weight=ratio(census.bits, census.count),
            blocks=census.blocks,
            clipped_blocks=census.clipped_blocks,
            clipping_share=min(1, ratio(census.clipping_error, census.error) ** 2),
            crushed=census.crushed,
            outlier=census.outlier or None,
            rel_l2_ordinary=ordinary if is_flattered else None,
        )
    if not fmt.has_table:
        return effect
    present = np.flatnonzero(census.patterns != 0)
    values, counts = all_values(fmt)[present], census.patterns[present]
    return replace(
        effect,
        subnormal=int(counts[is_subnormal(values, fmt)].sum()),
        distinct_after=_count_distinct(values),
        stuck=None if step is None else int(counts[_stuck_patterns(fmt, step)[present]].sum()),
    )


def _with_arrival(effect: Effect, arrival: Arrival) -> Effect:
    error = ratio(arrival.error, arrival.signal)
    return replace(effect, steps=arrival.steps, stuck=arrival.stuck, update_error=error)


def _exponents(census: Census) -> list[ExponentCount]:
    counts = Counter(census.exponents)
    if census.fmt.has_table:
        values = all_values(census.fmt)
        held = (census.patterns != 0) & np.isfinite(values) & (values != 0)
        counts.update(by_exponent(values[held], census.patterns[held]))
    if census.fmt is not F32:
        # A clipped value is counted where it came from, and so not at the largest value too.
        counts[math.frexp(census.fmt.max_value)[1] - 1] -= census.clipped
    return [ExponentCount(*entry) for entry in sorted(counts.items()) if entry[1] > 0]


def is_data(tensor: Tensor, source: Source) -> bool:
    """In a checkpoint, integers are indexes and masks. Alone they are numbers."""
    return tensor.element.is_float or not source.is_checkpoint


def _is_scanned(tensor: Tensor, source: Source) -> bool:
    """A checkpoint's step counter is no data, though PyTorch keeps it in f32."""
    if not is_data(tensor, source):
        return False
    may_count = source.is_checkpoint and tensor.count == 1 and _COUNTER.search(tensor.name)
    return not (may_count and float(tensor.values(0, 1).item()).is_integer())


def _severity(row: TensorScan) -> tuple[bool, int, float, bool, float]:
    """A scaled format clips by design, and a few zeros are part of any format's error."""
    is_bare = row.blocks is None
    lost = row.overflow + row.clipped * is_bare + row.nan + row.inf
    loses_many = is_bare and row.cause == "underflow"
    return not row.skipped, lost, row.update_error or 0, loses_many, row.rel_l2 or 0


def _censuses(casts: Casts, step: float | None, workers: Workers) -> Iterator[tuple[int, Census]]:
    def work(number: int, span: Span) -> Census:
        return take_census(casts[number][0], span, casts[number][1], step)

    cuts = {n: spans(0, tensor.count, TASK) or [(0, 0)] for n, (tensor, _) in casts.items()}
    for number, parts in workers.by_tensor("scanning", work, cuts):
        yield number, reduce(Census.merge, parts)


def _block_censuses(
    casts: Casts, step: float | None, workers: Workers
) -> Iterator[tuple[int, Census]]:
    scalings = {n: scaling for n, (t, cast) in casts.items() if (scaling := cast.scaling(t))}
    cuts = {n: scaling.surveyed.spans(TASK) for n, scaling in scalings.items()}
    surveys = workers.by_tensor("finding maxima", lambda n, span: scalings[n].survey(span), cuts)
    maxima = {n: scalings[n].gathered(parts) for n, parts in surveys}

    def work(number: int, span: Span) -> BlockCensus:
        return take_block_census(scalings[number], span, maxima.get(number, np.empty(0)), step)

    cuts = {n: scaling.tiling.spans(TASK) or [(0, 0)] for n, scaling in scalings.items()}
    for number, parts in workers.by_tensor("scanning", work, cuts):
        yield number, reduce(BlockCensus.merge, parts).completed(scalings[number])


def _arrivals(casts: Casts, steps: Source, workers: Workers) -> dict[int, Arrival]:
    paired = paired_steps([tensor for tensor, _ in casts.values()], steps)
    updates = {
        number: Update.of(tensor, step, cast)
        for (number, (tensor, cast)), step in zip(casts.items(), paired, strict=True)
        if step
    }
    workers = workers.reading(update.after for update in updates.values())
    cuts = {n: spans(0, update.steps.count, TASK) for n, update in updates.items()}
    found = workers.by_tensor("updating", lambda n, span: updates[n].arrival(span), cuts)
    return {number: reduce(Arrival.merge, parts) for number, parts in found}


def scan(
    sources: Sequence[Source],
    cast: Cast,
    update: float | Source | None,
    workers: Workers,
    is_cast: Callable[[Tensor, Source], bool] = _is_scanned,
) -> ScanRecord:
    entries = [(tensor, source) for source in sources for tensor in source.tensors]
    tensors, fmt = [tensor for tensor, _ in entries], cast.fmt
    by_name = replace(cast, by_name=True)
    casts = {
        number: (tensor, by_name if source.is_checkpoint else cast)
        for number, (tensor, source) in enumerate(entries)
        if is_cast(tensor, source)
    }
    step = None if isinstance(update, Source) else update
    arrivals = _arrivals(casts, update, workers) if isinstance(update, Source) else {}
    is_scaled = isinstance(fmt, ScaledFormat)
    whole = (BlockCensus if is_scaled else Census)(cast.result_format)
    effects, integral = {}, []
    take = _block_censuses if is_scaled else _censuses
    for number, census in take(casts, step, workers.reading(tensors)):
        effect = _effect(census, step)
        effects[number] = _with_arrival(effect, arrivals[number]) if number in arrivals else effect
        integral += [number] * bool(census.error and not census.has_fractions)
        whole.merge(census)
    rows = [
        TensorScan(
            **vars(effects.get(number, Effect(count=tensor.count))),
            name=tensor.name if len(sources) == 1 else tensor.label,
            dtype=tensor.dtype,
            shape=tensor.shape,
            skipped=number not in effects,
            cause=cause_of(effects[number]) if number in effects else None,
        )
        for number, tensor in enumerate(tensors)
    ]
    effect = _effect(whole, step)
    if arrivals:
        effect = _with_arrival(effect, reduce(Arrival.merge, arrivals.values(), Arrival()))
    total = ScanTotal(**vars(effect), tensors=len(effects))
    named = (
        update.tensors[0].label.removesuffix(f":{update.tensors[0].name}")
        if isinstance(update, Source)
        else update
    )
    is_tiny = any(exponent < math.log2(BF16.min_normal) for exponent in whole.exponents)
    causes = [(rows[n], *why_whole(tensors[n])) for n in integral]
    seen = Scanned(rows, total, causes, named, is_tiny)
    spoiled = [row.nan + row.inf > 0 for row in rows]
    findings = [*bad_scales(zip(tensors, spoiled, strict=True)), *findings_of(seen, fmt)]
    if not arrivals:
        own = fmt if isinstance(fmt, Format) and fmt is not F32 else None
        exact = {id(tensors[n]) for n in effects if effects[n].exact}
        scanned = (tensors[n] for n in effects)
        findings += already_rounded(scanned, own, HALF_FORMATS, lambda tensor: id(tensor) in exact)
    return ScanRecord(
        dtype=fmt.name,
        rounding=cast.rounding.mode.value,
        tensors=sorted(rows, key=_severity, reverse=True),
        total=total,
        findings=findings,
        exponents=_exponents(whole),
        update=named,
        scale_rule=fmt.rule.value if isinstance(fmt, ScaledFormat) and fmt.is_mx else None,
        stored_bytes=sum(tensors[n].stored_bits for n in effects) // 8,
    )
