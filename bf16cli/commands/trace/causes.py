"""Why a site does harm: a test for each cause that can be named."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from bf16cli.commands.trace.blame import Evidence, rounding_error, share_of
from bf16cli.commands.trace.naming import site_text
from bf16cli.commands.trace.tape import Site
from bf16cli.commands.trace.values import NARROW, distance, finite_part
from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.formats.printing import rough
from bf16cli.report.records import Finding
from bf16cli.text import counted, percent

# Bias is the mean error over the mean size of the errors. It is 1 for truncation, and stays under
# 0.4 for rounding to nearest on this many inexact values.
_BIAS, _BIAS_SAMPLES = 0.9, 64
# Stray tiny values are everywhere. Underflow is a cause where this part of a tensor has it.
_UNDERFLOWING_PART = 0.25
# Past this, every f32 is a whole number.
_F32_INTEGERS = 2**24
# A sum is a running one from this many additions in a row.
_LONG_SUM = 16
# An op amplifies where its result is relatively this many times further off than its arguments.
_GAIN = 4
# How many ops after a rounding to look for the one that amplifies it.
_REACH = 4
_ADDING = ("add", "sub", "rsub", "addcmul", "addmm", "baddbmm", "lerp")
_ACCUMULATING = (*_ADDING, "mul", "to_copy", "copy", "clone")
_CANCELLING = (*_ADDING, "sum", "mean", "mm", "bmm", "convolution", "var", "std", "dot", "mv")
_CAST_ADVICE = {
    "weight": "",
    "buffer": " to() casts buffers too: keep this one in f32, or compute it in forward.",
    "input": " Pass it in f32, and cast it once it is centred, scaled or embedded.",
}


@fast_dataclass
class Scene:
    """The calls of one op that are to blame, the worst first, among all the sites of a run."""

    calls: Sequence[Site]
    sites: Sequence[Site]
    dtype: Any

    @property
    def site(self) -> Site:
        return self.calls[0]

    @property
    def format(self) -> str:
        return NARROW[self.dtype]


def overflow(scene: Scene) -> Finding | None:
    site = scene.site
    if not site.overflows:
        return None
    wider = "f32 or bf16" if scene.format == "f16" else "f32"
    others = sum(bool(other.overflows) for other in scene.sites) - 1
    more = f" It also overflows in {counted(others, 'other place')}." if others > 0 else ""
    return Finding(
        "overflow",
        site.overflows,
        f"Overflow at {site_text(site)}: {counted(site.overflows, 'value')} up to"
        f" {rough(site.peak)}, where {scene.format} ends at {rough(torch.finfo(scene.dtype).max)}."
        f"{more} Scale them down, or compute this in {wider}.",
    )


def _dropped_imaginary(scene: Scene) -> Finding | None:
    if not scene.site.drops_imaginary:
        return None
    return Finding(
        "complex-cast",
        len(scene.calls),
        f"The cast to {scene.format} drops the imaginary part of {scene.site.tensor}: to() casts"
        " complex tensors too. Keep it as a plain attribute, or compute it in forward.",
    )


def _flipped(scene: Scene) -> Finding | None:
    calls = [call for call in scene.calls if call.decisions]
    return flipped_decisions(calls) if scene.site.flips else None


def flipped_decisions(calls: Sequence[Site]) -> Finding:
    flips, decisions = sum(s.flips for s in calls), sum(s.decisions for s in calls)
    others = f" and {counted(len(calls) - 1, 'other call')}" if len(calls) > 1 else ""
    return Finding(
        "flipped-decision",
        flips,
        f"{flips:,} of {counted(decisions, 'decision')} of {site_text(calls[0])}{others} go the"
        f" other way in f32, which is {percent(max(share_of(calls), 0))} of the error. Fewer flip"
        " if its input is computed in f32, but any earlier error can flip a near tie.",
    )


def _rounded_tensor(scene: Scene) -> Finding | None:
    site = scene.site
    if not site.tensor:
        return None
    return Finding(
        f"rounded-{site.op}",
        len(scene.calls),
        f"The cast to {scene.format} rounds {site.tensor}, and the output needs its digits."
        + _CAST_ADVICE[site.op],
    )


def _underflow(scene: Scene) -> Finding | None:
    site, smallest = scene.site, torch.finfo(scene.dtype).smallest_normal
    if site.exact is None:
        return None
    errors = finite_part(site.rounded / site.exact - 1).abs()
    is_lost = (site.exact.abs() < smallest) & (errors > torch.finfo(scene.dtype).eps)
    part = float(is_lost.sum() / site.exact.count_nonzero().clamp_min(1))
    if part < _UNDERFLOWING_PART:
        return None
    return Finding(
        "underflow",
        len(scene.calls),
        f"Underflow at {site_text(site)}: about {part:.0%} of its values are under"
        f" {rough(smallest)}, where {scene.format} loses digits and then gives 0. Scale them up,"
        " or use f32 here.",
    )


def _colliding_integers(scene: Scene) -> Finding | None:
    site, limit = scene.site, 2 / torch.finfo(scene.dtype).eps
    if site.exact is None or site.op == "weight" or not torch.equal(site.exact, site.exact.round()):
        return None
    # Coarse values are whole numbers too, but those come with an error.
    if any(source.drift for source in site.sources):
        return None
    if not limit < (largest := float(site.exact.abs().max())) < _F32_INTEGERS:
        return None
    return Finding(
        "colliding-integers",
        len(scene.calls),
        f"Integers collide at {site_text(site)}: they reach about {largest:,.0f}, and"
        f" {scene.format} has every integer only up to {limit:,.0f}. Keep positions and counts as"
        " integers or in f32.",
    )


def _longest_chain(scene: Scene) -> int:
    """How many of the calls feed one into the next, with only plain arithmetic between them."""
    calls = {call for call in scene.calls if call.module == scene.site.module}
    lengths: dict[Site, int] = {}
    for site in scene.sites:
        before = [lengths[source] for source in set(site.sources) if source in lengths]
        if before or site in calls:
            # A sum has one total, and terms that are fresh or made by a single call. In a
            # residual stream or a recurrent cell the term comes from the total too.
            has_one_total = sum(length != 1 for length in before) <= 1
            goes_on = site.op in _ACCUMULATING and has_one_total
            lengths[site] = max(before, default=0) + (site in calls) if goes_on else 0
    return max(lengths.values(), default=0)


def _stalled_sum(scene: Scene) -> Finding | None:
    if (length := _longest_chain(scene)) < _LONG_SUM:
        return None
    return Finding(
        "stalled-sum",
        length,
        f"A running sum stalls at {site_text(scene.site)}: it is rounded to {scene.format}"
        f" {length:,} times, and loses more of each term as it grows. Keep the total in f32.",
    )


def bias_of(site: Site) -> str | None:
    """The side to which nearly all of its errors fall, if there is one."""
    if site.exact is None:
        return None
    errors = finite_part(site.rounded - site.exact)
    if errors.count_nonzero() < _BIAS_SAMPLES or len(site.exact.unique()) < _BIAS_SAMPLES:
        return None
    total = errors.abs().sum()
    outward, upward = (errors * site.exact.sign()).sum() / total, errors.sum() / total
    sides = {"toward zero": -outward, "away from zero": outward, "down": -upward, "up": upward}
    return next((side for side, bias in sides.items() if bias > _BIAS), None)


def one_sided(scene: Scene) -> Finding | None:
    if scene.site.op in _ADDING or not (side := bias_of(scene.site)):
        return None
    return Finding(
        "one-sided-rounding",
        len(scene.calls),
        f"One-sided rounding at {site_text(scene.site)}: it always goes {side}, so its errors add"
        " up where others cancel. Round to nearest, as to() does.",
    )


def _amplifier(scene: Scene) -> tuple[list[Site], float]:
    """The path to the op soon after that enlarges the relative error most, and by how much."""
    site, floor = scene.site, rounding_error(scene.dtype)
    paths = {site: [site]}
    for other in scene.sites:
        leading_here = [paths[source] for source in other.sources if source in paths]
        shortest = min(leading_here, key=len, default=None)
        # After a NaN or an inf, the error of the values that are left says nothing.
        if shortest and len(shortest) <= _REACH and not other.gets_not_finite:
            paths.setdefault(other, [*shortest, other])
    worst = max(list(paths)[1:], key=lambda other: other.gain(floor), default=site)
    return paths[worst], worst.gain(floor)


def path_to_amplifier(scene: Scene) -> list[str]:
    """The modules from a rounding to the op that enlarges it, if that is in another module."""
    path, gain = _amplifier(scene)
    is_apart = gain >= _GAIN and path[-1].module != scene.site.module
    return [site.module for site in path] if is_apart else []


def _amplified(scene: Scene) -> Finding | None:
    path, gain = _amplifier(scene)
    site, worst = scene.site, path[-1]
    if worst is site or gain < _GAIN:
        return None
    times = f"{rough(gain)} times"
    if worst.op in _CANCELLING or "norm" in worst.op:
        return Finding(
            "cancellation",
            len(scene.calls),
            f"Cancellation at {site_text(worst)}: it subtracts nearly equal values, which makes"
            f" the rounding of {site_text(site, worst)} {times} larger. Use f32 up to there, or"
            " centre the values first.",
        )
    return Finding(
        "amplified-rounding",
        len(scene.calls),
        f"The rounding of {site_text(site)} is made {times} larger by {site_text(worst, site)}."
        " Use f32 up to there.",
    )


def _coarse(scene: Scene) -> Finding:
    site, epsilon = scene.site, torch.finfo(scene.dtype).eps
    if site.exact is None:
        return Finding("coarse-rounding", 1, f"The output is sensitive to {site_text(site)}.")
    own, largest = distance(site.rounded, site.exact), float(finite_part(site.exact).abs().max())
    if own > epsilon:
        return Finding(
            "inaccurate-op",
            len(scene.calls),
            f"The kernel of {site_text(site)} is {percent(own)} off, which is more than a rounding"
            " of its result. Call it in f32.",
        )
    step = epsilon * 2 ** (math.frexp(largest)[1] - 1)
    return Finding(
        "coarse-rounding",
        len(scene.calls),
        f"The results of {site_text(site)} reach about {rough(largest)}, where {scene.format} has"
        f" steps of {rough(step)}. That is too coarse for what is made of them.",
    )


_CAUSES: tuple[Callable[[Scene], Finding | None], ...] = (
    _dropped_imaginary,
    overflow,
    _flipped,
    _underflow,
    _colliding_integers,
    _rounded_tensor,
    _stalled_sum,
    one_sided,
    _amplified,
)


def cause_of(scene: Scene) -> Finding:
    """The first that holds: the list goes from the most specific to the least."""
    return next(filter(None, (test(scene) for test in _CAUSES)), None) or _coarse(scene)


def evidence(scene: Scene) -> Evidence:
    """How strongly the cause speaks against the site."""
    found = cause_of(scene).id
    if found in ("overflow", "colliding-integers", "stalled-sum"):
        return Evidence.DEFECT
    if found in ("cancellation", "amplified-rounding"):
        # Every norm enlarges the rounding of the layer before it somewhat.
        is_own = _amplifier(scene)[0][-1].module == scene.site.module
        return Evidence.CAUSE if is_own else Evidence.NONE
    # Every model has its weights, its inputs and its norms' running statistics rounded.
    is_usual = scene.site.op in ("weight", "input") or "running_" in (scene.site.tensor or "")
    return Evidence.NONE if is_usual or found == "coarse-rounding" else Evidence.CAUSE
