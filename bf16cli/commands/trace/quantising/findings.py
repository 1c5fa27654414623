"""The findings of `trace` on a quantised model."""

from collections.abc import Sequence

from bf16cli.commands.trace.quantising import thresholds
from bf16cli.commands.trace.quantising.layers import Selection
from bf16cli.report.ids import Id
from bf16cli.report.records import Finding
from bf16cli.text import counted, listed, percent


def few_rows(metric: str, rows: int, explained_rows: int) -> list[Finding]:
    if metric != "kl" or explained_rows >= thresholds.ENOUGH_ROWS:
        return []
    basis = f"These figures rest on {counted(rows, 'row')} of logits"
    if rows > explained_rows:
        basis = f"The errors rest on {rows:,} rows of logits and the shares on {explained_rows:,}"
    message = (
        f"{basis}, so they are rough. Call the model once on a few hundred tokens or examples, as"
        " in model(ids). generate() gives one row a call."
    )
    return [Finding(Id.FEW_ROWS, explained_rows, message)]


def uncast_weights(selection: Selection) -> list[Finding]:
    count, total = sum(selection.uncast.values()), selection.weights.total
    if count < thresholds.MIN_UNCAST_SHARE * total:
        return []
    names = sorted(selection.uncast, key=selection.uncast.__getitem__, reverse=True)
    message = (
        f"{percent(count / total)} of the model's weights are no plain weight of a linear or"
        f" convolution layer, and were not cast: {listed(names, 2)}. Quantising those would add to"
        " the error."
    )
    return [Finding(Id.NOT_CAST, count, message)]


def unused_layers(names: Sequence[str]) -> list[Finding]:
    message = (
        f"The call does not read the weights of {counted(len(names), 'layer')}, so the figures"
        f" leave out {listed(names, 2)}. Either it does not need them, or it uses a copy that was"
        " made before. Trace a call that reads them."
    )
    return [Finding(Id.NOT_CAST, len(names), message)] if names else []


def uncast_inputs(names: Sequence[str]) -> list[Finding]:
    """`names` are the layers whose weights were used, though they were not called, or are fused."""
    message = (
        f"Not all inputs of {listed(names, 2)} were cast, since the model uses some weights without"
        " calling a module for each."
    )
    return [Finding(Id.NOT_CAST, len(names), message)] if names else []


def no_gradient(error: Exception) -> Finding:
    cause = f"{type(error).__name__}: {error}".partition("\n")[0]
    message = (
        f"The error is measured, but has no shares, as the model has no backward pass ({cause})."
        " Try layers by hand, with `skip`."
    )
    return Finding(Id.UNEXPLAINED, 1, message)


def rough_shares(total: float) -> list[Finding]:
    message = (
        f"The layers' shares add up to {total:.0%} of the error, so they are rough. The error may"
        " be too large to be a sum of parts, come from the model's own rounding, or pass through a"
        " choice or a detach()."
    )
    return [Finding(Id.UNEXPLAINED, 1, message)] * (abs(total - 1) > thresholds.MAX_SHARES_GAP)


def not_finite(number: int, is_new: bool) -> Finding:
    how = "once the model is quantised, and not before" if is_new else "before it is quantised too"
    return Finding(Id.NOT_FINITE, 1, f"Call {number:,} returns NaN or inf {how}.")


def other_models(names: Sequence[str], reported: str) -> list[Finding]:
    others = [f"another {name}" if name == reported else name for name in names]
    message = (
        f"Only {reported}, which has the most weights, was quantised, and not {listed(others, 3)}."
        " `call` picks another model by the number of its call."
    )
    return [Finding(Id.NOT_EXAMINED, len(names), message)] if names else []


def parts_called_alone(names: Sequence[str], reported: str) -> list[Finding]:
    message = (
        f"The errors leave out the separate calls of {listed(names, 3)}, in {reported}, which ran"
        " unquantised. Call the whole model once. In place of an encoder-decoder's generate(),"
        " that is model(ids, decoder_input_ids=answer)."
    )
    return [Finding(Id.NOT_EXAMINED, len(names), message)] if names else []
