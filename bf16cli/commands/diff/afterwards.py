"""What a script computes from a model's outputs, and gives to no later call."""

import math
from collections.abc import Sequence

from bf16cli.commands.diff import thresholds
from bf16cli.commands.diff.gaps import Measured
from bf16cli.commands.diff.matching.twins import Twins
from bf16cli.commands.diff.record import Place, Sides
from bf16cli.commands.diff.recorded import Node, Recording, ancestors


def steps_afterwards(recording: Recording) -> list[int]:
    nodes = recording.nodes
    outputs = {output.node for call in recording.calls for output in call.outputs}
    steps: set[int] = set()
    for number, node in enumerate(nodes):
        if node.is_the_scripts and any(p in outputs or p in steps for p in node.parents):
            steps.add(number)
    in_calls = [number for number, node in enumerate(nodes) if not node.is_the_scripts]
    return sorted(steps - ancestors(nodes, in_calls)) if steps else []


def _last_steps(recording: Recording) -> tuple[dict[int, int], dict[int, int]]:
    """By call, the last tensor that is computed after it, and the last single number."""
    nodes = recording.nodes
    steps = [n for n in steps_afterwards(recording) if not nodes[n].is_move]
    tensors = {nodes[n].call: n for n in steps if nodes[n].fingerprints}
    return tensors, {nodes[n].call: n for n in steps if nodes[n].value is not None}


def _are_alike(a: Node, b: Node) -> bool:
    """Scripts that end with other ops may only be printing other figures."""
    forms = [(n.location.op, n.size, [p.width for p in n.fingerprints[:1]]) for n in (a, b)]
    return forms[0] == forms[1] and not (a.is_coarse or b.is_coarse)


def _differ(a: int, b: int, twins: Sides[Twins]) -> bool:
    ours, theirs = twins.a.ours.nodes[a], twins.b.ours.nodes[b]
    if not _are_alike(ours, theirs):
        return False
    if ours.value is None or theirs.value is None:
        return a not in twins.a.agreeing and b not in twins.b.agreeing
    # A sum may cancel, so its own size is no measure of its error. The size of its terms is.
    prints = (p for parent in ours.parents for p in twins.a.ours.nodes[parent].fingerprints)
    terms = max((math.hypot(*each.norms) for each in prints), default=0)
    allowed = max(thresholds.MAX_TOLERANCE * abs(ours.value), thresholds.MIN_TOLERANCE * terms)
    return abs(ours.value - theirs.value) > allowed


def difference_afterwards(
    sides: Sides[Recording], every: Sequence[Measured], twins: Sides[Twins]
) -> Sides[Place | None] | None:
    """The last op of each script after a call, if it is the same op and gives other values."""
    (tensors_a, numbers_a), (tensors_b, numbers_b) = _last_steps(sides.a), _last_steps(sides.b)
    for pair in (each.pair for each in every):
        a, b = pair.calls.a, pair.calls.b
        if not twins.a.shares.get(a) == twins.b.shares.get(b) == 1:
            continue
        ends = [(tensors_a.get(a), tensors_b.get(b))]
        if (
            pair.rows
            and pair.outputs.a.wide.size == pair.outputs.b.wide.size == pair.rows.a.wide.size
        ):
            ends.append((numbers_a.get(a), numbers_b.get(b)))
        for x, y in ends:
            if x is not None and y is not None and _differ(x, y, twins):
                return Sides(sides.a.nodes[x].location.place, sides.b.nodes[y].location.place)
    return None
