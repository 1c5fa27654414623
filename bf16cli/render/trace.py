"""The screen of `trace`."""

import math
import os
import re
from collections.abc import Sequence
from textwrap import wrap

from rich.text import Text

from bf16cli.formats.printing import rough
from bf16cli.records.trace import ErrorGate, Remedy, TraceRecord
from bf16cli.render.screen import BAD, GOOD, NOTICE, Cell, Screen, bar, faint, styled
from bf16cli.text import counted, joined, listed, printable

_MODES = {"cast": "a copy cast to {}", "stored": "in {}", "autocast": "under autocast to {}"}
_SCOPE = (
    "Only the model call was traced. To trace code outside it, such as a loss, put both in one"
    " module's forward."
)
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
    return any(finding.id == "saturated-output" for finding in record.findings)


def verdict(record: TraceRecord) -> str:
    if record.culprit:
        name = record.culprit.module or "The model's own forward"
        kind = _numbered_class(record, name)
        return f"Module {name} ({kind}) is to blame" if kind else f"{name} is to blame"
    if not record.is_explained:
        return "The error is not explained"
    if _saturates(record):
        return "Ordinary rounding, but the output saturates"
    return "Ordinary rounding: nobody is to blame" if record.error.value else "No error"


def _place(file: str | None, line: int | None) -> str:
    return f"{os.path.basename(file)}:{line}" if file else "?"


def _clipped(text: str, width: int) -> str:
    text = printable(text)
    return text if len(text) <= width else text[: max(width - 3, 0)] + "..."


def _folded(names: Sequence[str], which: int) -> str:
    """Folds the first, second or third number of each name, by `which`."""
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
    return (
        f"Keep {module_label(record, *remedy.keep_f32)} in f32 (weights and inputs; {how}).{untie}"
        f"{whole} A run with that change has an error of {error_text(record, remedy.error_after)}."
    )


def _gate_rows(record: TraceRecord, gate: ErrorGate) -> list[tuple[str, Cell]]:
    """The verdict, and then the worst output of each metric unless the screen has it already."""
    limits = gate.max_error
    if not isinstance(limits, dict):
        limits = dict.fromkeys((output.metric for output in record.outputs), limits)
    sizes = joined([error_text(record, limit, metric) for metric, limit in limits.items()])
    word, style = ("PASS: within", GOOD) if gate.passed else ("FAIL: past", BAD)
    rows: list[tuple[str, Cell]] = [("gate", styled(f"{word} the limit of {sizes}", style))]
    for metric in dict.fromkeys(output.metric for output in record.outputs):
        alike = [output for output in record.outputs if output.metric == metric]
        worst = max(alike, key=lambda output: (output.value, output.name == record.output))
        # Its error is infinite only for its shape: a NaN would have made it the explained output.
        size = (
            error_text(record, worst.value, metric) if worst.value < math.inf else "another shape"
        )
        if metric not in limits:
            rows.append(("", f"{worst.name} has {size}, and no limit was given for {metric}."))
        elif worst.name != record.output:
            rows.append(("", f"{worst.name} has {size}."))
    return rows


def _summary(record: TraceRecord, width: int) -> list[tuple[str, Cell]]:
    error, culprit = record.error, record.culprit
    size = error_text(record, error.value)
    if math.isfinite(error.value):
        size += " (mean over rows)" if error.metric == "kl" else " (relative L2)"
    rows: list[tuple[str, Cell]] = [("error", f"{size} in {record.output}, against f32")]
    if record.gate:
        rows += _gate_rows(record, record.gate)
    if culprit:
        op = "cast" if culprit.op == "to_copy" else culprit.op
        rows.append(("where", f"{_place(culprit.file, culprit.line)}, {op}"))
        code = wrap(printable(culprit.text), max(width, _LEAD), max_lines=3, placeholder="...")
        rows += [("", faint(line)) for line in code]
        rows.append(("why", culprit.message))
        no_remedy = "None was found: keeping modules in f32 did not clearly lower the error."
        if not culprit.module:
            no_remedy = "None was run: only a submodule can be kept in f32."
        rows.append(("remedy", _advice(record, record.remedy) if record.remedy else no_remedy))
    else:
        rows.append(("scope", _SCOPE))
    return rows


def _shares(screen: Screen, title: str, rows: Sequence[tuple[float, str, str]], top: int) -> None:
    """Each row has a share, a name, and a detail that is cut to fit."""
    shown = [row for row in rows[:top] if row[0] >= _LEAST_SHARE]
    if not shown:
        return
    screen.gap()
    screen.line(faint(title))
    room = screen.width - _LEAD
    for share, name, detail in shown:
        name = printable(name)
        name = name if len(name) <= room else "..." + name[3 - room :]
        rest = room - len(name) - 2
        ending = faint("  " + _clipped(detail, rest)) if rest >= _LEAST_DETAIL else Text()
        screen.line(f"{share:4.0%}  ", bar(min(share, 1)), "  ", name, ending)


def show_trace(screen: Screen, record: TraceRecord, top: int) -> None:
    mode = _MODES[record.mode].format(record.dtype)
    call = record.call
    which = [f"call {call.number} of {call.of:,}"] if call and call.of > 1 else []
    screen.title("trace", record.model, *which, mode, counted(record.ops, "op"))
    screen.gap()
    is_harmless = record.is_explained and not _saturates(record)
    style = BAD if record.culprit else GOOD if is_harmless else NOTICE
    screen.paragraph(verdict(record) + ".", style=style)
    screen.gap()
    screen.facts(_summary(record, screen.width - len("  remedy  ")))
    told = record.culprit.message if record.culprit else None
    screen.findings([finding for finding in record.findings if finding.message != told])
    modules = [(row.share, module_label(record, row.name), "") for row in record.modules]
    _shares(screen, f"Shares by module (they add up to {record.explained:.0%})", modules, top)
    lines = [(row.share, _place(row.file, row.line), row.text or row.op) for row in record.lines]
    _shares(screen, "By line", lines, top)
    casts = [(row.share, row.name, row.kind) for row in record.casts]
    total = sum(row.share for row in record.casts)
    _shares(screen, f"Casts of weights, buffers and inputs ({total:z.0%} in all)", casts, top)
