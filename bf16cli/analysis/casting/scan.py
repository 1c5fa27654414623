"""`scan`: what a cast would do to each tensor of a file or a checkpoint."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, reduce
from itertools import groupby

import numpy as np

from bf16cli.analysis.already_rounded import already_rounded
from bf16cli.analysis.casting.census import Cast, Census, take_census
from bf16cli.analysis.casting.findings import precision_findings, range_findings
from bf16cli.analysis.casting.records import Effect, ExponentCount, ScanReport, TensorScan, Total
from bf16cli.analysis.engine import TASK, Workers
from bf16cli.analysis.measures.sums import ratio
from bf16cli.formats.arrays import Array, round_array
from bf16cli.formats.elements import F32, Format
from bf16cli.formats.encoding import all_values
from bf16cli.tensors.tensor import Source, Span, Tensor, spans


@cache
def _stuck_patterns(fmt: Format, update: float) -> Array:
    values = all_values(fmt).astype(np.float64)
    up, down = (round_array(values + step, fmt) == values for step in (update, -update))
    stuck: Array = up & down & np.isfinite(values)
    return stuck


def _effect(census: Census, update: float | None) -> Effect:
    fmt, sums = census.fmt, census.sums
    has_range = census.low <= census.high
    effect = Effect(
        count=sums["count"],
        min=census.low if has_range else None,
        max=census.high if has_range else None,
        rel_l2=math.sqrt(ratio(sums["error"], sums["signal"])),
        overflow=int(sums["overflow"]),
        underflow=int(sums["underflow"]),
        nan=int(sums["nan"]),
        inf=int(sums["inf"]),
        exact=not (sums["error"] or census.lost or (sums["inf"] and not fmt.has_infinity)),
    )
    if fmt is F32:
        return effect
    present = np.flatnonzero(census.patterns != 0)
    values, counts = all_values(fmt)[present], census.patterns[present]
    return replace(
        effect,
        subnormal=int(counts[(values != 0) & (np.abs(values) < fmt.min_normal)].sum()),
        distinct_after=np.unique(values).size,
        stuck=None if update is None else int(counts[_stuck_patterns(fmt, update)[present]].sum()),
    )


def _exponents(census: Census) -> list[ExponentCount]:
    counts = dict(census.lost)
    if census.fmt is not F32:
        values = all_values(census.fmt)
        held = np.flatnonzero((census.patterns != 0) & np.isfinite(values) & (values != 0))
        exponents, groups = np.unique(np.frexp(values[held])[1] - 1, return_inverse=True)
        for exponent, count in zip(
            exponents.tolist(), np.bincount(groups, census.patterns[held]), strict=True
        ):
            counts[exponent] = counts.get(exponent, 0) + int(count)
    return [ExponentCount(int(exponent), count) for exponent, count in sorted(counts.items())]


def is_cast(tensor: Tensor, source: Source) -> bool:
    """In a checkpoint, integers are indexes and masks. Alone they are numbers."""
    return tensor.element.is_float or not source.is_checkpoint


def _severity(row: TensorScan) -> tuple[bool, int, int, float]:
    effect = row.effect
    return (
        not row.skipped,
        effect.overflow + effect.nan + effect.inf,
        effect.underflow,
        effect.rel_l2 or 0,
    )


def scan(
    sources: Sequence[Source], cast: Cast, update: float | None, workers: Workers
) -> ScanReport:
    entries = [(tensor, source) for source in sources for tensor in source.tensors]
    tasks = [
        (number, span)
        for number, (tensor, source) in enumerate(entries)
        if is_cast(tensor, source)
        for span in spans(0, tensor.count, TASK) or [(0, 0)]
    ]

    def work(task: tuple[int, Span]) -> tuple[int, Census]:
        tensor, source = entries[task[0]]
        return task[0], take_census(tensor, task[1], replace(cast, by_name=source.is_checkpoint))

    whole, effects = Census(cast.fmt), {}
    with np.errstate(all="ignore"):
        for number, parts in groupby(
            workers.reading(tensor for tensor, _ in entries).map("scanning", work, tasks),
            key=lambda part: part[0],
        ):
            census = reduce(Census.merge, (part for _, part in parts))
            effects[number] = _effect(census, update)
            whole.merge(census)
        total = _effect(whole, update)
    rows = [
        TensorScan(
            tensor.name if len(sources) == 1 else tensor.label,
            tensor.element.name,
            tensor.shape,
            effects.get(number, Effect(tensor.count)),
            skipped=number not in effects,
        )
        for number, (tensor, _) in enumerate(entries)
    ]
    rows.sort(key=_severity, reverse=True)
    findings = [*range_findings(rows, total, cast.fmt), *precision_findings(total, whole, update)]
    wide = [
        (entries[n][0], effect) for n, effect in effects.items() if not entries[n][0].narrow_format
    ]
    if all(effect.exact for _, effect in wide):
        findings += already_rounded([tensor for tensor, _ in wide], cast.fmt, is_known_exact=True)
    rounding = cast.rounding.mode.value
    return ScanReport(
        cast.fmt.name,
        rounding,
        rows,
        Total(len(effects), total),
        findings,
        _exponents(whole),
        update,
    )
