"""`diff`: whether two implementations differ by rounding or by a bug, and from where."""

from collections.abc import Callable, Mapping
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Unpack

from bf16cli.commands.diff.options import DiffKeywords, DiffSettings
from bf16cli.commands.diff.record import DiffRecord, Sides, Verdict
from bf16cli.commands.diff.recorded import Recording, Request
from bf16cli.commands.diff.run import Record, run_diff
from bf16cli.errors import InputError
from bf16cli.random_state import imported_quietly, random_state_kept
from bf16cli.report.base import Report
from bf16cli.reporter import Reporter
from bf16cli.session import Session, open_session

if TYPE_CHECKING:
    from bf16cli.report.screen import Screen


class DiffReport(Report, DiffRecord):
    """Rounding or a bug. See `verdict`, `gap`, `last_agreeing` and `first_differing`."""

    @property
    def passed(self) -> bool:
        return self.verdict is Verdict.ROUNDING

    def draw(self, screen: "Screen") -> None:
        from bf16cli.commands.diff.screen import show_diff

        show_diff(screen, self)


def report_on(
    sides: Sides[Record], session: Session[DiffSettings], progress: Reporter | None = None
) -> DiffReport:
    if find_spec("torch") is None:
        raise InputError("diff needs the torch extra. Install it with: pip install torch")
    has_plot = session.plot_destination() is not None
    record = run_diff(sides, progress or session.reporter, has_plot)
    if has_plot:
        from bf16cli.commands.diff.plot import gap_figure

        session.save_plot(lambda: gap_figure(record))
    return DiffReport.of(record, notes=session.reporter.notes)


def diff(
    a: Callable[..., Any],
    b: Callable[..., Any],
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    **options: Unpack[DiffKeywords],
) -> DiffReport:
    """Do these two PyTorch models differ by rounding or by a bug, and where does it start?

    It compares `a(*args, **kwargs)`, the reference, with `b(*args, **kwargs)`; anything but a tuple
    or a list is one argument. Each is a module, or a function that calls some. The models, the
    inputs and the random state are left as they were.
    """
    for name, each in (("a", a), ("b", b)):
        if not callable(each):
            hint = " For two scripts, run bf16 diff A B." if isinstance(each, str) else ""
            raise InputError(
                f"{name} must be a model or a function, not {type(each).__name__}.{hint}"
            )
    if not isinstance(kwargs, Mapping | None):
        raise InputError(f"kwargs needs a mapping of names, not {type(kwargs).__name__}.")
    arguments = tuple(args) if type(args) in (tuple, list) else (args,)

    with random_state_kept(), open_session(DiffSettings.parse(options)) as session:

        def record(function: Callable[..., Any], request: Request) -> Recording:
            imported_quietly("bf16cli.commands.diff.recording.in_process")
            from bf16cli.commands.diff.recording.in_process import record_call

            return record_call(function, arguments, kwargs or {}, request, session.reporter)

        return report_on(Sides(partial(record, a), partial(record, b)), session)
