"""Measures the rounding noise that an output shows, from which `compare` takes its error bound.

A sum that cancels has the error of its large terms, so a small result may be wholly wrong in a
correct kernel. But then the results that are a little larger show the same error. If they are
right, nothing excuses the small one.

An element's size is its reference, or the typical magnitude in its row if that is larger. Its
octave is the number of factors of two by which its reference lies under its size.
"""

import numpy as np

from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.formats.arrays import Array, spacing
from bf16cli.formats.elements import F32, Format
from bf16cli.reference import thresholds
from bf16cli.stats.sums import how_many

# The last octave holds all smaller references too, which lie under f32's last bit of their size.
_LAST_OCTAVE = 24


def _octaves(exact: Array, sizes: Array) -> Array:
    shares = np.fmax(np.abs(exact) / sizes, 2.0**-_LAST_OCTAVE).clip(max=1)
    # The exponent's field of an f64 value is 1023 at 1, and one less in each octave below.
    octaves: Array = 1023 - (shares.view(np.int64) >> 52)
    return octaves


@fast_dataclass
class ShownNoise:
    # For each octave, the error that is allowed there, as a share of the size.
    shares: Array
    fmt: Format

    def allowed(self, exact: Array, sizes: Array) -> Array:
        """The largest error of each element that this noise accounts for."""
        errors: Array = np.maximum(
            self.shares[_octaves(exact, sizes)] * sizes, self.shares[0] * np.abs(exact)
        )
        # The result is rounded after that.
        return np.where(errors > 0, errors + spacing(exact, self.fmt) / 2, 0)


def shown_noise(
    got: Array, exact: Array, sizes: Array, fmt: Format, max_rounding: float
) -> ShownNoise:
    """From a fair sample. A relative error over `max_rounding` is a sign that a sum cancelled."""
    usable = np.flatnonzero(np.isfinite(got + exact) & (sizes > 0))
    large_first = usable[np.argsort(-np.abs(exact[usable]) / sizes[usable])]
    got, exact, sizes = got[large_first], exact[large_first], sizes[large_first]
    # The least that the kernel can have erred before it rounded its result.
    errors = (np.abs(got - exact) - spacing(got, fmt) / 2).clip(0)
    shares, is_cancelled = errors / sizes, errors > max_rounding * np.abs(exact)
    # Where each octave begins, in that order.
    starts = np.searchsorted(_octaves(exact, sizes), np.arange(_LAST_OCTAVE + 1))

    tail_factor = thresholds.F32_TAIL_FACTOR if fmt is F32 else 1
    first_small = thresholds.LARGE_OCTAVES + 1
    allowed = [_allowed_if_large(shares, starts[first_small], fmt, tail_factor)] * first_small
    allowed += [
        _allowed_if_small(shares, is_cancelled, starts, octave)
        for octave in range(first_small, _LAST_OCTAVE + 1)
    ]
    noise = ShownNoise(tail_factor * np.array(allowed), fmt)

    # A small output has too few small results to show their noise. So if it is noisy, and just one
    # element stands out, that one may err as a large element may.
    is_beyond = np.abs(got - exact) > noise.allowed(exact, sizes)
    is_beyond &= errors >= spacing(exact, fmt)
    # Smaller results are no sign of noise, since it may be that one's error which excuses theirs.
    is_noisy = errors[: is_beyond.argmax()].any() if got.size else False
    if got.size <= thresholds.LARGER_ELEMENTS and how_many(is_beyond) == 1 and is_noisy:
        return ShownNoise(np.maximum(noise.shares, noise.shares[0]), fmt)
    return noise


def _allowed_if_large(shares: Array, large_count: int, fmt: Format, tail_factor: float) -> float:
    """A large element may err some times as much as most of the large ones do, or most of all."""
    if shares.size < thresholds.FEW_RESULTS:
        # Half an epsilon is the rounding of the result, which `allowed` adds.
        before_rounding = (thresholds.EPSILONS_OF_FEW - 0.5) * fmt.epsilon
        return max(before_rounding, thresholds.F32_NOISE / tail_factor)
    return tail_factor * max(
        times * float(np.quantile(some, quantile, method="lower"))
        for some in (shares, shares[: max(thresholds.FEW_RESULTS, large_count)])
        for quantile, times in thresholds.TIMES_THE_QUANTILES.items()
    )


def _allowed_if_small(shares: Array, is_cancelled: Array, starts: Array, octave: int) -> float:
    """A small element may err some times as much as the worst of the next larger ones."""
    most = thresholds.LARGER_ELEMENTS
    asked = min(most, max(thresholds.FEW_RESULTS, int(shares.size * thresholds.LARGER_SHARE)))
    # That many elements, or the whole octave above if it has more.
    stop = starts[octave]
    start = max(0, min(stop - asked, starts[octave - 1]))
    counts = np.ones(stop - start, bool)
    by_chance = shares.size * 2.0 ** (1 - octave)
    if shares.size - stop > thresholds.MORE_THAN_CHANCE + thresholds.TIMES_CHANCE * by_chance:
        # So many small results are small by nature, and did not cancel. The error of a much larger
        # result then says nothing about them, unless that result cancelled itself.
        is_related = np.arange(start, stop) >= starts[max(0, octave - thresholds.UNRELATED_OCTAVES)]
        counts = is_related | is_cancelled[start:stop]
    # The worst of fewer errors is smaller, so the factor grows: it doubles for a 16th as many.
    times = thresholds.TIMES_THE_LARGER * (most / asked) ** (1 / 4)
    return float(times * shares[start:stop].max(initial=0, where=counts))
