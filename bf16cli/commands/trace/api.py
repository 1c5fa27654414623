"""`trace`: who is to blame for the error at a model's output."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any, TypeVar, Unpack

from bf16cli.commands.trace.gate import with_gate
from bf16cli.commands.trace.options import (
    TraceKeywords,
    TraceSettings,
    WatchKeywords,
    WatchSettings,
)
from bf16cli.commands.trace.plot import trace_figure
from bf16cli.commands.trace.quantising.plan import Plan
from bf16cli.commands.trace.quantising.record import QuantisedRecord
from bf16cli.commands.trace.quantising.report import (
    QuantisedReport,
    QuantisedReports,
    records_of,
    report_on_formats,
)
from bf16cli.commands.trace.record import Remedy, TraceRecord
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


AnyTraceReport = TraceReport | QuantisedReport | QuantisedReports


def _need_torch() -> None:
    if find_spec("torch") is None:
        raise InputError("trace needs the torch extra. Install it with: pip install torch")


def check_options(session: Session[TraceSettings]) -> None:
    _need_torch()
    session.plot_destination()


def report_on(
    find: Callable[[_Settings, Reporter], TraceRecord], session: Session[_Settings]
) -> TraceReport:
    """Checks the options, has `find` make the trace, and then applies `max_error` and plots."""
    check_options(session)
    record = with_gate(find(session.settings, session.reporter), session.settings.max_error)
    session.save_plot(lambda: trace_figure(record))
    return TraceReport.of(record, notes=session.reporter.notes, _top=session.top)


def trace(
    model: Any,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    **options: Unpack[TraceKeywords],
) -> AnyTraceReport:
    """Which line of my PyTorch model is to blame for its error in a narrow format?

    It explains the call `model(*args, **kwargs)`; anything but a tuple or a list is one argument.
    An f32 model is traced as if it and its inputs were cast to `dtype`. One that is narrow, or
    under autocast, is traced as it is, unless `dtype` names the other format. The model and the
    random state are left as they were.

    With a scaled or integer format, or a list of them, only the weights of the linear and
    convolution layers are cast. The report then says what that does to the output, and which layers
    to keep wide.
    """
    if not isinstance(kwargs, Mapping | None):
        raise InputError(f"kwargs needs a mapping of names, not {type(kwargs).__name__}.")
    arguments = args if type(args) in (tuple, list) else (args,)

    def find(settings: TraceSettings, reporter: Reporter) -> TraceRecord:
        from bf16cli.commands.trace.measurement.traced_call import TracedCall
        from bf16cli.commands.trace.run import explain

        call = TracedCall(model, arguments, kwargs or {})
        return explain(call, settings.narrow_name, settings.metric, reporter)

    def quantise(plan: Plan) -> list[QuantisedRecord]:
        from bf16cli.commands.trace.quantising.run import quantise_call
        from bf16cli.commands.trace.quantising.runs import QuantisedCall

        return quantise_call(QuantisedCall(model, arguments, kwargs or {}), plan, session.reporter)

    with random_state_kept(), open_session(TraceSettings.parse(options)) as session:
        if not session.settings.quantises:
            return report_on(find, session)
        check_options(session)
        return report_on_formats(quantise, session)


class WatchedRun:
    """What `watch` gives. Its report is there once the `with` block has ended."""

    def __init__(self) -> None:
        self._ending: AnyTraceReport | InputError = InputError(
            "The report is made when the `with` block ends. Read it after that."
        )

    @property
    def report(self) -> AnyTraceReport:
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
        check_options(session)
        from bf16cli.commands.trace.quantising.watcher import QuantisingWatcher
        from bf16cli.commands.trace.watching.watcher import Watcher

    watcher, early_end = (
        (
            QuantisingWatcher(Plan.of(settings), settings.call)
            if settings.quantises
            else Watcher(WatchRequest.of(settings))
        ),
        None,
    )

    def report(session: Session[WatchSettings]) -> AnyTraceReport:
        ending = early_end, settings.call, session.reporter
        if isinstance(watcher, Watcher):
            return report_on(lambda *_: record_of("The block", watcher.outcome(), *ending), session)
        return report_on_formats(
            lambda _: records_of("The block", watcher.outcomes(), *ending), session
        )

    try:
        with watcher.watching():
            yield run
    except BaseException as error:
        early_end = f"The block ended with {type(error).__name__}"
        raise
    finally:
        try:
            with random_state_kept(), open_session(settings) as session:
                run._ending = report(session)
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
