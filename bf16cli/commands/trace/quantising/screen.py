"""The screen of `trace` in scaled formats: what each costs, and which layers do the harm."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from rich.text import Text

from bf16cli.commands.trace.quantising.patterns import as_patterns
from bf16cli.commands.trace.quantising.record import QuantisedRecord
from bf16cli.commands.trace.record import MISMATCH
from bf16cli.commands.trace.screen import error_text, module_label
from bf16cli.formats.elements import F32, IntegerFormat
from bf16cli.formats.scaled import PER_ROW, PER_TENSOR, ScaledFormat, find_any_format
from bf16cli.report.finding_lines import merged_findings
from bf16cli.report.screen import FAINT, Cell, Screen, badge, bar, faint, styled
from bf16cli.text import counted, joined, listed, percent

Records = Sequence[QuantisedRecord]
# So many kinds of layer are named.
_KINDS = 4


def _figure(record: QuantisedRecord, value: float) -> str:
    return error_text(record, value).removeprefix("KL ")


def _beats(one: QuantisedRecord, other: QuantisedRecord) -> bool:
    """The bits are compared as the table shows them."""
    is_no_larger = round(one.bits_per_weight, 2) <= round(other.bits_per_weight, 2)
    return is_no_larger and one.error.value < other.error.value


def _answer(records: Records) -> str:
    first, ordered = records[0], sorted(records, key=lambda record: record.error.value)
    name = "KL" if first.error.metric == "kl" else "relative L2 error"
    costs = [f"{_figure(r, r.error.value)} in {r.dtype}" for r in ordered]
    sentences = [f"Quantising gives a {name} of {joined(costs)}."]
    beaten_by = defaultdict(list)
    for record in ordered:
        if other := next((r for r in ordered if _beats(r, record)), None):
            beaten_by[other.dtype].append(record.dtype)
    sentences += [
        f"{best} is more accurate than {joined(others)}, and no larger."
        for best, others in beaten_by.items()
    ]
    return " ".join(sentences)


def _show_costs(screen: Screen, records: Records) -> None:
    def row(record: QuantisedRecord, bits: float, error: float, flips: int | None) -> list[str]:
        has_flips = record.error.metric == "kl" and flips is not None
        return [
            f"{bits:.2f}",
            _figure(record, error),
            percent((flips or 0) / record.rows) if has_flips else "",
        ]

    rows: list[list[Cell]] = []
    for record in records:
        own = row(record, record.bits_per_weight, record.error.value, record.top1_flips)
        rows.append([styled(cell, "bold") for cell in (record.dtype, *own)])
        if kept := record.remedy:
            remedied = row(record, kept.bits_per_weight, kept.error_left, kept.top1_flips)
            rows.append([f"  with {percent(kept.kept_share)} kept wide", *remedied])
    is_kl = records[0].error.metric == "kl"
    screen.table(("format", "bits", *(("KL", "top-1 flips") if is_kl else ("rel L2", ""))), rows)


def _by_kind(record: QuantisedRecord) -> str:
    """The shares of the layers that have one name in every block, if there are such."""
    shares: dict[str, float] = defaultdict(float)
    for module in record.modules:
        shares[module.name.rpartition(".")[2]] += module.share
    if len(shares) in (1, len(record.modules)) or any(kind.isdigit() for kind in shares):
        return ""
    largest = sorted(shares, key=shares.__getitem__, reverse=True)[:_KINDS]
    return ", ".join(f"{kind} {shares[kind]:z.0%}" for kind in largest)


def _why_none_is_kept(record: QuantisedRecord) -> str:
    if (smallest := min(record.sizes.values())) > record.keep:
        return f"nothing: the smallest layer needs `keep={math.ceil(100 * smallest)}`"
    return f"nothing: no layers within `keep={100 * record.keep:g}` were found to lower the error"


def _show_layers(screen: Screen, record: QuantisedRecord, top: int) -> None:
    if not record.modules:
        return
    screen.gap()
    screen.line(
        styled(record.dtype, "bold"),
        faint(": each layer's share of the error (and of the cast weights)"),
    )
    for module in record.modules[:top]:
        lead = Text.assemble(f"{module.share:z4.0%}  ", bar(min(max(module.share, 0), 1)), "  ")
        screen.paragraph(
            f"{module_label(record, module.name)} ({percent(record.sizes[module.name])})", lead
        )
    kinds, remedy = _by_kind(record), record.remedy
    keep = _why_none_is_kept(record)
    if remedy:
        keep = ", ".join(as_patterns(remedy.keep_f32, screen.width - len("  keep wide  ")))
    screen.facts(
        [("by kind", kinds) if kinds else None, ("keep wide", keep) if record.keep else None]
    )


def _show_gates(screen: Screen, records: Records) -> None:
    for record in records:
        if not (gate := record.gate):
            continue
        why = "within `max_error`" if gate.passed else "past `max_error`"
        if record.has_fault or not record.is_complete:
            why = "fails `max_error`, for a reason that is given below"
        worst = [
            f"{percent(error.value)} differ in {error.name}"
            if error.metric == MISMATCH
            else f"{error_text(record, error.value, error.metric)} in {error.name}"
            for error in record.worst
        ]
        where = "At worst" if record.calls.examined > 1 else "It has"
        screen.paragraph(f"{record.dtype}: {why}. {where} {joined(worst)}.", badge(gate.passed))


def _has_wide_scales(name: str) -> bool:
    fmt = find_any_format(name)
    if not isinstance(fmt, ScaledFormat) or fmt.block in (PER_ROW, PER_TENSOR):
        return False
    return isinstance(fmt.element, IntegerFormat) and fmt.scale is F32


def _notes(records: Records) -> Iterator[str]:
    first, weights = records[0], records[0].weights
    yield (
        f"Errors are those of {first.output}, against the model as it is. The cast is plain"
        f" rounding, of {percent(weights.cast / weights.total)} of the weights."
    )
    if weights.dtype in ("bf16", "f16"):
        yield (
            f"The rounding of {weights.dtype} adds to them: to judge 8 bits, load the model in f32."
        )
    if first.skipped:
        yield f"Skipped: {listed(list(as_patterns(first.skipped, 60)), 3)}."
    wide = [record.dtype for record in records if _has_wide_scales(record.dtype)]
    yield "Bits are those of the cast layers, with scales" + (
        f", which are f32 in {joined(wide)}." if wide else "."
    )
    if any(record.remedy for record in records):
        yield (
            f"Kept layers stay in {weights.dtype}. They were chosen on this input, and may gain"
            " less on another: to see, add them to `skip`."
        )
    if first.call and first.calls.count > 1:
        yield (
            f"Examined {first.calls.examined:,} of {counted(first.calls.count, 'call')}. The errors"
            f" are over {first.pooled_calls:,} of them, and the shares are of call"
            f" {first.call.number:,}. Each got the script's own inputs"
            f"{' and cache' if first.caches else ''}, so errors did not carry over."
        )


def show_quantised(screen: Screen, records: Records, top: int) -> None:
    first = records[0]
    screen.title(
        "trace",
        first.model,
        f"{counted(first.weights.layers, 'layer')} quantised",
        f"inputs in {first.activations}" if first.activations else "",
        counted(first.rows, "row"),
    )
    screen.gap()
    screen.paragraph(_answer(records), style="bold")
    _show_gates(screen, records)
    screen.findings(merged_findings({record.dtype: record.findings for record in records}))
    _show_costs(screen, records)
    for record in records:
        _show_layers(screen, record, top)
    screen.gap()
    screen.paragraph(" ".join(_notes(records)), style=FAINT)
