"""The main flow of `convert`: scan the input, refuse a cast that loses data, and write."""

from dataclasses import replace

from bf16cli.commands.convert import refusals
from bf16cli.commands.convert.destination import destination_for
from bf16cli.commands.convert.options import ConvertSettings
from bf16cli.commands.convert.record import ConversionRecord
from bf16cli.commands.scan.cast import Cast
from bf16cli.commands.scan.run import run_scan
from bf16cli.commands.scan.selection import is_data
from bf16cli.formats.arrays import Array
from bf16cli.formats.encoding import to_bits
from bf16cli.session import Session
from bf16cli.tensors.tensor import Source, Tensor, element_of


def run_convert(whole: Source, output: str, session: Session[ConvertSettings]) -> ConversionRecord:
    destination = destination_for(whole, output, session)
    kept, cast = destination.kept, Cast(session.formats[0], session.rounding)
    refusals.refuse_unreadable(kept)
    record = run_scan([kept], cast, None, session.workers, _is_converted)
    if session.settings.overflow != "allow":
        refusals.refuse_bad_or_missing_scales(record, whole)
    if session.settings.overflow == "refuse":
        refusals.refuse_overflow(record, cast.fmt)
    destination.write(_converted(kept, cast))
    left_out = [entry for entry in whole.metadata if entry not in kept.metadata]
    left_out += [str(file) for file in whole.other_files if file not in kept.other_files]
    return ConversionRecord(
        **vars(record),
        output=destination.name,
        metadata=list(kept.metadata),
        left_out=[*left_out, *whole.left_out],
        copied=list(map(str, kept.other_files)),
        dequantised=sum(bool(tensor.quantised) for tensor in kept.tensors),
    )


def _is_converted(tensor: Tensor, source: Source) -> bool:
    """A whole number without axes is a counter, such as Adam's step, and is copied as it is."""
    if not is_data(tensor, source):
        return False
    if tensor.quantised or tensor.shape or tensor.narrow_format or len(source.tensors) == 1:
        return True
    return not tensor.values(0, 1).item().is_integer()


def _converted(source: Source, cast: Cast) -> Source:
    """The source after the cast. Its values are cast only as the writer reads them."""
    cast = replace(cast, by_name=source.is_checkpoint)

    def convert(tensor: Tensor) -> Tensor:
        values, fmt = cast.result(tensor).values, cast.result_format

        def read(start: int, stop: int) -> Array:
            return to_bits(values(start, stop), fmt)

        # An array that has no name of its own does not take its file's path for one.
        is_named = source.is_checkpoint or tensor.label.endswith(f":{tensor.name}")
        name = tensor.name if is_named else "tensor"
        return replace(tensor, name=name, element=element_of(fmt), read=read)

    tensors = [convert(t) if _is_converted(t, source) else t for t in source.tensors]
    return replace(source, tensors=tensors)
