"""The screen of `trace`."""

import math
import re
from collections.abc import Iterator, Sequence
from textwrap import wrap

from rich.text import Text

from bf16cli.commands.trace import run_screen
from bf16cli.commands.trace.naming import place_text
from bf16cli.commands.trace.record import (
    MISMATCH,
    Culprit,
    MaxErrorResult,
    Phase,
    Remedy,
    TraceRecord,
)
from bf16cli.formats.printing import rough
from bf16cli.report.ids import Id
from bf16cli.report.screen import BAD, GOOD, NOTICE, Cell, Screen, bar, faint, styled
from bf16cli.text import counted, joined, listed, printable

_MODES = {"cast": "a copy cast to {}", "stored": "in {}", "autocast": "under autocast to {}"}
_ERRORS_DO_NOT_CARRY = " Each call got the script's own inputs, so errors did not carry over."
# A smaller share is not worth a row.
_LEAST_SHARE = 0.005
# What stands before a row's name: the indent, the share and its bar.
_LEAD = len("  100%  ██████████  ")
# A row's detail is left out where fewer columns remain.
_LEAST_DETAIL = 9
# A number that is a whole part of a dotted name.
_LAYER_NUMBER = re.compile(r"(?<![^.])(\d+)(?![^.])")


def _numbered_class(record: TraceRecord, name: str) -> str | None:
    """The class of a module whose name begins with a number, and so says nothing by itself."""
    return record.classes[name] if name[:1].isdigit() else None


def module_label(record: TraceRecord, *names: str) -> str:
    """Layers that differ only in one number are named once, with the numbers in braces."""
    labels = []
    for kind in dict.fromkeys(_numbered_class(record, name) for name in names):
        alike = [name for name in names if _numbered_class(record, name) == kind]
        folded = min((_folded(alike, which) for which in range(3)), key=len)
        noun = "module" if len(alike) == 1 else "modules"
        labels.append(f"{noun} {folded} ({kind})" if kind else folded)
    return ", ".join(labels) or "(the model)"


def error_text(record: TraceRecord, value: float, metric: str | None = None) -> str:
    if math.isinf(value):
        return "NaN or inf"
    is_kl = (metric or record.error.metric) == "kl"
    return f"KL {rough(value)}" if is_kl else f"{rough(100 * value)}%"


def _saturates(record: TraceRecord) -> bool:
    return any(finding.id == Id.SATURATED_OUTPUT for finding in record.findings)


def _mismatched(record: TraceRecord) -> str | None:
    return next((error.name for error in record.worst if error.metric == MISMATCH), None)


def _has_no_output(record: TraceRecord) -> bool:
    """Whether the call that is shown raised an error in the narrow format."""
    return record.fails_in_format and not record.outputs


def verdict(record: TraceRecord) -> str:
    if record.culprit and record.is_culprit_of_run:
        return run_screen.run_verdict(record, record.culprit)
    if _has_no_output(record):
        caller = _caller(record, record.call.number if record.call else 1)
        return f"{caller} raises an error in {record.dtype}"
    if record.culprit and (math.isinf(record.error.value) or not record.has_not_finite_fault):
        name = record.culprit.module or "The model's own code"
        kind = _numbered_class(record, name)
        if record.culprit.module is None:
            name = "The code before the call"
        elif record.culprit.op == "input cast" and not record.culprit.module:
            name = "The cast of an input"
        step = record.not_finite and record.not_finite.is_fault and record.not_finite.step
        what = f" for a NaN or inf at step {step:,}" if step else ""
        return f"Module {name} ({kind}) is to blame{what}" if kind else f"{name} is to blame{what}"
    if record.not_finite and record.not_finite.is_fault:
        return f"{_caller(record, record.not_finite.call)} returns NaN or inf"
    if not record.is_complete:
        return "Not everything was examined"
    if not record.is_explained:
        return "The error is not explained"
    if record.not_finite:
        return f"{_caller(record, record.not_finite.call)} returns NaN or inf, as it does in f32"
    if name_that_differs := _mismatched(record):
        return f"{name_that_differs} has other values than in f32"
    if _saturates(record):
        return "Ordinary rounding, but the output saturates"
    if reservation := run_screen.reservation(record):
        return f"No line is to blame, but {reservation}"
    if record.is_training and record.is_whole_run:
        return "No fault was found: what was examined has only ordinary rounding"
    if record.call:
        worst = [error.call for error in record.worst if error.metric == record.error.metric]
        which = (
            "The forward call"
            if record.calls.count == 1
            else f"Forward call {record.call.number:,}"
        )
        if record.calls.examined > 1 and worst == [record.call.number]:
            is_all = record.calls.examined == record.calls.count
            which = f"The worst {'forward' if is_all else 'examined'} call"
        return f"{which} has {'only ordinary rounding' if record.error.value else 'no error'}"
    return "Ordinary rounding: nobody is to blame" if record.error.value else "No error"


