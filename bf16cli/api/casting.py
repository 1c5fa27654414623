"""`scan`, `cast` and `convert`: what a cast does to stored tensors."""

import os
from typing import Unpack

import numpy as np
from numpy.typing import NDArray

from bf16cli.analysis.casting import convert as conversion
from bf16cli.analysis.casting import scan as scanning
from bf16cli.analysis.casting.census import Cast
from bf16cli.api.options.casting import CastOptions, ConvertOptions, ScanOptions
from bf16cli.api.options.shared import Data, Dtype, FilePath
from bf16cli.api.report import Report
from bf16cli.api.settings import format_of
from bf16cli.api.workspace import working
from bf16cli.errors import InputError
from bf16cli.files.outputs import write_output
from bf16cli.formats.elements import FLOAT_FORMATS
from bf16cli.records.scan import ConversionRecord, ScanRecord
from bf16cli.render.scan import show_conversion, show_scan
from bf16cli.render.screen import Screen
from bf16cli.tensors.tensor import Source, only_tensor, spans


class ScanReport(Report, ScanRecord):
    """What a cast would do. See `total`, `findings`, and `tensors`, worst first."""

    _top: int

    def draw(self, screen: Screen) -> None:
        show_scan(screen, self, self._top)


class ConversionReport(Report, ConversionRecord):
    """What a cast did."""

    def draw(self, screen: Screen) -> None:
        show_conversion(screen, self)


def scan(*inputs: Data, **options: Unpack[ScanOptions]) -> ScanReport:
    """What would a cast do to these tensors, or to this checkpoint?

    >>> scan({"weight": [70000.0, 1.0]}, dtype="f16").total.overflow
    1
    """
    with working(options, ScanOptions, skips_missing=True) as space:
        if not inputs:
            raise InputError("scan needs an input.")
        names = ["input"] if len(inputs) == 1 else [f"input {n}" for n in range(len(inputs))]
        sources = list(map(space.source, names, inputs))
        how = Cast(space.fmt, space.rounding)
        record = scanning.scan(sources, how, space.settings.get("update"), space.workers)
        return ScanReport.of(record, notes=space.host.notes, _top=space.top)


def cast(
    values: Data, /, dtype: Dtype = "bf16", **options: Unpack[CastOptions]
) -> NDArray[np.float32]:
    """The values, rounded once to the format, as a new f32 array of their shape.

    >>> cast([3.14, 1003])
    array([   3.140625, 1004.      ], dtype=float32)
    """
    with working(options, CastOptions) as space:
        space.use_format(format_of(dtype, FLOAT_FORMATS))
        tensor, how = space.tensor("values", values), Cast(space.fmt, space.rounding)
        rounded = np.empty(tensor.count, np.float32)
        for start, stop in spans(0, tensor.count):
            rounded[start:stop] = how.apply(tensor, tensor.values(start, stop), start)
        return rounded.reshape(tensor.shape)


def convert(
    source: Data, destination: FilePath, /, **options: Unpack[ConvertOptions]
) -> ConversionReport:
    """Write the cast of a tensor or a checkpoint, in the form that the destination's ending names.

    Nothing is written if a value would overflow, unless `overflow` says what to do.
    """
    with working(options, ConvertOptions) as space:
        whole, output = space.source("input", source), space.output(os.fspath(destination))
        kept = whole
        if not output.holds_checkpoints:
            kept = Source([only_tensor(whole, "(or write a .safetensors file)")])
        conversion.refuse_unreadable(kept)
        how = Cast(space.fmt, space.rounding)
        record = scanning.scan([kept], how, None, space.workers, conversion.is_converted)
        if space.settings.get("overflow", "refuse") == "refuse":
            conversion.refuse_overflow(record, space.fmt)
        write_output(output, conversion.converted(kept, how), space.inputs)
        left_out = [name for name in whole.metadata if name not in kept.metadata]
        written = ConversionRecord(
            **vars(record), output=output.name, metadata=list(kept.metadata), left_out=left_out
        )
        return ConversionReport.of(written, notes=space.host.notes)
