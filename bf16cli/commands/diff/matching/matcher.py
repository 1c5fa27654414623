"""All that is found by matching the two sides' tensors. Each part is computed when it is needed."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial

from bf16cli.commands.diff.afterwards import difference_afterwards
from bf16cli.commands.diff.gaps import Measured
from bf16cli.commands.diff.matching.causes import steps, tables, weights
from bf16cli.commands.diff.matching.frontier import Frontier, ancestors
from bf16cli.commands.diff.matching.parting import Parting, parting_of
from bf16cli.commands.diff.matching.twins import Twin, Twins
from bf16cli.commands.diff.matching.weights import WeightFinder
from bf16cli.commands.diff.pairing.paired import Pairing
from bf16cli.commands.diff.record import GapAlong, Matched, Place, Sides
from bf16cli.commands.diff.recorded import Node, Output, Recording
from bf16cli.commands.diff.tolerances import allowed_error, one_rounding


def _nodes_of(outputs: Sequence[Output], recording: Recording, call: int) -> list[int]:
    """An array or a number has no node, and stands for the last tensor of its call."""
    numbers = [output.node for output in outputs if output.node is not None]
    latest = (n for n, node in enumerate(recording.nodes) if node.call == call and node.is_data)
    return numbers or list(latest)[-1:]


def _make_coarse(recording: Recording, table: str, uses_it: Callable[[Node], bool]) -> None:
    recording.rounded_table, nodes = table, recording.nodes
    for node in nodes:
        node.is_coarse |= uses_it(node) or any(nodes[p].is_coarse for p in node.parents)


def _may_be_one_rounding(ours: Frontier, theirs: Frontier) -> bool:
    """Whether our narrow table may be the other side's, rounded."""
    if ours.first is None or theirs.first is None:
        return True
    node, other = ours.nodes[ours.first], theirs.nodes[theirs.first]
    if node.rounded and other.has_narrow_table and node.location.op == other.location.op:
        return False
    # A rounded factor moves its product by at most half a ULP.
    factors = (ours.nodes[parent] for parent in node.parents)
    is_scaled = any(each.rounded and each.size == 1 and not each.parents for each in factors)
    if not is_scaled or node.location.op not in ("mul", "div"):
        return True
    twin = ours.twins.nearest.get(ours.first)
    is_near = twin is not None and ours.twins.has_a_counterpart(ours.first)
    return not (twin and is_near) or twin.gap <= 2 * one_rounding("bf16")


