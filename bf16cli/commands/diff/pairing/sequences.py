"""Pairs rows by their tokens, where the two sides batch, pad, pack or cache them differently."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from bf16cli.commands.diff.pairing.choice import Fit, chosen
from bf16cli.commands.diff.pairing.paired import Pair, Pairing, selected
from bf16cli.commands.diff.pairing.same_input import rows_at
from bf16cli.commands.diff.pairing.tokens import Tokens, tokens_of
from bf16cli.commands.diff.record import Sides
from bf16cli.commands.diff.recorded import Call, Output


@dataclass(eq=False)
class _Sequence:
    """The tokens that no mask hides. A call that reads an earlier call's cache adds to them."""

    ids: np.ndarray
    # For each token, its call and its flat index among that call's tokens.
    places: np.ndarray
    # How many of them the script was given. It may have generated the others.
    given: int

    @cached_property
    def text(self) -> bytes:
        return self.ids.tobytes()

    def offsets_of(self, other: "_Sequence") -> Iterator[int]:
        wanted, at = other.text[: other.given * other.ids.itemsize], -1
        while (at := self.text.find(wanted, at + 1)) >= 0:
            if not at % self.ids.itemsize:
                yield at // self.ids.itemsize


def _sequences_of(calls: dict[int, Call]) -> tuple[list[_Sequence], dict[int, Tokens]]:
    sequences: list[_Sequence] = []
    by_call: dict[int, list[_Sequence]] = {}
    tokens_by_call: dict[int, Tokens] = {}
    latest: list[_Sequence] = []
    for number, call in calls.items():
        is_continued = call.follows in by_call and calls[call.follows].model == call.model
        earlier = by_call[call.follows] if is_continued and call.follows is not None else []
        if call.origins and max(call.origins) < len(earlier):
            earlier = [earlier[origin] for origin in call.origins]
        if (tokens := tokens_of(call, len(earlier))) is None:
            continue
        tokens_by_call[number], by_call[number] = tokens, []
        flat = np.arange(tokens.ids.size).reshape(tokens.ids.shape)
        for sample, is_kept in enumerate(tokens.is_kept):
            ids, at = tokens.ids[sample][is_kept], flat[sample][is_kept]
            places = np.stack([np.full(len(at), number), at], 1)
            if len(earlier) == len(tokens.ids):
                before = earlier[sample]
                ids, places = np.append(before.ids, ids), np.vstack([before.places, places])
                sequence = _Sequence(ids, places, before.given)
            else:
                # Generating without a cache passes the last call's tokens again, and one more.
                starts = (s.given for s in latest if ids.tobytes().startswith(s.text))
                sequence = _Sequence(ids, places, next(starts, len(ids)))
            by_call[number].append(sequence)
        if len(earlier) == len(tokens.ids):
            sequences = [each for each in sequences if each not in earlier]
        sequences += (latest := by_call[number])
    return [each for each in sequences if each.given], tokens_by_call


def _best_partner(
    sequence: _Sequence, others: list[_Sequence]
) -> tuple[_Sequence, int, int] | None:
    """The other side's sequence that has most of this one, with the offset and the length."""
    options = []
    for other in others:
        for offset in other.offsets_of(sequence):
            common = min(len(sequence.ids), len(other.ids) - offset)
            is_equal = sequence.ids[:common] == other.ids[offset : offset + common]
            length = common if is_equal.all() else int(is_equal.argmin())
            is_whole = len(other.ids) == len(sequence.ids)
            is_in_place = bool((other.places[0] == sequence.places[0]).all())
            options.append(((length, not offset, is_whole, is_in_place), (other, offset, length)))
    return max(options, key=lambda option: option[0])[1] if options else None


def _tokens_only_in_a(sequences: list[_Sequence], reached: dict[_Sequence, int]) -> int:
    """`reached` has how far each was compared."""
    texts = [each.text for each, length in reached.items() if length == len(each.ids)]
    # Generating without a cache passes the start of a text many times.
    lone = [each for each in sequences if not any(text.startswith(each.text) for text in texts)]
    return sum(len(each.ids) - reached.get(each, 0) for each in lone)


@dataclass
class _Side:
    calls: dict[int, Call]
    sequences: list[_Sequence]
    tokens: dict[int, Tokens]

    def scores_after(self, start: np.ndarray) -> Iterator[np.ndarray]:
        """The output rows of the last token of `start`, as the script got them."""
        text = start.tobytes()
        places = (s.places[len(start) - 1] for s in self.sequences if s.text.startswith(text))
        for call, index in {tuple(place.tolist()) for place in places}:
            for output in self.calls[call].outputs:
                placed = self.tokens[call].rows_of(output)
                if placed and (row := placed[0].ravel()[index]) >= 0:
                    yield rows_at(output.real, placed[1], row)


