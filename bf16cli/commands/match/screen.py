"""The report of `match`."""

from bf16cli.commands.check.screen import show_worst
from bf16cli.commands.match.record import MatchRecord, OutputRecord
from bf16cli.formats.printing import rough
from bf16cli.report.screen import BAD, GOOD, NOTICE, Cell, Screen, styled
from bf16cli.text import counted

_STYLES = {"fail": BAD, "usual": NOTICE}
_PASSES = {
    "exact": "{} the nearest value to the exact one, in every element.",
    "close": "{} as right as computing in f32 and rounding once makes it.",
    "usual": "{} no further off than rounding each step would make it.",
}
# With more results than this, the table leaves out the best.
_MAX_ROWS = 12


def _answer(report: MatchRecord, failing: list[OutputRecord]) -> str:
    if failing:
        return f"{failing[0].name}: {failing[0].message}"
    subject = "Each result is" if len(report.outputs) > 1 else "The result is"
    return _PASSES[report.verdict].format(subject)


def _facts(report: MatchRecord, failing: list[OutputRecord]) -> list[tuple[str, Cell]]:
    facts: list[tuple[str, Cell]] = []
    if report.variation:
        facts.append(("inputs", report.variation))
    if failing and (where := failing[0].where):
        facts.append(("where", where.message))
    if cause := report.cause:
        facts.append(("cause", f"{cause.id}. {cause.message}"))
        facts += [("", styled(cause.text))] if cause.text else []
    elif failing and failing[0].rel_l2 is not None:
        facts.append(("cause", "Not found. None of the known mistakes fits these errors."))
    if (sweep := report.sweep) and not failing:
        facts.append(
            ("sweep", f"{counted(sweep.tried, 'variation passes', 'variations pass')} too")
        )
        facts += [("" if n else "not tried", text) for n, text in enumerate(sweep.skipped)]
    return facts


def _show_results(screen: Screen, outputs: list[OutputRecord]) -> None:
    is_cut = len(outputs) > _MAX_ROWS
    shown = (
        sorted(outputs, key=lambda each: each.verdict != "fail")[:_MAX_ROWS] if is_cut else outputs
    )
    columns: list[tuple[str, list[Cell]]] = [
        ("result", [output.name for output in shown]),
        ("dtype", [output.dtype or "" for output in shown]),
        ("verdict", [styled(o.verdict, _STYLES.get(o.verdict, GOOD)) for o in shown]),
        ("L2 error", ["" if o.rel_l2 is None else rough(o.rel_l2) for o in shown]),
        ("expected in eager", ["" if o.noise is None else rough(o.noise) for o in shown]),
    ]
    screen.columns([column for column in columns if any(column[1])], "lllr")
    if is_cut:
        screen.line(f"and {len(outputs) - _MAX_ROWS:,} more")
    screen.gap()


def show_match(screen: Screen, report: MatchRecord) -> None:
    failing = [output for output in report.outputs if output.verdict == "fail"]
    screen.title(f"match {report.kernel}", f"against {report.reference} in f64")
    screen.gap()
    badge = styled(report.verdict.upper() + "  ", _STYLES.get(report.verdict, GOOD))
    screen.paragraph(_answer(report, failing), badge)
    screen.findings(report.findings)
    screen.facts(_facts(report, failing))
    screen.gap()
    _show_results(screen, report.outputs)
    if failing and failing[0].judgement:
        show_worst(screen, failing[0].judgement)
