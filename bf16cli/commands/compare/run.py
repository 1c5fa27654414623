"""From two inputs to the verdict on the first: of one tensor, or of several by name."""

from dataclasses import replace

from bf16cli.commands.check.output_format import require_format, stored_as
from bf16cli.commands.check.record import CheckRecord, Reason
from bf16cli.commands.check.run import judge
from bf16cli.commands.check.whole_error import limited_error
from bf16cli.commands.compare.checkpoints import compare_checkpoints, format_to_judge, pairs_by_name
from bf16cli.commands.compare.logits import compare_logits
from bf16cli.commands.compare.max_error import gate_checkpoint, gate_tensor
from bf16cli.commands.compare.options import CompareSettings
from bf16cli.commands.compare.record import CheckpointRecord
from bf16cli.errors import InputError, ShapeError
from bf16cli.formats.elements import BF16, F32
from bf16cli.reference.baseline import BaselineReference
from bf16cli.reference.tensor import TensorReference
from bf16cli.session import Session
from bf16cli.stats.report_options import ReportOptions
from bf16cli.tensors.pairing import describe, differ_in_shape, fits
from bf16cli.tensors.tensor import Source, Tensor, only_tensor
from bf16cli.tensors.views import broadcast
from bf16cli.text import listed


def _beside(
    got: Tensor, reference: Tensor, report_options: ReportOptions, session: Session[CompareSettings]
) -> Tensor:
    """The reference in the output's shape. One value stands for all."""
    shapes = f"{describe(got)}, but {describe(reference)}"
    is_one = reference.count == 1 and got.count > 1
    if differ_in_shape(got, reference):
        if report_options.wants_equal_shapes:
            raise ShapeError(f"Shapes do not match: {shapes}.")
        if is_one or fits(got, reference.shape):
            how = "The one value is broadcast." if is_one else "Axes of size 1 are ignored."
            session.reporter.note(f"{shapes}. {how}")
    if is_one:
        return broadcast(replace(reference, shape=()), got.shape)
    if not fits(got, reference.shape, reference.has_shape):
        raise ShapeError(f"Shapes do not match: {shapes}.")
    return reference


def _of_one_tensor(
    got: Tensor,
    reference: Tensor,
    baseline: Source | None,
    report_options: ReportOptions,
    session: Session[CompareSettings],
) -> CheckRecord:
    given_reference = (
        BaselineReference(got, reference, only_tensor(baseline), session.fmt, session.rounding)
        if baseline
        else TensorReference(got, reference, session.fmt, session.rounding)
    )
    has_logits = session.settings.wants_logits
    logits = compare_logits(got, given_reference.tensor, session.workers) if has_logits else None
    record = judge(given_reference, got, report_options, session.workers)
    return replace(
        record,
        logits=logits,
        limited_l2=limited_error(given_reference, got, report_options, session.workers),
        baseline=given_reference.baseline_record(record.rel_error.l2),
        stored_as=None if session.settings.dtype else stored_as(got, session.fmt),
    )


def _note_other_entries(got: Source, reference: Source, session: Session[CompareSettings]) -> None:
    names = [
        name for name, text in got.metadata.items() if reference.metadata.get(name, text) != text
    ]
    if names:
        session.reporter.note(
            f"these differ, but are no tensors and are not judged: {listed(names)}."
        )


def _of_several(
    got: Source,
    reference: Source,
    baseline: Source | None,
    report_options: ReportOptions,
    session: Session[CompareSettings],
) -> CheckpointRecord:
    if session.settings.wants_logits:
        raise InputError(
            "`logits` and a KL are for one tensor. Name it on each side, as FILE:NAME."
        )
    _note_other_entries(got, reference, session)
    chosen, workers = session.settings.dtype, session.workers
    if baseline or not any(tensor.quantised for tensor in got.tensors):
        return compare_checkpoints(
            got, reference, baseline, chosen, session.rounding, report_options, workers
        )
    from bf16cli.commands.compare.quantised import compare_quantised

    return compare_quantised(got, reference, chosen or BF16, report_options, workers)


def _record(
    got: Source,
    reference: Source,
    baseline: Source | None,
    report_options: ReportOptions,
    session: Session[CompareSettings],
) -> CheckRecord | CheckpointRecord:
    # A baseline or logits ask for the judgement of a tensor's values, however they are stored.
    wants_values = baseline or session.settings.wants_logits
    is_quantised = not wants_values and any(tensor.quantised for tensor in got.tensors)
    if not wants_values and not is_quantised and any(t.quantised for t in reference.tensors):
        session.reporter.note(
            "the reference is quantised, so the first input is judged as its dequantised copy."
            " To measure what quantising cost, swap the two."
        )
    if is_quantised or pairs_by_name(got, reference):
        return _of_several(got, reference, baseline, report_options, session)
    mine = only_tensor(got)
    theirs = _beside(mine, only_tensor(reference), report_options, session)
    is_pattern_table = theirs.is_literal and theirs.narrow_format is session.fmt
    if is_pattern_table and mine.element.fmt is F32 and not mine.is_exact_in(session.fmt):
        # A decoder's output is set against `all`, whose format is what `dtype` then names.
        session.use_format(F32)
    has_format = session.settings.dtype or format_to_judge(mine, None)
    if not mine.count or not (wants_values or has_format):
        pair = Source([mine]), Source([replace(theirs, name=mine.name, shape=mine.shape)])
        record = compare_checkpoints(
            *pair, None, None, session.rounding, report_options, session.workers
        )
        is_gated = report_options.tolerance or session.settings.max_error
        if not record.mismatches or is_gated or mine.element.is_integer:
            return record
    if not session.settings.dtype:
        require_format(mine, " Or give a tolerance.")
    return _of_one_tensor(mine, theirs, baseline, report_options, session)


def _as_texts_mean(
    got: Source,
    reference: Source,
    baseline: Source | None,
    report_options: ReportOptions,
    session: Session[CompareSettings],
) -> tuple[Source, Source]:
    """The labels of texts must agree, and their integers too unless an option asks for less."""
    if not (labels := session.inputs.options.compared_labels):
        return got, reference
    from bf16cli.files.text.labels import refuse_unlike_labels
    from bf16cli.files.text.written_integers import with_written_integers

    for note in refuse_unlike_labels(labels, 3 if baseline else 2):
        session.reporter.note(note)
    if (
        baseline
        or report_options.tolerance
        or session.settings.dtype
        or session.settings.max_error
        or session.settings.logits
    ):
        return got, reference
    return with_written_integers(got, reference)


def run_compare(
    got: Source,
    reference: Source,
    baseline: Source | None,
    report_options: ReportOptions,
    session: Session[CompareSettings],
) -> CheckRecord | CheckpointRecord:
    limits = session.settings.max_error
    got, reference = _as_texts_mean(got, reference, baseline, report_options, session)
    record = _record(got, reference, baseline, report_options, session)
    if record.verdict == "fail" and not record.reason:
        record = replace(record, reason=Reason.UNEQUAL)
    if not limits or (report_options.is_strict and record.verdict == "fail"):
        return record
    return (
        gate_tensor(record, limits)
        if isinstance(record, CheckRecord)
        else gate_checkpoint(record, limits)
    )
