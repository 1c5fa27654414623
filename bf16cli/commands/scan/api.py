"""`scan` and `cast`: what a cast does to stored tensors."""

import math
import numbers
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np
from numpy.typing import NDArray

from bf16cli.commands.scan.cast import Cast
from bf16cli.commands.scan.options import CastKeywords, CastSettings, ScanKeywords, ScanSettings
from bf16cli.commands.scan.record import ScanRecord
from bf16cli.commands.scan.run import run_scan
from bf16cli.errors import InputError
from bf16cli.formats.parsing import try_number
from bf16cli.formats.scalar import keep_side
from bf16cli.options.keywords import Data, Dtype
from bf16cli.report.base import Report
from bf16cli.report.side_by_side import SideBySide
from bf16cli.session import open_session
from bf16cli.stats.bad_scales import bad_activation_scales
from bf16cli.tensors.tensor import Source

if TYPE_CHECKING:
    from bf16cli.report.screen import Screen


class ScanReport(Report, ScanRecord):
    """What a cast would do. See `total`, `findings`, and `tensors`, worst first."""

    _top: int

    def draw(self, screen: "Screen") -> None:
        from bf16cli.commands.scan.screen import show_scan

        show_scan(screen, self, self._top)


class ScanReports(SideBySide[ScanReport]):
    """What each of several casts would do. See `formats`."""

    _top: int

    def draw(self, screen: "Screen") -> None:
        from bf16cli.commands.scan.screen_side_by_side import show_scan_side_by_side

        show_scan_side_by_side(screen, self.formats, self._top)


def _step(given: Any) -> float | None:
    """The size of one step, if that is what is given."""
    if isinstance(given, str) and (number := try_number(given)):
        return keep_side(number)
    is_number = isinstance(given, numbers.Real) or getattr(given, "shape", None) == ()
    return float(given) if is_number else None


def _update(given: Any, open_source: Callable[[str, Data], Source]) -> float | Source | None:
    """The size of one step, or a tensor or checkpoint of steps."""
    if given is None:
        return None
    if (step := _step(given)) is None:
        return open_source("update", given)
    if math.isnan(step):
        raise InputError("`update` needs a number or a tensor of steps, not NaN.")
    return step


def scan(*inputs: Data, **options: Unpack[ScanKeywords]) -> ScanReport | ScanReports:
    """What would a cast do to these tensors, or to this checkpoint?

    With several formats, the report holds one for each in `formats`.

    >>> scan({"weight": [70000.0, 1.0]}, dtype="f16").total.overflow
    1
    """
    # A table's missing cells are skipped, unless its values must line up with a tensor of steps.
    has_steps = options.get("update") is not None and _step(options.get("update")) is None
    with open_session(ScanSettings.parse(options), skips_missing=not has_steps) as session:
        if not inputs:
            raise InputError("scan needs an input.")
        names = ["input"] if len(inputs) == 1 else [f"input {n}" for n in range(len(inputs))]
        checkpoints: dict[str, Source] = {}

        def open_source(name: str, given: Data) -> Source:
            """A checkpoint is opened once. Text and `all` are read anew for each format."""
            source = checkpoints.get(name) or session.source(name, given)
            if any(tensor.element.name != "text" for tensor in source.tensors[1:]):
                checkpoints[name] = source
            return source

        reports, extras = {}, {"notes": session.reporter.notes, "_top": session.top}
        for fmt in session.formats:
            session.use_format(fmt)
            sources = list(map(open_source, names, inputs))
            update = _update(session.settings.update, open_source)
            # A bad path should fail before the work.
            session.plot_destination()
            record = run_scan(sources, Cast(fmt, session.rounding), update, session.workers)
            # These do not matter to `convert`, which leaves them out.
            bad = bad_activation_scales(t for source in sources for t in source.tensors)
            record = replace(record, findings=[*bad, *record.findings])
            reports[fmt.name] = ScanReport.of(record, **extras)
        if session.settings.plot is not None:
            from bf16cli.commands.scan.plot import scan_figure

            session.save_plot(lambda: scan_figure(reports))
        return (
            ScanReports.beside(reports, **extras) if session.is_side_by_side else reports[fmt.name]
        )


def cast(
    values: Data, /, dtype: Dtype = "bf16", **options: Unpack[CastKeywords]
) -> NDArray[np.float32]:
    """The values, rounded once to the format, as a new f32 array of their shape.

    >>> cast([3.14, 1003])
    array([   3.140625, 1004.      ], dtype=float32)
    """
    with open_session(CastSettings.parse({**options, "dtype": dtype})) as session:
        result = Cast(session.formats[0], session.rounding).result(session.tensor("values", values))
        rounded = np.empty(result.count, np.float32)
        for start, stop in result.spans():
            rounded[start:stop] = result.values(start, stop)
        return rounded.reshape(result.shape)
