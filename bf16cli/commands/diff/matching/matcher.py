"""All that is found by matching the two sides' tensors. Each part is computed when it is needed."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial

from bf16cli.commands.diff.afterwards import difference_afterwards
from bf16cli.commands.diff.gaps import Measured
from bf16cli.commands.diff.matching.causes import steps, tables, weights
from bf16cli.commands.diff.matching.frontier import Frontier
from bf16cli.commands.diff.matching.parting import Parting, parting_of
from bf16cli.commands.diff.matching.rounded_constants import (
    excuse_a_rounded_constant,
    excuse_other_formats,
)
from bf16cli.commands.diff.matching.twins import Twins
from bf16cli.commands.diff.matching.weights import WeightFinder
from bf16cli.commands.diff.pairing.paired import Pairing
from bf16cli.commands.diff.record import GapAlong, Matched, Place, Sides
from bf16cli.commands.diff.recorded import Node, Output, Recording, ancestors
from bf16cli.commands.diff.tolerances import allowed_error


def _nodes_of(outputs: Sequence[Output], recording: Recording, call: int) -> list[int]:
    """An array or a number has no node, and stands for the last tensor of its call."""
    numbers = [output.node for output in outputs if output.node is not None]
    latest = (n for n, node in enumerate(recording.nodes) if node.call == call and node.is_data)
    return numbers or list(latest)[-1:]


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
            finders += [steps.find_missing_layer, steps.find_missing_terms, steps.find_wrong_move]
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
        if self.parting.weight and excuse_other_formats(self.sides):
            return True
        return excuse_a_rounded_constant(self._frontiers)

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
        return difference_afterwards(self.sides, self.every, self._twins)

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
        """B's own steps, such as a product before its bias, would look like differences.

        So of those that do not agree, only the first and the results of later modules are shown.
        """
        twins, first = self._twins.b, self.parting.node if has_parted else None
        along = []
        for number in filter(twins.has_a_counterpart, self._compared):
            node, has_begun = self.sides.b.nodes[number], first is not None and number >= first
            is_result = has_begun and node.returned_by is not None
            if number in twins.agreeing or number == first or is_result:
                twin, module = (
                    twins.agreeing.get(number) or twins.nearest[number],
                    node.location.module,
                )
                along.append(GapAlong(module, twin.gap, twin.tolerance, has_begun, node.call + 1))
        return along
