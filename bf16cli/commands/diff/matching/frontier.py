"""On one side, finds the first tensor that nothing vouches for, and the last that agrees."""

import math
from collections import defaultdict
from collections.abc import Iterator, Set
from functools import cached_property

from bf16cli.commands.diff import thresholds
from bf16cli.commands.diff.matching.twins import Agreement, Twins
from bf16cli.commands.diff.record import Place
from bf16cli.commands.diff.recorded import ancestors


class Frontier:
    """`outputs` are the nodes of the outputs that do not agree.

    Each side has steps of its own, which have no twins. A later tensor that agrees shows that they
    did no harm. So do `holders`, which have all of some step of the other side among their rows.
    """

    def __init__(self, twins: Twins, outputs: list[int], holders: Set[int] = frozenset()) -> None:
        self._holders = holders
        self.twins, self.nodes, self._outputs = twins, twins.ours.nodes, outputs
        # Set by `choose_first`.
        self.first: int | None = None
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
            # An output that differs is not excused by what is pooled from it.
            through = [] if number in self._outputs else [reach[child] for child in children]
            # One slice of a fused projection says nothing of the others, and a norm that agrees
            # says nothing of the scale that a residual connection gets.
            needs_all = self.nodes[number].fingerprints or any(
                self.nodes[c].is_part for c in children
            )
            best = min(
                self._own_reach(number), (max if needs_all else min)(through, default=math.inf)
            )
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
    def _roots(self) -> list[int]:
        """The suspects that come from no other suspect."""
        suspects, tainted, roots = set(self.suspects), set[int](), []
        for number in sorted(self._needed - self._vouched):
            if not tainted.isdisjoint(self.nodes[number].parents):
                tainted.add(number)
            elif number in suspects:
                tainted.add(number)
                roots.append(number)
        return roots

    def _inputs(self, number: int) -> list[int]:
        return [parent for parent in self.nodes[number].parents if self.nodes[parent].is_data]

    def _is_compared(self, number: int) -> bool:
        """Whether it has fingerprints, itself or once it is moved, or is a kernel's result."""
        node = self.nodes[number]
        moved = (child for child in self.children[number] if self.nodes[child].is_move)
        return bool(node.fingerprints) or node.is_opaque or any(map(self._is_compared, moved))

    def choose_first(self, other: "Frontier") -> None:
        """A sum in another order, or a scatter into zeros, is harmless and may run before the bug.

        It is passed over if it reads a tensor from which the other side does not go astray.
        """
        theirs = {other.maker(each) for root in other._roots for each in other._inputs(root)}

        def is_shared(number: int) -> bool:
            chain = number, *self.moves_before(number), self.maker(number)
            twins = filter(None, map(self.twins.agreeing.get, chain))
            return any(other.maker(twin.node) in theirs for twin in twins)

        def only_spreads(number: int) -> bool:
            if self.nodes[number].location.op != "scatter":
                return False
            values = [n for n in self._inputs(number) if self.maker(n) in self.twins.agreeing]
            return bool(values) and not any(map(is_shared, values))

        def is_partial_sum(root: int) -> bool:
            terms = self._inputs(root)
            is_sum = self.nodes[root].location.op == "add" and len(terms) > 1
            return is_sum and not all(map(is_shared, terms))

        start = next((root for root in self._roots if not is_partial_sum(root)), 0)
        later = [number for number in self.suspects if number >= start and not only_spreads(number)]
        # Where all the values agree, the fault is in their order, and shows at the output.
        self.first = next(
            filter(self._is_compared, later), next(iter([*later, *self._outputs]), None)
        )

    @property
    def is_coarse(self) -> bool:
        return self.first is not None and self.nodes[self.first].is_coarse

    def starts_in_f32(self) -> bool:
        """Whether the model itself computes in f32 one of the first suspects, or their tables."""
        numbers = [] if self.first is None else [self.maker(self.first), *self.nearby()]
        tables = [p for n in numbers for p in self.nodes[n].parents if not self.nodes[p].is_data]
        return any(self.nodes[n].is_wide for n in {*numbers, *ancestors(self.nodes, tables)})

    @cached_property
    def _last_agreeing(self) -> int | None:
        if self.first is None:
            return None
        before = ancestors(self.nodes, self.nodes[self.first].parents)
        return max(before & self.twins.agreeing.keys(), default=None)

    @property
    def last(self) -> int | None:
        """The latest tensor on the way to the first that agrees, as the op that computed it."""
        return None if self._last_agreeing is None else self.maker(self._last_agreeing)

    @property
    def last_twin(self) -> int | None:
        """The other side's node that has the rows of `last`, as it is or once it is moved."""
        number = self._last_agreeing
        return None if number is None else self.twins.agreeing[number].node

    def _source(self, number: int) -> int | None:
        return max(self._inputs(number), default=None)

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
        return self.twins.agrees_in_order(
            next((n for n in chain if self.nodes[n].fingerprints), -1)
        )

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
