"""Sums from left to right in which every partial sum is rounded.

Each step needs the one before it, so no array operation does that in general. These are the ways
around a call of `round_array` for each term, and they all give the same bits as that would.
"""

import math
import sys
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from bf16cli.formats.arrays import Array, round_array, round_to_steps, round_with_draws
from bf16cli.formats.elements import BF16, F16, F32, Format
from bf16cli.formats.rounding import NEAREST, STEPS_AWAY, Mode, Rounding

# From this many rows up, one array step for each column beats following each row.
_MANY_ROWS = 64
# Under this many sums side by side, `np.add.at` beats one array step for each term.
_FEW_SUMS = 16
# A guess costs about as much as adding this many terms one by one.
_GUESS_COST = 256
_LONGEST_GUESS, _LONGEST_LOOP = 8192, 2048


def _numpy_type(fmt: Format, is_worth_loading: bool) -> type[np.generic] | None:
    """A type whose casts and additions round to nearest-even in the format, if there is one.

    ml_dtypes can take most of a second to load, so that is done only for much work.
    """
    if fmt in (F16, F32):
        return np.dtype(fmt.aliases[0]).type
    if not fmt.aliases or not (is_worth_loading or "ml_dtypes" in sys.modules):
        return None
    import ml_dtypes

    return getattr(ml_dtypes, fmt.aliases[0], None)


def running_sum(parts: Iterable[Array], fmt: Format, start: Array | None = None) -> Array:
    """Adds the parts in their own type, and rounds every partial sum to nearest-even."""
    total = np.zeros(1, np.float32) if start is None else start
    kind = _numpy_type(fmt, is_worth_loading=False) if fmt in (BF16, F16, F32) else None
    is_table = isinstance(parts, np.ndarray) and parts.dtype == np.float32 and parts.ndim == 2
    with np.errstate(all="ignore"):
        if kind and is_table and (table := np.asarray(parts)).shape[1] < _FEW_SUMS:
            sums = np.broadcast_to(total, table.shape[1]).astype(kind)
            np.add.at(sums, np.tile(np.arange(sums.size), len(table)), table.ravel())
            return sums.astype(np.float32)
        for part in parts:
            total = total + part
            if fmt is BF16 and total.itemsize == 8:
                # ml_dtypes would go by way of f32, and round twice. f32 has bf16's range.
                total = round_to_steps(total, fmt, Mode.NEAREST_EVEN, None).astype(np.float32)
            else:
                total = total.astype(kind) if kind else round_array(total, fmt)
    return total.astype(np.float32, copy=False)


def partial_sums(
    carry: Array, terms: Array, fmt: Format, rounding: Rounding, drawn: Array, is_large: bool
) -> Array:
    """The partial sums of each row of terms, which begin with that row's `carry`.

    The terms and the carry are values of the format. `drawn` has a random draw for each term.
    """
    is_plain = replace(rounding, seed=0, via_f32=False) == NEAREST
    if is_plain and (kind := _numpy_type(fmt, is_large)):
        narrow = np.concatenate([carry[:, None], terms], axis=1).astype(kind)
        return np.add.accumulate(narrow, axis=1)[:, 1:].astype(np.float32)
    if len(terms) >= _MANY_ROWS:
        columns = terms.T.astype(np.float64, "C")
        return _by_columns(carry, columns, drawn.T, fmt, rounding).T.copy()
    sums = np.empty_like(terms)
    for row, total in enumerate(carry.tolist()):
        _follow_row(total, terms[row].astype(np.float64), drawn[row], sums[row], fmt, rounding)
    return sums


def _by_columns(total: Array, terms: Array, drawn: Array, fmt: Format, rounding: Rounding) -> Array:
    """Each row of `terms` holds one term of every sum."""
    is_simple = fmt.has_zero and not rounding.ftz and not rounding.via_f32
    sums = np.empty(terms.shape, np.float32)
    for place, (column, draw) in enumerate(zip(terms, drawn, strict=True)):
        wide = total + column
        total = round_to_steps(wide, fmt, rounding.mode, draw)
        # Within the range that is all, and takes half the time of a full rounding.
        if not (is_simple and np.vdot(total, total) <= fmt.max_value**2):
            total = round_with_draws(wide, fmt, rounding, draw)
        sums[place] = total
    return sums


def _follow_row(
    total: float, terms: Array, drawn: Array, sums: Array, fmt: Format, rounding: Rounding
) -> None:
    """Fills `sums` by guesses for as long as those pay, and otherwise term by term."""
    done, guess_length, loop_length = 0, 4 * _GUESS_COST, _GUESS_COST
    is_guessing = terms.size > _GUESS_COST
    while done < terms.size:
        part = slice(done, done + (guess_length if is_guessing else loop_length))
        way = _by_a_guess if is_guessing else _one_by_one
        found = way(total, terms[part], drawn[part], fmt, rounding)
        sums[done : done + found.size] = found
        done, total = done + found.size, float(found[-1])
        if not is_guessing:
            is_guessing, loop_length = True, min(2 * loop_length, _LONGEST_LOOP)
        elif found.size < _GUESS_COST:
            is_guessing, guess_length = False, 4 * _GUESS_COST
        else:
            guess_length, loop_length = min(2 * found.size, _LONGEST_GUESS), _GUESS_COST


def _by_a_guess(total: float, terms: Array, drawn: Array, fmt: Format, rounding: Rounding) -> Array:
    """The first partial sums, and at least one.

    While a sum stays between the same two powers of two, what a term adds to it hardly depends on
    the sum. So each term is added to the first sum, and a cumsum of those changes is the guess.
    One true step from each guessed sum then shows how far the guess is right.
    """
    if not math.isfinite(total):
        unrounded: Array = total + np.cumsum(terms)
        return unrounded
    changes = round_with_draws(total + terms, fmt, rounding, drawn).astype(np.float64) - total
    guess = np.cumsum(np.append(total, changes[:-1]))
    sums = round_with_draws(guess + terms, fmt, rounding, drawn)
    # A zero of the wrong sign is wrong too.
    is_wrong = sums[:-1].astype(np.float64).view(np.int64) != guess[1:].view(np.int64)
    return sums[: is_wrong.argmax() + 1] if is_wrong.any() else sums


def _one_by_one(total: float, terms: Array, drawn: Array, fmt: Format, rounding: Rounding) -> Array:
    mode, via_f32 = rounding.mode, rounding.via_f32 and fmt is not F32
    # These two cut off what the mode drops. The other modes truncate, and may then step away.
    cut = math.remainder if mode is Mode.NEAREST_EVEN else math.fmod
    steps_away = None if mode in (Mode.NEAREST_EVEN, Mode.TRUNCATE) else STEPS_AWAY[mode]
    lowest, highest = fmt.min_normal, fmt.max_value
    ulp, ulps_in_a_step = math.ulp, fmt.epsilon / math.ulp(1.0)
    sums = []
    for term, draw in zip(terms.tolist(), drawn.tolist(), strict=True):
        total = float(np.float32(total + term)) if via_f32 else total + term
        if lowest <= abs(total) <= highest:
            step = ulp(total) * ulps_in_a_step
            rest = cut(total, step)
            total -= rest
            if steps_away and steps_away(abs(rest) / step, False, rest < 0, draw):
                total += step if rest > 0 else -step
        elif abs(total) < lowest:
            # Down here, a sum of two values of the format is exact.
            total *= not rounding.ftz
        elif math.isfinite(total):
            total = round_with_draws(np.array([total]), fmt, rounding, np.array([draw])).item()
        sums.append(total)
    return np.array(sums)