def _is_the_best(side: _Side, start: np.ndarray, token: int) -> bool:
    """Whether the token had the highest score as the script ran.

    If each side's did, and their scores agree in f32, only rounding has parted them.
    """
    scores = side.scores_after(start)
    return any(0 <= token < len(each) and each[token] == each.max() for each in scores)


def _paired_tokens(pairing: Pairing, sides: Sides[_Side]) -> np.ndarray | None:
    """A row for each pair: A's call and index, and B's. None if each side has input of its own."""
    found, partnered, reached = [], set(), dict[_Sequence, int]()
    sequences = Sides(sides.a.sequences, sides.b.sequences)
    for ours, theirs in ((sides.a, sides.b), (sides.b, sides.a)):
        for sequence in ours.sequences:
            if partner := _best_partner(sequence, theirs.sequences):
                other, offset, length = partner
                places = [sequence.places[:length], other.places[offset : offset + length]]
                found.append(np.hstack(places if ours is sides.a else places[::-1]))
                partnered |= {sequence, other}
                pairing.is_shifted |= offset > 0
                if length < min(len(sequence.ids), len(other.ids) - offset):
                    pairing.parted_after = min(length, pairing.parted_after or length)
                    ends = (ours, sequence.ids, length), (theirs, other.ids, offset + length)
                    if not all(_is_the_best(side, ids[:n], ids[n]) for side, ids, n in ends):
                        pairing.parted_clearly_after = pairing.parted_clearly_after or length
                for each, end in ((sequence, length), (other, offset + length)):
                    reached[each] = max(end, reached.get(each, 0))
    pairing.tokens_only_in_a = _tokens_only_in_a(sequences.a, reached)
    if not found or not (partnered >= set(sequences.a) or partnered >= set(sequences.b)):
        return None
    return np.unique(np.vstack(found), axis=0)


def _common_rows(
    tokens: Sides[Tokens], indexes: Sides[np.ndarray], a: Output, b: Output
) -> tuple[np.ndarray, np.ndarray, int] | None:
    """The rows that both outputs have for the tokens at `indexes`, and their width."""
    placed_a, placed_b = tokens.a.rows_of(a), tokens.b.rows_of(b)
    if not placed_a or not placed_b or placed_a[1] != placed_b[1]:
        return None
    rows_a, rows_b = placed_a[0].ravel()[indexes.a], placed_b[0].ravel()[indexes.b]
    is_common = (rows_a >= 0) & (rows_b >= 0)
    return (rows_a[is_common], rows_b[is_common], placed_a[1]) if is_common.any() else None


def _fits(tokens: Sides[Tokens], indexes: Sides[np.ndarray], a: Output, b: Output) -> list[Fit]:
    if (common := _common_rows(tokens, indexes, a, b)) is None:
        return []
    select = partial(rows_at, width=common[2])
    return [Fit(partial(select, at=common[0]), partial(select, at=common[1]))]


def _shares(places: np.ndarray, tokens: dict[int, Tokens]) -> dict[int, float]:
    counts = Counter(np.unique(places, axis=0)[:, 0].tolist())
    return {call: count / tokens[call].ids.size for call, count in counts.items()}


def pair_by_tokens(calls: Sides[dict[int, Call]]) -> Pairing | None:
    sides = Sides(*(_Side(each, *_sequences_of(each)) for each in (calls.a, calls.b)))
    pairing, tokens_a, tokens_b = Pairing(), sides.a.tokens, sides.b.tokens
    if (paired := _paired_tokens(pairing, sides)) is None:
        return None
    pairing.shares = Sides(_shares(paired[:, :2], tokens_a), _shares(paired[:, 2:], tokens_b))
    seen: dict[Output, set[int]] = defaultdict(set)

    def count(output: Output, tokens: Tokens, rows: np.ndarray, width: int) -> None:
        seen[output].update(rows.tolist())
        pairing.compared[output] = width * len(seen[output])
        if placed := tokens.rows_of(output):
            pairing.masked[output] = width * int((placed[0][~tokens.is_kept] >= 0).sum())

    for a, b in np.unique(paired[:, ::2], axis=0).tolist():
        at = paired[(paired[:, 0] == a) & (paired[:, 2] == b)]
        tokens, indexes = Sides(tokens_a[a], tokens_b[b]), Sides(at[:, 1], at[:, 3])
        outputs: Sides[Sequence[Output]] = Sides(calls.a[a].outputs, calls.b[b].outputs)
        for x, y, fit in chosen(outputs, partial(_fits, tokens, indexes)):
            if fit and (common := _common_rows(tokens, indexes, x, y)):
                rows = Sides(selected(x, fit.a), selected(y, fit.b))
                pairing.pairs.append(Pair(Sides(a, b), Sides(x, y), rows))
                count(x, tokens.a, common[0], common[2])
                count(y, tokens.b, common[1], common[2])
    return pairing if pairing.pairs else None
