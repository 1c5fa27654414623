"""Keeps a mask's value, or any other outlier, from setting the scale for the rest of an output."""

import numpy as np

from bf16cli.commands.diff import thresholds
from bf16cli.commands.diff.pairing.paired import Pair, selected
from bf16cli.commands.diff.record import Sides
from bf16cli.commands.diff.tolerances import HUGE, distance


def _cuts(sizes: np.ndarray) -> list[float]:
    """The powers of two that part larger values from far smaller ones, in rising order."""
    exponents = np.frexp(sizes)[1]
    least = int(exponents.min())
    counts = np.bincount(exponents - least)
    filled = np.flatnonzero(counts)
    below, empty = np.cumsum(counts[filled]), np.diff(filled) - 1
    # By chance, n values lie k binades below all the others about once in 2**(n*k) times.
    is_cliff = (empty >= thresholds.CLIFF) & (below[:-1] * empty >= thresholds.CLIFF**2)
    cuts = set(filled[:-1][is_cliff].tolist())
    far = filled[np.searchsorted(below, len(sizes) / 2)] + int(np.log2(thresholds.OUTLIER))
    cuts |= {int(far)} if far < filled[-1] else set()
    return [2.0 ** (cut + least) for cut in sorted(cuts)]


def levelled(pair: Pair) -> Pair:
    """Each group of values of like size is divided by its rms, on both sides alike."""
    if (rows := pair.rows) is None or rows.a.is_discrete or rows.b.is_discrete:
        return pair
    is_zero = rows.a.wide == 0
    wide = np.where(is_zero, rows.b.wide, rows.a.wide)
    sizes = np.where(np.abs(wide) < HUGE, np.abs(wide), 0)
    if not sizes.any() or not (cuts := _cuts(sizes[sizes > 0])):
        return pair
    narrow = np.where(is_zero, rows.b.judged, rows.a.judged)

    def is_resolved(cut: float) -> bool:
        """What is left of a cancellation is not: the narrow run has other values there."""
        at = (sizes > 0) & (sizes < cut)
        return distance(narrow[at], wide[at]) < thresholds.MAX_GAP_OF_COUNTERPARTS

    groups, scales = np.digitize(sizes, list(filter(is_resolved, cuts))), np.ones_like(sizes)
    # One side may flush to zero what is tiny in any unit.
    floor = min(float(sizes.max()), 1.0) * thresholds.MIN_TOLERANCE
    for group in np.unique(groups[sizes > 0]):
        values = sizes[(groups == group) & (sizes > 0)].astype(np.float64)
        scales[groups == group] = max(np.sqrt(np.mean(values**2)), floor)
    scales[~(np.abs(wide) < HUGE)] = 1

    def divided(values: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            return np.asarray(values / scales)

    return pair._replace(rows=Sides(selected(rows.a, divided), selected(rows.b, divided)))
