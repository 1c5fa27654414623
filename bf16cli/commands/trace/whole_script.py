"""The main flow of `bf16 trace SCRIPT`, in the command's own process."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

from bf16cli.commands.trace import thresholds
from bf16cli.commands.trace.api import check_options, report_on
from bf16cli.commands.trace.options import ScriptKeywords, ScriptSettings
from bf16cli.commands.trace.quantising.plan import Plan
from bf16cli.commands.trace.quantising.record import QuantisedRecord
from bf16cli.commands.trace.quantising.report import records_of, report_on_formats
from bf16cli.commands.trace.record import Remedy, RemedyKind, TraceRecord, Verification
from bf16cli.commands.trace.script.launch import Finished, run_script
from bf16cli.commands.trace.watching.outcome import (
    Losses,
    Outcome,
    RerunRequest,
    WatchRequest,
    record_of,
)
from bf16cli.errors import InputError
from bf16cli.options.parse import declared
from bf16cli.report.base import Report
from bf16cli.reporter import Reporter
from bf16cli.session import open_session

# What is started in the script's process.
_WATCH = "bf16cli.commands.trace.watching.in_script:watch_script"
_QUANTISE = "bf16cli.commands.trace.quantising.watcher:watch_script"
_RERUN = "bf16cli.commands.trace.watching.rerun:rerun_script"


def _own_options(arguments: list[str]) -> list[str]:
    """Those of the script's arguments that `trace` would have taken before the script."""
    flags = [f"--{name.replace('_', '-')}" for name in (*declared(ScriptKeywords), "json")]
    given = {argument.partition("=")[0] for argument in arguments}
    return [flag for flag in flags if flag in given]


def _run(words: list[str], listener: str, request: Any, reporter: Reporter) -> Finished:
    finished = run_script(words, listener, request)
    if flags := ", ".join(_own_options(words[1:])):
        reporter.note(f"{flags} went to {words[0]}. Options for trace go before the script.")
    return finished


def _quantised(
    words: list[str], picked: int | None, reporter: Reporter, plan: Plan
) -> list[QuantisedRecord]:
    finished = _run(words, _QUANTISE, (plan, picked), reporter)
    outcomes = [replace(each, missed=finished.missed) for each in finished.outcome or [Outcome()]]
    return records_of(words[0], outcomes, finished.early_end, picked, reporter)


def _record_of(words: list[str], settings: ScriptSettings, reporter: Reporter) -> TraceRecord:
    if settings.verify and settings.call:
        raise InputError("`verify` is about the whole run, so it cannot go with `call`.")
    finished = _run(words, _WATCH, WatchRequest.of(settings), reporter)
    outcome = replace(finished.outcome or Outcome(), missed=finished.missed)
    record = record_of(words[0], outcome, finished.early_end, settings.call, reporter)
    if not settings.verify:
        return record
    if finished.is_interrupted:
        reporter.note("The script was interrupted, so it was not run again.")
    elif outcome.losses.last is None or not record.is_whole_run:
        reporter.note(f"`verify` compares losses, and {words[0]} made no step in {record.dtype}.")
    else:
        return _verified(words, record, outcome, reporter)
    return record


def _verified(
    words: list[str], record: TraceRecord, first: Outcome, reporter: Reporter
) -> TraceRecord:
    def losses_with(remedy: Remedy | None) -> Losses:
        request = RerunRequest(remedy, record.dtype, record.model, first.seed, first.passes_in_step)
        finished = run_script(words, _RERUN, request)
        losses: Losses = finished.outcome or Losses()
        # A script may end itself at a NaN, and then that is its loss.
        if finished.early_end and not math.isnan(losses.last or 0):
            reporter.note(f"{'With the remedy' if remedy else 'In f32'}, {finished.early_end}.")
            return Losses()
        return losses

    in_f32, remedy, remedied = losses_with(None), record.remedy, Losses()
    # An average or a total is kept where no rerun can reach it.
    if remedy and remedy.kind is not RemedyKind.F32_TOTAL:
        remedied = losses_with(remedy)
    # The fault itself may change the first loss, and then the remedy's is the one to compare.
    first_error = (record.history[0].loss_error or 0) if record.history else 0
    start = remedied if first_error > thresholds.MAX_FIRST_LOSS_GAP else first.losses
    are_alike = start_alike(start.first, in_f32.first)
    found = Verification(first.losses.last, in_f32.last, remedied.last, are_alike)
    if remedy:
        remedy = replace(
            remedy, loss_before=found.loss, loss_after=found.loss_remedy, loss_f32=found.loss_f32
        )
    return replace(record, remedy=remedy, verification=found)


def start_alike(loss: float | None, in_f32: float | None) -> bool:
    """Whether two first losses could come from the same seeds. A NaN does not rule that out."""
    if loss is None or in_f32 is None or not math.isfinite(loss):
        return True
    return not abs(loss - in_f32) > thresholds.MAX_FIRST_LOSS_GAP * abs(in_f32)


def trace_script(*words: str, **options: Any) -> Report:
    with open_session(ScriptSettings.parse(options)) as session:
        if not session.settings.quantises:
            return report_on(partial(_record_of, list(words)), session)
        check_options(session)
        find = partial(_quantised, list(words), session.settings.call, session.reporter)
        return report_on_formats(find, session)
