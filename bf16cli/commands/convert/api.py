"""`convert`: writes the cast of a tensor or a checkpoint."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Unpack

from bf16cli.commands.convert import run as conversion
from bf16cli.commands.convert.options import ConvertKeywords, ConvertSettings
from bf16cli.commands.convert.screen import show_conversion
from bf16cli.commands.scan.cast import Cast
from bf16cli.commands.scan.record import ConversionRecord
from bf16cli.commands.scan.run import scan
from bf16cli.errors import InputError
from bf16cli.files.folders import Folder, names_a_folder
from bf16cli.files.outputs import WRITERS, write_output
from bf16cli.formats.scaled import ScaledFormat
from bf16cli.options.keywords import Data, FilePath
from bf16cli.report.base import Report
from bf16cli.report.screen import Screen
from bf16cli.session import Session, open_session
from bf16cli.tensors.tensor import Source, only_tensor
from bf16cli.text import counted, typed


class ConversionReport(Report, ConversionRecord):
    """What a cast did."""

    def draw(self, screen: Screen) -> None:
        show_conversion(screen, self)


def _scaled_advice(whole: Source, fmt: ScaledFormat) -> str:
    advice = f"A cast to {fmt.name} is written as values, to .npy, .txt or -"
    if len(whole.tensors) > 1:
        example = next((t for t in whole.tensors if t.element.is_float), whole.tensors[0])
        advice += f", one tensor at a time: convert {typed(example.label)} to out.npy, for example"
    return f"{advice}. bf16 does not write quantised checkpoints."


def _writer(
    whole: Source, operand: str, session: Session[ConvertSettings]
) -> tuple[str, Source, Callable[[Source], None]]:
    """The output's name, the part of the source that it can hold, and what writes it."""
    (fmt,) = session.formats
    path, is_scaled = Path(operand), isinstance(fmt, ScaledFormat)
    suffix = ".txt" if operand == "-" else path.suffix.lower()
    if isinstance(fmt, ScaledFormat) and suffix not in (".npy", ".txt"):
        raise InputError(_scaled_advice(whole, fmt))
    # A path object cannot end in a slash, so for shards a name with no ending is a folder too.
    is_bare_name = not path.suffix and not operand.startswith("-")
    has_files = whole.shards or whole.parts
    if not is_scaled and (names_a_folder(operand) or (has_files and is_bare_name)):
        folder = Folder(path, session.settings.force, session.fmt)
        folder.check(whole, session.inputs)
        return operand, whole, lambda source: folder.write(source, session.inputs)
    if len(whole.tensors) > 1 and suffix not in WRITERS and "@" not in path.name:
        raise InputError(
            f"{operand}: an output of {counted(len(whole.tensors), 'tensor')} must end in"
            " .safetensors, or in / for a folder."
        )
    output = session.output(operand)
    other_way = "" if is_scaled else "(or write a .safetensors file)"
    kept = replace(whole, other_files={})
    if not output.holds_checkpoints:
        kept = Source([only_tensor(whole, other_way)])
    return output.name, kept, lambda source: write_output(output, source, session.inputs)


def convert(
    source: Data, destination: FilePath, /, **options: Unpack[ConvertKeywords]
) -> ConversionReport:
    """Write the cast of a tensor or a checkpoint, in the form that the destination's ending names.

    Nothing is written if a value would overflow, unless `overflow` says what to do.
    A quantised checkpoint is written as the weights that it stands for. From a folder to a folder,
    the subfolders, configs and tokenizers are carried over.
    """
    with open_session(ConvertSettings.parse(options)) as session:
        session.inputs.options = replace(session.inputs.options, is_converted=True)
        whole = session.source("input", source)
        name, kept, write = _writer(whole, os.fspath(destination), session)
        conversion.refuse_unreadable(kept)
        cast = Cast(session.formats[0], session.rounding)
        record = scan([kept], cast, None, session.workers, conversion.is_converted)
        overflow = session.settings.overflow
        if overflow != "allow":
            conversion.refuse_bad_or_missing_scales(record, whole)
        if overflow == "refuse":
            conversion.refuse_overflow(record, cast.fmt)
        write(conversion.converted(kept, cast))
        left_out = [entry for entry in whole.metadata if entry not in kept.metadata]
        left_out += [str(file) for file in whole.other_files if file not in kept.other_files]
        written = ConversionRecord(
            **vars(record),
            output=name,
            metadata=list(kept.metadata),
            left_out=[*left_out, *whole.left_out],
            copied=list(map(str, kept.other_files)),
            dequantised=sum(bool(tensor.quantised) for tensor in kept.tensors),
        )
        return ConversionReport.of(written, notes=session.reporter.notes)
