"""`scan`: what a cast would do to each tensor of a file or a checkpoint."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, reduce
from itertools import groupby

import numpy as np

from bf16cli.analysis.census import Cast, Census, take_census
from bf16cli.analysis.engine import TASK, Span, Workers, spans
from bf16cli.analysis.records import Finding, Inline, Omissible
from bf16cli.analysis.sums import ratio
from bf16cli.files.tensor import Source, Tensor
from bf16cli.floats.arrays import Array, round_array
from bf16cli.floats.encoding import all_values
from bf16cli.floats.formats import BF16, F32, Format
from bf16cli.floats.printing import brief
from bf16cli.text import counted, percent

SUBNORMAL_SHARE = 0.01


@dataclass(frozen=True)
class Effect:
    count: int
    min: float | None = None
    max: float | None = None
    rel_l2: float | None = None
    overflow: int = 0
    underflow: int = 0
    subnormal: int = 0
    nan: int = 0
    inf: int = 0
    exact: bool | None = None
    distinct_after: int | None = None
    # How many values a step of --update cannot change.
    stuck: Omissible[int] = None


@dataclass(frozen=True)
class TensorScan:
    name: str
    dtype: str
    shape: tuple[int, ...]
    effect: Inline[Effect]
    skipped: bool = False


@dataclass(frozen=True)
class Total:
    tensors: int
    effect: Inline[Effect]


@dataclass(frozen=True)
class ExponentCount:
    exponent: int
    count: int


@dataclass(frozen=True)
class ScanReport:
    dtype: str
    rounding: str
    tensors: list[TensorScan]
    total: Total
    findings: list[Finding]
    exponents: list[ExponentCount] = field(default_factory=list)
    update: Omissible[float] = None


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


def _findings(
    rows: Sequence[TensorScan], total: Effect, census: Census, update: float | None
) -> Iterator[Finding]:
    fmt = census.fmt
    wider = "" if fmt is BF16 else ", or use bf16"

    def values(count: int, verb: str, kind: str) -> str:
        worst = max(rows, key=lambda row: getattr(row.effect, kind))
        most = getattr(worst.effect, kind)
        where = f" ({'all' if most == count else f'{most:,}'} in {worst.name})" * (len(rows) > 1)
        return f"{counted(count, 'value')} {verb.format(s='s' * (count == 1))}{where}"

    if total.overflow:
        to = "inf" if fmt.has_infinity else "NaN"
        what = values(total.overflow, f"overflow{{s}} to {to}", "overflow")
        limit = f"{fmt.name} ends at {brief(fmt.max_value)}"
        yield Finding("overflow", total.overflow, f"{what}: {limit}. Scale the data down{wider}.")
    if total.nan or total.inf:
        message = f"The input already holds {total.nan:,} NaN and {total.inf:,} inf. The fault lies before the cast."
        yield Finding("nonfinite-input", total.nan + total.inf, message)
    if total.underflow:
        what = values(total.underflow, "underflow{s} to zero", "underflow")
        yield Finding(
            "underflow", total.underflow, f"{what}. If that matters, scale the data up{wider}."
        )
    if total.subnormal >= max(1, SUBNORMAL_SHARE * total.count):
        what = values(total.subnormal, "become{s} subnormal", "subnormal")
        advice = f"They keep fewer digits, and some hardware flushes them to zero. Scale the data up{wider}."
        yield Finding("subnormal", total.subnormal, f"{what}. {advice}")
    end = 2 ** (fmt.fraction_bits + 1)
    if not census.sums["fractions"] and census.sums["error"] and not total.underflow:
        yield Finding(
            "integers-collide",
            total.count,
            f"These are integers, and {fmt.name} skips some above {end:,}: only"
            f" {total.distinct_after or 0:,} distinct values are left. Keep positions and counts in an integer type or f32.",
        )
    if total.stuck and update:
        yield Finding(
            "lost-update",
            total.stuck,
            f"A step of {brief(update)} cannot move {percent(total.stuck / total.count)} of the values"
            f" ({total.stuck:,}). Keep master weights in f32, or round stochastically.",
        )
    wide = [row for row in rows if row.dtype in ("f32", "f64", "text")]
    if (
        wide
        and census.sums["fractions"]
        and fmt is not F32
        and all(row.effect.exact for row in wide)
    ):
        count = sum(row.effect.count for row in wide)
        yield Finding(
            "already-rounded",
            count,
            f"Every wide value is already exact in {fmt.name}, so the data was probably rounded"
            " before it was saved. The cast loses nothing more.",
        )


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
    findings = list(_findings(rows, total, whole, update))
    if all(tensor.is_typed for tensor, _ in entries):
        findings = [finding for finding in findings if finding.id != "already-rounded"]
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
