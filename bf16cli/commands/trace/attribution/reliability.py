"""Tells how much of an error is chance, and whether the shares can be trusted."""

from collections.abc import Sequence

from bf16cli.commands.trace import thresholds
from bf16cli.commands.trace.attribution.blame import ModuleGroup
from bf16cli.commands.trace.findings import SharesFlaw
from bf16cli.commands.trace.sites import Site, share_of

PRODUCTS = ("mm", "addmm", "bmm", "mv", "addmv", "dot", "convolution")


def sums_near_zero(last: Site | None, rounding: float) -> dict[Site, float]:
    """The gain of each sum that lands near 0, among those that make an output of few values.

    `last` is the site that made the output, and `rounding` is the error of one rounding.
    """
    pending, small = [last] if last else [], dict[Site, None]()
    while pending:
        if (site := pending.pop()) not in small and site.has_few_values:
            small[site] = None
            pending += site.sources
    gains = {site: site.gain(rounding) for site in small if site.op in (*PRODUCTS, "sum", "mean")}
    return {site: gain for site, gain in gains.items() if gain >= thresholds.NEAR_ZERO_GAIN}


def without_chance(
    error: float, last: Site | None, near_zero: dict[Site, float], output_size: int
) -> float:
    """The error, less what it gains when the sums that make the output happen to be small."""
    if near_zero or (last and last.op in PRODUCTS):
        error /= 1 + thresholds.SMALL_OUTPUT_FACTOR / output_size
        error /= max(near_zero.values(), default=1)
    return error


def redrawing_sites(sites: Sequence[Site], rounding: float) -> list[Site]:
    """The random ops that drew other numbers in f32, because their draws depend on the values."""
    return [s for s in sites if s.is_random and s.gain(rounding) > thresholds.REDRAW_GAIN]


def flaw_of_shares(
    sites: Sequence[Site], groups: Sequence[ModuleGroup], output_size: int
) -> SharesFlaw | None:
    total = share_of(sites)
    # Among many values errors do not cancel by chance, so a very negative share is an artefact.
    has_many_values = output_size >= thresholds.MANY_VALUES
    if has_many_values and any(group.share < thresholds.MOST_NEGATIVE_SHARE for group in groups):
        return SharesFlaw(total, do_cancel=True)
    if abs(total - 1) > thresholds.SHARE_SUM_TOLERANCE:
        return SharesFlaw(total, do_cancel=False)
    return None
