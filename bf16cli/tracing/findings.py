"""Why a site does harm, and what else a reader of a trace must know."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from bf16cli.formats.printing import rough
from bf16cli.records.common import Finding
from bf16cli.text import counted, listed, percent
from bf16cli.tracing.blame import Evidence, rounding_error, share_of
from bf16cli.tracing.tape import Site
from bf16cli.tracing.values import NARROW, distance, finite_part

# Rounding to nearest stays under 0.4 on this many inexact values; truncation gives 1.
_BIAS, _BIAS_SAMPLES = 0.9, 64
# A sum is a running one from this many additions in a row.
_LONG_SUM = 16
# An op amplifies where its result is relatively this many times further off than its arguments.
_GAIN = 4
# How many ops after a rounding to look for the one that amplifies it.
_REACH = 4
_ADDING = ("add", "sub", "rsub", "addcmul", "addmm", "baddbmm", "lerp")
_ACCUMULATING = (*_ADDING, "mul", "to_copy", "copy", "clone")
_CANCELLING = (*_ADDING, "sum", "mean", "mm", "bmm", "convolution", "var", "std", "dot", "mv")


def module_text(name: str) -> str:
    return "module " * name[:1].isdigit() + name or "the model's own forward"


def _at(site: Site, beside: Site | None = None) -> str:
    """The module is left out where the sentence has named it for `beside`."""
    line = f" ({os.path.basename(site.file)}:{site.line})" if site.file else ""
    if site.tensor:
        return f"the cast of {site.tensor}"
    op = "cast" if site.op == "to_copy" else site.op
    is_named = beside is not None and beside.module == site.module
    return f"the {op}" + f" in {module_text(site.module)}" * (not is_named) + line


@dataclass(frozen=True)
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
    advice = "Scale them down, or compute this in f32" + " or bf16" * (scene.format == "f16")
    others = sum(bool(other.overflows) for other in scene.sites) - 1
    more = f" It also overflows in {counted(others, 'other place')}." * (others > 0)
    return Finding(
        "overflow",
        site.overflows,
        f"Overflow at {_at(site)}: {counted(site.overflows, 'value')} up to {rough(site.peak)},"
        f" where {scene.format} ends at {rough(torch.finfo(scene.dtype).max)}.{more} {advice}.",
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
    return flipped_decisions(scene.calls) if scene.site.flips else None


def flipped_decisions(calls: Sequence[Site]) -> Finding:
    flips, decisions = sum(s.flips for s in calls), sum(s.decisions for s in calls)
    others = f" and {counted(len(calls) - 1, 'other call')}" * (len(calls) > 1)
    return Finding(
        "flipped-decision",
        flips,
        f"{flips:,} of {counted(decisions, 'decision')} of {_at(calls[0])}{others} go the other way"
        f" in f32, which is {percent(max(share_of(calls), 0))} of the error. Scores in f32 flip"
        " fewer, but near ties flip on any error before them.",
    )


def _rounded_tensor(scene: Scene) -> Finding | None:
    site, count = scene.site, len(scene.calls)
    start = f"The cast to {scene.format} rounds {site.tensor}"
    if site.op == "buffer":
        advice = "to() casts buffers too: keep this one in f32, or compute it in forward."
        return Finding(
            "rounded-buffer", count, f"{start}, and the output needs its digits. {advice}"
        )
    if site.op == "weight":
        return Finding("rounded-weight", count, f"{start}, and the output needs its digits.")
    if site.op == "input":
        advice = "Pass it in f32, and cast it once it is centred, scaled or embedded."
        return Finding(
            "rounded-input", count, f"{start}, and the output needs its digits. {advice}"
        )
    return None


def _underflow(scene: Scene) -> Finding | None:
    site, smallest = scene.site, torch.finfo(scene.dtype).smallest_normal
    if site.exact is None:
        return None
    errors = finite_part(site.rounded / site.exact - 1).abs()
    is_lost = (site.exact.abs() < smallest) & (errors > torch.finfo(scene.dtype).eps)
    # Stray tiny values are everywhere. They matter where they are typical of the tensor.
    if (part := float(is_lost.sum() / site.exact.count_nonzero().clamp_min(1))) < 0.25:
        return None
    return Finding(
        "underflow",
        len(scene.calls),
        f"Underflow at {_at(site)}: about {part:.0%} of its values are under {rough(smallest)},"
        f" where {scene.format} loses digits and then gives 0. Scale them up, or use f32 here.",
    )


def _colliding_integers(scene: Scene) -> Finding | None:
    site, limit = scene.site, 2 / torch.finfo(scene.dtype).eps
    if site.exact is None or site.op == "weight" or not torch.equal(site.exact, site.exact.round()):
        return None
    # Coarse values are whole numbers too, but those come with an error.
    if any(source.drift for source in site.sources):
        return None
    if not limit < (largest := float(site.exact.abs().max())) < 2**24:
        return None
    return Finding(
        "colliding-integers",
        len(scene.calls),
        f"Integers collide at {_at(site)}: they reach about {largest:,.0f}, and {scene.format} has"
        f" every integer only up to {limit:,.0f}. Keep positions and counts as integers or in f32.",
    )


def _stalled_sum(scene: Scene) -> Finding | None:
    site, lengths = scene.site, dict[Site, int]()
    calls = {call for call in scene.calls if call.module == site.module}
    for other in scene.sites:
        before = [lengths[source] for source in set(other.sources) if source in lengths]
        if before or other in calls:
            # In a residual stream or a recurrent cell the term comes from the total too.
            goes_on = other.op in _ACCUMULATING and sum(length != 1 for length in before) <= 1
            lengths[other] = max(before, default=0) + (other in calls) if goes_on else 0
    if (length := max(lengths.values(), default=0)) < _LONG_SUM:
        return None
    return Finding(
        "stalled-sum",
        length,
        f"A running sum stalls at {_at(site)}: it is rounded to {scene.format} {length:,} times,"
        " and loses more of each term as it grows. Keep the total in f32.",
    )


def bias_of(site: Site) -> str | None:
    """The side to which nearly all of its errors fall, if there is one."""
    if site.exact is None:
        return None
    errors = finite_part(site.rounded - site.exact)
    if errors.count_nonzero() < _BIAS_SAMPLES or len(site.exact.unique()) < _BIAS_SAMPLES:
        return None
    outward, upward = ((errors * s).sum() / errors.abs().sum() for s in (site.exact.sign(), 1))
    sides = {"toward zero": -outward, "away from zero": outward, "down": -upward, "up": upward}
    return next((side for side, bias in sides.items() if bias > _BIAS), None)


def one_sided(scene: Scene) -> Finding | None:
    if scene.site.op in _ADDING or not (side := bias_of(scene.site)):
        return None
    return Finding(
        "one-sided-rounding",
        len(scene.calls),
        f"One-sided rounding at {_at(scene.site)}: it always goes {side}, so its errors add up"
        " where others cancel. Round to nearest, as to() does.",
    )


def _amplifier(scene: Scene) -> tuple[list[Site], float]:
    """The way to the op soon after that enlarges the relative error most, and by how much."""
    site, floor = scene.site, rounding_error(scene.dtype)
    ways = {site: [site]}
    for other in scene.sites:
        near = min((ways[s] for s in other.sources if s in ways), key=len, default=None)
        if near and len(near) <= _REACH:
            ways.setdefault(other, [*near, other])
    worst = max(list(ways)[1:], key=lambda other: other.gain(floor), default=site)
    return ways[worst], worst.gain(floor)


def way_to_amplifier(scene: Scene) -> list[str]:
    """The modules from a rounding to the op that enlarges it, if that is in another."""
    way, gain = _amplifier(scene)
    is_apart = gain >= _GAIN and way[-1].module != scene.site.module
    return [site.module for site in way] if is_apart else []


def _amplified(scene: Scene) -> Finding | None:
    site, ((*_, worst), gain) = scene.site, _amplifier(scene)
    if worst is site or gain < _GAIN:
        return None
    times = f"{rough(gain)} times"
    if worst.op in _CANCELLING or "norm" in worst.op:
        return Finding(
            "cancellation",
            len(scene.calls),
            f"Cancellation at {_at(worst)}: it subtracts nearly equal values, which makes the"
            f" rounding of {_at(site, worst)} {times} larger. Use f32 up to there, or"
            " centre the values first.",
        )
    return Finding(
        "amplified-rounding",
        len(scene.calls),
        f"The rounding of {_at(site)} is made {times} larger by {_at(worst, site)}."
        " Use f32 up to there.",
    )


def _coarse(scene: Scene) -> Finding:
    site, unit = scene.site, torch.finfo(scene.dtype).eps
    if site.exact is None:
        return Finding("coarse-rounding", 1, f"The output is sensitive to {_at(site)}.")
    own, largest = distance(site.rounded, site.exact), float(finite_part(site.exact).abs().max())
    if own > unit:
        return Finding(
            "inaccurate-op",
            len(scene.calls),
            f"The kernel of {_at(site)} is {percent(own)} off, which is more than a rounding of its"
            " result. Call it in f32.",
        )
    step = unit * 2 ** (int(torch.frexp(torch.tensor(largest)).exponent) - 1)
    return Finding(
        "coarse-rounding",
        len(scene.calls),
        f"The results of {_at(site)} reach about {rough(largest)}, where {scene.format} has steps"
        f" of {rough(step)}. That is too coarse for what is made of them.",
    )


_REASONS: tuple[Callable[[Scene], Finding | None], ...] = (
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


def reason(scene: Scene) -> Finding:
    """The first that holds: the list goes from the most specific to the least."""
    return next(filter(None, (test(scene) for test in _REASONS)), None) or _coarse(scene)


def evidence(scene: Scene) -> Evidence:
    found = reason(scene).id
    if found in ("overflow", "colliding-integers", "stalled-sum"):
        return Evidence.MALPRACTICE
    if found in ("cancellation", "amplified-rounding"):
        # Every norm enlarges the rounding of the layer before it somewhat.
        is_own = _amplifier(scene)[0][-1].module == scene.site.module
        return Evidence.CAUSE if is_own else Evidence.NONE
    # Every model has its weights, its inputs and its norms' running statistics rounded.
    is_usual = scene.site.op in ("weight", "input") or "running_" in (scene.site.tensor or "")
    return Evidence.NONE if is_usual or found == "coarse-rounding" else Evidence.CAUSE


def not_finite(site: Site, count: int) -> Finding:
    return Finding(
        "not-finite",
        count,
        f"The output has {counted(count, 'NaN or inf', 'NaNs or infs')} where f32 has none."
        f" That begins at {_at(site)}.",
    )


def gaps(sites: Iterable[Site]) -> list[Finding]:
    found = [site for site in sites if site.is_gap]
    places = listed(list({site.op: _at(site) for site in reversed(found)}.values()), 3)
    message = (
        f"Gap: {places} cannot be replayed or differentiated in f32. Shares before it are rough."
    )
    return [Finding("gap", len(found), message)] if found else []


def redraws(sites: Iterable[Site], dtype: Any) -> list[Site]:
    """The random ops that draw other numbers in f32, since their draws depend on the values."""
    return [site for site in sites if site.is_random and site.gain(rounding_error(dtype)) > 2]


def other_draws(site: Site) -> Finding:
    return Finding(
        "unexplained",
        1,
        f"The random draws of {_at(site)} depend on its arguments, so the f32 run drew other"
        " numbers, and the error includes that chance. Trace with that op off, as in eval().",
    )


def own_casts(sites: Sequence[Site]) -> list[Finding]:
    places = listed(list(dict.fromkeys(map(_at, sites))), 2)
    message = (
        f"The model names a narrow format itself, at {places}. The f32 run has f32 there too, so"
        " the error counts that rounding, and is not against what model(x) gives in f32."
    )
    return [Finding("own-cast", len(sites), message)] if sites else []


def near_zero(site: Site, gain: float) -> Finding:
    return Finding(
        "near-zero",
        1,
        f"The terms of {_at(site)} add up to nearly 0, which makes the relative error"
        f" {rough(gain)} times larger. Trace a larger batch, or the values before that sum.",
    )


def unexplained(explained: float, is_erratic: bool, parting: str | None, is_named: bool) -> Finding:
    flaw = "cancel each other" if is_erratic else f"add up to {explained:z.0%}"
    message = f"The shares {flaw}, so they do not explain this error."
    if is_named:
        message = f"The blame rests on a test of the module itself, since the shares {flaw}."
    if parting is not None:
        message += (
            f" The f32 run parts from its replay in {module_text(parting)}: look there for code"
            " that depends on the dtype, or that takes values out of PyTorch."
        )
    return Finding("unexplained", 1, message)


def uncounted_casts(count: int, buffers: Sequence[str], name: str) -> Finding:
    message = (
        f"The cast of the weights is not counted: they came in {name}, so the f32 run has the"
        " same values. Load the model in f32 to count it."
    )
    if buffers:
        message += f" That goes for its buffers too: {listed(buffers, 2)}."
    return Finding("cast-not-counted", count, message)
