"""The reasons for which `convert` writes nothing."""

from bf16cli.commands.scan.record import Effect, ScanRecord
from bf16cli.errors import InputError
from bf16cli.formats.printing import brief
from bf16cli.formats.scaled import AnyFormat, ScaledFormat
from bf16cli.report.ids import Id
from bf16cli.stats.bad_scales import may_only_be_dead
from bf16cli.tensors.tensor import Source
from bf16cli.text import counted


def refuse_unreadable(source: Source) -> None:
    for tensor in source.tensors:
        if tensor.refusal:
            raise InputError(f"{tensor.refusal} Nothing was written, as it would be lost.")


def _refuse_finding(record: ScanRecord, finding_id: Id) -> None:
    for finding in record.findings:
        if finding.id == finding_id:
            raise InputError(
                f'{finding.message} Nothing was written; `overflow="allow"` writes it.'
            )


def refuse_bad_or_missing_scales(record: ScanRecord, source: Source) -> None:
    found = {finding.id for finding in record.findings}
    if Id.BAD_SCALE in found and not may_only_be_dead(source.tensors):
        _refuse_finding(record, Id.BAD_SCALE)
    # Only weights count, since a saturated activation reaches the end of its format too.
    narrow = (t.name for t in source.tensors if t.element.width == 8 and t.element.is_float)
    if source.is_checkpoint and any(name.endswith(("weight", "proj")) for name in narrow):
        _refuse_finding(record, Id.MISSING_SCALE)


def _out_of_range(effect: Effect) -> int:
    return effect.overflow + effect.inf_to_nan + effect.clipped


def refuse_overflow(record: ScanRecord, fmt: AnyFormat) -> None:
    # In these formats, NaN has other causes than a large value, and the finding names them.
    if isinstance(fmt, ScaledFormat) or not fmt.has_zero:
        _refuse_finding(record, Id.OVERFLOW)
    count = _out_of_range(record.total)
    # A scaled format clips by design.
    if not count or isinstance(fmt, ScaledFormat):
        return
    worst = max(record.tensors, key=_out_of_range)
    size = max(abs(worst.min or 0), abs(worst.max or 0))
    is_clipped = record.total.clipped == count
    outcome = "overflow and be clipped" if is_clipped else f"overflow to {fmt.overflow_name}"
    raise InputError(
        f"{counted(count, 'value')} would {outcome}: {worst.name} reaches"
        f" {brief(size) if size > fmt.max_value else 'inf'}, and {fmt.name} ends at"
        f" {brief(fmt.max_value)}. Nothing was written."
        ' Add `overflow="saturate"` or `overflow="allow"`.'
    )
