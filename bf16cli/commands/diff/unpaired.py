"""Finds what keeps two sides from passing although all their paired outputs agree."""

import math
import re
from collections.abc import Iterator, Sequence

import numpy as np

from bf16cli.commands.diff import findings
from bf16cli.commands.diff.coverage import named
from bf16cli.commands.diff.gaps import Measured
from bf16cli.commands.diff.pairing.paired import Pair, Pairing
from bf16cli.commands.diff.record import Sides
from bf16cli.commands.diff.recorded import Call, Input, Recording, ancestors
from bf16cli.commands.diff.tolerances import HUGE, distance
from bf16cli.errors import InputError
from bf16cli.report.records import Finding
from bf16cli.text import counted, listed

# Each side may keep a cache in its own way, and the next call that reads it tests it.
_CACHE = re.compile(r"(\b|_)((k?v?caches?|kvs?|(past|present)_key)(\b|_)|(past|presents?)\b)", re.I)


def _lone_outputs(recording: Recording, other: Recording, pairing: Pairing) -> list[str]:
    """The outputs that have no partner, other than caches and what a later call reads."""
    outputs = [(n, output) for n, call in enumerate(recording.calls) for output in call.outputs]
    paired = [(n, output) for n, output in outputs if output in pairing.compared]
    calls = {number for number, _ in paired}
    lone = [(n, output) for n, output in outputs if n in calls and output not in pairing.compared]
    read: set[str] = set()
    for number in {n for n, _ in lone}:
        later = [output.node for n, output in paired if n > number and output.node is not None]
        sources = ancestors(recording.nodes, later)
        read |= {output.name for n, output in lone if n == number and output.node in sources}
        if read:
            break
    # One side may return as tuples what the other keeps in a cache object.
    cached = {shape for call in other.calls for shape in call.cached_shapes}
    names = dict.fromkeys(
        o.name
        for n, o in lone
        if o.wide.size and (recording.calls[n].caches or o.wide.shape not in cached)
    )
    return [name for name in names if name not in read and not _CACHE.search(name)]


def _are_one_argument(a: Input, b: Input) -> bool:
    """Any two buffers of zeros are equal, so those must have the same name too."""
    is_equal = np.array_equal(a.values.ravel(), b.values.ravel(), equal_nan=True)
    return is_equal and (a.name == b.name or bool(a.values.any()))


def _are_left_alike(changed: np.ndarray, other: np.ndarray | None, tolerance: float) -> bool:
    if other is None or other.size != changed.size:
        return False
    ours, theirs = (each.ravel().astype(np.float64) for each in (changed, other))
    return distance(theirs, ours) <= tolerance


def _left_otherwise(call: Call, other: Call, tolerance: float) -> Iterator[tuple[str, str]]:
    """Each side's name for the arguments that `call` changes, and `other` does not change so."""
    for ours in call.inputs:
        if ours.left is None or _CACHE.search(ours.name):
            continue
        same = [each for each in other.inputs if _are_one_argument(ours, each)]
        same = [each for each in same if each.name == ours.name] or same
        if same and not any(
            _CACHE.search(each.name) or _are_left_alike(ours.left, each.left, tolerance)
            for each in same
        ):
            yield ours.name, same[0].name


def differences(sides: Sides[Recording], pairing: Pairing, tolerance: float) -> Iterator[Finding]:
    lone = Sides[Sequence[str]](
        _lone_outputs(sides.a, sides.b, pairing), _lone_outputs(sides.b, sides.a, pairing)
    )
    if lone.a or lone.b:
        yield findings.lone_outputs(lone)
    numbers = sorted({(pair.calls.a, pair.calls.b) for pair in pairing.pairs})
    calls = [(sides.a.calls[a], sides.b.calls[b]) for a, b in numbers]
    overwritten = {name for a, b in calls for _, name in _left_otherwise(a, b, tolerance)}
    overwritten |= {name for a, b in calls for name, _ in _left_otherwise(b, a, tolerance)}
    if overwritten:
        yield findings.overwritten_inputs(sorted(overwritten))
    for a, b in calls:
        if a.distributions and b.distributions and set(a.distributions) != set(b.distributions):
            yield findings.other_distributions(Sides(a.distributions, b.distributions))
            break


def _lone_calls(recording: Recording, shares: dict[int, float]) -> list[int]:
    """A call is compared through a later one that reads its results."""
    covered = set(shares)
    outputs = [o.node for n in shares for o in recording.calls[n].outputs if o.node is not None]
    sources = (recording.nodes[number] for number in ancestors(recording.nodes, outputs))
    covered |= {node.call for node in sources if node.is_data and node.parents}
    return [n for n, call in enumerate(recording.calls) if call.outputs and n not in covered]


def _refuse_invalid_values(pair: Pair) -> None:
    """Two NaNs are no agreement. An inf or a huge value among ordinary ones is a mask."""
    if not pair.rows or not (values := pair.rows.a.wide).size or _CACHE.search(pair.outputs.a.name):
        return
    names = f"A's {pair.outputs.a.name} and B's {pair.outputs.b.name}"
    if count := int(np.isnan(values).sum()):
        raise InputError(
            f"{names} are both NaN in {count:,} of {counted(values.size, 'value')}, in f32 too, so"
            " they cannot be compared. bf16 trace finds the first NaN. If the NaNs are meant,"
            " return nan_to_num of the output."
        )
    if not (np.abs(values) < HUGE).any():
        raise InputError(
            f"{names} are inf or huge throughout, in f32 too, so they cannot be compared."
        )


def refuse_what_cannot_be_compared(sides: Sides[Recording], pairing: Pairing) -> None:
    start = "What could be compared agrees, but"
    if pairing.parted_clearly_after and not (sides.a.samples and sides.b.samples):
        raise InputError(
            f"{start} the inputs differ: after {counted(pairing.parted_clearly_after, 'token')}"
            " the scripts go on with different ones. No near tie explains that, and they do not"
            " both sample. Check how each picks its next token, or give both the same text."
        )
    for (side, recording), shares in zip(
        named(sides), (pairing.shares.a, pairing.shares.b), strict=True
    ):
        if pairing.parted_after is None and (calls := _lone_calls(recording, shares)):
            raise InputError(
                f"{start} the inputs differ: the other side has nothing like"
                f" {findings.lone_calls(side, calls)}. Give both scripts the same inputs."
            )
        if names := [name for call in recording.calls for name in call.unreadable]:
            raise InputError(
                f"{start} the values of {side}'s {listed(list(dict.fromkeys(names)))} cannot be"
                " read. Return plain tensors."
            )
    if pairing.tokens_only_in_a and pairing.parted_after is None:
        raise InputError(
            f"{start} the inputs differ: B is not given"
            f" {counted(pairing.tokens_only_in_a, 'token')} that A is. Give both scripts the same"
            " inputs, or make A the one that has fewer."
        )
    for pair in pairing.pairs:
        _refuse_invalid_values(pair)


def refuse_overflows(every: Sequence[Measured]) -> None:
    for gap in (each.gap for each in every):
        if gap.error.a == gap.error.b == math.inf:
            raise InputError(
                f"A's {gap.name.a} and B's {gap.name.b} agree in f32, but as they run both have a"
                " NaN or inf, so their precision cannot be compared. bf16 trace finds the first."
            )
