"""`compare` on quantised weights and their original: a distance, which only a tolerance gates."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import groupby

import numpy as np

from bf16cli.analysis.bad_scales import bad_scales
from bf16cli.analysis.detail import Detail
from bf16cli.analysis.judging.checkpoints import Pairing, severity, unrounded
from bf16cli.analysis.judging.tally import FigureTally
from bf16cli.engine.executor import TASK, Workers
from bf16cli.errors import InputError
from bf16cli.formats.elements import Format, find_format
from bf16cli.formats.printing import rough
from bf16cli.formats.rounding import NEAREST
from bf16cli.formats.scaled import ScaledFormat, find_any_format
from bf16cli.measures.deviation import Deviation
from bf16cli.measures.sums import norm, ratio
from bf16cli.measures.tally import Tally, merged_by
from bf16cli.records.checkpoints import CheckpointRecord, TensorVerdict
from bf16cli.records.common import Finding
from bf16cli.records.verdict import VERDICTS, PassesWith, Reason
from bf16cli.tensors.order import Order
from bf16cli.tensors.pairing import describe, fits
from bf16cli.tensors.scaling import Scaling
from bf16cli.tensors.tensor import Source, Span, Tensor, only_tensor, spans
from bf16cli.text import listed, shape_text

# Another scale rule or a calibration moves the error by tens of percent, not by this factor.
_BEYOND_THE_FORMAT = 2
# Saving a tensor as bf16 moves it by at most 0.4%.
_BEYOND_ROUNDING = 0.01


@dataclass
class _Distance(Tally):
    figures: FigureTally
    # The L2 error of our own cast of the original to the same format.
    plain_error: float = merged_by(math.hypot, 0.0)


@dataclass(frozen=True)
class _Pair:
    got: Tensor
    original: Tensor
    plain_cast: Tensor | None

    @classmethod
    def of(cls, got: Tensor, original: Tensor) -> "_Pair":
        fmt, original = find_any_format(got.dtype), replace(original, shape=got.shape)
        # GGUF's names are in capitals, and its blocks are chosen by rules of its own.
        if not isinstance(fmt, ScaledFormat) or fmt.name != got.dtype or original.quantised:
            return cls(got, original, None)
        return cls(got, original, Scaling(original, fmt, NEAREST).result())

    def distance(self, span: Span, fmt: Format, detail: Detail) -> _Distance:
        distance = _Distance(figures := FigureTally.empty(fmt, detail))
        for start, stop in spans(*span):
            wanted = self.original.values(start, stop)
            deviation = Deviation(self.got.values(start, stop), wanted, wanted, fmt)
            figures.errors.add(deviation, start, {})
            if figures.gate:
                figures.gate.add(deviation)
            if figures.profile:
                figures.profile.add(deviation, wanted)
            if self.plain_cast:
                missed = norm(np.nan_to_num(self.plain_cast.values(start, stop) - wanted))
                distance.plain_error = math.hypot(distance.plain_error, missed)
        return distance

    def row(self, distance: _Distance) -> TensorVerdict:
        got, figures = self.got, distance.figures
        errors = figures.record(lambda at: (at,), "reference")
        failures = figures.gate.failures if figures.gate else errors.nonfinite_mismatches
        plain = ratio(distance.plain_error, figures.errors.reference_norm)
        return TensorVerdict(
            got.name,
            got.dtype,
            got.shape,
            got.count,
            "fail" if failures else "close" if errors.mismatches else "exact",
            errors.mismatches,
            failures,
            rel_l2=errors.rel_error.l2,
            max_abs_error=errors.abs_error.max,
            plain_cast_rel_l2=plain if self.plain_cast else None,
        )


def _beyond_the_format(rows: Sequence[TensorVerdict]) -> Iterator[Finding]:
    # A cast that happens to be exact is no measure: bf16 scales alone cost a few thousandths.
    damaged = [
        row
        for row in rows
        if row.plain_cast_rel_l2 is not None
        if _BEYOND_THE_FORMAT * max(row.plain_cast_rel_l2, 0.01) < (row.rel_l2 or 0) < math.inf
    ]
    if damaged:
        worst, *others = damaged
        likewise = f" Likewise {listed([row.name for row in others], 2)}." * bool(others)
        yield Finding(
            "beyond-the-format",
            sum(row.count for row in damaged),
            f"{worst.name} is off by {rough(worst.rel_l2 or 0)}, where a plain cast to"
            f" {worst.dtype} is off by {rough(worst.plain_cast_rel_l2 or 0)}.{likewise} Check the"
            " scales, and that this is the original: smoothing, a rotation or more training moves"
            " the weights too.",
        )


def _unquantised_differ(rows: Sequence[TensorVerdict], schemes: Sequence[str]) -> Iterator[Finding]:
    def is_changed(row: TensorVerdict) -> bool:
        fmt = find_format(row.dtype)
        allowed = max(_BEYOND_ROUNDING, fmt.epsilon if fmt else 0)
        return bool(row.mismatches) and (row.rel_l2 is None or row.rel_l2 > allowed)

    if changed := [row for row in rows if row.dtype not in schemes and is_changed(row)]:
        worst, *others = changed
        how = f"is off by {rough(worst.rel_l2)}" if worst.rel_l2 else "differs"
        likewise = f" Likewise {listed([row.name for row in others], 2)}." * bool(others)
        yield Finding(
            "unquantised-differs",
            sum(row.count for row in changed),
            f"{worst.name} is not quantised, and yet {how}.{likewise} Check that this is the"
            " original: smoothing or more training moves such tensors too.",
        )


def _paired(got: Source, original: Source) -> Pairing:
    if got.is_checkpoint and original.is_checkpoint:
        pairing = Pairing.by_name(got, original)
        if any(mine.count for mine, _ in pairing.pairs):
            return pairing
        for odd in pairing.shape_mismatches:
            advice = " It is transposed: swap the original's last two axes." * odd.is_transposed
            raise InputError(
                f"Nothing can be compared: {odd.name} is {shape_text(odd.got)}, but"
                f" {shape_text(odd.reference)} in the original.{advice}"
            )
        raise InputError(
            f"The two have no tensor name in common: one has {got.tensors[0].name}, and the"
            f" other {original.tensors[0].name}. Name one tensor of each, as FILE:NAME."
        )
    mine, theirs = only_tensor(got), only_tensor(original)
    if not fits(mine, theirs.shape, theirs.has_shape):
        raise InputError(f"Shapes do not match: {describe(mine)}, but {describe(theirs)}.")
    return Pairing([(mine, theirs)], [], [], [])


def compare_quantised(
    got: Source, original: Source, fmt: Format, detail: Detail, workers: Workers
) -> CheckpointRecord:
    """`fmt` only says what a ULP is."""
    pairing, pairs, rows = _paired(got, original), list[_Pair](), list[TensorVerdict]()
    for mine, theirs in pairing.pairs:
        if mine.count and mine.element.is_float and not theirs.element.is_opaque:
            pairs.append(_Pair.of(mine, theirs))
        else:
            row = unrounded(mine, theirs, detail.tolerance)
            is_excused = row.failures and not detail.tolerance
            rows.append(replace(row, verdict="close", failures=0) if is_excused else row)
    tasks = [(n, span) for n, pair in enumerate(pairs) for span in spans(0, pair.got.count, TASK)]
    workers = workers.reading(
        t for pair in pairs for t in (pair.got, pair.plain_cast or pair.original)
    )
    parts = workers.map(
        "comparing", lambda task: (task[0], pairs[task[0]].distance(task[1], fmt, detail)), tasks
    )
    total, spoiled, worst = FigureTally.empty(fmt, detail), [], None
    for number, group in groupby(parts, key=lambda part: part[0]):
        pair, distance = pairs[number], reduce(_Distance.merge, (part for _, part in group))
        rows.append(row := pair.row(distance))
        spoiled.append((pair.got, row.rel_l2 == math.inf))
        if worst is None or severity(row) > severity(worst[0]):
            worst = row, distance.figures.record(Order.plain(row.shape).index, "reference").worst
        total.merge(distance.figures)
    rows.sort(key=severity, reverse=True)
    figures, failures = total.record(lambda at: (at,), "reference"), sum(r.failures for r in rows)
    is_failure = pairing.only_in_reference or pairing.shape_mismatches or detail.tolerance
    unpaired = "exact" if pairing.is_whole else "fail" if is_failure else "close"
    schemes = sorted({tensor.dtype for tensor in got.tensors if tensor.quantised})
    verdicts = [unpaired, *(row.verdict for row in rows)]
    figures = replace(
        figures,
        worst=worst[1] if worst else [],
        mismatches=sum(row.mismatches for row in rows),
        gate=figures.gate and replace(figures.gate, failures=failures, passed=not failures),
    )
    return CheckpointRecord(
        **vars(figures),
        verdict=max(verdicts, key=VERDICTS.index),
        reason=Reason.DISTANCE if failures else None,
        failures=failures,
        passes_with=PassesWith()
        if total.errors.unbounded
        else replace(total.passes_with(), mixed=None),
        findings=[
            *bad_scales(spoiled),
            *_beyond_the_format(rows),
            *_unquantised_differ(rows, schemes),
        ],
        dtype=fmt.name,
        count=sum(row.count for row in rows),
        tensors=rows,
        quantised=schemes,
        only_in_got=pairing.only_in_got,
        only_in_reference=pairing.only_in_reference,
        shape_mismatches=pairing.shape_mismatches,
    )
