"""`compare` on quantised weights and their original: a distance, which only a tolerance gates."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from bf16cli.analysis.bad_scales import bad_scales
from bf16cli.analysis.detail import Detail
from bf16cli.analysis.distance import Distance
from bf16cli.analysis.judging.checkpoints import (
    Pairing,
    compare_unrounded,
    severity,
    total_figures,
    worst_verdict,
)
from bf16cli.analysis.judging.tally import FigureTally
from bf16cli.engine.executor import TASK, Workers
from bf16cli.errors import InputError
from bf16cli.formats.elements import Format, find_format
from bf16cli.formats.printing import rough
from bf16cli.formats.rounding import NEAREST
from bf16cli.formats.scaled import ScaledFormat, find_any_format
from bf16cli.frozen import frozen
from bf16cli.measures.sums import norm, ratio
from bf16cli.measures.tally import merged_by
from bf16cli.records.checkpoints import CheckpointRecord, TensorVerdict
from bf16cli.records.common import Finding
from bf16cli.records.verdict import Figures, PassesWith, Reason
from bf16cli.tensors.order import Order
from bf16cli.tensors.pairing import describe, fits
from bf16cli.tensors.scaling import Scaling
from bf16cli.tensors.tensor import Source, Span, Tensor, only_tensor, spans
from bf16cli.text import listed, shape_text

# Another scale rule or a calibration moves the error by tens of percent, not by this factor.
_BEYOND_THE_FORMAT = 2
# Saving a tensor as bf16 moves it by at most 0.4%.
_BEYOND_ROUNDING = 0.01
# A plain cast counts as costing at least this, since scales kept in bf16 alone cost nearly as much.
_LEAST_PLAIN_ERROR = 0.01


@dataclass
class _Distance(Distance):
    # The L2 error of our own cast of the original to the same format.
    plain_error: float = merged_by(math.hypot, 0.0)

    def figures(self, fmt: Format) -> FigureTally:
        return FigureTally(self.errors, self.gate, self.profile, fmt)


@frozen
class _Pair:
    got: Tensor
    original: Tensor
    plain_cast: Tensor | None

    @classmethod
    def of(cls, got: Tensor, original: Tensor) -> "_Pair":
        fmt, original = find_any_format(got.dtype), replace(original, shape=got.shape)
        # GGUF's MXFP4 and NVFP4, which it writes in capitals, have rules of their own.
        if not isinstance(fmt, ScaledFormat) or fmt.name != got.dtype or original.quantised:
            return cls(got, original, None)
        return cls(got, original, Scaling(original, fmt, NEAREST).result())

    def distance(self, span: Span, fmt: Format, detail: Detail) -> _Distance:
        distance = _Distance(*detail.tallies(fmt))
        for start, stop in spans(*span):
            wanted = self.original.values(start, stop)
            distance.add(self.got.values(start, stop), wanted, start, fmt)
            if self.plain_cast:
                missed = norm(np.nan_to_num(self.plain_cast.values(start, stop) - wanted))
                distance.plain_error = math.hypot(distance.plain_error, missed)
        return distance

    def row(self, distance: _Distance, figures: Figures) -> TensorVerdict:
        failures = figures.gate.failures if figures.gate else figures.nonfinite_mismatches
        plain = ratio(distance.plain_error, distance.errors.reference_norm)
        return TensorVerdict(
            name=self.got.name,
            dtype=self.got.dtype,
            shape=self.got.shape,
            count=self.got.count,
            verdict="fail" if failures else "close" if figures.mismatches else "exact",
            mismatches=figures.mismatches,
            failures=failures,
            rel_l2=figures.rel_error.l2,
            max_abs_error=figures.abs_error.max,
            plain_cast_rel_l2=plain if self.plain_cast else None,
        )


def _likewise(others: Sequence[TensorVerdict]) -> str:
    return f" Likewise {listed([row.name for row in others], 2)}." if others else ""


def _beyond_the_format(rows: Sequence[TensorVerdict]) -> Iterator[Finding]:
    def is_damaged(row: TensorVerdict) -> bool:
        if row.plain_cast_rel_l2 is None:
            return False
        allowed = _BEYOND_THE_FORMAT * max(row.plain_cast_rel_l2, _LEAST_PLAIN_ERROR)
        return allowed < (row.rel_l2 or 0) < math.inf

    if damaged := list(filter(is_damaged, rows)):
        worst, likewise = damaged[0], _likewise(damaged[1:])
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
        worst, likewise = changed[0], _likewise(changed[1:])
        how = f"is off by {rough(worst.rel_l2)}" if worst.rel_l2 else "differs"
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
        if pairing.shape_mismatches:
            odd = pairing.shape_mismatches[0]
            swap = " It is transposed: swap the original's last two axes."
            advice = swap if odd.is_transposed else ""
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


def _distances(
    pairs: Sequence[_Pair], fmt: Format, detail: Detail, workers: Workers
) -> Iterator[tuple[_Pair, _Distance]]:
    def work(number: int, span: Span) -> _Distance:
        return pairs[number].distance(span, fmt, detail)

    cuts = {number: spans(0, pair.got.count, TASK) for number, pair in enumerate(pairs)}
    read = (tensor for pair in pairs for tensor in (pair.got, pair.plain_cast or pair.original))
    for number, parts in workers.reading(read).by_tensor("comparing", work, cuts):
        yield pairs[number], reduce(_Distance.merge, parts)


def compare_quantised(
    got: Source, original: Source, fmt: Format, detail: Detail, workers: Workers
) -> CheckpointRecord:
    """`fmt` only says what a ULP is."""
    pairing, pairs, rows = _paired(got, original), list[_Pair](), list[TensorVerdict]()
    for mine, theirs in pairing.pairs:
        if mine.count and mine.element.is_float and not theirs.element.is_opaque:
            pairs.append(_Pair.of(mine, theirs))
        else:
            row = compare_unrounded(mine, theirs, detail.tolerance)
            is_excused = row.failures and not detail.tolerance
            rows.append(replace(row, verdict="close", failures=0) if is_excused else row)

    total, has_nonfinite = FigureTally.empty(fmt, detail), []
    worst_row, worst_elements = None, []
    for pair, distance in _distances(pairs, fmt, detail, workers):
        figures = distance.figures(fmt).record(Order.plain(pair.got.shape).index, "reference")
        rows.append(row := pair.row(distance, figures))
        has_nonfinite.append((pair.got, row.rel_l2 == math.inf))
        if worst_row is None or severity(row) > severity(worst_row):
            worst_row, worst_elements = row, figures.worst
        total.merge(distance.figures(fmt))
    rows.sort(key=severity, reverse=True)

    # Tensors that only the quantised checkpoint has fail it only under a tolerance.
    must_pair = pairing.only_in_reference or pairing.shape_mismatches or detail.tolerance
    pairing_verdict = "exact" if pairing.is_whole else "fail" if must_pair else "close"
    schemes = sorted({tensor.dtype for tensor in got.tensors if tensor.quantised})
    failures = sum(row.failures for row in rows)
    is_bounded = not total.errors.unbounded
    return CheckpointRecord(
        **vars(total_figures(total, rows, worst_elements)),
        verdict=worst_verdict(rows, pairing_verdict),
        reason=Reason.DISTANCE if failures else None,
        failures=failures,
        passes_with=replace(total.passes_with(), mixed=None) if is_bounded else PassesWith(),
        findings=[
            *bad_scales(has_nonfinite),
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
