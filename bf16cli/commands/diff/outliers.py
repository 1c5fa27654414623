"""Keeps a mask's value, or any other outlier, from setting the scale for the rest of an output."""

import numpy as np

from bf16cli.commands.diff import thresholds
from bf16cli.commands.diff.pairing.paired import Pair, selected
from bf16cli.commands.diff.record import Sides
from bf16cli.commands.diff.recorded import Output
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


def _with_one_ban(rows: Sides[Output]) -> Sides[Output] | None:
    """If each side fills the same places with a very low value of its own, both become -inf."""
    a, b = rows.a.wide, rows.b.wide
    least = a.min(), b.min()
    if least[0] == least[1] or not all(each < -thresholds.OUTLIER for each in least):
        return None
    is_banned = a == least[0]
    rest = np.abs(a[~is_banned])
    if not rest.size or not np.array_equal(is_banned, b == least[1]):
        return None
    if not max(least) < -thresholds.OUTLIER * rest.max():
        return None

    def ban(values: np.ndarray) -> np.ndarray:
        return np.where(is_banned, -np.inf, values)

    return Sides(selected(rows.a, ban), selected(rows.b, ban))


def _scales(rows: Sides[Output]) -> np.ndarray | None:
    """For each value, the rms of those of like size. None if all are of like size."""
    wide, narrow = rows.a.wide, rows.a.judged
    sizes = np.where(np.abs(wide) < HUGE, np.abs(wide), 0)
    if ((sizes == 0) | (sizes == sizes.max())).all() and sizes.max() > thresholds.OUTLIER:
        # A has only a mask and zeros, so B's values must tell what the rest is.
        wide = narrow = np.where(wide == 0, rows.b.wide, wide)
        sizes = np.where(np.abs(wide) < HUGE, np.abs(wide), 0)
    # A tiny value that no rounding has touched may be f32's noise around an exact zero.
    floor = min(float(sizes.max()), 1.0) * thresholds.MIN_TOLERANCE
    counts = (sizes > floor) | ((sizes > 0) & (narrow != wide))

    def is_resolved(cut: float) -> bool:
        """What is left of a cancellation is not: the narrow run has other values there."""
        at = counts & (sizes < cut)
        return distance(narrow[at], wide[at]) < thresholds.MAX_GAP_OF_COUNTERPARTS

    if not counts.any() or not (cuts := list(filter(is_resolved, _cuts(sizes[counts])))):
        return None
    groups, scales = np.digitize(sizes, cuts), np.ones_like(sizes)
    for group in np.unique(groups[counts]):
        values = sizes[(groups == group) & counts].astype(np.float64)
        scales[groups == group] = max(np.sqrt(np.mean(values**2)), floor)
    return scales


def levelled(pair: Pair) -> Pair:
    """Each group of values of like size is divided by its rms, on both sides alike."""
    rows = pair.rows
    if rows is None or rows.a.is_discrete or rows.b.is_discrete or not rows.a.wide.size:
        return pair
    if banned := _with_one_ban(rows):
        pair = pair._replace(rows=(rows := banned), has_other_bans=True)
    if (scales := _scales(rows)) is None:
        return pair

    def divided(values: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            return np.asarray(values / scales)

    scaled = Sides(selected(rows.a, divided), selected(rows.b, divided))
    return pair._replace(rows=scaled, unscaled=rows)
