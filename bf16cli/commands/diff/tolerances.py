"""How far apart two tensors may be, given the noise of the reference's."""

import math

import numpy as np

from bf16cli.commands.diff import thresholds
from bf16cli.commands.diff.recorded import Output

_MANTISSA_BITS = {"bf16": 7, "f16": 10, "f32": 23, "f64": 52}
# From here on a value is taken for a mask. Its square is still finite in f32.
HUGE = 1e18


def one_rounding(dtype: str) -> float:
    """About the relative L2 error that rounding a tensor once gives."""
    return 2.0 ** -(_MANTISSA_BITS[dtype] + 2)


def noise_in(dtype: str, noise: float, noise_dtype: str) -> float:
    """The noise that a tensor would have in `dtype`, if it has `noise` in `noise_dtype`."""
    scaled = noise * one_rounding(dtype) / one_rounding(noise_dtype) if math.isfinite(noise) else 0
    return max(scaled, one_rounding(dtype))


def fine_tolerance(noise: float, noise_dtype: str) -> float:
    """For two shadows that have no rounding of a narrow format in them."""
    allowed = noise_in("bf16", noise, noise_dtype) * thresholds.SHARE_OF_NOISE
    return min(max(allowed, thresholds.MIN_TOLERANCE), thresholds.MAX_TOLERANCE)


def allowed_error(noise: float, noise_dtype: str, dtypes: tuple[str, ...]) -> float:
    """How far off a tensor may be that was computed in the coarsest of `dtypes`."""
    expected = noise_in(max(dtypes, key=one_rounding), noise, noise_dtype)
    return max(thresholds.TIMES_THE_NOISE * expected, thresholds.MIN_TOLERANCE)


def row_distances(values: np.ndarray, reference: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The norms of each row's difference and of the reference's row.

    A NaN, an inf or a mask's huge value counts for nothing where both sides have it.
    """
    with np.errstate(all="ignore"):
        is_special = ~(np.abs(reference) < HUGE)
        difference = values - reference
        if is_special.any():
            both_nan = np.isnan(values) & np.isnan(reference)
            both_huge = (np.abs(values) >= HUGE) & (np.sign(values) == np.sign(reference))
            difference = np.where(is_special, np.where(both_nan | both_huge, 0, np.inf), difference)
            reference = np.where(is_special, 0, reference)
        return np.nan_to_num(_norms(difference), nan=np.inf, posinf=np.inf), _norms(reference)


def _usual_norm(norms: np.ndarray) -> float:
    """The median, so that a few large rows hide nothing in the others.

    But most rows may be what is left of a cancellation, so it is at most a cliff below the rms.
    """
    median = np.median(norms[norms > 0]) if norms.any() else 0
    rms = np.sqrt(np.mean(norms**2))
    return float(np.clip(median, rms / 2**thresholds.CLIFF, rms))


def _shares(parts: np.ndarray, wholes: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        return np.where(parts > 0, parts / wholes, 0)


def worst_row(values: np.ndarray, reference: np.ndarray, least_width: int) -> float:
    """Each row's distance is taken over its own norm, or over a usual row's if that is larger."""
    apart, norms = row_distances(values, reference)
    if (joined := -(-least_width // reference.shape[1])) > 1:
        starts = np.arange(0, max(len(apart) - joined + 1, 1), joined)
        apart, norms = (np.sqrt(np.add.reduceat(each**2, starts)) for each in (apart, norms))
    return float(_shares(apart, np.maximum(norms, _usual_norm(norms))).max())


def judged_rows(
    values: np.ndarray, reference: Output, noise_dtype: str, tolerance: float
) -> tuple[float, float]:
    """The gap of the worst row and its limit, where no row's size or noise excuses another row.

    A small row is judged by its own norm, unless its error shows that it is what is left of a
    cancellation. `tolerance` is for the output as a whole, and no row gets more.
    """
    apart, norms = row_distances(values, reference.wide)
    errors, usual = row_distances(reference.judged, reference.wide)[0], _usual_norm(norms)
    scales = np.maximum(norms, usual)
    noise = max(float(np.median(_shares(errors, norms))), one_rounding(noise_dtype))
    is_own = (norms > usual * thresholds.MIN_TOLERANCE) & np.isfinite(errors)
    scales[is_own] = np.clip(errors[is_own] / noise, norms[is_own], scales[is_own])
    gaps, limits = _shares(apart, scales), np.full(len(norms), tolerance)
    if len(norms) >= thresholds.FEW_ROWS and noise < math.inf:
        times = np.maximum(_shares(errors, scales) / noise, 1) * thresholds.TIMES_THE_NOISE
        own = times * noise_in("bf16", noise, noise_dtype) * thresholds.SHARE_OF_NOISE
        limits = np.clip(own, thresholds.MIN_TOLERANCE, tolerance)
    if (gaps <= limits).all():
        return float(gaps.max()), tolerance
    worst = (gaps / limits).argmax()
    return float(gaps[worst]), float(limits[worst])


def distance(values: np.ndarray, reference: np.ndarray) -> float:
    """The relative L2 distance."""
    with np.errstate(all="ignore"):
        apart, size = (float(np.linalg.norm(each)) for each in (values - reference, reference))
    # Squares in f32 are quicker, but they can overflow or underflow.
    if apart < HUGE and 1 / HUGE**0.5 < size < HUGE:
        return apart / size
    apart, size = (float(_norms(each.ravel())) for each in row_distances(values, reference))
    return apart / size if size and apart < math.inf else math.inf if apart else 0.0


def _norms(rows: np.ndarray) -> np.ndarray:
    squares = np.einsum("...i,...i->...", *[np.atleast_1d(rows)] * 2, dtype=np.float64)
    return np.asarray(np.sqrt(squares))
