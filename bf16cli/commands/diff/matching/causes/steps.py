"""A step that B lacks, or values that it moves wrongly. The gap shows one op later."""

import re
from collections.abc import Iterator
from itertools import permutations

from bf16cli.commands.diff import findings
from bf16cli.commands.diff.matching.frontier import Frontier
from bf16cli.commands.diff.matching.parting import Parting
from bf16cli.commands.diff.record import Sides
from bf16cli.commands.diff.recorded import Location, is_within

_ARITHMETIC = {"mul": "scales", "div": "scales", "add": "shifts", "sub": "shifts", "rsub": "shifts"}
_FUSING = re.compile("mm$|attention|addc|lerp|convolution|kernel")


def step_of(frontier: Frontier, number: int) -> tuple[str, int] | None:
    """Whether an op adds or multiplies, and how many of its operands depend on the input."""
    node = frontier.nodes[number]
    kind = _ARITHMETIC.get(node.location.op)
    return (kind, sum(frontier.nodes[p].is_data for p in node.parents)) if kind else None


def _lacked_step(a: Frontier, b: Frontier, number: int) -> int | None:
    """The one op that A applies to the twin of B's node, if B applies nothing like it."""
    if (twin := b.twins.agreeing.get(number)) is None:
        return None
    steps, readers = a.readers(a.maker(twin.node)), b.readers(number)
    if len(steps) != 1 or steps[0] not in a.suspects or not (step := step_of(a, steps[0])):
        return None

    def may_be_it(reader: int) -> bool:
        node = b.nodes[reader]
        # A factor or a bias may be inside a product, but a residual connection cannot.
        is_fusing = _FUSING.search(node.location.op) and not (step[1] > 1 and node.weights)
        # A norm subtracts a mean, but that comes from the tensor itself.
        is_centring = step[0] == "shifts" and any(b.maker(p) in b.suspects for p in node.parents)
        return bool(is_fusing) or (step_of(b, reader) == step and not is_centring)

    return None if any(map(may_be_it, readers)) else steps[0]


def find_missing_step(parting: Parting, sides: Sides[Frontier]) -> None:
    """A scales or shifts a tensor that one of B's modules returns as it is."""
    a, b = sides.a, sides.b
    if b.first is None:
        return
    first = b.nodes[b.first]
    for number in sorted({b.maker(p) for p in first.parents} | {b.last or 0}, reverse=True):
        made = b.nodes[number].location
        if is_within(first.location.module, made.module):
            continue
        if (step := _lacked_step(a, b, number)) is not None:
            parting.findings.append(findings.missing_step(a.nodes[step].location.place, made.place))
            parting.first = Sides(a.place(step), made.place)
            return


def _idle_module(b: Frontier, number: int) -> Location | None:
    """One that was given the node's values, and returned them as they were."""
    node, twin = b.nodes[number], b.twins.agreeing.get(number)
    if node.passed_by:
        return Location("no op", node.passed_by, None, None)
    before = (b.twins.agreeing.get(b.maker(parent)) for parent in node.parents)
    is_idle = twin and any(each and each.node == twin.node for each in before)
    return node.location if is_idle and node.returned_by else None


def find_missing_layer(parting: Parting, sides: Sides[Frontier]) -> None:
    """B projects a tensor as it is, which A first gives to a norm or an activation."""
    a, b = sides.a, sides.b
    if a.first is None or b.first is None or b.last is None:
        return
    if b.first in b.twins.agreeing and (idle := _idle_module(b, b.first)):
        # It is B's output, and A goes on from there.
        parting.first = Sides(parting.first.a, idle.place)
        return
    if (twin := b.twins.agreeing.get(b.last)) is None:
        return
    readers, first = a.readers(a.maker(twin.node)), b.nodes[b.first]
    if not readers or any(_FUSING.search(a.nodes[n].location.op) for n in readers):
        return
    # A pooling may come after the projection as well as before it.
    keeps_size = a.nodes[a.first].size == a.nodes[a.maker(twin.node)].size
    if keeps_size and first.weights and first.location.op in ("mm", "addmm", "bmm", "convolution"):
        step, made = a.nodes[a.first].location, b.nodes[b.last].location
        if idle := _idle_module(b, b.last):
            parting.first = Sides(parting.first.a, idle.place)
        parting.findings.append(findings.missing_step(step.place, (idle or made).place))


