"""What a script computes from a model's outputs, and gives to no later call."""

from collections.abc import Mapping

from bf16cli.commands.diff.matching.frontier import ancestors
from bf16cli.commands.diff.matching.twins import Twin
from bf16cli.commands.diff.pairing.paired import Pairing
from bf16cli.commands.diff.record import Sides
from bf16cli.commands.diff.recorded import Recording


def steps_afterwards(recording: Recording) -> list[int]:
    nodes = recording.nodes
    derived = {output.node for call in recording.calls for output in call.outputs}
    own = []
    for number, node in enumerate(nodes):
        if node.is_the_scripts and not derived.isdisjoint(node.parents):
            derived.add(number)
            own += [number] * (not node.is_move)
    in_calls = [number for number, node in enumerate(nodes) if not node.is_the_scripts]
    return sorted(set(own) - ancestors(nodes, in_calls)) if own else []


def difference_afterwards(
    sides: Sides[Recording], pairing: Pairing, agreeing: Sides[Mapping[int, Twin]]
) -> Sides[int] | None:
    """The last tensors that the scripts make after a call, if one op gives them other values.

    Scripts that end with other ops may only be printing other figures.
    """
    a, b = (
        {each.nodes[n].call: n for n in steps_afterwards(each) if each.nodes[n].fingerprints}
        for each in (sides.a, sides.b)
    )
    for calls in (pair.calls for pair in pairing.pairs):
        is_whole = pairing.shares.a.get(calls.a) == pairing.shares.b.get(calls.b) == 1
        if is_whole and calls.a in a and calls.b in b:
            ours, theirs = sides.a.nodes[a[calls.a]], sides.b.nodes[b[calls.b]]
            is_alike = (ours.location.op, ours.size) == (theirs.location.op, theirs.size)
            is_alike &= ours.fingerprints[0].width == theirs.fingerprints[0].width
            has_twin = a[calls.a] in agreeing.a or b[calls.b] in agreeing.b
            if is_alike and not has_twin and not (ours.is_coarse or theirs.is_coarse):
                return Sides(a[calls.a], b[calls.b])
    return None
