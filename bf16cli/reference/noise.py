"""The rounding noise that an output shows, from which `compare` takes each element's allowance.

A sum that cancels has the error of its large terms, so a small result may be wholly wrong in a
sound kernel. But then the results that are a little larger show the same error. If they are right,
nothing excuses the small one.
"""

import numpy as np

from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.formats.arrays import Array, spacing
from bf16cli.formats.elements import F32, Format
from bf16cli.reference.base import EPSILONS_OF_FEW, FEW_RESULTS
from bf16cli.stats.sums import how_many

# An f32 sum of 65,536 terms errs by about 2^-24 times the root of their count, times their norm.
F32_NOISE = 2.0**-16
# Results are grouped by how many octaves they lie under their size. The last group has the rest.
_OCTAVES = 24
# The results within this many octaves of their size are the large ones.
_LARGE = 1
# A large result may err 16 times as much as 95% of them or of all do, or 8 times as much as
# 99%. PyTorch's gradient of log_softmax, whose errors have long tails, reaches about half of that.
_TIMES_THE_QUANTILES = {0.95: 16, 0.99: 8}
# A small result may err this many times as much as the worst of the next 256 larger ones, and twice
# that if only 16 are taken. Of 16 normal errors the worst is about 2 standard deviations, of 256 it
# is 3, and of 100 million 6. The rest is for longer tails.
_TIMES_THE_NEXT, _FEWEST_NEXT, _MOST_NEXT = 4, 16, 256
# In f32 nothing hides how much one row cancels more than another, so its errors have longer tails.
_LONGER_IN_F32 = 8
# Results over this many octaves larger show only their own relative error, not a noise in common.
_GAP = 4
# By chance, a share of about 2^-k of the results lie k octaves under their size. This many times
# that, and so many more, are small by nature, as scores are beside boxes.
_TIMES_CHANCE, _MORE_THAN_CHANCE = 4, 2


def _octaves(exact: Array, sizes: Array) -> Array:
    under = np.nan_to_num(np.ceil(-np.log2(np.abs(exact) / sizes)), nan=_OCTAVES)
    octaves: Array = under.clip(0, _OCTAVES).astype(np.intp)
    return octaves


@fast_dataclass
class ShownNoise:
    # For each octave, the error that is allowed there, as a share of the size.
    shares: Array
    fmt: Format

    @classmethod
    def of(cls, got: Array, exact: Array, sizes: Array, fmt: Format, most: float) -> "ShownNoise":
        """From a fair sample. `most` is the relative error that no cancellation is needed for."""
        usable = np.isfinite(got + exact) & (sizes > 0)
        got, exact, sizes = got[usable], exact[usable], sizes[usable]
        falling = np.argsort(-np.abs(exact) / sizes)
        got, exact, sizes = got[falling], exact[falling], sizes[falling]
        # The least that the kernel erred before it rounded its result.
        errors = (np.abs(got - exact) - spacing(got, fmt) / 2).clip(0)
        shares, is_cancelled = errors / sizes, errors > most * np.abs(exact)
        # How many results lie in the octaves above each.
        above = np.searchsorted(_octaves(exact, sizes), np.arange(_OCTAVES + 1))
        allowed, wanted = np.zeros(_OCTAVES + 1), np.clip(got.size // 4, _FEWEST_NEXT, _MOST_NEXT)
        times_the_next = _TIMES_THE_NEXT * (_MOST_NEXT / wanted) ** (1 / 4)
        for octave in range(_LARGE + 1, _OCTAVES + 1):
            stop = above[octave]
            start = max(0, min(stop - wanted, above[octave - 1]))
            counts = np.ones(stop - start, bool)
            if got.size - stop > _MORE_THAN_CHANCE + _TIMES_CHANCE * got.size * 2.0 ** (1 - octave):
                is_near = np.arange(start, stop) >= above[max(0, octave - _GAP)]
                counts = is_near | is_cancelled[start:stop]
            allowed[octave] = times_the_next * shares[start:stop].max(initial=0, where=counts)
        longer = _LONGER_IN_F32 if fmt is F32 else 1
        if got.size < FEW_RESULTS:
            # The last of the roundings is the result's own.
            allowed[: _LARGE + 1] = max((EPSILONS_OF_FEW - 0.5) * fmt.epsilon, F32_NOISE / longer)
        else:
            allowed[: _LARGE + 1] = longer * max(
                times * np.quantile(some, quantile, method="lower")
                for some in (shares, shares[: max(FEW_RESULTS, above[_LARGE + 1])])
                for quantile, times in _TIMES_THE_QUANTILES.items()
            )
        noise = cls(longer * allowed, fmt)
        # A small output has too few small results to show their noise, so one may stand out.
        is_beyond = np.abs(got - exact) > noise.allowed(exact, sizes)
        is_beyond &= errors >= spacing(exact, fmt)
        is_alone = got.size <= _MOST_NEXT and how_many(is_beyond) == 1 < how_many(errors)
        return cls(np.maximum(noise.shares, noise.shares[0]), fmt) if is_alone else noise

    def allowed(self, exact: Array, sizes: Array) -> Array:
        """The largest error of each element that this noise accounts for."""
        errors: Array = np.maximum(
            self.shares[_octaves(exact, sizes)] * sizes, self.shares[0] * np.abs(exact)
        )
        # The result is rounded after that.
        return np.where(errors > 0, errors + spacing(exact, self.fmt) / 2, 0)
