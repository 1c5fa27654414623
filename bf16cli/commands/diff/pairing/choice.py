"""Chooses which output of one call goes with which output of the other."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from bf16cli.commands.diff.pairing.paired import Selection
from bf16cli.commands.diff.record import Sides
from bf16cli.commands.diff.recorded import Output
from bf16cli.commands.diff.tolerances import distance

# Of many outputs, only so many next in order and so many nearest in norm are tried, if one fits.
_TRIED_FIRST = 4


class Fit(NamedTuple):
    """A way to put two outputs side by side."""

    a: Selection
    b: Selection
    # 0 if nothing is rearranged, 1 if axes are, and 2 if values are left out.
    rank: int = 0
    is_permuted: bool = False


_Option = tuple[Output, Output, Fit]


def _rank(option: _Option) -> tuple[int, float]:
    a, b, fit = option
    return fit.rank, a.name != b.name


def _nearness(option: _Option) -> tuple[int, float]:
    a, b, fit = option
    return fit.rank, distance(fit.b(b.wide), fit.a(a.wide))


def chosen(
    outputs: Sides[Sequence[Output]], fits: Callable[[Output, Output], list[Fit]]
) -> list[tuple[Output, Output, Fit | None]]:
    """Outputs pair by name, and the others by their shapes. None is for shapes that do not fit."""
    a, b = list(outputs.a), list(outputs.b)

    def best(x: Output, y: Output) -> _Option | None:
        options = [(x, y, fit) for fit in fits(x, y)]
        return min(options, key=_nearness) if len(options) > 1 else next(iter(options), None)

    by_name = {y.name: y for y in b}
    # A place in a tuple is a name only if both tuples have the same places.
    is_alike = {x.name for x in a} == set(by_name)
    named = [
        (x, by_name[x.name])
        for x in a
        if x.name in by_name and (is_alike or not x.name.startswith("output"))
    ]
    found: list[tuple[Output, Output, Fit | None]] = []
    for x, y in [(a[0], b[0])] if len(a) == len(b) == 1 else named:
        found.append(best(x, y) or (x, y, None))
        a.remove(x)
        b.remove(y)
    has_spares, is_a_shorter = len(a) != len(b), len(a) <= len(b)
    ours, theirs = (a, b) if is_a_shorter else (b, a)
    norms = np.array([np.linalg.norm(each.wide) for each in theirs])

    def options(each: Output, places: Iterable[int]) -> list[_Option]:
        others = (theirs[n] for n in places if theirs[n].is_discrete == each.is_discrete)
        return list(
            filter(None, (best(each, o) if is_a_shorter else best(o, each) for o in others))
        )

    for each in ours:
        everyone = range(len(theirs))
        alike = [] if has_spares else np.abs(norms - np.linalg.norm(each.wide)).argsort().tolist()
        likely = options(each, sorted({*everyone[:_TRIED_FIRST], *alike[:_TRIED_FIRST]}))
        # Among spare outputs, such as hidden states, the nearest would hide a missing last step.
        key = _rank if has_spares else _nearness
        if pair := min(likely or options(each, everyone), key=key, default=None):
            found.append(pair)
            place = theirs.index(pair[1] if is_a_shorter else pair[0])
            del theirs[place]
            norms = np.delete(norms, place)
    return found
