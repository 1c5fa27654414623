"""Why a site has a large share: a test for each cause that can be named."""

import math
from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import Any

import torch

from bf16cli.commands.trace import thresholds
from bf16cli.commands.trace.naming import site_text
from bf16cli.commands.trace.sites import Site, rounding_error, share_of
from bf16cli.dispatch.values import NARROW, distance, finite_part
from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.formats.printing import rough
from bf16cli.report.ids import Id
from bf16cli.report.records import Finding
from bf16cli.text import counted, percent

# Past this, every f32 is a whole number.
_F32_INTEGERS = 2**24
_ADDING = ("add", "sub", "rsub", "addcmul", "addmm", "baddbmm", "lerp")
_ACCUMULATING = (*_ADDING, "mul", "to_copy", "copy", "clone")
_CANCELLING = (*_ADDING, "sum", "mean", "mm", "bmm", "convolution", "var", "std", "dot", "mv")
_SCATTERING = (
    "embedding",
    "index_put",
    "index_add",
    "scatter",
    "put",
    "native_layer_norm_backward",
)
_PROBABILITIES = ("sigmoid", "softmax", "exp")
_CAST_IDS = {"weight": Id.ROUNDED_WEIGHT, "buffer": Id.ROUNDED_BUFFER, "input": Id.ROUNDED_INPUT}
_CAST_ADVICE = {
    "weight": "",
    "buffer": (
        " to() casts buffers too: keep this one in f32, or compute it in forward. A loader such as"
        " from_pretrained(dtype=) may do so already. To trace that model, load it that way."
    ),
    "input": " Pass it in f32, and cast it once it is centred, scaled or embedded.",
}


class CauseStrength(Enum):
    """How strongly what is found at an op suggests a fault, apart from the op's share."""

    # Only a rounding. In a deep model the output may be sensitive to any one.
    NONE = auto()
    # Something that enlarges the rounding, such as a cancellation.
    CAUSE = auto()
    # What correct code never does, such as an overflow, even if its effect is small here.
    DEFECT = auto()


class BiasDirection(Enum):
    TOWARD_ZERO = "toward zero"
    AWAY_FROM_ZERO = "away from zero"
    DOWN = "down"
    UP = "up"


@fast_dataclass
class BlamedCalls:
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


def overflow(blamed: BlamedCalls) -> Finding | None:
    site = blamed.site
    if not site.overflows:
        return None
    wider = "f32 or bf16" if blamed.format == "f16" else "f32"
    largest = torch.finfo(blamed.dtype).max
    others = sum(bool(other.overflows) for other in blamed.sites) - 1
    more = f" It also overflows in {counted(others, 'other place')}." if others > 0 else ""
    return Finding(
        Id.OVERFLOW,
        site.overflows,
        f"Overflow at {site_text(site)}: {counted(site.overflows, 'value is', 'values are')} too"
        f" large for {blamed.format}, which ends at {rough(largest)}. The largest is"
        f" {rough(site.peak)}."
        f"{more} Scale them down, or compute this in {wider}.",
    )


def complex_cast(blamed: BlamedCalls) -> Finding | None:
    if not blamed.site.drops_imaginary:
        return None
    return Finding(
        Id.COMPLEX_CAST,
        len(blamed.calls),
        f"The cast to {blamed.format} drops the imaginary part of {blamed.site.tensor}: to() casts"
        " complex tensors too. Keep it as a plain attribute, or compute it in forward.",
    )


def _flipped_at_worst_call(blamed: BlamedCalls) -> Finding | None:
    calls = [call for call in blamed.calls if call.decisions]
    return flipped_decisions(calls) if blamed.site.flips else None


def flipped_decisions(calls: Sequence[Site]) -> Finding:
    flips, decisions = sum(s.flips for s in calls), sum(s.decisions for s in calls)
    others = f" and {counted(len(calls) - 1, 'other call')}" if len(calls) > 1 else ""
    return Finding(
        Id.FLIPPED_DECISION,
        flips,
        f"{flips:,} of {counted(decisions, 'decision')} of {site_text(calls[0])}{others} go the"
        f" other way in f32, which is {percent(max(share_of(calls), 0))} of the error. Fewer flip"
        " if its input is computed in f32, but any earlier error can flip a near tie.",
    )


def rounded_tensor(blamed: BlamedCalls) -> Finding | None:
    site = blamed.site
    if not site.tensor:
        return None
    return Finding(
        _CAST_IDS[site.op],
        len(blamed.calls),
        f"The cast to {blamed.format} rounds {site.tensor}, and the output needs its digits."
        + _CAST_ADVICE[site.op],
    )


