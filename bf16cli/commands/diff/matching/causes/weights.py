"""A weight that differs, or that B uses otherwise."""

from collections.abc import Iterable

from bf16cli.commands.diff import findings
from bf16cli.commands.diff.matching.frontier import Frontier
from bf16cli.commands.diff.matching.parting import Parting
from bf16cli.commands.diff.matching.weights import WeightFinder
from bf16cli.commands.diff.record import Sides


def _weights_of(frontier: Frontier, finder: WeightFinder, numbers: Iterable[int]) -> list[str]:
    names = (name for number in numbers for name in frontier.nodes[number].weights)
    return [name for name in dict.fromkeys(names) if name in finder.ours]


def _find_unloaded(parting: Parting, b: Frontier, finder: WeightFinder, size: int) -> str | None:
    """A gain of ones or a bias of zeros changes nothing, so the op that uses it may still agree."""
    for number in (n for n in (b.first, b.last) if n is not None):
        for name in b.nodes[number].weights:
            if name in finder.ours and finder.ours[name].size == size and not finder.equal_of(name):
                parting.first = Sides(parting.first.a, b.place(number))
                return name
    return None


def find_misused_weight(
    parting: Parting, sides: Sides[Frontier], finders: Sides[WeightFinder]
) -> None:
    """B has A's weights, but uses one transposed or in the place of another."""
    a, b = sides.a, sides.b
    if a.first is None or a.last is None or b.first is None or b.last is None:
        return
    if b.twins.agrees_in_order(b.first):
        # B's output is right so far, and A goes on from there.
        return
    used_a, used_b = _weights_of(a, finders.a, [a.first]), _weights_of(b, finders.b, [b.first])
    if not used_a or not used_b or not finders.b.ours[name := used_b[-1]].is_parameter:
        return
    names, edges = Sides[str | None](used_a[-1], name), b.nodes[b.first].edges
    if edges and edges[::-1] == a.nodes[a.first].edges != edges:
        parting.weight, parting.findings = names, [findings.turned_weight(names)]
        return
    if finders.b.is_rearranged(name, used_a[-1]) and b.has_the_same_input(b.first):
        parting.weight, parting.findings = names, [findings.rearranged_weight(names)]
        return
    # The two sides may only compute their projections of one tensor in another order.
    equal, near = finders.b.equal_of(name), [*a.nearby(), *a.readers(a.last)]
    is_alike = finders.a.ours[used_a[-1]].size == finders.b.ours[name].size
    if equal and is_alike and not finders.b.has_equal(name, _weights_of(a, finders.a, near)):
        parting.weight = names
        parting.findings = [findings.misplaced_weight(name, equal, used_a[-1])]


def find_lone_weight(
    parting: Parting, sides: Sides[Frontier], finders: Sides[WeightFinder]
) -> None:
    """One of the first differing ops must use it, since other weights may be folded."""
    near_a, near_b = sides.a.nearby(), sides.b.nearby()
    lone_a = next((w for w in _weights_of(sides.a, finders.a, near_a) if w in finders.a.lone), None)
    lone_b = next((w for w in _weights_of(sides.b, finders.b, near_b) if w in finders.b.lone), None)
    is_first_in_a = lone_a in _weights_of(sides.a, finders.a, near_a[:1])
    if lone_a and is_first_in_a and not lone_b:
        lone_b = _find_unloaded(parting, sides.b, finders.b, finders.a.ours[lone_a].size)
    if is_first_in_a or lone_b in _weights_of(sides.b, finders.b, near_b[:1]):
        weights = [finders.a.ours.get(lone_a or ""), finders.b.ours.get(lone_b or "")]
        # A buffer may hold what the other side computes.
        if any(weight and weight.is_parameter for weight in weights) or all(weights):
            parting.weight = Sides(lone_a, lone_b)
            parting.findings = [findings.lone_weight(parting.weight)]


def find_shuffled_stack(
    parting: Parting, sides: Sides[Frontier], finders: Sides[WeightFinder]
) -> None:
    """One of B's stacks has the experts in A's order, and the one where they part has not."""
    a, b = sides.a, sides.b
    places = {name: place for place, name in enumerate(finders.a.ours)}
    stacks = {name: found for name in finders.b.ours if (found := finders.b.members(name))}
    wanted = {name: sorted(found, key=places.__getitem__) for name, found in stacks.items()}
    right = {len(found) for name, found in stacks.items() if found == wanted[name]}
    used_a = set(_weights_of(a, finders.a, a.nearby()[:1]))
    for number in b.nearby():
        for name in b.nodes[number].weights:
            found = stacks.get(name, [])
            if used_a & set(found) and len(found) in right and found != wanted[name]:
                has, lacks = next(p for p in zip(found, wanted[name], strict=True) if p[0] != p[1])
                parting.weight = Sides(lacks, name)
                parting.findings = [
                    findings.misplaced_weight(f"{name}[{found.index(has)}]", has, lacks)
                ]
                parting.first = Sides(parting.first.a, b.place(number))
                return
