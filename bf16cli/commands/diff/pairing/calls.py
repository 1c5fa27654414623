"""Pairs the calls of the two sides, or says how their inputs differ."""

from dataclasses import replace

import numpy as np

from bf16cli.commands.diff import thresholds
from bf16cli.commands.diff.pairing.paired import Pairing
from bf16cli.commands.diff.pairing.same_input import pair_whole
from bf16cli.commands.diff.pairing.sequences import pair_by_tokens
from bf16cli.commands.diff.record import Sides
from bf16cli.commands.diff.recorded import Call, Input, Recording
from bf16cli.commands.diff.tolerances import distance
from bf16cli.text import index_text, shape_text


def _are_equal(a: Input, b: Input) -> bool:
    """Inputs of different shapes are equal if they hold the same values, as in another layout."""
    x, y = a.values, b.values
    if x.size != y.size:
        return False
    if x.squeeze().shape != y.squeeze().shape:
        x, y = np.sort(x, None), np.sort(y, None)
    if "f" in (x.dtype.kind, y.dtype.kind):
        x, y = (each.ravel().astype(np.float64) for each in (x, y))
        return distance(x, y) < thresholds.MIN_TOLERANCE
    return bool(np.array_equal(x.ravel(), y.ravel()))


def _have_same_input(a: Call, b: Call) -> bool:
    ours, theirs = a.main_inputs, b.main_inputs
    if a.origins != b.origins and a.follows is not None and b.follows is not None:
        return False
    if not ours or not theirs:
        return not ours and not theirs
    return any(_are_equal(ours[0], each) for each in theirs) or _are_equal(ours[-1], theirs[0])


def _difference(a: Input, b: Input, where: str) -> str:
    if a.values.shape != b.values.shape:
        return (
            f"{where}A's {a.name} is {shape_text(a.values.shape)} and B's {b.name} is"
            f" {shape_text(b.values.shape)}, and neither is a part of the other."
        )
    places = np.argwhere(np.atleast_1d(a.values != b.values))
    first = tuple(places[0].tolist())
    x, y = (np.atleast_1d(each.values)[first] for each in (a, b))
    return (
        f"{where}A's {a.name} and B's {b.name} differ in {len(places):,} of {a.values.size:,}"
        f" values, first at {index_text(first)}: {x:.7g} against {y:.7g}."
    )


def _conflict(a: Call, b: Call, where: str) -> str | None:
    """How two inputs differ that should be equal. Each side may have others of its own."""
    ours = [x for x in a.inputs if not any(_are_equal(x, y) for y in b.inputs)]
    theirs = [y for y in b.inputs if not any(_are_equal(x, y) for x in a.inputs)]
    for x, y in ((x, y) for x in ours for y in theirs if x.values.shape == y.values.shape):
        is_alike = x.name == y.name and x.values.dtype.kind == y.values.dtype.kind
        is_negated = np.array_equal(x.values == 0, y.values != 0)
        if (is_alike and not is_negated) or not (x.is_auxiliary or y.is_auxiliary):
            return _difference(x, y, where)
    return None


def _first_conflict(calls: Sides[dict[int, Call]]) -> str:
    for (number, a), b in zip(calls.a.items(), calls.b.values(), strict=False):
        where = f"In call {number + 1:,}, " if len(calls.a) > 1 else ""
        for x, y in zip(a.main_inputs[:1], b.main_inputs[:1], strict=False):
            if not _are_equal(x, y):
                return _difference(x, y, where)
    return "Their model calls have no input in common."


def _joined(recording: Recording) -> dict[int, Call]:
    """Its calls, with one in place of each run in which a call only carries on with the last."""
    calls: dict[int, Call] = {}
    for number, call in enumerate(recording.calls):
        if call.follows is not None and call.follows in calls and not call.main_inputs:
            first = calls.pop(call.follows)
            call = replace(call, inputs=first.inputs + call.inputs, follows=first.follows)
        calls[number] = call
    return calls


def _in_order(calls: Sides[dict[int, Call]]) -> Pairing | None:
    """For two sides that make the same calls."""
    if len(calls.a) != len(calls.b):
        return None
    if not all(map(_have_same_input, calls.a.values(), calls.b.values())):
        return None
    pairing = Pairing()
    for (a, call_a), (b, call_b) in zip(calls.a.items(), calls.b.items(), strict=True):
        pair_whole(pairing, Sides(a, b), Sides(call_a, call_b))
        where = f"In call {a + 1:,}, " if len(calls.a) > 1 else ""
        pairing.conflict = pairing.conflict or _conflict(call_a, call_b, where)
    return pairing


def _by_input(calls: Sides[dict[int, Call]]) -> Pairing | None:
    """For calls in another order, or with more of them on one side. None may read a cache."""
    every = [*calls.a.values(), *calls.b.values()]
    if any(call.follows is not None for call in every):
        return None
    numbers = set()
    for ours, theirs in ((calls.a, calls.b), (calls.b, calls.a)):
        for number, call in ours.items():
            same = [n for n, other in theirs.items() if _have_same_input(call, other)]
            if not same:
                return None
            partner = min(same, key=lambda n: (bool(_conflict(call, theirs[n], "")), n != number))
            numbers.add((number, partner) if ours is calls.a else (partner, number))
    pairing = Pairing()
    for a, b in sorted(numbers):
        pair_whole(pairing, Sides(a, b), Sides(calls.a[a], calls.b[b]))
        pairing.conflict = pairing.conflict or _conflict(calls.a[a], calls.b[b], "")
    return pairing


def pair_calls(sides: Sides[Recording]) -> Pairing:
    if pairing := _in_order(Sides(dict(enumerate(sides.a.calls)), dict(enumerate(sides.b.calls)))):
        return pairing
    calls = Sides(_joined(sides.a), _joined(sides.b))
    if not (pairing := _in_order(calls) or _by_input(calls) or pair_by_tokens(calls)):
        # One may be given embeddings and the other ids. Then only the outputs can tell.
        pairing, last = Pairing(conflict=_first_conflict(calls)), Sides(max(calls.a), max(calls.b))
        pair_whole(pairing, last, Sides(calls.a[last.a], calls.b[last.b]))
    for shares, recording, joined in (
        (pairing.shares.a, sides.a, calls.a),
        (pairing.shares.b, sides.b, calls.b),
    ):
        # A call that was joined to the next is compared through that one's outputs.
        for number, call in reversed(list(enumerate(recording.calls))):
            if number in shares and call.follows is not None and call.follows not in joined:
                shares[call.follows] = shares[number]
                pairing.compared |= {o: o.wide.size for o in recording.calls[call.follows].outputs}
    return pairing