def underflow(blamed: BlamedCalls) -> Finding | None:
    site, smallest = blamed.site, torch.finfo(blamed.dtype).smallest_normal
    if site.exact is None:
        return None
    errors = finite_part(site.rounded / site.exact - 1).abs()
    is_lost = (site.exact.abs() < smallest) & (errors > torch.finfo(blamed.dtype).eps)
    part = float(is_lost.sum() / site.exact.count_nonzero().clamp_min(1))
    if part < thresholds.MIN_UNDERFLOW_FRACTION:
        return None
    return Finding(
        Id.UNDERFLOW,
        len(blamed.calls),
        f"Underflow at {site_text(site)}: about {part:.0%} of its values are under"
        f" {rough(smallest)}, where {blamed.format} loses digits and then gives 0. Scale them up,"
        " or use f32 here.",
    )


def colliding_integers(blamed: BlamedCalls) -> Finding | None:
    site, limit = blamed.site, 2 / torch.finfo(blamed.dtype).eps
    if site.exact is None or site.op == "weight" or not torch.equal(site.exact, site.exact.round()):
        return None
    # Large rounded values are whole numbers too, but true integers come with no error.
    if any(source.accumulated_error for source in site.sources):
        return None
    if not limit < (largest := float(site.exact.abs().max())) < _F32_INTEGERS:
        return None
    return Finding(
        Id.COLLIDING_INTEGERS,
        len(blamed.calls),
        f"Integers collide at {site_text(site)}: they reach about {largest:,.0f}, and"
        f" {blamed.format} has every integer only up to {limit:,.0f}. Keep positions and counts as"
        " integers or in f32.",
    )


def saturated_probability(blamed: BlamedCalls) -> Finding | None:
    """A probability that rounds to 1, which matters only to a loss that takes log(1 - p)."""
    site = blamed.site
    if site.exact is None or site.exact.min() < 0 or site.exact.max() > 1:
        return None
    if site.op not in _PROBABILITIES and not any(s.op in _PROBABILITIES for s in site.sources):
        return None
    last = 1 - torch.finfo(blamed.dtype).eps / 2
    if not ((site.rounded >= last) & (site.exact != site.rounded)).any():
        return None
    return Finding(
        Id.SATURATED_PROBABILITY,
        len(blamed.calls),
        f"Probabilities saturate at {site_text(site)}: {blamed.format} has no value between"
        f" {last:.4f} and 1, so 1 - p is far off, or 0. Compute them in f32, or give the loss the"
        " logits.",
    )


def stalled_scatter(blamed: BlamedCalls) -> Finding | None:
    """A kernel that adds many terms into a few places, and rounds after each."""
    site = blamed.site
    if not site.op.startswith(_SCATTERING) or site.exact is None:
        return None
    if (own := distance(site.rounded, site.exact)) <= torch.finfo(blamed.dtype).eps:
        return None
    return Finding(
        Id.STALLED_SUM,
        len(blamed.calls),
        f"A sum stalls inside {site_text(site)}: the kernel adds its terms up in {blamed.format},"
        f" and its result is {percent(own)} off.",
    )


def _longest_chain(blamed: BlamedCalls) -> int:
    """How many of the calls feed one into the next, with only plain arithmetic between them."""
    calls = {call for call in blamed.calls if call.module == blamed.site.module}
    lengths: dict[Site, int] = {}
    for site in blamed.sites:
        before = [lengths[source] for source in set(site.sources) if source in lengths]
        if before or site in calls:
            # A running sum has one total, and each term is fresh or made by a single call. In a
            # residual stream or a recurrent cell, the term is computed from the total too.
            has_one_total = sum(length != 1 for length in before) <= 1
            goes_on = site.op in _ACCUMULATING and has_one_total
            lengths[site] = max(before, default=0) + (site in calls) if goes_on else 0
    return max(lengths.values(), default=0)


def stalled_sum(blamed: BlamedCalls) -> Finding | None:
    if (length := _longest_chain(blamed)) < thresholds.MIN_RUNNING_SUM_LENGTH:
        return None
    return Finding(
        Id.STALLED_SUM,
        length,
        f"A running sum stalls at {site_text(blamed.site)}: it is rounded to {blamed.format}"
        f" {length:,} times, and loses more of each term as it grows. Keep the total in f32.",
    )


def bias_of(site: Site) -> BiasDirection | None:
    """The side to which nearly all of its errors fall, if there is one."""
    if site.exact is None:
        return None
    errors = finite_part(site.rounded - site.exact)
    least = thresholds.MIN_BIAS_SAMPLES
    if errors.count_nonzero() < least or len(site.exact.unique()) < least:
        return None
    total = errors.abs().sum()
    outward, upward = (errors * site.exact.sign()).sum() / total, errors.sum() / total
    sides = {
        BiasDirection.TOWARD_ZERO: -outward,
        BiasDirection.AWAY_FROM_ZERO: outward,
        BiasDirection.DOWN: -upward,
        BiasDirection.UP: upward,
    }
    return next((side for side, bias in sides.items() if bias > thresholds.MIN_BIAS), None)


