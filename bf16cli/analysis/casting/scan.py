"""`scan`: what a cast would do to each tensor of a file or a checkpoint."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, reduce
from itertools import groupby

import numpy as np

from bf16cli.analysis.already_rounded import already_rounded
from bf16cli.analysis.casting.census import Cast, Census, by_exponent, take_census
from bf16cli.analysis.casting.findings import Scanned, findings_of
from bf16cli.engine.executor import TASK, Workers
from bf16cli.formats.arrays import Array, round_array
from bf16cli.formats.elements import F32, Format
from bf16cli.formats.encoding import all_values
from bf16cli.measures.sums import ratio
from bf16cli.records.scan import Effect, ExponentCount, ScanRecord, ScanTotal, TensorScan
from bf16cli.tensors.tensor import Source, Span, Tensor, spans


@cache
def _stuck_patterns(fmt: Format, update: float) -> Array:
    values = all_values(fmt).astype(np.float64)
    up, down = (round_array(values + step, fmt) == values for step in (update, -update))
    stuck: Array = up & down & np.isfinite(values)
    return stuck


def _effect(census: Census, update: float | None) -> Effect:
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
        nan=census.nan,
        inf=census.inf,
        exact=not (census.error or is_unbounded),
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
    counts = Counter(census.lost)
    if census.fmt is not F32:
        values = all_values(census.fmt)
        held = (census.patterns != 0) & np.isfinite(values) & (values != 0)
        counts.update(by_exponent(values[held], census.patterns[held]))
    return [ExponentCount(*entry) for entry in sorted(counts.items())]


def is_data(tensor: Tensor, source: Source) -> bool:
    """In a checkpoint, integers are indexes and masks. Alone they are numbers."""
    return tensor.element.is_float or not source.is_checkpoint


def _severity(row: TensorScan) -> tuple[bool, int, int, float]:
    lost = row.overflow + row.clipped + row.nan + row.inf
    return not row.skipped, lost, row.underflow, row.rel_l2 or 0


def scan(
    sources: Sequence[Source],
    cast: Cast,
    update: float | None,
    workers: Workers,
    is_cast: Callable[[Tensor, Source], bool] = is_data,
) -> ScanRecord:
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

    whole, effects, integral = Census(cast.fmt), {}, set()
    parts = workers.reading(tensor for tensor, _ in entries).map("scanning", work, tasks)
    for number, group in groupby(parts, key=lambda part: part[0]):
        census = reduce(Census.merge, (part for _, part in group))
        effects[number] = _effect(census, update)
        integral |= {number} if census.error and not census.has_fractions else set()
        whole.merge(census)
    rows = [
        TensorScan(
            **vars(effects.get(number, Effect(count=tensor.count))),
            name=tensor.name if len(sources) == 1 else tensor.label,
            dtype=tensor.element.name,
            shape=tensor.shape,
            skipped=number not in effects,
        )
        for number, (tensor, _) in enumerate(entries)
    ]
    total = ScanTotal(**vars(_effect(whole, update)), tensors=len(effects))
    findings = findings_of(
        Scanned(rows, total, [rows[n] for n in sorted(integral)], cast.fmt, update)
    )
    wide = [n for n in effects if not entries[n][0].narrow_format]
    if all(effects[n].exact for n in wide):
        findings += already_rounded([entries[n][0] for n in wide], cast.fmt, is_known_exact=True)
    return ScanRecord(
        dtype=cast.fmt.name,
        rounding=cast.rounding.mode.value,
        tensors=sorted(rows, key=_severity, reverse=True),
        total=total,
        findings=findings,
        exponents=_exponents(whole),
        update=update,
    )
