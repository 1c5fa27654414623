"""The report of `compare` on two checkpoints."""

from bf16cli.formats.printing import rough
from bf16cli.records.checkpoints import CheckpointRecord
from bf16cli.records.verdict import VERDICTS
from bf16cli.render.screen import BAD, FAINT, Screen, styled
from bf16cli.render.verdict import show_judgement
from bf16cli.text import counted, listed, shape_text


def show_checkpoints(screen: Screen, report: CheckpointRecord, top: int) -> None:
    tensors = report.tensors
    screen.title(
        "compare", counted(len(tensors), "tensor"), counted(report.count, "element"), report.dtype
    )
    screen.gap()
    verdicts = [row.verdict for row in tensors]
    unpaired = {
        "Only in GOT": report.only_in_got,
        "Only in the reference": report.only_in_reference,
        "Shapes differ": [
            f"{m.name} {shape_text(m.got)} against {shape_text(m.reference)}"
            for m in report.shape_mismatches
        ],
    }
    summary = (
        "Tensors: "
        + ", ".join(
            f"{verdicts.count(v):,} {v}" for v in VERDICTS[::-1] if v in verdicts or v != "usual"
        )
        + "."
    )
    summary += "".join(f" {label}: {listed(names)}." for label, names in unpaired.items() if names)
    show_judgement(screen, report, report.count, summary)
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
    if len(tensors) > top:
        screen.paragraph(
            f"and {len(tensors) - top:,} more; `top={len(tensors)}` shows all", style=FAINT
        )