def one_sided_rounding(blamed: BlamedCalls) -> Finding | None:
    if blamed.site.op in _ADDING or not (side := bias_of(blamed.site)):
        return None
    return Finding(
        Id.ONE_SIDED_ROUNDING,
        len(blamed.calls),
        f"One-sided rounding at {site_text(blamed.site)}: it always goes {side.value}, so its"
        " errors add up where others cancel. Round to nearest, as to() does.",
    )


def amplifier(blamed: BlamedCalls) -> tuple[list[Site], float]:
    """The path from the site to the nearby op that most enlarges the error, and that op's gain."""
    site, floor = blamed.site, rounding_error(blamed.dtype)
    paths = {site: [site]}
    for other in blamed.sites:
        leading_here = [paths[source] for source in other.sources if source in paths]
        shortest = min(leading_here, key=len, default=None)
        # After a NaN or an inf, the error of the values that are left says nothing.
        if (
            shortest
            and len(shortest) <= thresholds.MAX_OPS_TO_AMPLIFIER
            and not other.reads_not_finite
        ):
            paths.setdefault(other, [*shortest, other])
    worst = max(list(paths)[1:], key=lambda other: other.gain(floor), default=site)
    return paths[worst], worst.gain(floor)


def path_to_amplifier(blamed: BlamedCalls) -> list[str]:
    """The modules from a rounding to the op that enlarges it, if that is in another module."""
    path, gain = amplifier(blamed)
    is_apart = gain >= thresholds.AMPLIFYING_GAIN and path[-1].module != blamed.site.module
    return [site.module for site in path] if is_apart else []


def amplified_rounding(blamed: BlamedCalls) -> Finding | None:
    path, gain = amplifier(blamed)
    site, worst = blamed.site, path[-1]
    if worst is site or gain < thresholds.AMPLIFYING_GAIN:
        return None
    times = f"{rough(gain)} times"
    if worst.op in _CANCELLING or "norm" in worst.op:
        return Finding(
            Id.CANCELLATION,
            len(blamed.calls),
            f"Cancellation at {site_text(worst)}: it subtracts nearly equal values, which makes"
            f" the rounding of {site_text(site, worst)} {times} larger. Use f32 up to there, or"
            " centre the values first.",
        )
    return Finding(
        Id.AMPLIFIED_ROUNDING,
        len(blamed.calls),
        f"The rounding of {site_text(site)} is made {times} larger by {site_text(worst, site)}."
        " Use f32 up to there.",
    )


def coarse_rounding(blamed: BlamedCalls) -> Finding:
    """The cause of last resort, or else `inaccurate-op` if the op is off by over an epsilon."""
    site, epsilon = blamed.site, torch.finfo(blamed.dtype).eps
    if site.exact is None:
        return Finding(Id.COARSE_ROUNDING, 1, f"The output is sensitive to {site_text(site)}.")
    own, largest = distance(site.rounded, site.exact), float(finite_part(site.exact).abs().max())
    if own > epsilon:
        return Finding(
            Id.INACCURATE_OP,
            len(blamed.calls),
            f"The kernel of {site_text(site)} is {percent(own)} off, which is more than a rounding"
            " of its result. Call it in f32.",
        )
    step = epsilon * 2 ** (math.frexp(largest)[1] - 1)
    return Finding(
        Id.COARSE_ROUNDING,
        len(blamed.calls),
        f"The results of {site_text(site)} reach about {rough(largest)}, where one ULP of"
        f" {blamed.format} is {rough(step)}. That is too coarse for the ops that use them.",
    )


_CAUSES: tuple[Callable[[BlamedCalls], Finding | None], ...] = (
    complex_cast,
    overflow,
    _flipped_at_worst_call,
    underflow,
    colliding_integers,
    rounded_tensor,
    stalled_sum,
    one_sided_rounding,
    amplified_rounding,
)


def cause_of(blamed: BlamedCalls) -> Finding:
    """The first cause that applies. The list goes from the most specific to the least."""
    return next(filter(None, (test(blamed) for test in _CAUSES)), None) or coarse_rounding(blamed)


def strength_of(blamed: BlamedCalls) -> CauseStrength:
    found = cause_of(blamed).id
    if found in (Id.OVERFLOW, Id.COLLIDING_INTEGERS, Id.STALLED_SUM):
        return CauseStrength.DEFECT
    if found in (Id.CANCELLATION, Id.AMPLIFIED_ROUNDING):
        # Every norm enlarges the rounding of the layer before it somewhat, so an amplifier in
        # another module does not count.
        is_own = amplifier(blamed)[0][-1].module == blamed.site.module
        return CauseStrength.CAUSE if is_own else CauseStrength.NONE
    # Every model has its weights, its inputs and its norms' running statistics rounded.
    is_usual = blamed.site.op in ("weight", "input") or "running_" in (blamed.site.tensor or "")
    return CauseStrength.NONE if is_usual or found == Id.COARSE_ROUNDING else CauseStrength.CAUSE
