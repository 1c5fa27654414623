"""The report of `compare` on two checkpoints."""

from bf16cli.formats.printing import rough
from bf16cli.records.checkpoints import CheckpointRecord
from bf16cli.records.verdict import VERDICTS
from bf16cli.render.errors import gate_message, l2_text
from bf16cli.render.scan import lead_with_bad_scales
from bf16cli.render.screen import BAD, FAINT, GOOD, Screen, styled
from bf16cli.render.verdict import show_judgement
from bf16cli.text import counted, listed, shape_text


def _unpaired(report: CheckpointRecord) -> str:
    unpaired = {
        "Only in GOT": report.only_in_got,
        "Only in the reference": report.only_in_reference,
        "Shapes differ": [
            f"{m.name} {shape_text(m.got)} against {shape_text(m.reference)}"
            + " (transposed)" * m.is_transposed
            for m in report.shape_mismatches
        ],
    }
    return "".join(f" {label}: {listed(names)}." for label, names in unpaired.items() if names)


def _show_rest(screen: Screen, count: int, top: int) -> None:
    if count > top:
        screen.paragraph(f"and {count - top:,} more; `top={count}` shows all", style=FAINT)


def _show_distance(screen: Screen, report: CheckpointRecord, top: int) -> None:
    tensors, schemes = report.tensors, ", ".join(report.quantised or ())
    screen.title(
        "compare", counted(len(tensors), "tensor"), counted(report.count, "element"), schemes
    )
    screen.gap()
    findings = lead_with_bad_scales(screen, report.findings)
    unpaired, has_failed = _unpaired(report), report.verdict == "fail"
    errors = [row.rel_l2 or 0 for row in tensors if row.dtype in (report.quantised or ())]
    each = (
        f" The quantised tensors range from {rough(min(errors))} to {rough(max(errors))}."
        if len(errors) > 1
        else ""
    )
    scope = " in the tensors that pair" * bool(unpaired)
    screen.paragraph(f"The relative L2 error is {l2_text(report)}{scope}.{each}", style="bold")
    is_reason = report.gate and report.gate.passed != has_failed
    reasons = [gate_message(report.gate, report.count)] if report.gate and is_reason else []
    if report.nonfinite_mismatches:
        reasons.append(f"NaN or inf on one side only: {report.nonfinite_mismatches:,}.")
    if reasons or has_failed:
        said = (" ".join(reasons) + unpaired).strip()
        screen.paragraph(said, styled("FAIL  ", BAD) if has_failed else styled("PASS  ", GOOD))
    elif report.verdict != "exact":
        ungated = "That is measured, not judged. To gate on it, add `atol` or `rtol`."
        screen.paragraph(ungated + unpaired)
    screen.findings(findings)
    has_plain = any(row.plain_cast_rel_l2 is not None for row in tensors[:top])
    rows = [
        (
            row.name,
            row.dtype,
            styled(
                "exact" if row.verdict == "exact" else _figure(row.rel_l2),
                BAD * (row.verdict == "fail"),
            ),
            _figure(row.plain_cast_rel_l2),
            _figure(row.max_abs_error),
        )
        for row in tensors[:top]
    ]
    screen.table(("tensor", "format", "rel L2", "plain cast" * has_plain, "max abs"), rows, "llr")
    _show_rest(screen, len(tensors), top)


def _figure(value: float | None) -> str:
    return "" if value is None else rough(value)


def show_checkpoints(screen: Screen, report: CheckpointRecord, top: int) -> None:
    if report.quantised:
        return _show_distance(screen, report, top)
    tensors = report.tensors
    screen.title(
        "compare", counted(len(tensors), "tensor"), counted(report.count, "element"), report.dtype
    )
    screen.gap()
    verdicts = [row.verdict for row in tensors]
    summary = (
        "Tensors: "
        + ", ".join(
            f"{verdicts.count(v):,} {v}" for v in VERDICTS[::-1] if v in verdicts or v != "usual"
        )
        + "."
    )
    if unequal := [row.name for row in tensors if row.verdict == "fail" and row.rel_l2 is None]:
        summary += f" These must be equal, and are in no error figure: {listed(unequal)}."
    show_judgement(screen, report, report.count, summary + _unpaired(report))
    rows = [
        (
            row.name,
            styled(row.verdict, BAD if row.verdict == "fail" else ""),
            f"{row.mismatches:,}",
            "" if row.max_steps is None else f"{row.max_steps:,}",
            row.dtype if row.rel_l2 is None else rough(row.rel_l2),
            "" if row.bias is None else f"{row.bias:+z.2f}",
            row.cause.id if row.cause else "",
        )
        for row in tensors[:top]
    ]
    screen.table(
        ("tensor", "verdict", "differ", "steps", "rel L2", "bias", "cause"), rows, "llrrrrl"
    )
    _show_rest(screen, len(tensors), top)
