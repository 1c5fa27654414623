"""Judges each tensor of a plain checkpoint by the rule of `check`."""

from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from functools import partial

from bf16cli.commands.check.elements import JudgedOutput
from bf16cli.commands.check.findings import right_overflows
from bf16cli.commands.check.measure import measure
from bf16cli.commands.check.output_format import format_of_output, stored_as
from bf16cli.commands.check.record import Figures, Judgement, PassesWith
from bf16cli.commands.check.run import judge, judge_measured, refuse_if_nothing_is_judged
from bf16cli.commands.check.statistics import FigureStats
from bf16cli.commands.check.whole_error import limited_error
from bf16cli.commands.compare.allowed import allowing
from bf16cli.commands.compare.checkpoints import CheckpointJudge, MeasuredRow, severity
from bf16cli.commands.compare.comparison import Comparison
from bf16cli.commands.compare.pairing import Pair, Pairing
from bf16cli.commands.compare.record import CheckpointRecord, TensorVerdict
from bf16cli.errors import InputError
from bf16cli.formats.elements import BF16, F32, Format
from bf16cli.formats.rounding import Rounding
from bf16cli.reference import thresholds as reference_thresholds
from bf16cli.reference.baseline import BaselineReference
from bf16cli.reference.tensor import TensorReference
from bf16cli.report.ids import Id
from bf16cli.stats.workers import Workers
from bf16cli.tensors.tensor import Source, Tensor
from bf16cli.text import listed


class PlainJudge(CheckpointJudge):
    def __init__(self, comparison: Comparison, chosen: Format | None) -> None:
        """`chosen` is the format that the user named, if any."""
        self.comparison, self._chosen = comparison, chosen
        self.pairing = Pairing.by_name(
            comparison.got, comparison.reference, comparison.report_options
        )
        self._formats = formats = _formats(comparison.got, chosen)
        self._measured = [got for got, other in self.pairing.pairs if self.is_measured(got, other)]
        self._baselines = _baselines(comparison.baseline, [got.name for got in self._measured])
        # The total figures cover the tensors of one format: that of the largest narrow tensor.
        largest = max(
            self._measured, key=lambda t: (formats[t.name] is not F32, t.count), default=None
        )
        self.fmt = (largest and formats[largest.name]) or chosen or BF16
        self._worst: tuple[TensorVerdict, Judgement] | None = None

    def is_measured(self, got: Tensor, reference: Tensor) -> bool:
        return bool(got.count and self._formats[got.name] and not reference.element.is_opaque)

    def measured_rows(self, pairs: Sequence[Pair]) -> Iterator[MeasuredRow]:
        for done, (got, reference) in enumerate(pairs):
            self.comparison.session.reporter.progress("comparing", done, len(pairs))
            yield self._measured_row(got, reference)

    def _measured_row(self, got: Tensor, tensor: Tensor) -> MeasuredRow:
        session, report_options = self.comparison.session, self.comparison.report_options
        fmt = self._formats[got.name]
        assert fmt
        reference = reference_for(got, tensor, self._baselines.get(got.name), fmt, session.rounding)
        # These workers report no progress, since that is counted in tensors.
        workers = Workers(session.workers.count)
        output = JudgedOutput(reference, got, report_options)
        stats = measure(output, workers)
        judged = partial(judge, got=got, report_options=report_options, workers=workers)
        judgement = allowing(
            judge_measured(output, stats, workers), reference, judged, report_options
        )
        row = TensorVerdict(
            name=got.name,
            dtype=fmt.name,
            shape=got.shape,
            count=got.count,
            verdict=judgement.verdict,
            mismatches=judgement.mismatches,
            failures=judgement.failures,
            max_steps=judgement.max_steps,
            rel_l2=judgement.rel_error.l2,
            bias=judgement.ulp_error.bias,
            cause=judgement.cause,
            limited_l2=limited_error(reference, got, report_options, workers),
            baseline=reference.baseline_record(judgement.rel_error.l2),
        )
        if self._worst is None or severity(row) > severity(self._worst[0]):
            self._worst = row, judgement
        return row, stats.figures if fmt is self.fmt else None

    def best_verdict(self) -> str:
        return "exact" if self.pairing.is_complete else "fail"

    def explained(self, record: CheckpointRecord, total: FigureStats) -> CheckpointRecord:
        if record.count:
            refuse_if_nothing_is_judged(total, record.count)
        if self._worst:
            record = _with_diagnosis(record, self._worst[1])
        others = [finding for finding in record.findings if finding.id != Id.OVERFLOW]
        guessed = (stored_as(t, self._formats[t.name]) for t in self._measured if not self._chosen)
        return replace(
            record,
            passes_with=PassesWith() if record.verdict == "fail" else total.passes_with(),
            findings=[*others, *right_overflows(total.right_overflows, self.fmt)],
            stored_as=next(filter(None, guessed), None),
        )


def _with_diagnosis(record: CheckpointRecord, worst: Judgement) -> CheckpointRecord:
    """The record with the cause, the place, the findings and the elements of the worst tensor."""
    totals = {"verdict", "failures", *(part.name for part in fields(Figures))} - {"worst"}
    names = {part.name for part in fields(Judgement)} - totals
    return replace(record, **{name: getattr(worst, name) for name in names})


def reference_for(
    got: Tensor, reference: Tensor, baseline: Tensor | None, fmt: Format, rounding: Rounding
) -> TensorReference:
    if baseline:
        return BaselineReference(got, reference, baseline, fmt, rounding)
    return TensorReference(got, reference, fmt, rounding)


def format_to_judge(tensor: Tensor, chosen: Format | None) -> Format | None:
    """The format to round the reference to. Integers, f64 and long decimals have none."""
    if not tensor.element.is_float or chosen:
        return chosen if tensor.element.is_float else None
    fmt = format_of_output(tensor)
    return None if tensor.element.name == "text" and not tensor.is_exact_in(BF16) else fmt


def _formats(got: Source, chosen: Format | None) -> dict[str, Format | None]:
    """The format of each tensor, by name. It is None where the tensor must be equal."""
    formats = {tensor.name: format_to_judge(tensor, chosen) for tensor in got.tensors}
    # Beside true f32 tensors, a step count or a loss is more likely f32 too, whatever its value.
    for tensor in got.tensors if F32 in formats.values() and not chosen else ():
        if tensor.element.fmt is F32 and tensor.count < reference_thresholds.FEW_RESULTS:
            formats[tensor.name] = F32
    return formats


def _baselines(baseline: Source | None, names: list[str]) -> dict[str, Tensor]:
    if baseline is None:
        return {}
    by_name = {tensor.name: tensor for tensor in baseline.tensors}
    if lacking := [name for name in names if name not in by_name]:
        raise InputError(f"The baseline lacks {listed(lacking)}. It needs each of the outputs.")
    return by_name
