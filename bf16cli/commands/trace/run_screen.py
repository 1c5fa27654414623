"""The parts of the screen of `trace` that are about a whole run, and not about one call."""

import math
from collections.abc import Iterator

from bf16cli.commands.trace import thresholds
from bf16cli.commands.trace.naming import place_text
from bf16cli.commands.trace.record import (
    Culprit,
    NotFinite,
    Phase,
    Remedy,
    RemedyKind,
    Steps,
    TraceRecord,
    Verification,
)
from bf16cli.formats.printing import rough
from bf16cli.report.ids import Id
from bf16cli.text import counted, listed

Row = tuple[str, str]

_PHASES = {
    Phase.FORWARD: "the forward pass",
    Phase.BACKWARD: "the backward pass",
    Phase.UPDATE: "the update",
}
_HEADLINES: dict[str, str] = {
    Id.LOST_UPDATE: "Updates are lost",
    Id.STALE_CAST: "The model runs on weights from before their update",
    Id.SKIPPED_STEPS: "Most steps are skipped",
    Id.STALLED_SUM: "A sum or an average stalls",
    Id.EPSILON_UNDERFLOW: "The update's eps underflows",
    Id.UNDERFLOW: "Values underflow",
    Id.OVERFLOW: "Values overflow",
    Id.SATURATED_PROBABILITY: "Probabilities saturate",
    Id.COLLIDING_INTEGERS: "Integers collide",
}
_IN_F32 = {
    False: "f32 does not have it",
    True: "f32 has it too",
    None: "whether a whole run in f32 would have it is not known",
}


def _size(error: float) -> str:
    return f"{rough(100 * error)}%"


def _skipped_text(steps: Steps) -> str:
    return f"{steps.skipped:,} of {counted(steps.count, 'step')} {_was(steps.skipped)} skipped"


def _was(count: int) -> str:
    return "was" if count == 1 else "were"


def reservation(record: TraceRecord) -> str | None:
    """What keeps a run of training in which nobody is blamed from an all-clear."""
    found, history = record.verification, record.history or []
    if found and found.has_gap:
        return f"the last loss is {_loss_text(found.loss)}, and {_loss_text(found.loss_f32)} in f32"
    if not (record.is_training and record.is_whole_run):
        return None
    if record.steps and record.steps.are_mostly_skipped:
        return _skipped_text(record.steps)
    if error := record.far_gradient_error:
        return f"the gradients are up to {_size(error)} off"
    measured = [(each.update_kept, each.step) for each in history if each.update_kept is not None]
    kept, step = min(measured, default=(1.0, 0))
    if kept < thresholds.MIN_UPDATE_KEPT:
        return f"only {max(kept, 0):.0%} of the update of step {step:,} arrives"
    if record.unmeasured_updates:
        return f"the updates of {counted(record.unmeasured_updates, 'weight')} were not measured"
    if all(each.gradient_error is None for each in history):
        return "no gradient was compared with f32"
    return None


def run_verdict(record: TraceRecord, culprit: Culprit) -> str:
    """For a culprit that was found outside the call that the record describes."""
    if record.not_finite and record.is_culprit_not_finite:
        step, too = (
            record.not_finite.step,
            ", as it does in f32" * bool(record.not_finite.in_f32_too),
        )
        if step is None:
            return f"NaN or inf arises outside the model{too}"
        if record.steps and record.steps.are_mostly_skipped:
            too += f", and {_skipped_text(record.steps)}"
        return f"NaN or inf arises at step {step:,}, in {_PHASES[culprit.phase]}{too}"
    where = " in the backward pass" * (culprit.phase is Phase.BACKWARD)
    if headline := _HEADLINES.get(culprit.cause):
        return headline + where
    return (
        f"The {'loss' if record.is_training else 'code outside the model'} is computed too narrowly"
    )


def change_text(record: TraceRecord, remedy: Remedy) -> str:
    """For a remedy that has a kind."""
    if remedy.kind is RemedyKind.F32_WEIGHTS:
        scaler = ", with a GradScaler" * (record.dtype == "f16")
        return (
            "Keep the weights in f32, so that their gradients and the optimizer's state are too,"
            f" and run the model under autocast{scaler}."
        )
    if remedy.kind is RemedyKind.F32_TOTAL:
        return "Keep that sum or average in f32."
    if remedy.kind is RemedyKind.FRESH_CASTS:
        return (
            "Put only the forward pass and the loss under autocast, inside the loop. Or give"
            " autocast cache_enabled=False."
        )
    if remedy.kind is RemedyKind.BF16:
        is_gradient = record.culprit and record.culprit.phase is Phase.BACKWARD
        has_scaler = record.steps and record.steps.skipped
        other = (
            "scale the loss with a GradScaler"
            if is_gradient and not has_scaler
            else "compute this in f32"
        )
        is_skipping = record.culprit and record.culprit.cause == Id.SKIPPED_STEPS
        if is_skipping or (is_gradient and record.steps and record.steps.are_mostly_skipped):
            other = "lower the loss scale, and let it fall after each overflow"
        return f"Use bf16, which has f32's range. Or {other}."
    lines = listed([place_text(*line) for line in remedy.lines or ()], 4)
    return f"Compute {lines} in f32: call float() on the arguments, and do not cast back between."


