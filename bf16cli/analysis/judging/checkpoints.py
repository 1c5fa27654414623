"""`compare` on two checkpoints, which pairs their tensors by name."""

from dataclasses import replace

import numpy as np

from bf16cli.analysis.engine import Workers
from bf16cli.analysis.judging.compare import judge_cast
from bf16cli.analysis.judging.records import (
    CheckpointReport,
    Judgement,
    ShapeMismatch,
    TensorVerdict,
)
from bf16cli.analysis.judging.verdict import VerdictTally
from bf16cli.analysis.measures.gate import Wishes
from bf16cli.analysis.measures.profile import ErrorProfile
from bf16cli.analysis.measures.sums import how_many
from bf16cli.formats.elements import BF16, Format
from bf16cli.formats.encoding import same_values
from bf16cli.formats.rounding import Rounding
from bf16cli.tensors.pairing import fits
from bf16cli.tensors.tensor import Source, Tensor

_SEVERITY = {"exact": 0, "close": 1, "fail": 2}


def pairs_by_name(got: Source, reference: Source) -> bool:
    """Two checkpoints do, unless both hold one and the same tensor: that gets a full report."""
    mine, theirs = ([(t.name, t.shape) for t in source.tensors] for source in (got, reference))
    is_one_pair = mine == theirs and len(mine) == 1 and got.tensors[0].element.is_float
    return got.is_checkpoint and reference.is_checkpoint and not is_one_pair


def _unrounded(got: Tensor, reference: Tensor) -> TensorVerdict:
    """Integers, and floats that were left wide, must simply be equal."""
    mismatches = 0
    for span in got.spans():
        if got.element == reference.element and not got.element.is_float:
            differs = got.read(*span) != reference.read(*span)
        elif got.element.is_opaque or reference.element.is_opaque:
            differs = np.ones(span[1] - span[0], bool)
        else:
            differs = ~same_values(got.values(*span), reference.values(*span))
        mismatches += how_many(differs)
    verdict = "fail" if mismatches else "exact"
    return TensorVerdict(got.name, got.element.name, got.shape, got.count, verdict, mismatches)


def _severity(row: TensorVerdict) -> tuple[int, bool, float]:
    return _SEVERITY[row.verdict], row.rel_l2 is None and row.verdict == "fail", row.rel_l2 or 0


def compare_checkpoints(
    got: Source,
    reference: Source,
    chosen: Format | None,
    rounding: Rounding,
    wishes: Wishes,
    workers: Workers,
) -> tuple[CheckpointReport, ErrorProfile | None]:
    theirs, mine = ({t.name: t for t in source.tensors} for source in (reference, got))
    common = [name for name in mine if name in theirs]
    paired = {name: None for name in common if fits(mine[name], theirs[name].shape)}
    narrow = [tensor for tensor in got.tensors if tensor.narrow_format]
    main = chosen or (max(narrow, key=lambda t: t.count).narrow_format if narrow else None) or BF16
    rows, total = [], VerdictTally(main, wishes)
    worst: tuple[TensorVerdict, Judgement] | None = None
    for done, name in enumerate(paired):
        tensor, other = mine[name], theirs[name]
        workers.host.progress("comparing", done, len(paired))
        is_numeric = tensor.count and tensor.element.is_float and not other.element.is_opaque
        # A checkpoint in mixed precision keeps some tensors, such as norms, in f32.
        is_wide = narrow and not tensor.narrow_format and not chosen
        if not is_numeric or is_wide:
            plain = _unrounded(tensor, other)
            if not is_numeric or not plain.mismatches or not tensor.is_exact_in(main):
                rows.append(plain)
                continue
        fmt = chosen or tensor.narrow_format or main
        checked, tally = judge_cast(tensor, other, fmt, rounding, wishes, Workers(workers.count))
        judgement = checked.judgement
        errors = judgement.errors
        rows.append(
            TensorVerdict(
                name,
                fmt.name,
                tensor.shape,
                tensor.count,
                judgement.verdict,
                judgement.mismatches,
                judgement.max_steps,
                errors.rel_error.l2,
                errors.ulp_error.bias,
                judgement.cause,
            )
        )
        if worst is None or _severity(rows[-1]) > _severity(worst[0]):
            worst = rows[-1], judgement
        if fmt is main:
            total.merge(tally)
    rows.sort(key=_severity, reverse=True)
    report = CheckpointReport(
        main.name,
        sum(row.count for row in rows),
        total.summary(lambda position: (position,), "reference"),
        rows,
        [name for name in mine if name not in theirs],
        [name for name in theirs if name not in mine],
        [ShapeMismatch(n, mine[n].shape, theirs[n].shape) for n in common if n not in paired],
    )
    verdicts = [report.total.verdict, *(row.verdict for row in rows)]
    is_unpaired = len(paired) < max(len(mine), len(theirs))
    summary = replace(
        report.total,
        verdict="fail" if is_unpaired else max(verdicts, key=_SEVERITY.__getitem__),
        mismatches=sum(row.mismatches for row in rows),
        cause=worst[1].cause if worst else None,
        errors=replace(report.total.errors, worst=worst[1].errors.worst if worst else []),
    )
    profile = total.profile.record("reference") if total.profile else None
    return replace(report, total=summary), profile
