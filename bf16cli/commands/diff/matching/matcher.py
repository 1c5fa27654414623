"""All that is found by matching the two sides' tensors. Each part is computed when it is needed."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial

from bf16cli.commands.diff import thresholds
from bf16cli.commands.diff.afterwards import difference_afterwards
from bf16cli.commands.diff.gaps import Measured
from bf16cli.commands.diff.matching.causes import steps, tables, weights
from bf16cli.commands.diff.matching.frontier import Frontier
from bf16cli.commands.diff.matching.parting import Parting, parting_of
from bf16cli.commands.diff.matching.rounded_constants import (
    excuse_a_rounded_constant,
    excuse_other_formats,
)
from bf16cli.commands.diff.matching.twins import Twin, Twins
from bf16cli.commands.diff.matching.weights import WeightFinder
from bf16cli.commands.diff.pairing.paired import Pairing
from bf16cli.commands.diff.record import GapAlong, Matched, Place, Sides
from bf16cli.commands.diff.recorded import Node, Output, Recording, ancestors
from bf16cli.commands.diff.tolerances import allowed_error


def _nodes_of(outputs: Sequence[Output], recording: Recording, call: int) -> list[int]:
    """An array or a number has no node. It stands for the last tensor that no output comes from."""
    if numbers := [output.node for output in outputs if output.node is not None]:
        return numbers
    nodes, returned = recording.nodes, (output.node for output in recording.calls[call].outputs)
    used = ancestors(nodes, [number for number in returned if number is not None])
    own = (n for n, node in enumerate(nodes) if node.call == call and node.is_data)
    return [number for number in own if number not in used][-1:]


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
        elif numbers := self.difference_before_a_gap:
            outputs = Sides([numbers.a], [numbers.b])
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
            finders += [steps.find_misplaced_operand]
        for find in finders:
            # A weight that only A has may belong to a step that B lacks.
            is_only_in_a = parting.weight is not None and parting.weight.b is None
            if len(parting.findings) <= is_only_in_a:
                find(parting, sides)
        return parting

    def parts_at_one_of(self, inputs: Sequence[str]) -> bool:
        """Whether B's first differing op has an operand that comes from these inputs alone."""
        nodes, first = self.sides.b.nodes, self.parting.node
        wanted = {f"input {name}" for name in inputs}
        for operand in () if first is None else nodes[first].parents:
            ops = {nodes[number].location.op for number in ancestors(nodes, [operand])}
            if (given := {op for op in ops if op.startswith("input ")}) and given <= wanted:
                return True
        return False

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

    def may_be_the_error_of_f32(self) -> bool:
        """Whether f32's own error, which A's noise does not show everywhere, may be all the gap."""
        gaps = [(each.plain_gap, each.gap.tolerance) for each in self._differing]
        if not gaps or any(gap > thresholds.MAX_TOLERANCE for gap, _ in gaps):
            return False
        if all(gap <= tolerance for gap, tolerance in gaps):
            return True
        sides = self._frontiers.a, self._frontiers.b
        return not self.parting.weight and any(each.starts_in_f32() for each in sides)

    @cached_property
    def difference_before_a_gap(self) -> Sides[int] | None:
        """The first results that are nearly but not quite equal, where both are still exact."""
        twins, a, b = self._twins.b, self.sides.a, self.sides.b
        if not any(each.is_coarse for each in self.every):
            return None
        outputs = self._output_nodes(self.every).b
        frontier = Frontier(twins, outputs)

        def are_near(number: int, twin: Twin) -> bool:
            ours, theirs = b.nodes[number], a.nodes[twin.node]
            is_slight = twin.gap < allowed_error(theirs.noise, a.noise_dtype, (a.dtype, b.dtype))
            return is_slight and not (ours.is_coarse or theirs.is_coarse)

        def are_returned(*nodes: Node) -> bool:
            return all(node.returned_by is not None for node in nodes)

        for number in filter(frontier.is_contradicted, frontier.suspects):
            twin = twins.nearest[number]
            ours, theirs = b.nodes[number], a.nodes[twin.node]
            if are_near(number, twin) and theirs.weights and are_returned(ours, theirs):
                return Sides(twin.node, number)
        # After the last layer, only steps count that are surely each other's counterparts.
        cleared_a, cleared_b = self._twins.a.finely_cleared(), twins.finely_cleared()
        for number in sorted((ancestors(b.nodes, outputs) - cleared_b) & twins.fine.keys()):
            twin = twins.fine[number]
            ours, theirs = b.nodes[number], a.nodes[twin.node]
            is_alike = ours.location.op == theirs.location.op or are_returned(ours, theirs)
            is_step = not ours.is_move and bool(ours.parents) and twin.node not in cleared_a
            if is_step and is_alike and are_near(number, twin):
                return Sides(twin.node, number)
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
        if first.b is None:
            first = Sides(None, frontiers.b.place(self._start_of_the_error(deciding)))
        return last, first

    def _start_of_the_error(self, deciding: Measured) -> int | None:
        """Goes back from B's output for as long as the tensors err more than the output may."""
        nodes, start = self.sides.b.nodes, None
        numbers = self._output_nodes([deciding]).b
        while numbers := [n for n in numbers if nodes[n].noise > deciding.allowed_error]:
            start = max(numbers, key=lambda number: nodes[number].noise)
            numbers = list(nodes[start].parents)
        return start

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
