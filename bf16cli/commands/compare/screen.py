"""The report of `compare` on two checkpoints."""

from bf16cli.commands.check import thresholds as check_thresholds
from bf16cli.commands.check.record import VERDICTS, Reason
from bf16cli.commands.check.screen import show_judgement
from bf16cli.commands.compare.record import CheckpointRecord, TensorVerdict
from bf16cli.formats.printing import rough
from bf16cli.report.error_lines import gate_message, l2_text
from bf16cli.report.finding_lines import lead_with_bad_scales
from bf16cli.report.ids import Id
from bf16cli.report.screen import BAD, FAINT, Cell, Screen, badge, styled
from bf16cli.text import counted, listed, shape_text

# So many layers of a dump are listed, unless `top` asks for more.
_LAYERS = 40
_WHAT_A_PASS_COVERS = (
    "This covers the weights and the config's main settings. It does not show that a library"
    " will load the model."
)


def _unpaired(report: CheckpointRecord) -> str:
    """Sentences to append, each with a space before it."""
    unpaired = {
        "Only in GOT": report.only_in_got,
        "Only in the reference": report.only_in_reference,
        "Shapes differ": [
            f"{m.name} {shape_text(m.got)} against {shape_text(m.reference)}"
            + (" (transposed)" if m.is_transposed else "")
            for m in report.shape_mismatches
        ],
    }
    return "".join(f" {label}: {listed(names)}." for label, names in unpaired.items() if names)


def _figure(value: float | None) -> str:
    return "" if value is None else rough(value)


def _most_ulp(most: int | None) -> str:
    limit = check_thresholds.MAX_SHOWN_ULP
    return "" if most is None else str(most) if most <= limit else f">{limit}"


def _marked(text: str, row: TensorVerdict) -> Cell:
    return styled(text, BAD if row.verdict == "fail" else "")


def _what_could_hide(report: CheckpointRecord, is_smoothed: bool) -> str:
    usual = [row for row in report.tensors if row.verdict == "usual"]
    # Independent errors add as squares.
    most = max((row.rel_l2 or 0) ** 2 - (row.plain_cast_rel_l2 or 0) ** 2 for row in usual)
    cause = "Smoothing" if is_smoothed else "Calibration, such as GPTQ,"
    size = f"with a relative error of up to {rough(most**0.5)} in a tensor, or one " * (most > 0)
    return (
        f"A plain cast would be nearer for {counted(len(usual), 'tensor')}. {cause} can cost that"
        f" much, but a fault {size}in a few blocks could hide in it. The model's output would"
        " tell: compare the logits of the two."
    )


def _show_reasons(screen: Screen, report: CheckpointRecord) -> None:
    """Why a quantised checkpoint passes or fails."""
    has_failed, reasons = report.verdict == "fail", []
    verdicts = [row.verdict for row in report.tensors]
    found = {finding.id for finding in report.findings}
    if Id.SETTINGS_DIFFER in found:
        reasons.append("A library would not load it as the original.")
    if has_failed and Id.BAD_SCALE in found and "fail" not in verdicts:
        reasons.append("It has a bad scale.")
    if report.gate and report.headline:
        reasons += [report.headline, gate_message(report.gate, report.count)]
    # A tolerance that is met is no reason for a failure.
    elif report.gate and report.gate.passed != has_failed:
        reasons.append(gate_message(report.gate, report.count))
    elif count := verdicts.count("fail"):
        reasons.append(
            f"Quantising does not explain {count:,} of {counted(len(verdicts), 'tensor')}."
        )
    elif found & {Id.BEYOND_THE_FORMAT, Id.UNQUANTISED_DIFFERS}:
        reasons.append("Quantising does not explain all of it, but the rest is allowed.")
    elif "usual" in verdicts and (not has_failed or report.reason is Reason.STRICT):
        reasons.append(_what_could_hide(report, Id.MOVED_SCALES in found))
    elif not has_failed and report.verdict != "exact":
        scope = " of the tensors that pair" if _unpaired(report) else ""
        reasons.append(
            f"Quantising explains the errors{scope}, and no row, column or block stands out."
        )
    if Id.ASSUMED_ARCHITECTURE in found and (not has_failed or report.reason is Reason.STRICT):
        reasons.append("It rests on an assumption, which is stated below.")
    if not has_failed:
        reasons.append(_WHAT_A_PASS_COVERS)
    if report.nonfinite_mismatches:
        reasons.append(f"NaN or inf on one side only: {report.nonfinite_mismatches:,}.")
    strict = " That passes without `strict`." if report.reason is Reason.STRICT else ""
    if text := (" ".join(filter(None, reasons)) + _unpaired(report) + strict).strip():
        screen.paragraph(text, badge(not has_failed))


