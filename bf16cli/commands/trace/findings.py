"""The findings that blame nobody: what else a reader of a trace must know."""

from collections.abc import Iterable, Mapping, Sequence

from bf16cli.commands.trace.naming import module_text, site_text
from bf16cli.commands.trace.tape import Site
from bf16cli.formats.printing import rough
from bf16cli.report.records import Finding
from bf16cli.text import counted, listed


def not_finite(site: Site, count: int) -> Finding:
    return Finding(
        "not-finite",
        count,
        f"The output has {counted(count, 'NaN or inf', 'NaNs or infs')} where f32 has none."
        f" That begins at {site_text(site)}.",
    )


def not_finite_in_both(spoiled: str | None) -> Finding:
    """`spoiled` names a tensor that came with a NaN or inf, perhaps from narrow arithmetic."""
    message = "The output has NaN or inf in f32 too, on the same weights and inputs."
    if spoiled:
        message += (
            f" There was one in {spoiled} before the call. A cast, an optimizer's step or other"
            " narrow arithmetic may have made it, and that was not examined."
        )
    return Finding("not-finite", 1, message)


def unmeasured(names: Sequence[str]) -> list[Finding]:
    message = (
        f"The values of {listed(names, 3)} cannot be read, so they were not measured. Return plain"
        " tensors, arrays or numbers."
    )
    return [Finding("not-examined", len(names), message)] if names else []


def shared_state(holders: Sequence[str]) -> list[Finding]:
    """`holders` says what each one is that a run used and that could not be put back."""
    message = (
        f"The model keeps state that trace cannot put back: {listed(holders, 3)}. Trace's extra"
        " runs changed it, so the error may be wrong, and so may the model's later results. Keep"
        " that state in a list, a dict or an attribute of the model."
    )
    return [Finding("not-examined", len(holders), message)] if holders else []


def masks(counts: Mapping[str, int]) -> list[Finding]:
    """`counts` says how many values of each output were left out."""
    total = sum(counts.values())
    message = (
        f"The error of {listed(list(counts), 2)} leaves out {counted(total, 'value')} far larger"
        " than the rest, as a mask's are. With them the relative error would be smaller."
    )
    return [Finding("mask", total, message)] if total else []


def gaps(sites: Iterable[Site]) -> list[Finding]:
    found = [site for site in sites if site.is_gap]
    places = listed(list({site.op: site_text(site) for site in reversed(found)}.values()), 3)
    message = (
        f"Gap: {places} cannot be replayed or differentiated in f32. Shares before it are rough."
    )
    return [Finding("gap", len(found), message)] if found else []


def other_draws(site: Site) -> Finding:
    return Finding(
        "unexplained",
        1,
        f"The random draws of {site_text(site)} depend on its arguments, so the f32 run drew other"
        " numbers, and the error includes that chance. Trace with that op off, as in eval().",
    )


def own_casts(sites: Sequence[Site]) -> list[Finding]:
    places = listed(list(dict.fromkeys(map(site_text, sites))), 2)
    message = (
        f"The model names a narrow format itself, at {places}. The f32 run has f32 there too, so"
        " the error counts that rounding, and is not against what model(x) gives in f32."
    )
    return [Finding("own-cast", len(sites), message)] if sites else []


def saturated_outputs(counts: Mapping[str, int], format_name: str) -> list[Finding]:
    """`counts` says how many values of each output are saturated."""
    total, names = sum(counts.values()), [name for name in counts if counts[name]]
    message = (
        f"In {listed(names, 2)}, {format_name} gives exactly 0 or 1 for {counted(total, 'value')}"
        " where f32 does not. If they are probabilities, a loss that takes log(p) or log(1 - p)"
        " can be far off. Give the loss the logits, as BCEWithLogitsLoss and CrossEntropyLoss"
        " take them."
    )
    return [Finding("saturated-output", total, message)] if total else []


def near_zero(site: Site, gain: float) -> Finding:
    return Finding(
        "near-zero",
        1,
        f"The terms of {site_text(site)} add up to nearly 0, which makes the relative error"
        f" {rough(gain)} times larger. Trace a larger batch, or the values before that sum.",
    )


def unexplained(flaw: str, diverging: str | None, has_culprit: bool) -> Finding:
    """`flaw` says what is wrong with the shares, and `diverging` in which module that begins."""
    message = f"The shares {flaw}, so they do not explain this error."
    if has_culprit:
        message = f"The shares {flaw}, so the blame rests on a direct test of the module."
    if diverging is not None:
        message += (
            f" The model computes something else in f32, from {module_text(diverging)} on: look"
            " there for code that depends on the dtype, or that takes values out of PyTorch."
        )
    return Finding("unexplained", 1, message)


def uncounted_casts(count: int, buffers: Sequence[str], format_name: str) -> Finding:
    message = (
        f"The cast of the weights is not counted: they came in {format_name}, so the f32 run has"
        " the same values. Load the model in f32 to count it."
    )
    if buffers:
        message += f" That goes for its buffers too: {listed(buffers, 2)}."
    return Finding("cast-not-counted", count, message)


def varying(names: list[str]) -> list[Finding]:
    message = "{} differs from one f32 run to the next, as a timing does, so it is not measured."
    return (
        [Finding("varying-output", len(names), message.format(listed(names, 2)))] if names else []
    )
