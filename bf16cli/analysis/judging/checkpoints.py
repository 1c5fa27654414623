"""`compare` on two checkpoints, which pairs their tensors by name."""

from collections.abc import Sequence
from dataclasses import replace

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
from bf16cli.frozen import frozen
from bf16cli.measures.deviation import Deviation
from bf16cli.measures.sums import how_many
from bf16cli.measures.tolerance import Tolerance
from bf16cli.records.checkpoints import CheckpointRecord, ShapeMismatch, TensorVerdict
from bf16cli.records.common import ElementError
from bf16cli.records.verdict import VERDICTS, Figures, Judgement, PassesWith
from bf16cli.tensors.pairing import fits
from bf16cli.tensors.tensor import Source, Tensor


def pairs_by_name(got: Source, reference: Source) -> bool:
    """True of two checkpoints, unless each holds only the same tensor, which gets a full report."""
    mine, theirs = ([(t.name, t.shape) for t in source.tensors] for source in (got, reference))
    is_one_pair = mine == theirs and len(mine) == 1 and got.tensors[0].element.is_float
    return got.is_checkpoint and reference.is_checkpoint and not is_one_pair


def are_integers(got: Source, reference: Source) -> bool:
    """Whether both are stored integers, such as token ids, and not numbers that were typed."""
    tensors = [*got.tensors, *reference.tensors]
    is_one_pair = len(tensors) == 2 and tensors[0].shape == tensors[1].shape
    return is_one_pair and not any(t.element.is_float or t.is_literal or t.refusal for t in tensors)


@frozen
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


def compare_unrounded(got: Tensor, reference: Tensor, tolerance: Tolerance | None) -> TensorVerdict:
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
    """Of the failures, those of tensors that had to be equal are the worst."""
    is_unequal = row.verdict == "fail" and row.rel_l2 is None
    return VERDICTS.index(row.verdict), is_unequal, row.rel_l2 or 0


def worst_verdict(rows: Sequence[TensorVerdict], of_pairing: str) -> str:
    return max([of_pairing, *(row.verdict for row in rows)], key=VERDICTS.index)


def total_figures(
    total: FigureTally, rows: Sequence[TensorVerdict], worst: list[ElementError]
) -> Figures:
    """The counts come from the rows, since `total` leaves out some tensors, such as integers."""
    figures = total.record(lambda at: (at,), "reference")
    failures = sum(row.failures for row in rows)
    return replace(
        figures,
        worst=worst,
        mismatches=sum(row.mismatches for row in rows),
        gate=figures.gate and replace(figures.gate, failures=failures, passed=not failures),
    )


def _row(tensor: Tensor, fmt: Format, judgement: Judgement) -> TensorVerdict:
    return TensorVerdict(
        name=tensor.name,
        dtype=fmt.name,
        shape=tensor.shape,
        count=tensor.count,
        verdict=judgement.verdict,
        mismatches=judgement.mismatches,
        failures=judgement.failures,
        max_steps=judgement.max_steps,
        rel_l2=judgement.rel_error.l2,
        bias=judgement.ulp_error.bias,
        cause=judgement.cause,
    )


def _rounded_to(wide: Tensor, reference: Tensor, main: Format) -> Format | None:
    """The format in which to judge a wide tensor that differs. None if it should be a copy."""
    if wide.is_exact_in(main):
        return main
    return F32 if wide.element.fmt is F32 and reference.element.name == "f64" else None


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
    # The format of the largest tensor. The total figures cover the tensors of this format.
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
        fmt = chosen or tensor.narrow_format
        if not is_numeric or is_wide:
            row = compare_unrounded(tensor, other, detail.tolerance)
            fmt = _rounded_to(tensor, other, main) if is_numeric and row.mismatches else None
            if not fmt:
                rows.append(row)
                continue
        fmt = fmt or format_of_output(tensor)
        standard = TensorStandard(tensor, other, fmt, rounding)
        judge = Judge(standard, tensor, detail)
        # These workers have no host, as the progress is counted in tensors.
        tally = judge.tally(Workers(workers.count))
        judgement = judge.judgement(tally, Workers(workers.count))
        rows.append(_row(tensor, fmt, judgement))
        if worst is None or severity(rows[-1]) > severity(worst[0]):
            worst = rows[-1], judgement
        if fmt is main:
            total.merge(tally.figures)
    count = sum(row.count for row in rows)
    if count:
        refuse_if_nothing_is_judged(total, count)
    verdict = worst_verdict(rows, "exact" if pairing.is_whole else "fail")
    figures = total_figures(total, rows, worst[1].worst if worst else [])
    # The cause, the place and the findings are those of the worst tensor.
    summary = Judgement(**vars(figures), verdict=verdict, passes_with=PassesWith(), findings=[])
    if worst:
        summary = replace(worst[1], **vars(figures))
    others = [finding for finding in summary.findings if finding.id != "overflow"]
    summary = replace(
        summary,
        verdict=verdict,
        failures=sum(row.failures for row in rows),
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
