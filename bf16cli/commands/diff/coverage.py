"""Lists what a verdict rests on, and what it does not cover."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from bf16cli.commands.diff import findings
from bf16cli.commands.diff.afterwards import steps_afterwards
from bf16cli.commands.diff.gaps import Measured
from bf16cli.commands.diff.pairing.paired import Pair, Pairing
from bf16cli.commands.diff.record import Sides
from bf16cli.commands.diff.recorded import Recording
from bf16cli.commands.diff.tolerances import row_distances
from bf16cli.report.records import Finding
from bf16cli.text import percent


def named(sides: Sides[Recording]) -> list[tuple[str, Recording]]:
    return [("A", sides.a), ("B", sides.b)]


def gaps(sides: Sides[Recording], every: Sequence[Measured]) -> Iterator[Finding]:
    """Where the shadows are missing, and how large a bug that may hide."""
    limit = max(each.gap.tolerance for each in every)
    is_coarse, is_explained = any(each.is_coarse for each in every), False
    for side, recording in named(sides):
        if recording.unshadowed:
            reason = next(iter(recording.unshadowed.values()))
            yield findings.no_shadows(side, list(recording.unshadowed), reason, limit)
        kernels = [node for node in recording.nodes if node.is_opaque]
        if places := list(dict.fromkeys(node.location for node in kernels)):
            yield findings.opaque_kernels(side, [each.place for each in places], limit, is_coarse)
        if recording.rounded_table:
            yield findings.rounded_table(side, recording.rounded_table, limit)
        is_explained |= bool(recording.unshadowed or kernels or recording.rounded_table)
    if is_coarse and not is_explained:
        yield findings.coarse_output(limit)


def _left_out(side: str, recording: Recording, pairing: Pairing) -> tuple[list[str], list[str]]:
    """What the other side has nothing like, and what is masked."""
    total, compared, masked, calls = Counter[str](), Counter[str](), Counter[str](), []
    for number, call in enumerate(recording.calls):
        if not any(output in pairing.compared for output in call.outputs):
            calls.append(number)
            continue
        for output in call.outputs:
            total[output.name] += output.wide.size
            compared[output.name] += pairing.compared.get(output, 0)
            masked[output.name] += pairing.masked.get(output, 0)

    def parts(counts: Counter[str]) -> list[str]:
        shares = ((name, count / total[name]) for name, count in (+counts).items())
        return [f"{percent(s)} of " * (s < 1) + f"{side}'s {name}" for name, s in shares]

    lone = [findings.lone_calls(side, calls)] if calls else []
    return lone + parts(total - compared - masked), parts(masked)


def left_out(sides: Sides[Recording], pairing: Pairing) -> Iterator[Finding]:
    (lone_a, masked_a), (lone_b, masked_b) = (_left_out(*each, pairing) for each in named(sides))
    if lone_a or lone_b or masked_a or masked_b:
        yield findings.not_compared(lone_a + lone_b, masked_a + masked_b, pairing.parted_after)
    caches, afterwards = [], []
    for side, recording in named(sides):
        steps = steps_afterwards(recording)[:1]
        afterwards += [(side, recording.nodes[number].location.place) for number in steps]
        if all(call.follows is None for call in recording.calls):
            caches += [f"{side}'s {name}" for call in recording.calls for name in call.caches]
    if afterwards:
        yield findings.code_afterwards(afterwards)
    if caches:
        yield findings.unused_caches(list(dict.fromkeys(caches)))


def _is_invalid_in_b_alone(pair: Pair) -> bool:
    """Whether B has a NaN or +inf that was not compared. Filler may be -inf."""
    outputs = pair.outputs.a, pair.outputs.b
    if not pair.rows or pair.rows.b.real.size == pair.outputs.b.real.size:
        return False
    a, b, compared = (bool((each.real < np.inf).all()) for each in (*outputs, pair.rows.b))
    return a and compared and not b


def remarks(sides: Sides[Recording], every: Sequence[Measured]) -> Iterator[Finding]:
    """On a comparison in which the outputs agree."""
    if permuted := next((each.pair for each in every if each.pair.is_permuted), None):
        yield findings.permuted_axes(permuted)
    if banned := next((each.gap for each in every if each.pair.has_other_bans), None):
        yield findings.other_bans(banned.name.b)
    if invalid := next(filter(_is_invalid_in_b_alone, (each.pair for each in every)), None):
        yield findings.invalid_padding(invalid.outputs.b.name)
    rows = [each.pair.rows.a for each in every if each.pair.rows]
    if all(output.is_discrete for output in rows):
        yield findings.only_discrete()
    elif all(output.wide.size > 1 and not np.ptp(output.wide) for output in rows):
        yield findings.constant_outputs()
    for side, recording in named(sides):
        if any(output.has_other_code for call in recording.calls for output in call.outputs):
            yield findings.other_code(
                side, recording.fused_module, max(e.could_miss for e in every)
            )
        if recording.flips and recording.rounds:
            yield findings.flipped_decisions(side, recording)


def unread_masks(recording: Recording, differing: Measured) -> Iterator[str]:
    """A mask that was not taken for padding, if the outputs differ only where it has one value."""
    if (rows := differing.pair.rows) is None:
        return
    shape = differing.pair.outputs.a.wide.shape
    for mask in recording.calls[differing.pair.calls.a].inputs:
        if mask.values.shape == shape[:2] == shape[:-1]:
            values = np.unique(mask.values).tolist()
            is_mask = len(values) == 2 if mask.is_auxiliary else values == [0, 1]
            if is_mask and len(rows.a.wide) == mask.values.size:
                apart, norms = row_distances(rows.b.wide, rows.a.wide)
                marks = mask.values.ravel()[apart > differing.gap.tolerance * norms]
                if len(np.unique(marks)) == 1:
                    yield mask.name


def missed(sides: Sides[Recording]) -> list[Finding]:
    return [findings.missed(side, text) for side, each in named(sides) for text in each.missed]
