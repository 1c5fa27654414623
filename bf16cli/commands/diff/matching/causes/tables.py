"""A table that differs. The gap shows only where it is used."""

import numpy as np

from bf16cli.commands.diff import findings, thresholds
from bf16cli.commands.diff.matching.causes.steps import step_of
from bf16cli.commands.diff.matching.frontier import Frontier
from bf16cli.commands.diff.matching.parting import Parting
from bf16cli.commands.diff.record import Sides
from bf16cli.commands.diff.recorded import ancestors

# One side may repeat a table for each half of a head, or for each sequence of a small batch.
_MOST_REPEATS = 8


def _tables_of(frontier: Frontier, number: int) -> list[int]:
    nodes = frontier.nodes
    return sorted(ancestors(nodes, [p for p in nodes[number].parents if not nodes[p].is_data]))


def _lone_table(frontier: Frontier, number: int) -> int | None:
    """The op from which a table of that node has values that the other side has not."""
    nodes = frontier.nodes
    theirs = np.array([node.moments for node in frontier.twins.theirs.nodes if node.moments])
    first = None
    for table in (n for n in reversed(_tables_of(frontier, number)) if nodes[n].moments):
        moments = nodes[table].moments
        apart = np.abs(theirs.reshape(-1, len(moments)) - moments).max(1)
        if (apart < thresholds.MIN_TOLERANCE * moments[0]).any():
            break
        first = table
    return first


def _differ_only_in_a_table(a: Frontier, first_a: int, b: Frontier, first_b: int) -> bool:
    """Whether both add a table to the same tensor, or both multiply by one."""
    ours, theirs = b.nodes[first_b], a.nodes[first_a]
    data = [parent for parent in ours.parents if b.nodes[parent].is_data]
    if step_of(b, first_b) != step_of(a, first_a) or ours.size != theirs.size or len(data) != 1:
        return False
    return bool(step_of(b, first_b)) and b.has_the_same_input(first_b)


def find_wrong_table(parting: Parting, sides: Sides[Frontier]) -> None:
    a, b = sides.a, sides.b
    if a.first is None or b.first is None:
        return
    lone_a, lone_b, use = _lone_table(a, a.first), _lone_table(b, b.first), b.nodes[b.first]
    if lone_a is not None and lone_b is not None:
        # Tables for other numbers of positions differ in any case.
        small, large = sorted((a.nodes[lone_a].size, b.nodes[lone_b].size))
        if large % small or large > _MOST_REPEATS * small:
            lone_b = None
    if (lone_a is None or lone_b is None) and _differ_only_in_a_table(a, a.first, b, b.first):
        returned = [n for n in _tables_of(b, b.first) if b.nodes[n].returned_by]
        lone_a, lone_b = a.first, max(returned, default=None)
    if lone_a is not None and lone_b is not None:
        table = b.nodes[lone_b].location
        if table.module != use.location.module:
            parting.findings.append(findings.lone_table(table.place, use.location.place))
            parting.first = Sides(a.place(lone_a), table.place)
