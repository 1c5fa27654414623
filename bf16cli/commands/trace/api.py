"""`trace`: who is to blame for the error at a model's output."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from importlib.util import find_spec
from typing import Any, TypeVar, Unpack

from bf16cli.commands.trace.options import (
    TraceKeywords,
    TraceSettings,
    WatchKeywords,
    WatchSettings,
)
from bf16cli.commands.trace.plot import trace_figure
from bf16cli.commands.trace.record import MaxErrorResult, Remedy, TraceRecord
from bf16cli.commands.trace.screen import show_trace
from bf16cli.commands.trace.watching.outcome import WatchRequest, record_of
from bf16cli.errors import InputError
from bf16cli.random_state import random_state_kept
from bf16cli.report.base import Report
from bf16cli.report.screen import Screen
from bf16cli.reporter import Reporter
from bf16cli.session import Session, open_session

_Settings = TypeVar("_Settings", bound=TraceSettings)


class TraceReport(Report, TraceRecord):
    """Who is to blame. See `error`, `culprit`, `remedy`, `modules`, `lines` and `findings`."""

    _top: int

    @property
    def passed(self) -> bool:
        return not self.has_fault and (self.gate is None or self.gate.passed)

    def draw(self, screen: Screen) -> None:
        show_trace(screen, self, self._top)


def _need_torch() -> None:
    if find_spec("torch") is None:
        raise InputError("trace needs the torch extra. Install it with: pip install torch")


def _check_options(session: Session[TraceSettings]) -> None:
    _need_torch()
    session.plot_destination()


def report_on(
    find: Callable[[_Settings, Reporter], TraceRecord], session: Session[_Settings]
) -> TraceReport:
    """Checks the options, has `find` make the trace, and then applies `max_error` and plots."""
    _check_options(session)
    record = find(session.settings, session.reporter)
    if limits := session.settings.max_error:
        if record.is_complete and not record.has_fault:
            limits.refuse_unused(error.limit_name for error in record.worst)
            passed = all(limits.allows(error.limit_name, error.value) for error in record.worst)
        else:
            passed = False
        record = replace(record, gate=MaxErrorResult(limits.given, passed))
    session.save_plot(lambda: trace_figure(record))
    return TraceReport.of(record, notes=session.reporter.notes, _top=session.top)


def trace(
    model: Any,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    **options: Unpack[TraceKeywords],
) -> TraceReport:
    """Which line of my PyTorch model is to blame for its error in a narrow format?

    It explains the call `model(*args, **kwargs)`; anything but a tuple or a list is one argument.
    An f32 model is traced as if it and its inputs were cast to `dtype`. One that is narrow, or
    under autocast, is traced as it is, unless `dtype` names the other format. The model and the
    random state are left as they were.
    """
    if not isinstance(kwargs, Mapping | None):
        raise InputError(f"kwargs needs a mapping of names, not {type(kwargs).__name__}.")
    arguments = args if type(args) in (tuple, list) else (args,)

    def find(settings: TraceSettings, reporter: Reporter) -> TraceRecord:
        from bf16cli.commands.trace.measurement.traced_call import TracedCall
        from bf16cli.commands.trace.run import explain

        dtype = settings.dtype.name if settings.dtype else None
        return explain(TracedCall(model, arguments, kwargs or {}), dtype, settings.metric, reporter)

    with random_state_kept(), open_session(TraceSettings.parse(options)) as session:
        return report_on(find, session)


class WatchedRun:
    """What `watch` gives. Its report is there once the `with` block has ended."""

    def __init__(self) -> None:
        self._ending: TraceReport | InputError = InputError(
            "The report is made when the `with` block ends. Read it after that."
        )

    @property
    def report(self) -> TraceReport:
        """Raises `InputError` if nothing could be measured."""
        if isinstance(self._ending, InputError):
            raise self._ending
        return self._ending


@contextmanager
def watch(**options: Unpack[WatchKeywords]) -> Iterator[WatchedRun]:
    """At which step and line does my training go wrong in a narrow format?

    It does for the code in its `with` block what `bf16 trace` does for a script, and changes none
    of its results. If the block raises an error, the report covers what came before.
    """
    settings, run = WatchSettings.parse(options), WatchedRun()
    with random_state_kept(), open_session(settings) as session:
        _check_options(session)
        from bf16cli.commands.trace.watching.watcher import Watcher

    watcher, early_end = Watcher(WatchRequest.of(settings)), None

    def find(settings: WatchSettings, reporter: Reporter) -> TraceRecord:
        return record_of("The block", watcher.outcome(), early_end, settings.call, reporter)

    try:
        with watcher.watching():
            yield run
    except BaseException as error:
        early_end = f"The block ended with {type(error).__name__}"
        raise
    finally:
        try:
            with random_state_kept(), open_session(settings) as session:
                run._ending = report_on(find, session)
        except InputError as refusal:
            run._ending = refusal


def keep_f32(model: Any, remedy: Remedy | Mapping[str, Any], dtype: Any = "bf16") -> Any:
    """A copy of an f32 model in `dtype`, in which the modules of a trace's remedy work in f32.

    `remedy` is `report.remedy`, or its JSON. Cast the model's inputs yourself, apart from those
    in its `f32_inputs`. The model that you give is not changed.
    """
    _need_torch()
    from bf16cli.commands.trace.keeping import cast_but_for

    return cast_but_for(model, remedy, dtype)
