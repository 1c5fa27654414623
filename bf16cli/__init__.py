"""Inspect bfloat16 numerics: how wrong a number is, why, and what to do.

Each function does what the `bf16` command of its name does, and returns a report.
"""

from typing import TYPE_CHECKING

from bf16cli.random_state import imported_quietly

__version__ = "0.3.0"

if TYPE_CHECKING:
    from bf16cli.commands.check.api import CheckReport, check
    from bf16cli.commands.compare.api import CheckpointReport, compare
    from bf16cli.commands.convert.api import ConversionReport, convert
    from bf16cli.commands.diff.api import DiffReport, diff
    from bf16cli.commands.match.api import MatchReport, match
    from bf16cli.commands.op.api import OpReport, OpReports, evaluate, op
    from bf16cli.commands.op.list_ops import list_ops
    from bf16cli.commands.scalar.api import decode, encode, limits, round
    from bf16cli.commands.scan.api import ScanReport, ScanReports, cast, scan
    from bf16cli.commands.trace.api import TraceReport, WatchedRun, keep_f32, trace, watch
    from bf16cli.commands.trace.quantising.report import QuantisedReport, QuantisedReports
    from bf16cli.errors import InputError
    from bf16cli.report.base import Report

# Loaded at first use, so that importing the package loads no NumPy.
_HOMES = {
    "commands.scan.api": ("ScanReport", "ScanReports", "cast", "scan"),
    "commands.op.list_ops": ("list_ops",),
    "commands.op.api": ("OpReport", "OpReports", "evaluate", "op"),
    "commands.convert.api": ("ConversionReport", "convert"),
    "commands.check.api": ("CheckReport", "check"),
    "commands.compare.api": ("CheckpointReport", "compare"),
    "commands.diff.api": ("DiffReport", "diff"),
    "commands.match.api": ("MatchReport", "match"),
    "report.base": ("Report",),
    "commands.scalar.api": ("decode", "encode", "limits", "round"),
    "commands.trace.api": ("TraceReport", "WatchedRun", "keep_f32", "trace", "watch"),
    "commands.trace.quantising.report": ("QuantisedReport", "QuantisedReports"),
    "errors": ("InputError",),
}
__all__ = [
    "CheckReport",
    "CheckpointReport",
    "ConversionReport",
    "DiffReport",
    "InputError",
    "MatchReport",
    "OpReport",
    "OpReports",
    "QuantisedReport",
    "QuantisedReports",
    "Report",
    "ScanReport",
    "ScanReports",
    "TraceReport",
    "WatchedRun",
    "cast",
    "check",
    "compare",
    "convert",
    "decode",
    "diff",
    "encode",
    "evaluate",
    "keep_f32",
    "limits",
    "list_ops",
    "match",
    "op",
    "round",
    "scan",
    "trace",
    "watch",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for home, names in _HOMES.items():
            if name in names:
                globals()[name] = getattr(imported_quietly(f"{__name__}.{home}"), name)
                return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
