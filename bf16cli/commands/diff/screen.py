"""The report of `diff`."""

import math

from bf16cli.commands.diff import thresholds
from bf16cli.commands.diff.record import DiffRecord, Place, Sides, Verdict
from bf16cli.commands.diff.wording import gap_text, line_text, module_text, place_text
from bf16cli.report.ids import Id
from bf16cli.report.screen import BAD, FAINT, GOOD, Cell, Screen, styled
from bf16cli.text import counted, listed

# With more outputs than this, the table leaves out some that agree.
_MAX_ROWS = 6
_LABEL_WIDTH = 12


def _pass_text(record: DiffRecord) -> str:
    ids = {finding.id for finding in record.findings}
    if not any(each.gap.narrow for each in record.outputs):
        return "The compared outputs are equal."
    if record.tolerance > thresholds.MAX_TOLERANCE:
        return "The gap is no larger than rounding makes it, but a slight bug would not show."
    if Id.NOT_EXAMINED in ids:
        return "The compared outputs differ only by rounding."
    return "They compute the same thing. The outputs differ only by rounding."


def answer(record: DiffRecord) -> str:
    place = record.first_differing and record.first_differing.b
    where = place and (module_text(place.module) if place.module else place_text(place))
    if record.verdict is Verdict.ROUNDING:
        return _pass_text(record)
    if record.verdict is Verdict.LESS_PRECISE:
        return "They compute the same thing, but B loses more" + (
            f", in {where}." if where else "."
        )
    if record.weight:
        name = f"B's {record.weight.b}" if record.weight.b else f"A's {record.weight.a}"
        return f"They have different weights, starting with {name}."
    if not place and all(each.agrees for each in record.outputs):
        return "The outputs that pair agree, but the two sides do not give the same results."
    return "They compute different things" + (f", starting at {where}." if where else ".")


def _formats(record: DiffRecord) -> str:
    a, b = record.dtype.a, record.dtype.b
    return f"in {a}" if a == b else f"A in {a}, B in {b}"


def _figures(record: DiffRecord) -> list[tuple[str, Cell]]:
    lead, error = record.outputs[0], record.error
    if not lead.count:
        return []
    names = lead.name.a if lead.name.a == lead.name.b else f"{lead.name.a} and {lead.name.b}"
    if lead.is_discrete:
        return [
            ("as run", f"{gap_text(record.gap.narrow)} of the values of {names} differ"),
            (f"in {record.wide_dtype}", f"{gap_text(record.gap.f32)} differ"),
        ]
    is_finite = math.isfinite(record.gap.narrow)
    as_run = f"{gap_text(record.gap.narrow)} apart" if is_finite else "only one has a NaN or inf"
    if (error.a or error.b) and not lead.is_coarse:
        as_run += (
            f"; the error against {record.wide_dtype} is {gap_text(error.a)} in A and"
            f" {gap_text(error.b)} in B"
        )
    if worst := lead.row_errors:
        as_run += f", but in the worst row {gap_text(worst.a)} and {gap_text(worst.b)}"
    rows = f"the worst row {gap_text(lead.worst_row)}; rounding allows {gap_text(lead.tolerance)}"
    is_finite = math.isfinite(record.gap.f32)
    wide = f"{gap_text(record.gap.f32)} apart, {rows}" if is_finite else "only one has a NaN or inf"
    label = f"{'part' if lead.is_coarse else 'in'} {record.wide_dtype}"
    facts: list[tuple[str, Cell]] = [("as run", as_run), (label, wide)]
    if scaled := [each.name.b for each in record.outputs if each.is_scaled]:
        text = f"the figures take the far larger values of {listed(scaled)} at the size of the rest"
        facts.append(("scaled", text))
    return facts


def _scope(record: DiffRecord) -> str:
    lead, calls = record.outputs[0], record.calls
    count = sum(each.count for each in record.outputs)
    if len(record.outputs) > 1:
        what = counted(len(record.outputs), "output")
    elif lead.name.a == lead.name.b:
        what = lead.name.a
    else:
        what = f"A's {lead.name.a} and B's {lead.name.b}"
    text = f"{counted(count, 'value')} of {what}" if count else what
    if max(calls.a, calls.b) > 1:
        text += f"; A makes {counted(calls.a, 'call')} and B {calls.b:,}"
        text += f", and B's call {record.call.b:,} shows it" if record.call and calls.b > 1 else ""
    return text


def _show_place(screen: Screen, label: str, side: str, place: Place) -> None:
    lead = styled(f"{label.ljust(_LABEL_WIDTH - 2)}{side}  ", FAINT)
    is_input = place.op.startswith("input ")
    module = "" if is_input else module_text(place.module)
    screen.paragraph(" · ".join(filter(None, [module, place.op, line_text(place)])), lead)
    if place.text:
        room = screen.width - len(lead) - 2
        text = place.text if len(place.text) <= room else f"{place.text[: room - 3]}..."
        screen.line(" " * len(lead), styled(text, FAINT))


def _show_places(screen: Screen, label: str, places: Sides[Place | None] | None) -> None:
    shown = [("A", places.a), ("B", places.b)] if places else []
    for number, (side, place) in enumerate([(side, at) for side, at in shown if at]):
        _show_place(screen, "" if number else label, side, place)


def _show_outputs(screen: Screen, record: DiffRecord) -> None:
    rows: list[tuple[Cell, ...]] = [
        (
            each.name.b,
            styled("agrees", GOOD) if each.agrees else styled("differs", BAD),
            *(gap_text(gap) if each.count else "" for gap in (each.gap.narrow, each.gap.f32)),
        )
        for each in record.outputs[:_MAX_ROWS]
    ]
    screen.gap()
    screen.table(("output", "", "as run", f"in {record.wide_dtype}"), rows, "llr")
    if len(record.outputs) > _MAX_ROWS:
        screen.line(f"and {len(record.outputs) - _MAX_ROWS:,} more")


def show_diff(screen: Screen, record: DiffRecord) -> None:
    screen.title("diff", f"A is {record.model.a}", f"B is {record.model.b}", _formats(record))
    screen.gap()
    is_pass = record.verdict is Verdict.ROUNDING
    screen.paragraph(
        answer(record), styled(f"{record.verdict.upper()}  ", GOOD if is_pass else BAD)
    )
    screen.findings(record.findings)
    facts: list[tuple[str, Cell]] = [("compared", _scope(record)), *_figures(record)]
    if is_pass:
        slight = f"a bug that moves each row by under {gap_text(record.tolerance)}, or one"
        missed = f"{slight if record.tolerance else 'a bug'} that needs other inputs"
        facts.append(("may miss", missed))
    screen.facts(facts)
    screen.gap()
    is_loss = record.verdict is Verdict.LESS_PRECISE
    last, first = record.last_agreeing, record.first_differing
    if last and first and first.a == last.a:
        # A has nothing left to do, and only B goes on.
        first = Sides(None, first.b)
    _show_places(screen, "agrees", last)
    _show_places(screen, "loses" if is_loss else "differs", first)
    screen.gap()
    screen.facts(
        [
            (label.ljust(8), text)
            for label, text in (("why", record.why), ("remedy", record.remedy))
            if text
        ]
    )
    if len(record.outputs) > 1:
        _show_outputs(screen, record)