def _caller(record: TraceRecord, number: int) -> str:
    return f"Call {number:,}" if record.calls.count > 1 else "The model"


def _clipped(text: str, width: int) -> str:
    text = printable(text)
    return text if len(text) <= width else text[: max(width - 3, 0)] + "..."


def _folded(names: Sequence[str], which: int) -> str:
    """Joins the names that differ only in one number: their first, second or third, by `which`."""
    layers: dict[tuple[str, str], list[str]] = {}
    for name in names:
        # Text and numbers alternate.
        parts, at = _LAYER_NUMBER.split(name), 2 * which + 1
        around = "".join(parts[:at]), "".join(parts[at + 1 :])
        layers.setdefault(around, []).append("".join(parts[at : at + 1]))

    def braced(numbers: list[str]) -> str:
        if len(numbers) == 1:
            return numbers[0]
        low, *_, high = ordered = sorted(map(int, numbers))
        is_run = len(ordered) == high - low + 1 > 2
        return f"{{{low}..{high}}}" if is_run else "{" + ",".join(map(str, ordered)) + "}"

    return ", ".join(
        before + braced(numbers) + after for (before, after), numbers in layers.items()
    )


def _advice(record: TraceRecord, remedy: Remedy) -> str:
    if remedy.error_after is None:
        return run_screen.change_text(record, remedy)
    rounded = [name for name in remedy.keep_f32 if name not in remedy.f32_results]
    how = "its result stays f32" if len(remedy.keep_f32) == 1 else "results stay f32"
    if record.mode == "autocast":
        how = "autocast is off inside"
    elif rounded:
        how = f"results are cast back to {record.dtype}"
        if remedy.f32_results:
            how += f", except from {module_label(record, *remedy.f32_results)}"
    untie = (
        f" Give {listed(remedy.untie, 2)} a copy of its own: it is tied." if remedy.untie else ""
    )
    whole = f" Pass {listed(remedy.f32_inputs, 2)} to the model in f32." * bool(remedy.f32_inputs)
    keep = f"Keep {module_label(record, *remedy.keep_f32)} in f32 (weights and inputs; {how})."
    after = f"A run with that change has an error of {error_text(record, remedy.error_after)}."
    return f"{keep * bool(remedy.keep_f32)}{untie}{whole} {after}".lstrip()


def _limits(record: TraceRecord, result: MaxErrorResult) -> dict[str, float]:
    if isinstance(result.max_error, dict):
        return result.max_error
    return {error.limit_name: result.max_error for error in record.worst}


def _max_error_text(record: TraceRecord, result: MaxErrorResult) -> Cell:
    limits = _limits(record, result)
    sizes = joined([error_text(record, limit, metric) for metric, limit in limits.items()])
    if result.passed:
        what = "the model's outputs are " * record.is_about_run
        return styled(f"PASS: {what}within the limit of {sizes}", GOOD)
    if record.has_not_finite_fault:
        return styled("FAIL: there is a NaN or inf", BAD)
    if record.fails_in_format:
        return styled("FAIL: a call raises an error", BAD)
    past = {
        error.limit_name
        for error in record.worst
        if math.isinf(error.value) or error.value > limits.get(error.limit_name, math.inf)
    }
    if past:
        broken = [error_text(record, limits[name], name) for name in limits if name in past]
        return styled(f"FAIL: past the limit of {joined(broken) if broken else sizes}", BAD)
    return styled("FAIL: a limit cannot pass on what was not examined", BAD)


