"""Finds the line of the reference that the kernel does otherwise.

Each op is done wrongly in turn. An alteration is named if the kernel's errors are its effect, and
no alteration of another line fits as well.
"""

import linecache
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

from bf16cli.commands.match import thresholds
from bf16cli.commands.match.alterations import casts, numbers, sums
from bf16cli.commands.match.alterations.base import Alteration, is_removal, place_of
from bf16cli.commands.match.alterations.other_ops import other_ops
from bf16cli.commands.match.errors import Errors
from bf16cli.commands.match.expectation import Expectation
from bf16cli.commands.match.record import LineCause
from bf16cli.commands.match.results import Role
from bf16cli.commands.match.search import Fit, Search

# What the usual values of a RoPE base, a cap or a temperature differ by.
_FAR_OFF = (0, 0.01, 0.02, 0.1, 0.2, 0.5, 2, 5, 10, 50, 100)


def line_cause(
    expectation: Expectation, failing: Sequence[Errors], passing: Sequence[Errors]
) -> LineCause | None:
    expectation.draw_samples(thresholds.RUNS)
    search = _search_for(expectation, failing, passing)
    explaining: list[Fit] = []
    for fits in _stages(search):
        explaining += fits
        if any(fit.cost <= thresholds.EQUAL_SHARE * search.cost for fit in explaining):
            break
    return _cause(_best(explaining, search)) if explaining else None


def _best(fits: Sequence[Fit], search: Search) -> list[Fit]:
    """Those that the errors cannot tell from the best one, and of those the ones that say most."""
    least = min(fit.cost for fit in fits)
    most = least * (1 + thresholds.EQUAL_COST) + thresholds.EQUAL_SHARE * search.cost
    fits = sorted((fit for fit in fits if fit.cost <= most), key=lambda fit: fit.squares)
    # Elements without an error, as in the untouched part of a cache, tell no fit from another.
    count = sum(int(errors.count_nonzero()) for errors in search.errors)
    most = fits[0].squares * (1 + thresholds.EQUAL_SQUARES / count)
    fits = [fit for fit in fits if not fit.squares > most]
    rank = min(fit.alteration.rank for fit in fits)
    return [fit for fit in fits if fit.alteration.rank == rank]


def _search_for(
    expectation: Expectation, failing: Sequence[Errors], passing: Sequence[Errors]
) -> Search:
    """Nothing says whether a kernel's backward pass shares a fault of its forward pass.

    So the failing outputs are fitted alone, unless they are too few to tell one fault from another,
    as a loss is. Its gradients are then fitted, and it only rules alterations out.
    """

    def forward(results: Sequence[Errors]) -> list[Errors]:
        return [result for result in results if result.key[0] is not Role.GRADIENT]

    if sum(result.errors.numel() for result in forward(failing)) >= thresholds.MIN_EXPLAINED:
        return Search(expectation, forward(failing), forward(passing))
    gradients = [result for result in (*failing, *passing) if result.key[0] is Role.GRADIENT]
    if forward(failing):
        return Search(expectation, gradients or failing, forward([*failing, *passing]))
    return Search(expectation, failing, passing)


def _stages(search: Search) -> Iterator[list[Fit]]:
    """The alterations that say the most come first. One that leaves nothing ends the search."""
    ops, expectation, work = search.ops, search.expectation, thresholds.WORK_FOR_A_STAGE

    def affordable(*kinds: Iterable[Alteration]) -> list[Alteration]:
        return search.affordable(chain(*kinds), work, thresholds.MIN_TRIED)

    constants = affordable(numbers.constants(ops))
    replaced = affordable(
        other_ops(ops), casts.cast_inputs(expectation.inputs), sums.dropped_terms(ops)
    )
    factors = affordable(numbers.factors(ops))
    yield _explaining(search, constants + replaced) + _explaining(search, factors)
    accumulators = sums.narrow_accumulators(ops, expectation.narrow)
    yield _explaining(search, affordable(casts.rounded_steps(ops), accumulators))
    # A constant may be so far off that its effect is nothing like that of a small change.
    far = ((constant, times - 1) for times in _FAR_OFF for constant in constants)
    yield _verified(search, (search.fit_at(*each) for each in search.affordable(far, work, 0)))


def _explaining(search: Search, candidates: Iterable[Alteration]) -> list[Fit]:
    fits = sorted(filter(None, map(search.fit, candidates)), key=lambda fit: fit.cost)
    sized = [fit for fit in fits if fit.size][: thresholds.MAX_REFINED]
    return _verified(search, (search.refined(fit) if fit in sized else fit for fit in fits))


def _verified(search: Search, fits: Iterable[Fit | None]) -> list[Fit]:
    best = sorted(filter(None, fits), key=lambda fit: fit.cost)[: thresholds.MAX_VERIFIED]
    return [fit for fit in best if search.is_explained_by(fit)]


def _cause(equals: Sequence[Fit]) -> LineCause:
    best = equals[0]
    what = f"The kernel behaves as if {best.alteration.describe(best.size)}"
    lines = list(dict.fromkeys(fit.alteration.line for fit in equals if fit.alteration.line[0]))
    (file, number), cause = best.alteration.line, best.alteration.id
    if not file or not number:
        return LineCause(cause, None, None, f"{what}.")
    message = f"{what} at {place_of(lines[0])}."
    if others := " or ".join(map(place_of, lines[1:3])):
        message += f" A change at {others} would do the same."
        # A path that the backward pass lacks is lacking in each line along it.
        if not (best.alteration.is_backward and is_removal(best.size)):
            return LineCause(cause, None, None, message)
    return LineCause(cause, file, number, message, linecache.getline(file, number).strip() or None)