def _loss_text(loss: float | None) -> str:
    return "unknown" if loss is None else f"{loss:.4g}" if math.isfinite(loss) else "NaN or inf"


def _verification_text(record: TraceRecord, found: Verification) -> str:
    parts = [f"{_loss_text(found.loss)} as it is", f"{_loss_text(found.loss_f32)} in f32"]
    if found.loss_remedy is not None:
        parts.insert(1, f"{_loss_text(found.loss_remedy)} with the remedy")
    text = f"At the last step: {', '.join(parts)}."
    errors = [each.loss_error or 0.0 for each in record.history or ()]
    if errors and thresholds.MAX_LAST_LOSS_GAP < errors[-1] < math.inf:
        text += f" The first figure misleads: the script computes its loss {_size(errors[-1])} off."
    if record.remedy and found.loss_remedy is None:
        text += " No run with the remedy was completed."
    if not found.start_alike:
        text += (
            " But the runs began with different losses, so check that the script sets its seeds."
        )
    return text


def loss_rows(record: TraceRecord) -> Iterator[Row]:
    if record.verification:
        yield "loss", _verification_text(record, record.verification)
    elif record.culprit and record.is_training and record.is_whole_run:
        question = "whether that harms the loss"
        if record.not_finite:
            question = "whether a whole run in f32 stays finite"
        yield "loss", f"Not compared. bf16 trace --verify tells {question}."


def error_rows(record: TraceRecord) -> Iterator[Row]:
    """How far the examined steps are from f32."""
    history = record.history or []
    if passes := [each for each in history if each.gradient_error is not None]:
        loss = max(each.loss_error or 0.0 for each in passes)
        worst = max(passes, key=lambda each: each.gradient_error or 0.0)
        text = (
            f"On the same weights, the loss is at most {_size(loss)} off, and the gradients"
            f" {_size(worst.gradient_error or 0)} (at step {worst.step:,})."
        )
        if measured := [each for each in record.parameters or () if each.gradient_error]:
            one = max(measured, key=lambda each: each.gradient_error or 0.0)
            text += f" The furthest is that of {one.name}, with {_size(one.gradient_error or 0)}."
        yield "passes", text
    if kept := [each.update_kept for each in history if each.update_kept is not None]:
        low, high = (f"{max(end, 0):.0%}" for end in (min(kept), max(kept)))
        amount = low if low == high else f"{low} to {high}"
        yield "updates", f"{amount} of the wanted change to the narrow weights arrives."
    if count := record.unmeasured_updates:
        why = (
            "they are computed from random numbers or bits, as in stochastic rounding, or in one"
            " vector of all the weights"
        )
        yield "" if kept else "updates", f"Not measured in {counted(count, 'weight')}: {why}."


def top1_text(record: TraceRecord) -> str | None:
    """Only scores have a top token or label: logits, or what a script trains on."""
    if record.top1 is None or not record.call or math.isinf(record.error.value):
        return None
    rows, changed = counted(record.top1.rows, "examined row"), record.top1.changed
    what = "The top token or label" if record.error.metric == "kl" else "The largest value's place"
    return f"{what} differs from f32's in {f'{changed:,}' if changed else 'none'} of {rows}."


def steps_text(record: TraceRecord, steps: Steps) -> str:
    if not record.is_whole_run:
        return f"{steps.count:,}. None was examined."
    text = f"{steps.examined:,} of {steps.count:,} examined in f32."
    if record.is_spoiled:
        text += " Nothing was watched once a weight or a moment had a NaN or inf."
    elif steps.examined < steps.count:
        text += " The others were only watched for NaN and inf."
    if steps.skipped:
        text += (
            f" {steps.skipped:,} {_was(steps.skipped)} skipped for a NaN or inf in the gradients."
        )
    return text


def not_finite_text(found: NotFinite) -> str:
    step = f", at step {found.step:,}" if found.step else ""
    return (
        f"The first NaN or inf comes out of call {found.call:,}{step}; {_IN_F32[found.in_f32_too]}."
    )


def scope_text(record: TraceRecord) -> str | None:
    """What a report that blames nobody has not looked at, apart from the calls and steps."""
    if not record.call:
        return (
            "Only the model call was traced. To trace the code around it too, such as a loss and"
            " its backward pass, run that code under bf16cli.watch()."
        )
    if record.is_whole_run:
        return None
    return (
        f"Only model calls were examined in {record.dtype}: not the code between them, a loss"
        " outside them, the backward pass or the optimizer."
    )
