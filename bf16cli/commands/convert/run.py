"""`convert`: the source as it is after the cast, read lazily."""

from dataclasses import replace

from bf16cli.commands.scan.cast import Cast
from bf16cli.commands.scan.record import Effect, ScanRecord
from bf16cli.commands.scan.run import is_data
from bf16cli.errors import InputError
from bf16cli.formats.arrays import Array
from bf16cli.formats.encoding import to_bits
from bf16cli.formats.printing import brief
from bf16cli.formats.scaled import AnyFormat, ScaledFormat
from bf16cli.stats.bad_scales import may_only_be_dead
from bf16cli.tensors.tensor import Source, Tensor, element_of
from bf16cli.text import counted


def is_converted(tensor: Tensor, source: Source) -> bool:
    """A whole number without axes is a counter, such as Adam's step, and is copied as it is."""
    if not is_data(tensor, source):
        return False
    if tensor.quantised or tensor.shape or tensor.narrow_format or len(source.tensors) == 1:
        return True
    return not tensor.values(0, 1).item().is_integer()


def refuse_unreadable(source: Source) -> None:
    for tensor in source.tensors:
        if tensor.refusal:
            raise InputError(f"{tensor.refusal} Nothing was written, as it would be lost.")


def refuse_finding(record: ScanRecord, finding_id: str) -> None:
    for finding in record.findings:
        if finding.id == finding_id:
            raise InputError(
                f'{finding.message} Nothing was written; `overflow="allow"` writes it.'
            )


def refuse_bad_or_missing_scales(record: ScanRecord, source: Source) -> None:
    found = {finding.id for finding in record.findings}
    if "bad-scale" in found and not may_only_be_dead(source.tensors):
        refuse_finding(record, "bad-scale")
    # An activation that was saturated reaches the end of its format too.
    narrow = (t.name for t in source.tensors if t.element.width == 8 and t.element.is_float)
    if source.is_checkpoint and any(name.endswith(("weight", "proj")) for name in narrow):
        refuse_finding(record, "missing-scale")


def _out_of_range(effect: Effect) -> int:
    return effect.overflow + effect.inf_to_nan + effect.clipped


def refuse_overflow(record: ScanRecord, fmt: AnyFormat) -> None:
    # In these formats, NaN has other causes than a large value, and the finding names them.
    if isinstance(fmt, ScaledFormat) or not fmt.has_zero:
        refuse_finding(record, "overflow")
    count = _out_of_range(record.total)
    # A scaled format clips by design.
    if not count or isinstance(fmt, ScaledFormat):
        return
    worst = max(record.tensors, key=_out_of_range)
    size = max(abs(worst.min or 0), abs(worst.max or 0))
    is_clipped = record.total.clipped == count
    fate = "overflow and be clipped" if is_clipped else f"overflow to {fmt.overflow_name}"
    raise InputError(
        f"{counted(count, 'value')} would {fate}: {worst.name} reaches"
        f" {brief(size) if size > fmt.max_value else 'inf'}, and {fmt.name} ends at"
        f" {brief(fmt.max_value)}. Nothing was written."
        ' Add `overflow="saturate"` or `overflow="allow"`.'
    )


def converted(source: Source, cast: Cast) -> Source:
    cast = replace(cast, by_name=source.is_checkpoint)

    def convert(tensor: Tensor) -> Tensor:
        values, fmt = cast.result(tensor).values, cast.result_format

        def read(start: int, stop: int) -> Array:
            return to_bits(values(start, stop), fmt)

        # An array that has no name of its own does not take its file's path for one.
        is_named = source.is_checkpoint or tensor.label.endswith(f":{tensor.name}")
        name = tensor.name if is_named else "tensor"
        return replace(tensor, name=name, element=element_of(fmt), read=read)

    tensors = [convert(t) if is_converted(t, source) else t for t in source.tensors]
    return replace(source, tensors=tensors)