def _other_errors(record: TraceRecord) -> Iterator[str]:
    """The worst error in each metric, unless it is the one that the screen explains."""
    shown = record.call.number if record.call else 1
    for error in record.worst:
        is_shown = (error.call, error.name) == (shown, record.output)
        has_no_limit = record.gate and error.limit_name not in _limits(record, record.gate)
        is_new_nan = math.isinf(error.value) and record.has_not_finite_fault
        is_in_summary = is_shown or (is_new_nan and math.isinf(record.error.value))
        if has_no_limit or not is_in_summary:
            size = error_text(record, error.value, error.metric)
            if error.metric == MISMATCH:
                size = f"{size} of its values different from f32's"
            elif math.isinf(error.value) and not is_new_nan:
                size = "another shape in f32"
            call = f" in call {error.call:,}" * (error.call != shown)
            if error.metric == MISMATCH and record.calls.examined > 1:
                call = f" over all calls, most of all in call {error.call:,}"
            limit = f", and {error.limit_name} was given no limit" if has_no_limit else ""
            yield f"{error.name} has {size}{call}{limit}."


def _calls_text(record: TraceRecord) -> str:
    count, examined = record.calls.count, record.calls.examined
    is_copy, number = record.mode == "cast", record.call.number if record.call else 0
    if record.is_picked:
        covers = "pass" if record.gate and record.gate.passed else "report"
        text = f"Only call {number:,} of {count:,} was examined, so the {covers} covers only it."
        return text + f" The others were not cast to {record.dtype}." * is_copy
    text = (
        f"All {count:,} examined." if examined == count else f"{examined:,} of {count:,} examined."
    )
    if examined < count and not record.is_spoiled:
        cast = f", and were not cast to {record.dtype}" * is_copy
        text += f" The others were only watched for NaN and inf{cast}."
    if not record.is_about_run:
        text += f" This report explains call {number:,}."
    return text + _ERRORS_DO_NOT_CARRY * is_copy


def _error_rows(record: TraceRecord) -> Iterator[tuple[str, Cell]]:
    error = record.error
    size = error_text(record, error.value)
    if math.isfinite(error.value):
        size += " (mean over rows)" if error.metric == "kl" else " (relative L2)"
    if _has_no_output(record):
        yield "error", f"There is no output in {record.dtype} to compare with f32."
    elif record.outputs:
        call = f" of call {record.call.number:,}" if record.call and record.is_about_run else ""
        yield "error", f"{size} in {record.output}{call}, against f32"
    if record.gate or not record.is_culprit_of_run:
        yield from (("", text) for text in _other_errors(record))
    if not record.culprit and (text := run_screen.top1_text(record)):
        yield "", text


def _culprit_rows(record: TraceRecord, culprit: Culprit, width: int) -> Iterator[tuple[str, Cell]]:
    op = "cast" if culprit.op == "to_copy" else culprit.op
    if culprit.phase is Phase.UPDATE and op == "step":
        op = "the optimizer"
    where = f"{place_text(culprit.file, culprit.line)}, {op}" if culprit.file else op
    if record.is_culprit_of_run and culprit.module:
        where += f" in {culprit.module}"
    if culprit.step:
        where += f", {'at' if record.not_finite else 'seen at'} step {culprit.step:,}"
    yield "where", where
    code = wrap(printable(culprit.text), max(width, _LEAD), max_lines=3, placeholder="...")
    yield from (("", faint(line)) for line in code)
    yield "why", culprit.message
    if record.remedy:
        yield "remedy", _advice(record, record.remedy)
    elif record.is_culprit_of_run:
        if record.not_finite and record.not_finite.in_f32_too:
            yield "remedy", "A wider format there would not help. Check that line, and its data."
    elif culprit.module:
        yield "remedy", "None was found: keeping modules in f32 did not clearly lower the error."
    elif culprit.module is None:
        yield "remedy", "Keep that value in f32, and pass it to the model so."
    else:
        yield "remedy", "None was run: only a submodule can be kept in f32."


