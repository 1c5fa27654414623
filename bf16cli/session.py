"""What a call on arrays works with: its settings, inputs, workers and outputs."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Generic, TypeVar

import numpy as np

from bf16cli.errors import InputError
from bf16cli.files.destination import Destination
from bf16cli.files.inputs import Inputs
from bf16cli.files.objects import source_of
from bf16cli.files.outputs import Output, parse_output
from bf16cli.files.request import ReadOptions
from bf16cli.formats.elements import Format
from bf16cli.formats.scaled import AnyFormat, value_format
from bf16cli.options.keywords import Data
from bf16cli.options.settings import Settings
from bf16cli.random_state import imported_quietly
from bf16cli.reporter import Reporter
from bf16cli.stats.report_options import ReportOptions
from bf16cli.stats.tolerance import Tolerance
from bf16cli.stats.workers import Workers
from bf16cli.tensors.pairing import squeeze_note
from bf16cli.tensors.tensor import Source, Tensor, only_tensor

if TYPE_CHECKING:
    from matplotlib.figure import Figure


AnySettings = TypeVar("AnySettings", bound=Settings, covariant=True)
_Given = TypeVar("_Given", bound=Settings)


class Session(Generic[AnySettings]):
    def __init__(self, settings: AnySettings, skips_missing: bool) -> None:
        self.settings, self.rounding = settings, settings.rounding_rule
        self.reporter: Reporter = settings.reporter or Reporter()
        self.workers = Workers(settings.threads, self.reporter)
        self.top = settings.top
        text = settings.header, settings.decimal_comma, skips_missing
        self.formats = settings.formats
        self.is_side_by_side = isinstance(settings.dtype, tuple)
        self.inputs = Inputs(ReadOptions(value_format(self.formats[0]), *text, self.reporter))

    @property
    def fmt(self) -> Format:
        return self.inputs.options.fmt

    def use_format(self, fmt: AnyFormat) -> None:
        self.inputs.options = replace(self.inputs.options, fmt=value_format(fmt))

    def source(self, name: str, given: Data) -> Source:
        """`name` is what messages call data that has no name of its own."""
        if isinstance(given, Tensor):
            return Source([given])
        if isinstance(given, str | os.PathLike):
            return self.inputs.source(os.fspath(given))
        return source_of(name, given, self.inputs.options, self.tensor)

    def tensor(self, name: str, given: Data) -> Tensor:
        return only_tensor(self.source(name, given))

    def tensors(self, given: Mapping[str, Data]) -> dict[str, Tensor]:
        tensors = {name: self.tensor(name, data) for name, data in given.items()}
        if note := squeeze_note(tensors.values()):
            self.reporter.note(note)
        return tensors

    def output(self, operand: str) -> Output:
        """Ask once the inputs are open and before the work, so that a bad path fails early."""
        output = parse_output(operand, self.fmt, self.settings.force, self.reporter)
        if output.destination:
            output.destination.check(self.inputs.paths)
        return output

    def results_output(self) -> Output | None:
        """As `output`, for the option `out`."""
        return None if self.settings.out is None else self.output(self.settings.out)

    def plot_destination(self) -> Destination | None:
        """As `output`."""
        if self.settings.plot is None:
            return None
        destination = Destination(Path(self.settings.plot), self.settings.force)
        if destination.path.suffix.lower() not in (".png", ".svg"):
            raise InputError(f"{destination.path}: a plot must end in .png or .svg.")
        if find_spec("matplotlib") is None:
            raise InputError("`plot` needs the plot extra. Install it with: pip install matplotlib")
        destination.check(self.inputs.paths)
        # A plot shares its wording with the screens, and so loads rich.
        imported_quietly("rich.style")
        return destination

    def save_plot(self, draw: Callable[[], "Figure"]) -> None:
        if destination := self.plot_destination():
            with destination.writing() as file:
                draw().savefig(file, format=destination.path.suffix.lower()[1:])

    def report_options(self) -> ReportOptions:
        limits = [self.settings.max_ulp, self.settings.rtol, self.settings.atol]
        tolerance = Tolerance(*limits) if limits != [None] * 3 else None
        return ReportOptions(self.top, tolerance, self.plot_destination() is not None)


@contextmanager
def _keeping_subnormals() -> Iterator[None]:
    """torch.set_flush_denormal(True) makes NumPy flush too, in this thread."""
    torch = sys.modules.get("torch") if np.float32(2.0**-126) / np.float32(2) == 0 else None
    try:
        if torch:
            torch.set_flush_denormal(False)
        yield
    finally:
        if torch:
            torch.set_flush_denormal(True)


@contextmanager
def open_session(settings: _Given, skips_missing: bool = False) -> Iterator[Session[_Given]]:
    try:
        # NaN and overflow are what is being studied.
        with np.errstate(all="ignore"), _keeping_subnormals():
            yield Session(settings, skips_missing)
    except OSError as error:
        if not error.filename:
            raise
        raise InputError(f"{error.filename}: {error.strerror}.") from None
