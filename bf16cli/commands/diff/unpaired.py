"""Finds what keeps two sides from passing although all their paired outputs agree."""

import re
from collections.abc import Iterator, Sequence

import numpy as np

from bf16cli.commands.diff import findings
from bf16cli.commands.diff.coverage import named
from bf16cli.commands.diff.matching.frontier import ancestors
from bf16cli.commands.diff.pairing.paired import Pairing
from bf16cli.commands.diff.record import Sides
from bf16cli.commands.diff.recorded import Recording
from bf16cli.errors import InputError
from bf16cli.report.records import Finding
from bf16cli.text import counted, listed

_CACHE = re.compile("cache|past_|present|^kv", re.I)


def _lone_outputs(recording: Recording, pairing: Pairing) -> list[str]:
    """A cache is none: only a side that decodes in steps needs one, and its next call tests it."""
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
    names = dict.fromkeys(output.name for _, output in lone if output.wide.size)
    return [name for name in names if name not in read and not _CACHE.search(name)]


def differences(sides: Sides[Recording], pairing: Pairing) -> Iterator[Finding]:
    lone = Sides[Sequence[str]](_lone_outputs(sides.a, pairing), _lone_outputs(sides.b, pairing))
    if lone.a or lone.b:
        yield findings.lone_outputs(lone)
    overwritten = {
        theirs.name
        for a, b in {(pair.calls.a, pair.calls.b) for pair in pairing.pairs}
        for theirs in sides.b.calls[b].main_inputs
        for ours in sides.a.calls[a].main_inputs
        # A cache that is still empty is there to be written to.
        if theirs.is_overwritten and not ours.is_overwritten and theirs.values.any()
        if np.array_equal(ours.values.ravel(), theirs.values.ravel())
    }
    if overwritten:
        yield findings.overwritten_inputs(sorted(overwritten))


def _lone_calls(recording: Recording, shares: dict[int, float]) -> list[int]:
    """A call is compared through a later one that reads its results."""
    covered = set(shares)
    outputs = [o.node for n in shares for o in recording.calls[n].outputs if o.node is not None]
    sources = (recording.nodes[number] for number in ancestors(recording.nodes, outputs))
    covered |= {node.call for node in sources if node.is_data and node.parents}
    return [n for n, call in enumerate(recording.calls) if call.outputs and n not in covered]


def refuse_what_cannot_be_compared(sides: Sides[Recording], pairing: Pairing) -> None:
    start = "What could be compared agrees, but"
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
    if pairing.cut_tokens and pairing.parted_after is None:
        raise InputError(
            f"{start} the inputs differ: B stops {counted(pairing.cut_tokens, 'token')} before the"
            " end of a sequence of A. Give both scripts the same inputs."
        )
    for pair in pairing.pairs:
        if pair.rows and pair.rows.a.wide.size and np.isnan(pair.rows.a.wide).all():
            raise InputError(
                f"A's {pair.outputs.a.name} and B's {pair.outputs.b.name} are NaN throughout, in"
                " f32 too, so they cannot be compared. bf16 trace finds the first NaN."
            )