def _summary(record: TraceRecord, width: int) -> Iterator[tuple[str, Cell]]:
    """The culprit of a run comes first, as the errors of its calls then say little."""
    culprit, is_of_run = record.culprit, record.is_culprit_of_run
    if not is_of_run:
        yield from _error_rows(record)
    if record.gate:
        yield "limit", _max_error_text(record, record.gate)
    if culprit:
        yield from _culprit_rows(record, culprit, width)
    yield from run_screen.loss_rows(record)
    if not record.not_finite:
        if is_of_run:
            yield from _error_rows(record)
        yield from run_screen.error_rows(record)
    if record.steps and record.steps.count:
        yield "steps", run_screen.steps_text(record, record.steps)
    if record.calls.count > 1:
        yield "calls", _calls_text(record)
        if record.not_finite and not record.is_culprit_not_finite:
            yield "", run_screen.not_finite_text(record.not_finite)
    if record.caches and not is_of_run:
        yield "cache", f"Only checked for NaN and inf: {listed(record.caches, 2)}."
    if not culprit and (scope := run_screen.scope_text(record)):
        yield "scope", scope


def _shares(screen: Screen, title: str, rows: Sequence[tuple[float, str, str]], top: int) -> None:
    """Each row has a share, a name, and a detail that is cut to fit."""
    shown = [row for row in rows[:top] if row[0] >= _LEAST_SHARE]
    if not shown:
        return
    screen.gap()
    screen.line(faint(title))
    name_width = screen.width - _LEAD
    for share, name, detail in shown:
        name = printable(name)
        name = name if len(name) <= name_width else "..." + name[3 - name_width :]
        rest = name_width - len(name) - 2
        ending = faint("  " + _clipped(detail, rest)) if rest >= _LEAST_DETAIL else Text()
        screen.line(f"{share:4.0%}  ", bar(min(share, 1)), "  ", name, ending)


def _other_modules(screen: Screen, rows: Sequence[tuple[float, str, str]], top: int) -> None:
    """One row for all modules that have none. It is negative if their errors offset others."""
    shown = sum(row[0] >= _LEAST_SHARE for row in rows[:top])
    rest = sum(row[0] for row in rows[shown:])
    if shown and abs(rest) >= _LEAST_SHARE:
        name = counted(len(rows) - shown, "other module")
        screen.line(f"{rest:4.0%}  ", bar(min(max(rest, 0), 1)), "  ", faint(name))


def show_trace(screen: Screen, record: TraceRecord, top: int) -> None:
    mode = _MODES[record.mode].format(record.dtype)
    call = record.call
    which = [f"call {call.number} of {call.of:,}"] if call and call.of > 1 else []
    ops = counted(record.ops, "op")
    if record.is_culprit_of_run or (record.is_training and record.is_whole_run):
        has_steps = record.steps and record.steps.count
        which, ops = [counted(record.steps.count, "step")] if record.steps and has_steps else [], ""
    screen.title("trace", record.model, *which, mode, ops)
    screen.gap()
    is_harmless = record.is_explained and record.is_complete
    is_harmless &= not (_saturates(record) or record.not_finite or _mismatched(record))
    is_harmless &= not run_screen.reservation(record)
    style = BAD if record.culprit or record.has_fault else GOOD if is_harmless else NOTICE
    screen.paragraph(verdict(record) + ".", style=style)
    screen.gap()
    screen.facts(_summary(record, screen.width - len("  updates  ")))
    # The summary has given the culprit's cause already.
    cause = record.culprit.cause if record.culprit else None
    shown = next((finding for finding in record.findings if finding.id == cause), None)
    screen.findings([finding for finding in record.findings if finding is not shown])
    if record.is_about_run:
        return
    modules = [(row.share, module_label(record, row.name), "") for row in record.modules]
    _shares(screen, f"Shares by module (they add up to {record.explained:.0%})", modules, top)
    _other_modules(screen, modules, top)
    lines = [
        (row.share, place_text(row.file, row.line), row.text or row.op) for row in record.lines
    ]
    _shares(screen, "By line", lines, top)
    casts = [(row.share, row.name, row.kind) for row in record.casts]
    total = sum(row.share for row in record.casts)
    _shares(screen, f"Casts of weights, buffers and inputs ({total:z.0%} in all)", casts, top)
