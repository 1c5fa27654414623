"""From two inputs to the verdict on the first: of one tensor, or of several by name."""

from dataclasses import replace

from bf16cli.analysis.detail import Detail
from bf16cli.analysis.judging.baseline import BaselineStandard
from bf16cli.analysis.judging.checkpoints import compare_checkpoints, format_to_judge, pairs_by_name
from bf16cli.analysis.judging.compare import TensorStandard
from bf16cli.analysis.judging.judge import judge, require_format, stored_as
from bf16cli.analysis.judging.logits import compare_logits
from bf16cli.analysis.judging.max_error import gate_checkpoint, gate_tensor
from bf16cli.analysis.judging.whole_error import limited_error
from bf16cli.api.workspace import Workspace
from bf16cli.errors import InputError, ShapeError
from bf16cli.formats.elements import BF16, F32
from bf16cli.records.checkpoints import CheckpointRecord
from bf16cli.records.verdict import CheckRecord, Reason
from bf16cli.tensors.pairing import describe, differ_in_shape, fits
from bf16cli.tensors.tensor import Source, Tensor, only_tensor
from bf16cli.tensors.views import broadcast
from bf16cli.text import listed


def _beside(got: Tensor, reference: Tensor, detail: Detail, space: Workspace) -> Tensor:
    """The reference in the output's shape. One value stands for all."""
    shapes = f"{describe(got)}, but {describe(reference)}"
    is_one = reference.count == 1 and got.count > 1
    if differ_in_shape(got, reference):
        if detail.wants_equal_shapes:
            raise ShapeError(f"Shapes do not match: {shapes}.")
        if is_one or fits(got, reference.shape):
            how = "The one value is broadcast." if is_one else "Axes of size 1 are ignored."
            space.host.note(f"{shapes}. {how}")
    if is_one:
        return broadcast(replace(reference, shape=()), got.shape)
    if not fits(got, reference.shape, reference.has_shape):
        raise ShapeError(f"Shapes do not match: {shapes}.")
    return reference


def _of_one_tensor(
    got: Tensor, reference: Tensor, baseline: Source | None, detail: Detail, space: Workspace
) -> CheckRecord:
    standard = (
        BaselineStandard(got, reference, only_tensor(baseline), space.fmt, space.rounding)
        if baseline
        else TensorStandard(got, reference, space.fmt, space.rounding)
    )
    has_logits = space.settings.get("logits")
    logits = compare_logits(got, standard.reference, space.workers) if has_logits else None
    record = judge(standard, got, detail, space.workers)
    return replace(
        record,
        logits=logits,
        limited_l2=limited_error(standard, got, detail, space.workers),
        baseline=standard.baseline_record(record.rel_error.l2),
        stored_as=None if "dtype" in space.settings else stored_as(got, space.fmt),
    )


def _note_other_entries(got: Source, reference: Source, space: Workspace) -> None:
    names = [
        name for name, text in got.metadata.items() if reference.metadata.get(name, text) != text
    ]
    if names:
        space.host.note(f"these differ, but are no tensors and are not judged: {listed(names)}.")


def _of_several(
    got: Source, reference: Source, baseline: Source | None, detail: Detail, space: Workspace
) -> CheckpointRecord:
    if space.settings.get("logits"):
        raise InputError(
            "`logits` and a KL are for one tensor. Name it on each side, as FILE:NAME."
        )
    _note_other_entries(got, reference, space)
    chosen, workers = space.settings.get("dtype"), space.workers
    if baseline or not any(tensor.quantised for tensor in got.tensors):
        return compare_checkpoints(
            got, reference, baseline, chosen, space.rounding, detail, workers
        )
    from bf16cli.analysis.judging.quantised import compare_quantised

    return compare_quantised(got, reference, chosen or BF16, detail, workers)


def _record(
    got: Source, reference: Source, baseline: Source | None, detail: Detail, space: Workspace
) -> CheckRecord | CheckpointRecord:
    # A baseline or logits ask for the judgement of a tensor's values, however they are stored.
    wants_values = baseline or space.settings.get("logits")
    is_quantised = not wants_values and any(tensor.quantised for tensor in got.tensors)
    if not wants_values and not is_quantised and any(t.quantised for t in reference.tensors):
        space.host.note(
            "the reference is quantised, so the first input is judged as its dequantised copy."
            " To measure what quantising cost, swap the two."
        )
    if is_quantised or pairs_by_name(got, reference):
        return _of_several(got, reference, baseline, detail, space)
    mine = only_tensor(got)
    theirs = _beside(mine, only_tensor(reference), detail, space)
    is_pattern_table = theirs.is_literal and theirs.narrow_format is space.fmt
    if is_pattern_table and mine.element.fmt is F32 and not mine.is_exact_in(space.fmt):
        # A decoder's output is set against `all`, whose format is what `dtype` then names.
        space.use_format(F32)
    has_format = "dtype" in space.settings or format_to_judge(mine, None)
    if not mine.count or not (wants_values or has_format):
        pair = Source([mine]), Source([replace(theirs, name=mine.name, shape=mine.shape)])
        record = compare_checkpoints(*pair, None, None, space.rounding, detail, space.workers)
        is_gated = detail.tolerance or "max_error" in space.settings
        if not record.mismatches or is_gated or mine.element.is_integer:
            return record
    if "dtype" not in space.settings:
        require_format(mine, " Or give a tolerance.")
    return _of_one_tensor(mine, theirs, baseline, detail, space)


def _as_texts_mean(
    got: Source, reference: Source, baseline: Source | None, detail: Detail, space: Workspace
) -> tuple[Source, Source]:
    """The labels of texts must agree, and their integers too unless an option asks for less."""
    if not (labels := space.inputs.options.compared_labels):
        return got, reference
    from bf16cli.files.text.labels import refuse_unlike_labels
    from bf16cli.files.text.written_integers import with_written_integers

    for note in refuse_unlike_labels(labels, 3 if baseline else 2):
        space.host.note(note)
    if baseline or detail.tolerance or {"dtype", "max_error", "logits"} & space.settings.keys():
        return got, reference
    return with_written_integers(got, reference)


def run_compare(
    got: Source, reference: Source, baseline: Source | None, detail: Detail, space: Workspace
) -> CheckRecord | CheckpointRecord:
    limits = space.settings.get("max_error")
    if limits and isinstance(limits.given, dict) and "kl" in limits.given:
        space.settings["logits"] = True
    got, reference = _as_texts_mean(got, reference, baseline, detail, space)
    record = _record(got, reference, baseline, detail, space)
    if record.verdict == "fail" and not record.reason:
        record = replace(record, reason=Reason.UNEQUAL)
    if not limits or (detail.is_strict and record.verdict == "fail"):
        return record
    return (
        gate_tensor(record, limits)
        if isinstance(record, CheckRecord)
        else gate_checkpoint(record, limits)
    )
