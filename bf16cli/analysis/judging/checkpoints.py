"""`compare` on two checkpoints, which pairs their tensors by name."""

from dataclasses import dataclass, replace

import numpy as np

from bf16cli.analysis.detail import Detail
from bf16cli.analysis.judging.compare import TensorStandard
from bf16cli.analysis.judging.findings import right_overflows
from bf16cli.analysis.judging.judge import Judge, format_of_output, refuse_if_nothing_is_judged
from bf16cli.analysis.judging.tally import FigureTally
from bf16cli.engine.executor import Workers
from bf16cli.formats.elements import BF16, F32, Format
from bf16cli.formats.encoding import same_values
from bf16cli.formats.rounding import Rounding
from bf16cli.measures.deviation import Deviation
from bf16cli.measures.sums import how_many
from bf16cli.measures.tolerance import Tolerance
from bf16cli.records.checkpoints import CheckpointRecord, ShapeMismatch, TensorVerdict
from bf16cli.records.verdict import VERDICTS, Judgement, PassesWith
from bf16cli.tensors.pairing import fits
from bf16cli.tensors.tensor import Source, Tensor


def pairs_by_name(got: Source, reference: Source) -> bool:
    """Two checkpoints do, unless both hold one and the same tensor: that gets a full report."""
    mine, theirs = ([(t.name, t.shape) for t in source.tensors] for source in (got, reference))
    is_one_pair = mine == theirs and len(mine) == 1 and got.tensors[0].element.is_float
    return got.is_checkpoint and reference.is_checkpoint and not is_one_pair


def are_integers(got: Source, reference: Source) -> bool:
    """Stored ones, such as token ids, which must be equal. Typed digits are just numbers."""
    tensors = [*got.tensors, *reference.tensors]
    is_one_pair = len(tensors) == 2 and tensors[0].shape == tensors[1].shape
    return is_one_pair and not any(t.element.is_float or t.is_literal or t.refusal for t in tensors)


@dataclass(frozen=True)
class Pairing:
    pairs: list[tuple[Tensor, Tensor]]
    only_in_got: list[str]
    only_in_reference: list[str]
    shape_mismatches: list[ShapeMismatch]

    @classmethod
    def by_name(cls, got: Source, reference: Source) -> "Pairing":
        theirs, mine = ({t.name: t for t in source.tensors} for source in (reference, got))
        common = [(mine[name], theirs[name]) for name in mine if name in theirs]
        return cls(
            [(a, b) for a, b in common if fits(a, b.shape)],
            [name for name in mine if name not in theirs],
            [name for name in theirs if name not in mine],
            [ShapeMismatch(a.name, a.shape, b.shape) for a, b in common if not fits(a, b.shape)],
        )

    @property
    def is_whole(self) -> bool:
        return not (self.only_in_got or self.only_in_reference or self.shape_mismatches)


def unrounded(got: Tensor, reference: Tensor, tolerance: Tolerance | None) -> TensorVerdict:
    """Integers must be equal. So must floats that were left wide, unless a tolerance is given."""
    mismatches = failures = 0
    is_opaque = got.element.is_opaque or reference.element.is_opaque
    for span in got.spans():
        if got.refusal or reference.refusal or (is_opaque and got.element != reference.element):
            differs = np.ones(span[1] - span[0], bool)
        elif got.element == reference.element and not got.element.is_float:
            differs = got.read(*span) != reference.read(*span)
        else:
            differs = ~same_values(got.values(*span), reference.values(*span))
        mismatches += how_many(differs)
        if tolerance and got.element.is_float and not is_opaque:
            theirs = reference.values(*span)
            failures += tolerance.failures(Deviation(got.values(*span), theirs, theirs, F32)).size
        else:
            failures += how_many(differs)
    verdict = "fail" if failures else "close" if mismatches else "exact"
    return TensorVerdict(
        got.name, got.element.name, got.shape, got.count, verdict, mismatches, failures
    )


