"""The main flow of `scan`: what a cast would do to each tensor of a file or a checkpoint."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import reduce

from bf16cli.commands.scan.block_cast_stats import BlockCastStats
from bf16cli.commands.scan.cast import Cast
from bf16cli.commands.scan.cast_stats import CastStats
from bf16cli.commands.scan.effect import effect_of, exponent_counts, with_update
from bf16cli.commands.scan.findings import ScanResults, WholeNumbers, cause_of, findings_of
from bf16cli.commands.scan.measure import (
    Casts,
    measure_casts,
    measure_scaled_casts,
    measure_updates,
)
from bf16cli.commands.scan.ranking import severity
from bf16cli.commands.scan.record import Effect, ScanRecord, ScanTotal, TensorScan
from bf16cli.commands.scan.selection import is_scanned
from bf16cli.commands.scan.updates import UpdateStats
from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.formats.elements import BF16, F32, Format
from bf16cli.formats.scaled import AnyFormat, ScaledFormat
from bf16cli.report.records import Finding
from bf16cli.stats.already_rounded import HALF_FORMATS, already_rounded, why_whole
from bf16cli.stats.bad_scales import bad_scales
from bf16cli.stats.workers import Workers
from bf16cli.tensors.tensor import Source, Tensor

# The size of one step, a tensor or checkpoint of steps, or nothing.
Steps = float | Source | None
# Says whether a tensor of a source is cast.
Selection = Callable[[Tensor, Source], bool]


@fast_dataclass
class _Measured:
    # By the tensor's number. A skipped tensor has no entry.
    effects: Mapping[int, Effect]
    total: ScanTotal
    # The statistics of all tensors together.
    stats: CastStats
    # The numbers of the tensors that hold only whole numbers, some of which change.
    whole_numbers: Sequence[int]


def run_scan(
    sources: Sequence[Source],
    cast: Cast,
    update: Steps,
    workers: Workers,
    is_selected: Selection = is_scanned,
) -> ScanRecord:
    tensors, fmt = [tensor for source in sources for tensor in source.tensors], cast.fmt
    measured = _measure(tensors, _casts(sources, cast, is_selected), cast, update, workers)
    rows = [
        _row(tensor, measured.effects.get(number), fmt, has_one_source=len(sources) == 1)
        for number, tensor in enumerate(tensors)
    ]
    return ScanRecord(
        dtype=fmt.name,
        rounding=cast.rounding.mode.value,
        tensors=sorted(rows, key=severity, reverse=True),
        total=measured.total,
        findings=_findings(tensors, rows, measured, fmt, update),
        exponents=exponent_counts(measured.stats),
        update=_size_or_name(update),
        scale_rule=fmt.rule.value if isinstance(fmt, ScaledFormat) and fmt.is_mx else None,
        stored_bytes=sum(tensors[number].stored_bits for number in measured.effects) // 8,
    )


def _casts(sources: Sequence[Source], cast: Cast, is_selected: Selection) -> Casts:
    entries = [(tensor, source) for source in sources for tensor in source.tensors]
    by_name = replace(cast, by_name=True)
    return {
        number: (tensor, by_name if source.is_checkpoint else cast)
        for number, (tensor, source) in enumerate(entries)
        if is_selected(tensor, source)
    }


def _measure(
    tensors: Sequence[Tensor], casts: Casts, cast: Cast, update: Steps, workers: Workers
) -> _Measured:
    step = None if isinstance(update, Source) else update
    updates = measure_updates(casts, update, workers) if isinstance(update, Source) else {}
    is_scaled = isinstance(cast.fmt, ScaledFormat)
    measure = measure_scaled_casts if is_scaled else measure_casts
    merged = (BlockCastStats if is_scaled else CastStats)(cast.result_format)
    effects, whole_numbers = {}, []
    # Each tensor's statistics are merged and dropped at once, since they can take half a MiB.
    for number, stats in measure(casts, step, workers.reading(tensors)):
        effect = effect_of(stats, step)
        effects[number] = with_update(effect, updates[number]) if number in updates else effect
        if stats.error and not stats.has_fractions:
            whole_numbers.append(number)
        merged.merge(stats)
    total = effect_of(merged, step)
    if updates:
        total = with_update(total, reduce(UpdateStats.merge, updates.values(), UpdateStats()))
    return _Measured(effects, ScanTotal(**vars(total), tensors=len(effects)), merged, whole_numbers)


def _row(tensor: Tensor, effect: Effect | None, fmt: AnyFormat, has_one_source: bool) -> TensorScan:
    return TensorScan(
        **vars(effect or Effect(count=tensor.count)),
        name=tensor.name if has_one_source else tensor.label,
        dtype=tensor.dtype,
        shape=tensor.shape,
        skipped=effect is None,
        cause=cause_of(effect, fmt) if effect else None,
    )


def _size_or_name(update: Steps) -> float | str | None:
    if not isinstance(update, Source):
        return update
    first = update.tensors[0]
    return first.label.removesuffix(f":{first.name}")


def _may_be_exact(effect: Effect, formats: Sequence[Format]) -> bool:
    """One value rules out most tensors, which then need not be read again."""
    least = effect.min or 0.0
    return any(least % fmt.spacing(least) == 0 for fmt in formats)


def _findings(
    tensors: Sequence[Tensor],
    rows: Sequence[TensorScan],
    measured: _Measured,
    fmt: AnyFormat,
    update: Steps,
) -> list[Finding]:
    results = ScanResults(
        rows=rows,
        total=measured.total,
        whole=[WholeNumbers(rows[n], *why_whole(tensors[n])) for n in measured.whole_numbers],
        update=_size_or_name(update),
        has_tiny_values=any(e < math.log2(BF16.min_normal) for e in measured.stats.exponents),
    )
    has_nonfinite = [row.nan + row.inf > 0 for row in rows]
    findings = [*bad_scales(zip(tensors, has_nonfinite, strict=True)), *findings_of(results, fmt)]
    # Weights that take a tensor of steps are expected to be rounded already.
    if measured.total.update_error is None:
        own = fmt if isinstance(fmt, Format) and fmt is not F32 else None
        formats = [own, *HALF_FORMATS] if own else HALF_FORMATS
        scanned = [tensors[n] for n, e in measured.effects.items() if _may_be_exact(e, formats)]
        exact = {id(tensors[n]) for n, effect in measured.effects.items() if effect.exact}
        findings += already_rounded(scanned, own, HALF_FORMATS, lambda tensor: id(tensor) in exact)
    return findings
