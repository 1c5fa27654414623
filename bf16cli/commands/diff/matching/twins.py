"""Finds for each node of one side the node of the other side that has its rows."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from enum import Enum, IntEnum
from functools import cached_property
from typing import NamedTuple

import numpy as np

from bf16cli.commands.diff import thresholds
from bf16cli.commands.diff.matching.nearest import nearest
from bf16cli.commands.diff.record import Sides
from bf16cli.commands.diff.recorded import Fingerprints, Location, Recording, ancestors
from bf16cli.commands.diff.tolerances import allowed_error, fine_tolerance


class Agreement(IntEnum):
    NONE = 0
    # Within the narrow format's noise, which is all that can be asked after a gap.
    COARSE = 1
    LOOSE = 2
    TIGHT = 3


class Twin(NamedTuple):
    node: int
    # That of the worst row, or of all if either is coarse. As many are left out as are padding.
    gap: float
    tolerance: float
    agreement: Agreement


class _Rows(Enum):
    # Sorted rows are the same in any layout of heads, but too like each other for a coarse search.
    SORTED = "sorted"
    IN_ORDER = "in order"


class _Bank(NamedTuple):
    """All of a side's rows of one width. The distance of two points is about their relative gap."""

    points: np.ndarray
    owners: np.ndarray
    # Where the rows of each set of fingerprints start.
    starts: np.ndarray


def _used_nodes(recording: Recording) -> list[int]:
    """A right value that a side computes and then drops must vouch for nothing."""
    nodes = recording.nodes
    outputs = [output.node for call in recording.calls for output in call.outputs]
    if None in outputs or any(node.is_opaque for node in nodes):
        # What leaves PyTorch may have come from any of them.
        return list(range(len(nodes)))
    own = [number for number, node in enumerate(nodes) if node.is_the_scripts]
    return sorted(ancestors(nodes, [*own, *(n for n in outputs if n is not None)]))


def _banks(recording: Recording, rows: _Rows) -> dict[int, _Bank]:
    by_width: dict[int, list[tuple[int, Fingerprints]]] = defaultdict(list)
    for number in _used_nodes(recording):
        node = recording.nodes[number]
        for prints in () if rows is _Rows.SORTED and node.is_coarse else node.fingerprints:
            by_width[prints.width].append((number, prints))
    banks = {}
    for width, found in by_width.items():
        directions = np.vstack(
            [p.of_sorted if rows is _Rows.SORTED else p.in_order for _, p in found]
        )
        sizes = np.log(np.concatenate([p.norms for _, p in found]))
        counts = [len(prints.norms) for _, prints in found]
        owners = np.repeat([number for number, _ in found], counts)
        starts = np.cumsum([0, *counts[:-1]])
        banks[width] = _Bank(np.column_stack([directions, sizes]), owners, starts)
    return banks


class Twins:
    """`shares` has for each of our calls the share of its rows that the other side should have."""

    def __init__(self, sides: Sides[Recording], is_a: bool, shares: dict[int, float]) -> None:
        self._sides, self._is_a, self.shares = sides, is_a, shares
        self.ours, self.theirs = (sides.a, sides.b) if is_a else (sides.b, sides.a)
        self.has_gaps = any(node.is_coarse for side in (sides.a, sides.b) for node in side.nodes)

    @cached_property
    def agreeing(self) -> dict[int, Twin]:
        coarse = self.nearest if self.has_gaps else {}
        return {n: t for found in (coarse, self.fine) for n, t in found.items() if t.agreement}

    @cached_property
    def fine(self) -> dict[int, Twin]:
        """For each exact node the exact one that is most like it, however far off that is."""
        return self._search(_Rows.SORTED)

    def finely_cleared(self) -> set[int]:
        """The nodes that agree exactly, and all that they came from."""
        return ancestors(self.ours.nodes, [n for n, twin in self.fine.items() if twin.agreement])

    @cached_property
    def nearest(self) -> dict[int, Twin]:
        """For each node the one that is most like it as it lies, however far off that is."""
        return self._search(_Rows.IN_ORDER)

    def holders(self) -> set[int]:
        """The other side's nodes that have all that one of our lines computes, and perhaps more.

        A side that gives every token to every expert has such nodes. One whose first tokens agree,
        and whose later ones do not, has none, since our line is then run for both.
        """
        by_line: dict[Location, list[Twin | None]] = defaultdict(list)
        for number, node in enumerate(self.ours.nodes):
            if node.fingerprints and not node.is_move and node.call in self.shares:
                # The members of a list of modules run one line.
                module = re.sub(r"\.\d+$", "", node.location.module)
                by_line[node.location._replace(module=module)].append(self.agreeing.get(number))
        whole = (twins for twins in by_line.values() if all(twins))
        return {t.node for twins in whole for t in twins if t and t.agreement is Agreement.TIGHT}

    def agrees_in_order(self, number: int) -> bool:
        """Whether the other side has the node's rows, with their values in the same order."""
        twin = self.nearest.get(number)
        return bool(twin and twin.agreement)

    def has_a_counterpart(self, number: int) -> bool:
        twin = self.agreeing.get(number) or self.nearest.get(number)
        return twin is not None and twin.gap < thresholds.MAX_GAP_OF_COUNTERPARTS

    def _search(self, rows: _Rows) -> dict[int, Twin]:
        best: dict[int, Twin] = {}
        for number, twin, gap in self._neighbours(rows):
            found = self._judged(number, twin, gap)
            if number not in best or (-found.agreement, gap) < (
                -best[number].agreement,
                best[number].gap,
            ):
                best[number] = found
        return best

    def _neighbours(self, rows: _Rows) -> Iterator[tuple[int, int, float]]:
        ours, theirs = _banks(self.ours, rows), _banks(self.theirs, rows)
        for width in sorted(ours.keys() & theirs.keys()):
            bank, others = ours[width], theirs[width]
            found, gaps = nearest(bank.points, others.points, thresholds.MIN_TOLERANCE)
            for start, end in zip(bank.starts, [*bank.starts[1:], len(gaps)], strict=True):
                number = int(bank.owners[start])
                if share := self.shares.get(self.ours.nodes[number].call):
                    order = start + gaps[start:end].argsort()
                    needed = order[: max(math.ceil(share * len(order) - 1e-6), 1)]
                    twins, counts = np.unique(others.owners[found[needed]], return_counts=True)
                    twin, gap = int(twins[counts.argmax()]), gaps[needed[-1]]
                    if self._is_coarse(number, twin):
                        # The noise is that of the whole tensor, and single rows have far more.
                        sizes = bank.points[needed, -1].astype(np.float64)
                        squares = np.exp(2 * (sizes - sizes.max()))
                        gap = np.sqrt(np.average(gaps[needed] ** 2, weights=squares))
                    yield number, twin, float(gap)

    def _is_coarse(self, number: int, twin: int) -> bool:
        return self.ours.nodes[number].is_coarse or self.theirs.nodes[twin].is_coarse

    def _judged(self, number: int, twin: int, gap: float) -> Twin:
        a, b = self._sides.a, self._sides.b
        noise = a.nodes[number if self._is_a else twin].noise, a.noise_dtype
        tolerance = fine_tolerance(*noise)
        if self._is_coarse(number, twin):
            tolerance = max(tolerance, allowed_error(*noise, (a.dtype, b.dtype)))
            agreement = Agreement.COARSE
        else:
            is_tight = gap < thresholds.TIGHT_SHARE * tolerance
            agreement = Agreement.TIGHT if is_tight else Agreement.LOOSE
        return Twin(twin, gap, tolerance, agreement if gap <= tolerance else Agreement.NONE)
