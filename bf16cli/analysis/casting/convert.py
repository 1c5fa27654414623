"""`convert`: the source as it is after the cast, read lazily."""

from dataclasses import replace

from bf16cli.analysis.casting.census import Cast
from bf16cli.analysis.casting.records import ScanReport
from bf16cli.analysis.casting.scan import is_cast
from bf16cli.errors import InputError
from bf16cli.formats.arrays import Array
from bf16cli.formats.encoding import to_bits
from bf16cli.formats.printing import brief
from bf16cli.tensors.tensor import Source, Tensor, element_of
from bf16cli.text import counted


def refuse_overflow(report: ScanReport, cast: Cast) -> None:
    if count := report.total.effect.overflow:
        fmt, worst = cast.fmt, max(report.tensors, key=lambda row: row.effect.overflow)
        size = max(abs(worst.effect.min or 0), abs(worst.effect.max or 0))
        raise InputError(
            f"{counted(count, 'finite value')} would overflow to {fmt.overflow_name}:"
            f" {worst.name} reaches {brief(size)}, and {fmt.name} ends at {brief(fmt.max_value)}."
            " Nothing was written. Add --overflow saturate or --overflow allow."
        )


def converted(source: Source, cast: Cast) -> Source:
    cast = replace(cast, by_name=source.is_checkpoint)

    def convert(tensor: Tensor) -> Tensor:
        def read(start: int, stop: int) -> Array:
            return to_bits(cast.apply(tensor, tensor.values(start, stop), start), cast.fmt)

        # An array that has no name of its own does not take its file's path for one.
        is_named = tensor.label.endswith(f":{tensor.name}")
        name = tensor.name if is_named else "tensor"
        return replace(tensor, name=name, element=element_of(cast.fmt), read=read)

    return replace(
        source, tensors=[convert(t) if is_cast(t, source) else t for t in source.tensors]
    )