def _show_distances(screen: Screen, report: CheckpointRecord, top: int) -> None:
    findings = lead_with_bad_scales(screen, report.findings)
    _show_reasons(screen, report)
    screen.gap()
    scope = " in the tensors that pair" if _unpaired(report) else ""
    answer = f"The relative L2 error is {l2_text(report)}{scope}."
    errors = [row.rel_l2 or 0 for row in report.tensors if row.dtype in (report.quantised or ())]
    if len(errors) > 1:
        answer += f" The quantised tensors range from {rough(min(errors))} to {rough(max(errors))}."
    screen.paragraph(answer)
    screen.findings(findings)
    shown = report.tensors[:top]
    rows = [
        (
            row.name,
            row.dtype,
            _marked("exact" if row.verdict == "exact" else _figure(row.rel_l2), row),
            _figure(row.plain_cast_rel_l2),
            _figure(row.max_abs_error),
        )
        for row in shown
    ]
    plain_title = "plain cast" if any(row.plain_cast_rel_l2 is not None for row in shown) else ""
    screen.table(("tensor", "format", "rel L2", plain_title, "max abs"), rows, "llr")


def growth_text(report: CheckpointRecord) -> str:
    rows = [row for row in report.tensors if row.baseline]
    names = [row.name for row in rows]
    if report.first_outgrowing is None:
        failing = next((row.name for row in report.tensors if row.verdict == "fail"), None)
        rest = f", but {failing} is the first that fails" if failing else ""
        tensor = "tensor that pairs" if _unpaired(report) else "tensor"
        return f"In no {tensor} does the error as a whole outgrow the baseline's{rest}."
    at = names.index(report.first_outgrowing)
    after = f"after {names[at - 1]}" if at else "which is the first tensor"
    return f"The error first outgrows the baseline's in {names[at]}, {after}."


def _show_layers(screen: Screen, report: CheckpointRecord, most: int) -> None:
    """If there are too many, those around the first that outgrows the baseline or fails."""
    tensors = report.tensors
    failing = (n for n, row in enumerate(tensors) if row.verdict == "fail")
    outgrowing = (n for n, row in enumerate(tensors) if row.name == report.first_outgrowing)
    first = next(outgrowing, next(failing, 0))
    start = max(min(first - most // 2, len(tensors) - most), 0)
    rows = [
        (
            row.name,
            _marked(row.verdict, row),
            row.dtype if row.rel_l2 is None else rough(row.rel_l2),
            _figure(row.baseline.rel_l2 if row.baseline else None),
            _figure(row.baseline.ratio if row.baseline else None),
            styled("< first", BAD) if row.name == report.first_outgrowing else "",
        )
        for row in tensors[start : start + most]
    ]
    screen.table(("tensor, as saved", "verdict", "rel L2", "baseline", "ratio", ""), rows, "llrrrl")
    if len(tensors) > most:
        text = f"These are {start + 1:,} to {start + most:,}; `top={len(tensors)}` shows all"
        screen.paragraph(text, style=FAINT)


def _show_verdicts(screen: Screen, report: CheckpointRecord, top: int) -> None:
    tensors = report.tensors
    if len(tensors) == 1 and (only := tensors[0]).verdict == "fail" and only.rel_l2 is None:
        differ = f"{only.mismatches:,} of {only.count:,} differ, and {only.dtype} must be equal."
        show_judgement(screen, report, report.count, differ + _unpaired(report))
        return
    if len(tensors) == 1 and not report.mismatches and not report.measured:
        equal = "Every element is equal." if report.count else "Both are empty."
        show_judgement(screen, report, report.count, equal + _unpaired(report))
        return
    verdicts = [row.verdict for row in tensors]
    counts = [f"{verdicts.count(v):,} {v}" for v in VERDICTS[::-1] if v in verdicts or v != "usual"]
    summary = f"Tensors: {', '.join(counts)}."
    if unequal := [row.name for row in tensors if row.verdict == "fail" and row.rel_l2 is None]:
        names = listed([f"[{name}]" if name.isdigit() else name for name in unequal])
        summary += f" These must be equal, and are in no error figure: {names}."
    if not report.gate and any(r.verdict == "fail" and r.dtype == "f64" for r in tensors):
        summary += " An f64 tensor must be equal, unless a tolerance is given."
    summary = f"{report.headline} {summary}" if report.headline else summary
    unpaired = _unpaired(report)
    if report.is_dump:
        # A tensor that does not pair fails the dump, so that comes first.
        summary, unpaired = f"{unpaired} {growth_text(report)} {summary}".lstrip(), ""
    show_judgement(screen, report, report.count, summary + unpaired)
    if report.is_dump:
        _show_layers(screen, report, max(top, _LAYERS))
        return
    rows = [
        (
            row.name,
            _marked(row.verdict, row),
            f"{row.mismatches:,}",
            _most_ulp(row.max_steps),
            row.dtype if row.rel_l2 is None else rough(row.rel_l2),
            "" if row.bias is None else f"{row.bias:+z.2f}",
            row.cause.id if row.cause else "",
        )
        for row in tensors[:top]
    ]
    screen.table(("tensor", "verdict", "differ", "ULP", "rel L2", "bias", "cause"), rows, "llrrrrl")


def show_checkpoints(screen: Screen, report: CheckpointRecord, top: int) -> None:
    count, formats = len(report.tensors), ", ".join(report.quantised or [report.dtype])
    formats = formats if report.measured or report.nonfinite_mismatches else ""
    screen.title("compare", counted(count, "tensor"), counted(report.count, "element"), formats)
    screen.gap()
    if report.quantised:
        _show_distances(screen, report, top)
    else:
        _show_verdicts(screen, report, top)
    if count > top and not report.is_dump:
        screen.paragraph(f"and {count - top:,} more; `top={count}` shows all", style=FAINT)
