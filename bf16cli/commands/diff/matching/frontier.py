"""On one side, finds the first tensor that nothing vouches for, and the last that agrees."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Set
from functools import cached_property

from bf16cli.commands.diff import thresholds
from bf16cli.commands.diff.matching.twins import Agreement, Twins
from bf16cli.commands.diff.record import Place
from bf16cli.commands.diff.recorded import Node


def ancestors(nodes: list[Node], numbers: Iterable[int]) -> set[int]:
    """With the nodes themselves."""
    found, pending = set(numbers), list(numbers)
    while pending:
        new = set(nodes[pending.pop()].parents) - found
        found |= new
        pending += new
    return found


class Frontier:
    """`outputs` are the nodes of the outputs that do not agree.

    Each side has steps of its own, which have no twins. A later tensor that agrees shows that they
    did no harm. So do `holders`, which have all of some step of the other side among their rows.
    """

    def __init__(self, twins: Twins, outputs: list[int], holders: Set[int] = frozenset()) -> None:
        self._holders = holders
        self.twins, self.nodes, self._outputs = twins, twins.ours.nodes, outputs
        self._needed = ancestors(self.nodes, outputs)
        self.children: dict[int, list[int]] = defaultdict(list)
        for number in sorted(self._needed):
            for parent in self.nodes[number].parents:
                self.children[parent].append(number)

    def place(self, number: int | None) -> Place | None:
        return None if number is None else self.nodes[number].location.place

    def is_contradicted(self, number: int) -> bool:
        """Whether it is a layer's result, and the other side has nearly but not quite the same."""
        node = self.nodes[number]
        if not (self.twins.has_gaps and node.weights) or number in self.twins.agreeing:
            return False
        return self.twins.has_a_counterpart(number)

    def _own_reach(self, number: int) -> float:
        """The earliest node that this one vouches for."""
        if (twin := self.twins.agreeing.get(number)) is None:
            return number - thresholds.LOOSE_REACH if number in self._holders else math.inf
        if twin.agreement is Agreement.TIGHT:
            return -math.inf
        # A residual stream may agree only because little was added to it.
        before = (self.twins.agreeing.get(parent) for parent in self.nodes[number].parents)
        is_unchanged = any(each and each.node == twin.node for each in before)
        return number if is_unchanged else number - thresholds.LOOSE_REACH

    @cached_property
    def _vouched(self) -> set[int]:
        reach: dict[int, float] = {}
        for number in sorted(self._needed, reverse=True):
            children = self.children[number]
            parts = [reach[child] for child in children if self.nodes[child].is_part]
            wholes = [reach[child] for child in children if not self.nodes[child].is_part]
            # One slice of a fused projection says nothing of the others.
            best = min([self._own_reach(number), max(parts, default=math.inf), *wholes])
            is_void = best > number or (best > -math.inf and self.is_contradicted(number))
            reach[number] = math.inf if is_void else best
        return {number for number, earliest in reach.items() if earliest < math.inf}

    @cached_property
    def suspects(self) -> list[int]:
        """The nodes that compute something which nothing vouches for, in order."""
        return [
            number
            for number in sorted(self._needed - self._vouched)
            if (node := self.nodes[number]).is_data
            and node.parents
            and not node.is_move
            and node.call in self.twins.shares
        ]

    @cached_property
    def first(self) -> int | None:
        """Where all the values agree, the fault is in their order, and shows at the output."""
        nodes = self.nodes
        compared = (n for n in self.suspects if nodes[n].fingerprints or nodes[n].is_opaque)
        return next(compared, next(iter([*self.suspects, *self._outputs]), None))

    @cached_property
    def last(self) -> int | None:
        """The latest tensor on the way to the first that agrees, as the op that computed it."""
        if self.first is None:
            return None
        before = ancestors(self.nodes, self.nodes[self.first].parents)
        number = max(before & self.twins.agreeing.keys(), default=None)
        return None if number is None else self.maker(number)

    def _source(self, number: int) -> int | None:
        return max((p for p in self.nodes[number].parents if self.nodes[p].is_data), default=None)

    def maker(self, number: int) -> int:
        """The node itself, or the one whose values it moves."""
        while self.nodes[number].is_move and (source := self._source(number)) is not None:
            number = source
        return number

    def moves_before(self, number: int) -> Iterator[int]:
        """Those between a node and the op that computed its input, the latest first."""
        while (source := self._source(number)) is not None and self.nodes[source].is_move:
            yield (number := source)

    def has_the_same_input(self, number: int) -> bool:
        """Whether the other side has the rows that this op reads, with their values in order."""
        if (source := self._source(number)) is None:
            return False
        chain = *self.moves_before(number), self.maker(source)
        twin = self.twins.nearest.get(next((n for n in chain if self.nodes[n].fingerprints), -1))
        return bool(twin and twin.agreement)

    def readers(self, number: int) -> list[int]:
        """The ops that compute something from a node, or from its values when they are moved."""
        children = self.children[number]
        moved = (
            self.readers(child) if self.nodes[child].is_move else [child] for child in children
        )
        return sorted({reader for readers in moved for reader in readers})

    def nearby(self) -> list[int]:
        """The first suspect and those after it, until its module returns."""
        if self.first is None:
            return []
        module, found = self.nodes[self.first].location.module, []
        for number in [n for n in self.suspects if n >= self.first][: thresholds.LOOSE_REACH]:
            if self.nodes[number].location.module != module:
                break
            found.append(number)
        return found
