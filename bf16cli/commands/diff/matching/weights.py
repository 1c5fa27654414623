"""Finds the weights of one side among the other's, however they are fused, split or turned."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate

import numpy as np

from bf16cli.commands.diff import thresholds
from bf16cli.commands.diff.recorded import Recording, Weight


def _fusions(parts: Iterable[Weight], wholes: Iterable[Weight]) -> Iterator[list[Weight]]:
    """Each of `wholes` that some vectors in a row make up, and after it those vectors."""
    vectors = [weight for weight in parts if len(weight.rows) == 1]
    sums = [0, *accumulate(weight.total for weight in vectors)]
    ends = {total: end for end, total in enumerate(sums)}
    for whole in (weight for weight in wholes if len(weight.rows) == 1):
        for start, before in enumerate(sums):
            if (end := ends.get(before + whole.total, 0)) > start:
                yield [whole, *vectors[start:end]]


class WeightFinder:
    def __init__(self, ours: Recording, theirs: Recording) -> None:
        self.ours, self.theirs = ours.weights, theirs.weights

    @cached_property
    def _hashes(self) -> np.ndarray:
        lines = [each for w in self.theirs.values() for each in (w.rows, w.columns, [w.total])]
        return np.sort(np.concatenate([*lines, [0]]))

    def _has(self, hashes: np.ndarray) -> bool:
        at = np.searchsorted(self._hashes, hashes).clip(max=len(self._hashes) - 1)
        return bool((self._hashes[at] == hashes).all())

    @cached_property
    def lone(self) -> set[str]:
        """The names of our weights that have values which the other side has not."""
        ours, theirs = self.ours.values(), self.theirs.values()
        fused = {whole.name for whole, *_ in _fusions(theirs, ours)}
        fused |= {part.name for _, *parts in _fusions(ours, theirs) for part in parts}
        return {
            name
            for name, weight in self.ours.items()
            if name not in fused
            and not any(map(self._has, (np.array([weight.total]), weight.rows, weight.columns)))
        }

    def lone_parameters(self) -> Sequence[str]:
        return [name for name, w in self.ours.items() if name in self.lone and w.is_parameter]

    def equal_of(self, name: str) -> str | None:
        """The other side's weight that has the same values, in any order."""
        total = self.ours[name].total
        return next((other.name for other in self.theirs.values() if other.total == total), None)

    def is_rearranged(self, name: str, other: str) -> bool:
        """Whether the two have the same rows, but the values within them in another order."""
        ours, theirs = self.ours[name], self.theirs[other]
        has_same_rows = ours.shape == theirs.shape and np.array_equal(ours.rows, theirs.rows)
        return has_same_rows and not np.array_equal(ours.columns, theirs.columns)

    def members(self, name: str) -> list[str]:
        """The other side's weights of which this one is a stack, as of experts. Else none."""
        stack, names = self.ours[name], {each.total: each.name for each in self.theirs.values()}
        if len(stack.shape) != 3 or len(stack.rows) % stack.shape[0]:
            return []
        totals = stack.rows.reshape(stack.shape[0], -1).sum(1).tolist()
        return [names[total] for total in totals] if set(totals) <= names.keys() else []

    def has_equal(self, name: str, others: Iterable[str]) -> bool:
        return any(self.theirs[other].total == self.ours[name].total for other in others)

    def namesake(self, theirs: "WeightFinder") -> str | None:
        """A weight that has the same name and shape on both sides, and other values."""
        names = (name for name in self.lone_parameters() if name in theirs.lone)
        return next((n for n in names if self.ours[n].shape == self.theirs[n].shape), None)

    def changed(self) -> tuple[str, str, int] | None:
        """A weight of each side that are equal but for a few rows, and the number of those."""
        for weight in (self.ours[name] for name in self.ours if name in self.lone):
            for other in self.theirs.values():
                if other.shape == weight.shape and weight.is_parameter and weight.rows.any():
                    is_equal = weight.rows == other.rows
                    if is_equal[weight.rows != 0].mean() >= thresholds.MIN_EQUAL_ROWS:
                        return weight.name, other.name, int((~is_equal).sum())
        return None
