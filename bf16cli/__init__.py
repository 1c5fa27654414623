"""Inspect bfloat16 numerics: how wrong a number is, why, and what to do.

Each function does what the `bf16` command of its name does, and returns a report.
"""

from typing import TYPE_CHECKING

from bf16cli.chance import imported_quietly

__version__ = "0.2.0"

if TYPE_CHECKING:
    from bf16cli.api.casting import ScanReport, ScanReports, cast, scan
    from bf16cli.api.catalogue import list_ops
    from bf16cli.api.computing import OpReport, OpReports, evaluate, op
    from bf16cli.api.converting import ConversionReport, convert
    from bf16cli.api.judging import CheckpointReport, CheckReport, check, compare
    from bf16cli.api.report import Report
    from bf16cli.api.scalars import decode, encode, limits, round
    from bf16cli.api.tracing import TraceReport, trace
    from bf16cli.errors import InputError

# Loaded at first use, so that importing the package loads no NumPy.
_HOMES = {
    "api.casting": ("ScanReport", "ScanReports", "cast", "scan"),
    "api.catalogue": ("list_ops",),
    "api.computing": ("OpReport", "OpReports", "evaluate", "op"),
    "api.converting": ("ConversionReport", "convert"),
    "api.judging": ("CheckpointReport", "CheckReport", "check", "compare"),
    "api.report": ("Report",),
    "api.scalars": ("decode", "encode", "limits", "round"),
    "api.tracing": ("TraceReport", "trace"),
    "errors": ("InputError",),
}
__all__ = [
    "CheckReport",
    "CheckpointReport",
    "ConversionReport",
    "InputError",
    "OpReport",
    "OpReports",
    "Report",
    "ScanReport",
    "ScanReports",
    "TraceReport",
    "cast",
    "check",
    "compare",
    "convert",
    "decode",
    "encode",
    "evaluate",
    "limits",
    "list_ops",
    "op",
    "round",
    "scan",
    "trace",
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
