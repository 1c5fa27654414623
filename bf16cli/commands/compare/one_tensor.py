"""`compare` on one pair of tensors, which gets the full report of `check`."""

from dataclasses import replace
from functools import partial

from bf16cli.commands.check.output_format import require_format, stored_as
from bf16cli.commands.check.record import CheckRecord
from bf16cli.commands.check.run import judge
from bf16cli.commands.check.whole_error import limited_error
from bf16cli.commands.compare.allowed import allowing
from bf16cli.commands.compare.checkpoints import judge_checkpoint
from bf16cli.commands.compare.comparison import Comparison
from bf16cli.commands.compare.logits import compare_logits
from bf16cli.commands.compare.plain import PlainJudge, format_to_judge, reference_for
from bf16cli.commands.compare.record import CheckpointRecord
from bf16cli.errors import ShapeError
from bf16cli.formats.elements import F32
from bf16cli.tensors.pairing import describe, differ_in_shape, fits
from bf16cli.tensors.tensor import Source, Tensor, only_tensor
from bf16cli.tensors.views import broadcast


def compare_tensors(comparison: Comparison) -> CheckRecord | CheckpointRecord:
    """Tensors that must be equal get the short record of a checkpoint with one row."""
    session, settings = comparison.session, comparison.settings
    got = only_tensor(comparison.got)
    reference = _in_shape_of(got, only_tensor(comparison.reference), comparison)
    is_pattern_table = reference.is_literal and reference.narrow_format is session.fmt
    if is_pattern_table and got.element.fmt is F32 and not got.is_exact_in(session.fmt):
        # A decoder's f32 output is compared with `all`. `dtype` then names the format of `all`.
        session.use_format(F32)
    has_format = settings.dtype or format_to_judge(got, None)
    if not got.count or not (comparison.judges_values or has_format):
        record = _compare_without_format(got, reference, comparison)
        has_limit = comparison.report_options.tolerance or settings.max_error
        if not record.mismatches or has_limit or got.element.is_integer:
            return record
    if not settings.dtype:
        require_format(got, " Or give a tolerance.")
    return _compare_in_format(got, reference, comparison)


def _in_shape_of(got: Tensor, reference: Tensor, comparison: Comparison) -> Tensor:
    """The reference, if its shape fits the output's. A single value is broadcast."""
    shapes = f"{describe(got)}, but {describe(reference)}"
    is_one = reference.count == 1 and got.count > 1
    if differ_in_shape(got, reference):
        if comparison.report_options.wants_equal_shapes:
            raise ShapeError(f"Shapes do not match: {shapes}.")
        if is_one or fits(got, reference.shape):
            how = "The one value is broadcast." if is_one else "Axes of size 1 are ignored."
            comparison.session.reporter.note(f"{shapes}. {how}")
    if is_one:
        return broadcast(replace(reference, shape=()), got.shape)
    if not fits(got, reference.shape, reference.has_shape):
        raise ShapeError(f"Shapes do not match: {shapes}.")
    return reference


def _compare_without_format(
    got: Tensor, reference: Tensor, comparison: Comparison
) -> CheckpointRecord:
    renamed = replace(reference, name=got.name, shape=got.shape)
    pair = replace(comparison, got=Source([got]), reference=Source([renamed]), baseline=None)
    return judge_checkpoint(PlainJudge(pair, None))


def _compare_in_format(got: Tensor, tensor: Tensor, comparison: Comparison) -> CheckRecord:
    session, report_options = comparison.session, comparison.report_options
    baseline = only_tensor(comparison.baseline) if comparison.baseline else None
    reference = reference_for(got, tensor, baseline, session.fmt, session.rounding)
    has_logits = session.settings.wants_logits
    logits = compare_logits(got, reference.tensor, session.workers) if has_logits else None
    judged = partial(judge, got=got, report_options=report_options, workers=session.workers)
    record = allowing(judged(reference), reference, judged, report_options)
    return replace(
        record,
        logits=logits,
        limited_l2=limited_error(reference, got, report_options, session.workers),
        baseline=reference.baseline_record(record.rel_error.l2),
        stored_as=None if session.settings.dtype else stored_as(got, session.fmt),
    )
