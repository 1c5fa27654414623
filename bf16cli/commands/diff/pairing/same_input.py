"""Pairs the outputs of two calls that have the same input."""

from functools import partial
from itertools import permutations

import numpy as np

from bf16cli.commands.diff import thresholds
from bf16cli.commands.diff.pairing.choice import Fit, chosen
from bf16cli.commands.diff.pairing.paired import Pair, Pairing, Selection, selected
from bf16cli.commands.diff.pairing.tokens import Tokens, tokens_of
from bf16cli.commands.diff.record import Sides
from bf16cli.commands.diff.recorded import Call, Output
from bf16cli.commands.diff.tolerances import distance

# No other layout is tried for a tensor with more axes.
_MOST_AXES = 5


def rows_at(values: np.ndarray, width: int, at: np.ndarray | slice = slice(None)) -> np.ndarray:
    return values.reshape(-1, width)[at]


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(length for length in shape if length != 1)


def _tokens_of_both(calls: Sides[Call]) -> Tokens | None:
    """A's tokens, less those that either side masks."""
    a, b = tokens_of(calls.a), tokens_of(calls.b)
    if a and b and a.ids.shape == b.ids.shape and a.is_kept.all():
        return a._replace(is_kept=b.is_kept, is_named_padding=b.is_named_padding)
    return a


def _is_alike_in_padding(a: Output, b: Output, every: Selection, unmasked: Selection) -> bool:
    """What a model leaves in the padding is its own affair, but often even that is the same."""
    if distance(every(b.wide), every(a.wide)) > thresholds.MIN_TOLERANCE or np.isnan(a.wide).any():
        return False
    errors = ([distance(rows(o.real), rows(o.wide)) for rows in (every, unmasked)] for o in (a, b))
    return all(of_all <= thresholds.TIMES_THE_NOISE * of_kept for of_all, of_kept in errors)


def _padding(a: Output, b: Output, tokens: Tokens | None) -> np.ndarray | None:
    """The rows of A's output in which each side may leave what it likes."""
    if not (a.has_token_rows or b.has_token_rows):
        return None
    named = ~tokens.is_kept if tokens and tokens.is_named_padding else None
    marks = (each for each in (a.padding, b.padding, named) if each is not None and each.any())
    return next((each for each in marks if each.shape == a.wide.shape[:2]), None)


def _in_layouts(a: Output, b: Output, tokens: Tokens | None) -> list[Fit]:
    """For equally many values: as they lie, and with B's axes in any order that gives A's shape."""
    select = partial(rows_at, width=a.wide.shape[-1] if a.wide.ndim else 1)
    if (padding := _padding(a, b, tokens)) is not None:
        unmasked = partial(rows_at, width=a.wide[0, 0].size, at=~padding.ravel())
        if not _is_alike_in_padding(a, b, select, unmasked):
            select = unmasked
    wanted, shape = _squeezed(a.wide.shape), _squeezed(b.wide.shape)
    if wanted == shape:
        return [Fit(select, select)]

    def permuted(order: tuple[int, ...], values: np.ndarray) -> np.ndarray:
        return select(values.reshape(shape).transpose(order))

    orders = permutations(range(len(shape))) if len(shape) <= _MOST_AXES else ()
    fitting = [order for order in orders if tuple(shape[axis] for axis in order) == wanted]
    turned = [Fit(select, partial(permuted, order), 1, is_permuted=True) for order in fitting]
    return [Fit(select, select, 1), *turned]


def _by_tokens(a: Output, b: Output, tokens: Tokens) -> list[Fit]:
    """Where one side leaves out the padding, or gives only the last row of each sequence."""
    placed_a, placed_b = tokens.rows_of(a), tokens.rows_of(b)
    if not placed_a or not placed_b or placed_a[1] != placed_b[1]:
        return []
    (rows_a, width), (rows_b, _) = placed_a, placed_b
    if b.wide.size > max(a.wide.size, width * rows_b.size):
        # B has rows that belong to no token.
        return []
    is_common = tokens.is_kept & (rows_a >= 0) & (rows_b >= 0)
    is_last_only = min(a.wide.size, b.wide.size) == width * len(rows_a)
    if not is_common.any() or not (is_last_only or (is_common == tokens.is_kept).all()):
        return []
    at_a, at_b = rows_a[is_common], rows_b[is_common]
    return [Fit(partial(rows_at, width=width, at=at_a), partial(rows_at, width=width, at=at_b), 2)]


def _is_filler(added: np.ndarray, kept: np.ndarray, axis: int) -> bool:
    """As a vocabulary is padded to a round size: with zeros or a very low value, that never win."""
    value = added.max()
    if value != added.min() or not (value == 0 or value <= np.fmin.reduce(kept, None)):
        return False
    return axis < kept.ndim - 1 or not (kept.max(-1) < value).any()


def _without_padding(a: Output, b: Output) -> list[Fit]:
    """Where B has filler at the end of one axis."""
    if a.wide.ndim != b.wide.ndim or not a.wide.ndim or not a.wide.size:
        return []
    extra = np.subtract(b.wide.shape, a.wide.shape)
    if extra.min() < 0 or np.count_nonzero(extra) != 1:
        return []
    axis = int(extra.argmax())
    if not _is_filler(np.split(b.wide, [a.wide.shape[axis]], axis)[1], a.wide, axis):
        return []
    common = tuple(slice(length) for length in a.wide.shape)

    def select(values: np.ndarray) -> np.ndarray:
        return rows_at(values[common], a.wide.shape[-1])

    return [Fit(select, select, 2)]


def pair_whole(pairing: Pairing, numbers: Sides[int], calls: Sides[Call]) -> None:
    tokens = _tokens_of_both(calls)
    are_only_ones = len(calls.a.outputs) == len(calls.b.outputs) == 1

    def fits(a: Output, b: Output) -> list[Fit]:
        if a.wide.size == b.wide.size:
            return _in_layouts(a, b, tokens)
        is_same_output = are_only_ones or a.name == b.name
        by_tokens = _by_tokens(a, b, tokens) if tokens else []
        return by_tokens or (_without_padding(a, b) if is_same_output else [])

    found = chosen(Sides(calls.a.outputs, calls.b.outputs), fits)
    if not found and calls.a.outputs and calls.b.outputs:
        found = [(calls.a.outputs[0], calls.b.outputs[0], None)]
    share = 1.0
    for a, b, fit in found:
        rows = Sides(selected(a, fit.a), selected(b, fit.b)) if fit else None
        pairing.pairs.append(Pair(numbers, Sides(a, b), rows, bool(fit and fit.is_permuted)))
        for output in (a, b):
            pairing.compared[output] = rows.a.wide.size if rows else output.wide.size
            padding = _padding(a, b, tokens)
            padding = ~tokens.is_kept if padding is None and tokens else padding
            if padding is not None and output.wide.shape[:2] == padding.shape:
                masked = round(output.wide.size * padding.mean())
                pairing.masked[output] = min(masked, output.wide.size - pairing.compared[output])
                share = 1 - float(padding.mean()) if pairing.masked[output] else share
    pairing.shares.a[numbers.a] = pairing.shares.b[numbers.b] = share
