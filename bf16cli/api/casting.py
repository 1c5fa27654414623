"""`scan`, `cast` and `convert`: what a cast does to stored tensors."""

import math
import numbers
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Unpack

import numpy as np
from numpy.typing import NDArray

from bf16cli.analysis.casting import convert as conversion
from bf16cli.analysis.casting import scan as scanning
from bf16cli.analysis.casting.cast import Cast
from bf16cli.api.options.casting import CastOptions, ConvertOptions, ScanOptions
from bf16cli.api.options.shared import CastDtype, Data, Dtype, FilePath
from bf16cli.api.report import Report
from bf16cli.api.side_by_side import SideBySide
from bf16cli.api.workspace import Workspace, working
from bf16cli.errors import InputError
from bf16cli.files.folders import Folder, names_a_folder
from bf16cli.files.outputs import write_output
from bf16cli.formats.parsing import try_number
from bf16cli.formats.scalar import keep_side
from bf16cli.formats.scaled import ScaledFormat
from bf16cli.records.scan import ConversionRecord, ScanRecord
from bf16cli.render.scan import show_conversion, show_scan
from bf16cli.render.scan_plot import scan_figure
from bf16cli.render.scan_side_by_side import show_scans
from bf16cli.render.screen import Screen
from bf16cli.tensors.tensor import Source, only_tensor


class ScanReport(Report, ScanRecord):
    """What a cast would do. See `total`, `findings`, and `tensors`, worst first."""

    _top: int

    def draw(self, screen: Screen) -> None:
        show_scan(screen, self, self._top)


class ScanReports(SideBySide[ScanReport]):
    """What each of several casts would do. See `formats`."""

    _top: int

    def draw(self, screen: Screen) -> None:
        show_scans(screen, self.formats, self._top)


class ConversionReport(Report, ConversionRecord):
    """What a cast did."""

    def draw(self, screen: Screen) -> None:
        show_conversion(screen, self)


def _update(given: Any, open_source: Callable[[str, Data], Source]) -> float | Source | None:
    if given is None:
        return None
    number = try_number(given) if isinstance(given, str) else None
    if not number and not isinstance(given, numbers.Real) and getattr(given, "shape", None) != ():
        return open_source("update", given)
    step = keep_side(number) if number else float(given)
    if math.isnan(step):
        raise InputError("`update` needs a number or a tensor of steps, not NaN.")
    return step


def scan(*inputs: Data, **options: Unpack[ScanOptions]) -> ScanReport | ScanReports:
    """What would a cast do to these tensors, or to this checkpoint?

    With several formats, the report holds one for each in `formats`.

    >>> scan({"weight": [70000.0, 1.0]}, dtype="f16").total.overflow
    1
    """
    with working(options, ScanOptions, skips_missing=True) as space:
        if not inputs:
            raise InputError("scan needs an input.")
        names = ["input"] if len(inputs) == 1 else [f"input {n}" for n in range(len(inputs))]
        checkpoints: dict[str, Source] = {}

        def open_source(name: str, given: Data) -> Source:
            """Text and `all` are read for one format, but a checkpoint serves them all."""
            source = checkpoints.get(name) or space.source(name, given)
            if any(tensor.element.name != "text" for tensor in source.tensors[1:]):
                checkpoints[name] = source
            return source

        reports, shared = {}, {"notes": space.host.notes, "_top": space.top}
        for fmt in space.formats:
            space.use_format(fmt)
            sources = list(map(open_source, names, inputs))
            update = _update(space.settings.get("update"), open_source)
            space.plot_destination()
            record = scanning.scan(sources, Cast(fmt, space.rounding), update, space.workers)
            reports[fmt.name] = ScanReport.of(record, **shared)
        space.save_plot(lambda: scan_figure(reports))
        return ScanReports.beside(reports, **shared) if space.is_side_by_side else reports[fmt.name]


class _Casting(CastOptions, total=False):
    dtype: CastDtype


def cast(
    values: Data, /, dtype: Dtype = "bf16", **options: Unpack[CastOptions]
) -> NDArray[np.float32]:
    """The values, rounded once to the format, as a new f32 array of their shape.

    >>> cast([3.14, 1003])
    array([   3.140625, 1004.      ], dtype=float32)
    """
    with working({**options, "dtype": dtype}, _Casting) as space:
        result = Cast(space.formats[0], space.rounding).result(space.tensor("values", values))
        rounded = np.empty(result.count, np.float32)
        for start, stop in result.spans():
            rounded[start:stop] = result.values(start, stop)
        return rounded.reshape(result.shape)


def _writer(
    whole: Source, operand: str, space: Workspace
) -> tuple[str, Source, Callable[[Source], None]]:
    """The output's name, the part of the source that it can hold, and what writes it."""
    (fmt,) = space.formats
    # A path object cannot end in a slash.
    is_folder = names_a_folder(operand) or (
        bool(whole.shards) and Path(operand).suffix == "" and operand[:1] != "-"
    )
    if is_folder and not isinstance(fmt, ScaledFormat):
        folder = Folder(Path(operand), space.settings.get("force", False))
        folder.check(whole, space.inputs)
        return operand, whole, lambda source: folder.write(source, space.inputs)
    if (
        isinstance(fmt, ScaledFormat)
        and operand != "-"
        and Path(operand).suffix.lower() not in (".npy", ".txt")
    ):
        raise InputError(
            f"A cast to {fmt.name} is written as values, to .npy, .txt or -."
            " bf16 does not write quantised checkpoints."
        )
    output = space.output(operand)
    other_way = "" if isinstance(fmt, ScaledFormat) else "(or write a .safetensors file)"
    kept = whole if output.holds_checkpoints else Source([only_tensor(whole, other_way)])
    return output.name, kept, lambda source: write_output(output, source, space.inputs)


def convert(
    source: Data, destination: FilePath, /, **options: Unpack[ConvertOptions]
) -> ConversionReport:
    """Write the cast of a tensor or a checkpoint, in the form that the destination's ending names.

    Nothing is written if a value would overflow, unless `overflow` says what to do.
    A quantised checkpoint is written as the weights that it stands for.
    """
    with working(options, ConvertOptions) as space:
        whole = space.source("input", source)
        name, kept, write = _writer(whole, os.fspath(destination), space)
        conversion.refuse_unreadable(kept)
        how = Cast(space.formats[0], space.rounding)
        record = scanning.scan([kept], how, None, space.workers, conversion.is_converted)
        overflow = space.settings.get("overflow", "refuse")
        if overflow != "allow":
            conversion.refuse_bad_scales(record)
        if overflow == "refuse":
            conversion.refuse_overflow(record, how.fmt)
        write(conversion.converted(kept, how))
        left_out = [entry for entry in whole.metadata if entry not in kept.metadata]
        written = ConversionRecord(
            **vars(record),
            output=name,
            metadata=list(kept.metadata),
            left_out=[*left_out, *whole.left_out],
            dequantised=sum(bool(tensor.quantised) for tensor in kept.tensors),
        )
        return ConversionReport.of(written, notes=space.host.notes)
