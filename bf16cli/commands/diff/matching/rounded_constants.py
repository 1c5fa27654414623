"""Excuses a difference that begins where only one side has rounded a constant or its weights.

The f32 values are gone, so all that follows can only be compared coarsely.
"""

from collections.abc import Callable

import numpy as np

from bf16cli.commands.diff import thresholds
from bf16cli.commands.diff.matching.frontier import Frontier
from bf16cli.commands.diff.record import Sides
from bf16cli.commands.diff.recorded import Constant, Node, Recording
from bf16cli.commands.diff.tolerances import one_rounding

_HALF_A_ULP = 2 * one_rounding("bf16")


def _make_coarse(recording: Recording, name: str, uses_it: Callable[[Node], bool]) -> None:
    recording.rounded_table, nodes = name, recording.nodes
    for node in nodes:
        node.is_coarse |= uses_it(node) or any(nodes[p].is_coarse for p in node.parents)


def excuse_other_formats(sides: Sides[Recording]) -> bool:
    """For sides that part at a weight: whether they hold their weights in two narrow formats."""
    a, b = sides.a.storage.dtype, sides.b.storage.dtype
    if not a or not b or a == b:
        return False
    _make_coarse(sides.b, f"its weights to {b}", lambda node: bool(node.weights))
    return True


def _rounds_to(original: Constant, rounded: Constant) -> bool:
    # The two sides may have computed the original by different formulas.
    slack = thresholds.MIN_TOLERANCE * np.abs(np.nan_to_num(rounded.values, posinf=0, neginf=0))
    return np.allclose(rounded.values, original.values, _HALF_A_ULP, slack.max(initial=0))


def _may_be_theirs(rounded: Constant, ours: Frontier, theirs: Frontier) -> bool:
    """Whether our constant may be the rounding of one that the other side uses at that place."""
    used = (each for number in theirs.nearby() for each in theirs.nodes[number].constants)
    alike = [each for each in used if each.values.size == rounded.values.size]
    if any(_rounds_to(each, rounded) for each in alike):
        return True
    if rounded.values.size != 1:
        # They may compute what we hold in a buffer.
        return not alike
    # They may divide where we multiply. A rounded factor moves its product by at most half a ULP.
    if ours.first is None or ours.nodes[ours.first].location.op not in ("mul", "div"):
        return False
    twin = ours.twins.nearest.get(ours.first)
    return twin is not None and twin.gap <= _HALF_A_ULP


def excuse_a_rounded_constant(sides: Sides[Frontier]) -> bool:
    for ours, theirs in ((sides.a, sides.b), (sides.b, sides.a)):
        rounded = next(filter(None, (ours.nodes[n].rounded for n in ours.nearby())), None)
        # The other side may use the same rounded values a few steps later.
        if not rounded or any(node.rounded for node in theirs.nodes):
            continue
        if _may_be_theirs(rounded, ours, theirs):
            break
    else:
        return False
    name = rounded.name
    _make_coarse(ours.twins.ours, name, lambda node: any(c.name == name for c in node.constants))
    return True