def severity(row: TensorVerdict) -> tuple[int, bool, float]:
    return (
        VERDICTS.index(row.verdict),
        row.rel_l2 is None and row.verdict == "fail",
        row.rel_l2 or 0,
    )


def _row(tensor: Tensor, fmt: Format, j: Judgement) -> TensorVerdict:
    figures = j.mismatches, j.failures, j.max_steps, j.rel_error.l2, j.ulp_error.bias
    return TensorVerdict(
        tensor.name, fmt.name, tensor.shape, tensor.count, j.verdict, *figures, j.cause
    )


def compare_checkpoints(
    got: Source,
    reference: Source,
    chosen: Format | None,
    rounding: Rounding,
    detail: Detail,
    workers: Workers,
) -> CheckpointRecord:
    pairing = Pairing.by_name(got, reference)
    narrow = [tensor for tensor in got.tensors if tensor.narrow_format]
    floats = narrow or [tensor for tensor in got.tensors if tensor.element.is_float]
    main = chosen or (format_of_output(max(floats, key=lambda t: t.count)) if floats else BF16)
    rows, total = [], FigureTally.empty(main, detail)
    worst: tuple[TensorVerdict, Judgement] | None = None
    for done, (tensor, other) in enumerate(pairing.pairs):
        workers.host.progress("comparing", done, len(pairing.pairs))
        if refusal := tensor.refusal or other.refusal:
            workers.host.note(f"{tensor.name} fails, since it cannot be compared: {refusal}")
        is_numeric = tensor.count and tensor.element.is_float and not other.element.is_opaque
        # A checkpoint in mixed precision keeps some tensors, such as norms, in f32.
        is_wide = narrow and not tensor.narrow_format and not chosen
        if not is_numeric or is_wide:
            plain = unrounded(tensor, other, detail.tolerance)
            if not is_numeric or not plain.mismatches or not tensor.is_exact_in(main):
                rows.append(plain)
                continue
        fmt = chosen or tensor.narrow_format or (main if narrow else format_of_output(tensor))
        standard = TensorStandard(tensor, other, fmt, rounding)
        court = Judge(standard, tensor, detail)
        tally = court.tally(Workers(workers.count))
        judgement = court.judgement(tally)
        rows.append(_row(tensor, fmt, judgement))
        if worst is None or severity(rows[-1]) > severity(worst[0]):
            worst = rows[-1], judgement
        if fmt is main:
            total.merge(tally.figures)
    count = sum(row.count for row in rows)
    if count:
        refuse_if_nothing_is_judged(total, count)
    figures, failures = total.record(lambda at: (at,), "reference"), sum(r.failures for r in rows)
    is_unpaired = not pairing.is_whole
    verdict = max(
        ["exact", *(row.verdict for row in rows), *["fail"] * is_unpaired], key=VERDICTS.index
    )
    # What concerns single elements is the worst tensor's.
    summary = (
        worst[1]
        if worst
        else Judgement(**vars(figures), verdict=verdict, passes_with=PassesWith(), findings=[])
    )
    others = [finding for finding in summary.findings if finding.id != "overflow"]
    summary = replace(
        replace(summary, **vars(replace(figures, worst=summary.worst))),
        verdict=verdict,
        mismatches=sum(row.mismatches for row in rows),
        failures=failures,
        gate=figures.gate and replace(figures.gate, failures=failures, passed=not failures),
        passes_with=PassesWith() if verdict == "fail" else total.passes_with(),
        findings=[*others, *right_overflows(total.right_overflows, main)],
    )
    return CheckpointRecord(
        **vars(summary),
        dtype=main.name,
        count=count,
        tensors=sorted(rows, key=severity, reverse=True),
        only_in_got=pairing.only_in_got,
        only_in_reference=pairing.only_in_reference,
        shape_mismatches=pairing.shape_mismatches,
    )