class Matcher:
    def __init__(self, sides: Sides[Recording], pairing: Pairing, every: list[Measured]) -> None:
        self.sides, self.pairing, self.every = sides, pairing, every
        shares = pairing.shares
        self._twins = Sides(Twins(sides, True, shares.a), Twins(sides, False, shares.b))
        self.weights = Sides(WeightFinder(sides.a, sides.b), WeightFinder(sides.b, sides.a))
        self._differing = [each for each in every if not each.gap.agrees]

    def _output_nodes(self, some: Sequence[Measured]) -> Sides[list[int]]:
        pairs, (a, b) = [each.pair for each in some], (self.sides.a, self.sides.b)
        return Sides(
            _nodes_of([pair.outputs.a for pair in pairs], a, pairs[0].calls.a),
            _nodes_of([pair.outputs.b for pair in pairs], b, pairs[0].calls.b),
        )

    @cached_property
    def _frontiers(self) -> Sides[Frontier]:
        if self._differing:
            calls = self._differing[0].pair.calls
            outputs = self._output_nodes([e for e in self._differing if e.pair.calls == calls])
        elif (number := self.difference_before_a_gap) is not None:
            outputs = Sides([self._twins.b.nearest[number].node], [number])
        else:
            outputs = self._output_nodes(self.every)
        a, b = self._twins.a, self._twins.b
        sides = Sides(Frontier(a, outputs.a, b.holders()), Frontier(b, outputs.b, a.holders()))
        sides.a.choose_first(sides.b)
        sides.b.choose_first(sides.a)
        return sides

    @cached_property
    def parting(self) -> Parting:
        """The first cause that is found ends the search."""
        sides = self._frontiers
        parting = parting_of(sides)
        finders: list[Callable[[Parting, Sides[Frontier]], None]] = [
            partial(weights.find_misused_weight, finders=self.weights),
            partial(weights.find_shuffled_stack, finders=self.weights),
            partial(weights.find_lone_weight, finders=self.weights),
        ]
        # The others rest on which tensors are equal, and after a gap that is not known.
        if not any(each.is_coarse for each in (sides.a, sides.b)):
            finders += [tables.find_wrong_table, steps.find_missing_step]
            finders += [steps.find_missing_layer, steps.find_wrong_move]
        for find in finders:
            # A weight that only A has may belong to a step that B lacks.
            is_only_in_a = parting.weight is not None and parting.weight.b is None
            if len(parting.findings) <= is_only_in_a:
                find(parting, sides)
        return parting

    @cached_property
    def _compared(self) -> list[int]:
        """B's nodes on the way to a compared output that compute something."""
        nodes, needed = self.sides.b.nodes, self._output_nodes(self.every).b
        found = sorted(ancestors(nodes, needed))
        return [
            n for n in found if nodes[n].fingerprints and nodes[n].parents and not nodes[n].is_move
        ]

    def matched(self) -> Matched:
        return Matched(len(self._twins.b.agreeing.keys() & self._compared), len(self._compared))

    def excuses_a_rounded_table(self) -> bool:
        """If the sides part where only one has rounded something, that is a gap from now on."""
        if not self._differing:
            return False
        a, b = self.sides.a.storage.dtype, self.sides.b.storage.dtype
        if a and b and a != b and self.parting.weight:
            _make_coarse(self.sides.b, f"its weights to {b}", lambda node: bool(node.weights))
            return True
        rounded = [
            next((each.nodes[n].rounded for n in each.nearby() if each.nodes[n].rounded), None)
            for each in (self._frontiers.a, self._frontiers.b)
        ]
        recording, other = (
            (self.sides.a, self.sides.b) if rounded[0] else (self.sides.b, self.sides.a)
        )
        # The other side may use the same rounded values a few steps later.
        if not (table := rounded[0] or rounded[1]) or any(node.rounded for node in other.nodes):
            return False
        a_side, b_side = self._frontiers.a, self._frontiers.b
        if not _may_be_one_rounding(*((a_side, b_side) if rounded[0] else (b_side, a_side))):
            return False
        _make_coarse(recording, table, lambda node: node.rounded == table)
        return True

    @cached_property
    def difference_before_a_gap(self) -> int | None:
        """B's first layer whose result is nearly one of A's, where both are still exact."""
        twins, a, b = self._twins.b, self.sides.a, self.sides.b
        if not any(each.is_coarse for each in self.every):
            return None
        frontier = Frontier(twins, self._output_nodes(self.every).b)

        def is_exact_result(node: Node) -> bool:
            return bool(node.weights) and not node.is_coarse and node.returned_by is not None

        for number in filter(frontier.is_contradicted, frontier.suspects):
            twin = twins.nearest[number]
            ours, theirs = b.nodes[number], a.nodes[twin.node]
            is_slight = twin.gap < allowed_error(theirs.noise, a.noise_dtype, (a.dtype, b.dtype))
            if is_slight and is_exact_result(ours) and is_exact_result(theirs):
                return number
        return None

    def difference_afterwards(self) -> Sides[Place | None] | None:
        a, b = self.sides.a, self.sides.b
        agreeing = Sides[Mapping[int, Twin]](self._twins.a.agreeing, self._twins.b.agreeing)
        if (found := difference_afterwards(self.sides, self.pairing, agreeing)) is None:
            return None
        return Sides(a.nodes[found.a].location.place, b.nodes[found.b].location.place)

    def first_loss(self, deciding: Measured) -> tuple[Sides[Place | None], Sides[Place | None]]:
        """The last tensor that B has about as precisely as A, and the first that it has not."""
        a, b, frontiers = self.sides.a, self.sides.b, self._frontiers
        last = first = Sides[Place | None](None, None)
        for number in sorted(ancestors(b.nodes, self._output_nodes([deciding]).b)):
            if (twin := self._twins.b.agreeing.get(number)) is None:
                continue
            ours, theirs = frontiers.b.maker(number), frontiers.a.maker(twin.node)
            places = Sides[Place | None](
                a.nodes[theirs].location.place, b.nodes[ours].location.place
            )
            limit = allowed_error(a.nodes[twin.node].noise, a.noise_dtype, (a.dtype, b.dtype))
            if b.nodes[number].noise > limit:
                first = places
                break
            last = places
        return last, first

    def places_of_weights(self, names: Sides[str | None]) -> Sides[Place | None]:
        def place(recording: Recording, name: str | None) -> Place | None:
            holders = [node for node in recording.nodes if name in node.weights]
            return max(holders, key=lambda node: node.is_data).location.place if holders else None

        return Sides(place(self.sides.a, names.a), place(self.sides.b, names.b))

    def gaps_along(self, has_parted: bool) -> list[GapAlong]:
        """A step that only B has is far from every tensor of A, and is left out."""
        twins, first = self._twins.b, self.parting.node if has_parted else None
        along = []
        for number in self._compared:
            twin = twins.agreeing.get(number) or twins.nearest.get(number)
            if twin and twins.has_a_counterpart(number):
                node = self.sides.b.nodes[number]
                has_begun = first is not None and number >= first
                along.append(
                    GapAlong(
                        node.location.module, twin.gap, twin.tolerance, has_begun, node.call + 1
                    )
                )
        return along