def find_missing_terms(parting: Parting, sides: Sides[Frontier]) -> None:
    """One of B's modules returns a sum to which A goes on adding, as when experts drop tokens.

    Each row of that sum is one of A's partial sums, so it seems to agree.
    """
    a, b = sides.a, sides.b
    if b.first is None or b.last is None or b.last_twin is None:
        return
    made, partial = b.nodes[b.last].location, a.nodes[a.maker(b.last_twin)]
    # Rows are added to in place, or as in `total[rows] += ...`.
    reads_rows = any(a.nodes[parent].location.op == "index" for parent in partial.parents)
    op = partial.location.op
    if op not in ("index_add", "scatter_add") and not (op == "add" and reads_rows):
        return
    goes_on = any(a.nodes[number].location == partial.location for number in a.suspects)
    if goes_on and not is_within(b.nodes[b.first].location.module, made.module):
        parting.findings.append(findings.missing_step(partial.location.place, made.place))
        parting.first = Sides(partial.location.place, made.place)


def _reordered_before(b: Frontier, number: int) -> Iterator[int]:
    """The moves that lead to a node, and the activations among them, which keep any order."""
    while sources := [parent for parent in b.nodes[number].parents if b.nodes[parent].is_data]:
        node = b.nodes[number := max(sources)]
        is_activation = [b.nodes[parent].size for parent in node.parents] == [node.size]
        if not (node.is_move or (is_activation and number in b.twins.agreeing)):
            return
        yield number


def _first_wrong_move(frontier: Frontier, number: int) -> int | None:
    """The move from which the rows that a node reads are no longer the other side's."""
    wrong = None
    for before in _reordered_before(frontier, number):
        if frontier.nodes[before].fingerprints:
            if frontier.twins.agrees_in_order(before):
                break
            wrong = before if frontier.nodes[before].is_move else wrong
    return wrong


def find_wrong_move(parting: Parting, sides: Sides[Frontier]) -> None:
    """Both sides have the same values, but B has moved them to other places.

    Many layouts are right, so that counts only where the two must be alike: if both then apply a
    weight, or if both join parts into one shape and B's module returns that.
    """
    a, b = sides.a, sides.b
    if a.first is None or b.first is None or (wrong := _first_wrong_move(b, b.first)) is None:
        return
    ours, theirs = b.nodes[wrong], [a.nodes[n] for n in _reordered_before(a, a.first)]
    is_returned = any(b.nodes[n].returned_by is not None for n in _reordered_before(b, b.first))
    is_joined_alike = ours.location.op == "cat" and any(
        each.location.op == "cat"
        and each.size == ours.size
        and [p.width for p in each.fingerprints] == [p.width for p in ours.fingerprints]
        for each in theirs
    )
    if (a.nodes[a.first].weights and b.nodes[b.first].weights) or (is_returned and is_joined_alike):
        parting.first = Sides(parting.first.a, b.place(wrong))


def find_misplaced_operand(parting: Parting, sides: Sides[Frontier]) -> None:
    """One of B's modules only moves values, and B combines them with a tensor that agrees.

    That tensor lies as A's does, so the moved values must too.
    """
    b = sides.b
    if b.first is None or parting.first.b != b.place(b.first) or not step_of(b, b.first):
        return
    operands = [n for n in b.nodes[b.first].parents if b.nodes[n].size == b.nodes[b.first].size]
    for moved, other in permutations(operands, 2):
        node = b.nodes[moved]
        is_moved = node.is_move and node.returned_by not in (
            None,
            b.nodes[b.maker(moved)].returned_by,
        )
        is_wrong = node.fingerprints and not b.twins.agrees_in_order(moved)
        if is_moved and is_wrong and b.twins.agrees_in_order(other):
            parting.first = Sides(parting.first.a, b.place(moved))
