"""The main flow of `compare`: from two inputs to the verdict on the first."""

from dataclasses import replace

from bf16cli.commands.check.record import CheckRecord, Reason
from bf16cli.commands.compare.checkpoints import judge_checkpoint
from bf16cli.commands.compare.comparison import Comparison
from bf16cli.commands.compare.config_settings import changed_settings
from bf16cli.commands.compare.dumps import in_saved_order
from bf16cli.commands.compare.max_error import with_error_limits
from bf16cli.commands.compare.model_config import whole_config_of
from bf16cli.commands.compare.one_tensor import compare_tensors
from bf16cli.commands.compare.pairing import pairs_by_name
from bf16cli.commands.compare.plain import PlainJudge
from bf16cli.commands.compare.record import CheckpointRecord
from bf16cli.commands.compare.tied_head import with_tied_head, wrongly_tied
from bf16cli.errors import InputError
from bf16cli.files.quantisation_signs import SCALE_OF_WEIGHT
from bf16cli.report.ids import Id
from bf16cli.report.records import Finding
from bf16cli.stats.bad_scales import bad_activation_scales
from bf16cli.text import listed


def run_compare(comparison: Comparison) -> CheckRecord | CheckpointRecord:
    comparison = _with_rules_for_text(comparison)
    of_settings = _config_faults(comparison)
    if comparison.got.gguf_settings is not None or comparison.reference.gguf_settings is not None:
        from bf16cli.commands.compare.gguf_pairing import with_original_names
        from bf16cli.commands.compare.gguf_settings import differing_settings

        renamed = with_original_names(comparison)
        comparison, of_settings = renamed, of_settings + differing_settings(comparison)
    comparison = with_tied_head(comparison)
    _note_quantised_reference(comparison)
    record: CheckRecord | CheckpointRecord
    if comparison.judges_quantisation or pairs_by_name(comparison.got, comparison.reference):
        record = _compare_checkpoints(comparison)
    else:
        record = compare_tensors(comparison)
    if record.verdict == "fail" and not record.reason:
        record = replace(record, reason=Reason.UNEQUAL)
    limits = comparison.settings.max_error
    fails_strictly = comparison.settings.strict and record.verdict == "fail"
    if limits and not fails_strictly:
        record = with_error_limits(record, limits)
    # No tolerance of the weights excuses these.
    faults = [settings_differ(of_settings)] if of_settings else []
    if comparison.judges_quantisation:
        faults += bad_activation_scales(comparison.got.tensors)
    if faults:
        found = [*faults, *record.findings]
        record = replace(record, verdict="fail", reason=Reason.UNEQUAL, findings=found)
    if isinstance(record, CheckpointRecord) and record.is_dump:
        return in_saved_order(record, comparison)
    return record


def settings_differ(faults: list[str]) -> Finding:
    return Finding(Id.SETTINGS_DIFFER, len(faults), " ".join(faults))


def _config_faults(comparison: Comparison) -> list[str]:
    """Sentences on why a library would not load the weights that are compared."""
    sources = (comparison.got, *comparison.got.parts.values())
    faults = dict.fromkeys(fault for source in sources for fault in source.config_faults)
    return [*faults, *wrongly_tied(comparison), *changed_settings(comparison)]


def _compare_checkpoints(comparison: Comparison) -> CheckpointRecord:
    if comparison.settings.wants_logits:
        raise InputError(
            "`logits` and a KL are for one tensor. Name it on each side, as FILE:NAME."
        )
    _note_differing_metadata(comparison)
    _refuse_unapplied_scales(comparison)
    if not comparison.judges_quantisation:
        return judge_checkpoint(PlainJudge(comparison, comparison.settings.dtype))
    from bf16cli.commands.compare.quantised.judge import QuantisedJudge

    return judge_checkpoint(QuantisedJudge(comparison))


def _refuse_unapplied_scales(comparison: Comparison) -> None:
    """compressed-tensors can save wide weights, which it quantises each time that they are used."""
    got, theirs = comparison.got, {tensor.name for tensor in comparison.reference.tensors}
    added = (t for t in got.tensors if t.name not in theirs and not t.refusal)
    scale = next((t.name for t in added if SCALE_OF_WEIGHT.fullmatch(t.name)), None)
    if scale and "quantization_config" in whole_config_of(got):
        raise InputError(
            f"The weights of GOT are still wide, beside scales such as {scale} that are not yet"
            " applied, so they cannot tell what quantising costs. Save the model with"
            " save_compressed=True."
        )


def _with_rules_for_text(comparison: Comparison) -> Comparison:
    """The labels of two texts must agree. So must their integers, unless an option relaxes that."""
    session, settings = comparison.session, comparison.settings
    if not (labels := session.inputs.options.compared_labels):
        return comparison
    from bf16cli.files.text.labels import refuse_unlike_labels
    from bf16cli.files.text.written_integers import with_written_integers

    for note in refuse_unlike_labels(labels, 3 if comparison.baseline else 2):
        session.reporter.note(note)
    has_limit = comparison.report_options.tolerance or settings.max_error
    if has_limit or comparison.baseline or settings.dtype or settings.logits:
        return comparison
    got, reference = with_written_integers(comparison.got, comparison.reference)
    return replace(comparison, got=got, reference=reference)


def _note_quantised_reference(comparison: Comparison) -> None:
    if comparison.judges_values or comparison.judges_quantisation:
        return
    if any(tensor.quantised for tensor in comparison.reference.tensors):
        comparison.session.reporter.note(
            "the reference is quantised, so the first input is judged as its dequantised copy."
            " To measure what quantising cost, swap the two."
        )


def _note_differing_metadata(comparison: Comparison) -> None:
    mine, theirs = comparison.got.metadata, comparison.reference.metadata
    if names := [name for name, text in mine.items() if theirs.get(name, text) != text]:
        comparison.session.reporter.note(
            f"these differ, but are no tensors and are not judged: {listed(names)}."
        )
