"""The width of the left-to-right accumulator that would be as wrong as a matmul's output."""

import numpy as np

from bf16cli.commands.check import thresholds
from bf16cli.commands.check.faults.fit import excess
from bf16cli.commands.check.record import EffectiveBits
from bf16cli.formats.arrays import Array, round_array
from bf16cli.formats.elements import Format
from bf16cli.reference.computation import SumsOfProducts

# The rms of a rounding error, in units of 2^-bits times the value, over a binade.
_RMS_ERROR = 0.42
_F32_BITS = 24


def effective_bits(sample: SumsOfProducts, got: Array, fmt: Format) -> EffectiveBits | None:
    exact = sample.exact
    # The error of a one-bit accumulator. Each addition errs in proportion to its partial sum, and
    # those rise in a line to the result, around which they wander by the norm of the terms.
    unit = _RMS_ERROR * np.sqrt(sample.term_count * (sample.sums**2 / 3 + sample.norms**2 / 6))
    usable = np.isfinite(unit + got + round_array(exact, fmt)) & (unit > 0)
    showing = thresholds.MIN_SHOWING_MISMATCHES
    # A lower bound needs twice that many simulated mismatches, and some results never differ.
    if usable.sum() < 3 * showing:
        return None
    exact, unit = exact[usable], unit[usable]
    noise = np.random.default_rng(0).standard_normal(exact.size) * unit

    def errors(values: Array) -> Array:
        relative: Array = np.minimum(excess(values, exact, fmt) / unit, 1)
        return relative

    seen = errors(got[usable])
    is_hidden = np.count_nonzero(seen) < showing
    # If the error is hidden, the answer is the widest accumulator that would surely have shown.
    least_mismatches = 2 * showing if is_hidden else 0
    # Simulate ever narrower accumulators, until one is as wrong as the output.
    for bits in np.arange(_F32_BITS, 1, -0.1).tolist():
        simulated = errors(round_array(exact + noise * 2.0**-bits, fmt))
        if simulated.sum() >= seen.sum() and np.count_nonzero(simulated) >= least_mismatches:
            return EffectiveBits(round(bits, 1), bool(is_hidden or bits == _F32_BITS))
    return None
