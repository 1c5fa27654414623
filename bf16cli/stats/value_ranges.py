"""The ranges of the input in which a kernel fails."""

from typing import Self

import numpy as np

from bf16cli.formats.arrays import Array
from bf16cli.formats.elements import Format
from bf16cli.formats.encoding import all_values, ordinals
from bf16cli.report.records import Region, RegionExample
from bf16cli.stats import thresholds
from bf16cli.stats.deviation import Deviation
from bf16cli.stats.mergeable import Stats
from bf16cli.stats.positions import first_of_each
from bf16cli.stats.profile import position_format, position_keys

MAX_REGIONS = 4


class RegionStats(Stats):
    """For each input value at which an element fails: how many do, and the one furthest off."""

    def __init__(self, fmt: Format) -> None:
        self.fmt = fmt
        self.keys: Array = np.empty(0, np.intp)
        # Rows: count, absolute error, ULP error, reference, result.
        self.facts: Array = np.empty((5, 0))

    def add(self, d: Deviation, fails: Array, axis: Array) -> None:
        failures = np.flatnonzero(fails & np.isfinite(axis))
        if not failures.size:
            return
        is_unbounded = np.isin(failures, d.unbounded)
        errors = [np.where(is_unbounded, np.inf, error[failures]) for error in (d.absolute, d.ulp)]
        sides = d.reference[failures], d.got[failures]
        facts = np.array([np.ones(failures.size), *errors, *sides])
        self._combine(position_keys(axis[failures], self.fmt), facts)

    def merge(self, later: Self) -> Self:
        self._combine(later.keys, later.facts)
        return self

    def _combine(self, keys: Array, facts: Array) -> None:
        if not keys.size:
            return
        keys, facts = np.concatenate([self.keys, keys]), np.concatenate([self.facts, facts], axis=1)
        furthest = np.zeros(1 << 16)
        np.maximum.at(furthest, keys, facts[1])
        candidates = np.flatnonzero(facts[1] == furthest[keys])
        chosen = candidates[first_of_each(keys[candidates])]
        self.keys, self.facts = keys[chosen], facts[:, chosen]
        self.facts[0] = np.bincount(keys, facts[0])[self.keys]

    def regions(self) -> list[Region]:
        if not self.keys.size:
            return []
        fine = position_format(self.fmt)
        order = np.argsort(all_values(fine)[self.keys], kind="stable")
        inputs, facts = all_values(fine)[self.keys[order]], self.facts[:, order]
        gaps = np.diff(ordinals(inputs, fine)).astype(np.float64)
        # Where a NaN or an infinity sets in, another fault begins.
        gaps[np.diff(np.isinf(facts[1]))] += thresholds.REGION_GAP_BINADES / fine.epsilon
        widest = np.argsort(-np.abs(gaps), kind="stable")[: MAX_REGIONS - 1]
        cuts = (
            np.sort(widest[np.abs(gaps[widest]) > thresholds.REGION_GAP_BINADES / fine.epsilon]) + 1
        )
        found = []
        for places in np.split(np.arange(inputs.size), cuts):
            counts, absolute, ulp, reference, result = facts[:, places]
            # The nearest to zero of those that have lost all their digits, or else the worst.
            at = int(np.lexsort((np.abs(inputs[places]), -ulp.clip(max=1 / self.fmt.epsilon)))[0])
            low, high, example = (float(inputs[places[n]]) for n in (0, -1, at))
            sample = RegionExample(example, float(reference[at]), float(result[at]))
            found.append(Region(low, high, int(counts.sum()), float(absolute.max()), sample))
        return found
