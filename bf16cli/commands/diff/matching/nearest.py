"""Finds a near neighbour of each point among others, in time that grows as n log n."""

import numpy as np

# Up to this many pairs of points, all distances are computed.
_MOST_PAIRS = 1 << 23
_LEAF = 8
# A tree misses a neighbour that lies across one of its cuts, and each tree cuts elsewhere.
_TREES = 4
# The work is done for this many distances at a time.
_BATCH = 1 << 20


def _among_all(points: np.ndarray, others: np.ndarray) -> np.ndarray:
    points, others = points.astype(np.float64), others.astype(np.float64)
    halves = np.einsum("ij,ij->i", others, others) / 2
    parts = np.array_split(points, 1 + len(points) * len(others) // _BATCH)
    return np.concatenate([(halves - part @ others.T).argmin(1) for part in parts])


def _in_a_tree(points: np.ndarray, others: np.ndarray, seed: int) -> np.ndarray:
    """Halves the others again and again along random directions, and searches one leaf."""
    depth = max(int(np.log2(len(others) / _LEAF)), 0)
    leaves = np.resize(np.arange(len(others)), -(-len(others) >> depth) << depth)[None]
    reached = np.zeros(len(points), np.intp)
    shape = depth, points.shape[1]
    for direction in np.random.default_rng(seed).standard_normal(shape, np.float32):
        heights, half = (others @ direction)[leaves], leaves.shape[1] // 2
        order = np.argpartition(heights, half)
        heights = np.take_along_axis(heights, order, 1)
        cuts = (heights[:, :half].max(1) + heights[:, half]) / 2
        leaves = np.take_along_axis(leaves, order, 1).reshape(-1, half)
        reached = 2 * reached + (points @ direction > cuts[reached])
    found, step, held = np.empty(len(points), np.intp), _BATCH // leaves.shape[1], others[leaves]
    for start in range(0, len(points), step):
        part = slice(start, start + step)
        apart = held[reached[part]] - points[part, None]
        found[part] = leaves[reached[part], np.einsum("ijk,ijk->ij", apart, apart).argmin(1)]
    return found


def nearest(points: np.ndarray, others: np.ndarray, near: float) -> tuple[np.ndarray, np.ndarray]:
    """For each point, the number of a neighbour and its distance. Within `near`, any will do."""
    found, distances = np.zeros(len(points), np.intp), np.full(len(points), np.inf, np.float32)
    for seed in range(_TREES):
        if not len(left := np.flatnonzero(distances > near)):
            break
        is_small = len(left) * len(others) <= _MOST_PAIRS
        at = (
            _among_all(points[left], others) if is_small else _in_a_tree(points[left], others, seed)
        )
        apart = np.linalg.norm(points[left] - others[at], axis=1)
        is_nearer = apart < distances[left]
        found[left[is_nearer]], distances[left[is_nearer]] = at[is_nearer], apart[is_nearer]
        if is_small:
            break
    return found, distances
