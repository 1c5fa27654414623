"""Adds up what the examined updates of a run lose, and decides whether that is a fault."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

import torch

from bf16cli.commands.trace import thresholds
from bf16cli.commands.trace.naming import place_text
from bf16cli.commands.trace.record import Phase, RemedyKind
from bf16cli.commands.trace.sites import Site, rounding_error
from bf16cli.commands.trace.watching.faults import Fault, Rank
from bf16cli.commands.trace.watching.updates import Role, Update
from bf16cli.dispatch.source import Place
from bf16cli.dispatch.values import NARROW
from bf16cli.formats.printing import rough
from bf16cli.report.ids import Id
from bf16cli.report.records import Finding
from bf16cli.text import counted, percent


def _kept(updates: Iterable[Update]) -> float | None:
    pairs = [(update.size * update.wanted, update.kept) for update in updates]
    return sum(size * kept for size, kept in pairs) / sum(s for s, _ in pairs) if pairs else None


@dataclass
class _Tally:
    """Of one weight, one kind of an optimizer's state, or one line's running totals."""

    site: Site
    dtype: Any
    size: int
    # For a weight, its group in the optimizer, which may have a learning rate of its own.
    group: int
    # The sums of the wanted changes and of what arrived. An examination stands for all the model
    # calls since the one before it, and `calls` is how many there had been at the last.
    wanted: float = 0.0
    arrived: float = 0.0
    calls: int = 0
    # What was kept at each examination.
    history: list[float] = field(default_factory=list)
    lost_factor: float | None = None
    # The first step at which it lost an update or a decay.
    first_step: int | None = None
    is_copied_back: bool = False

    @property
    def kept(self) -> float:
        return self.arrived / self.wanted

    @property
    def is_usually_lost(self) -> bool:
        """That takes three losses, and two more for each update that arrived."""
        lost = sum(kept < thresholds.MIN_UPDATE_KEPT for kept in self.history)
        arrived = len(self.history) - lost
        return lost >= 3 + 2 * arrived

    def add(self, updates: list[Update], step: int, calls: int) -> None:
        kept, span = _kept(updates) or 0.0, max(calls - self.calls, 1)
        wanted = span * sum(update.size * update.wanted for update in updates)
        self.wanted, self.arrived = self.wanted + wanted, self.arrived + wanted * kept
        self.calls = calls
        self.history.append(kept)
        self.is_copied_back |= any(update.is_copied_back for update in updates)
        self.lost_factor = next((u.lost_factor for u in updates if u.lost_factor), self.lost_factor)
        if kept < thresholds.MIN_UPDATE_KEPT or self.lost_factor:
            self.first_step = self.first_step or step


def _arrived(tallies: Iterable[_Tally]) -> str:
    pairs = [(tally.arrived, tally.wanted) for tally in tallies]
    return percent(max(sum(a for a, _ in pairs) / sum(w for _, w in pairs), 0))


class Stalls:
    def __init__(self) -> None:
        self._tallies: dict[Role, dict[str, _Tally]] = {role: {} for role in Role}
        # By step, the weights' updates. Those from before the loss converged are dropped.
        self._by_step: dict[int, list[Update]] = {}
        # Whether the loss has converged, so that the updates are small by right.
        self.has_converged = False

    def add(
        self, updates: Iterable[Update], step: int, calls: int, stepping_line: Place | None
    ) -> float | None:
        """Returns the fraction of the weights' updates that arrived, if any weight was updated."""
        groups: dict[tuple[Role, str], list[Update]] = {}
        for update in updates:
            name = update.label.name or f"at {place_text(*(stepping_line or update.place))}"
            groups.setdefault((update.label.role, name), []).append(update)
        for (role, name), group in groups.items():
            first = group[0]
            op, place = ("step", stepping_line) if stepping_line else (first.op, first.place)
            site = Site(op, first.module or "", *place, phase=Phase.UPDATE)
            site.is_outside = first.module is None
            tally = self._tallies[role].setdefault(
                name, _Tally(site, first.dtype, first.size, first.label.owner)
            )
            tally.add(group, step, calls)
        weights = [u for (role, _), group in groups.items() if role is Role.WEIGHT for u in group]
        if not weights:
            return None
        # Several optimizers may make one step.
        self._by_step.setdefault(step, []).extend(weights)
        if self.has_converged:
            self._by_step = {step: self._by_step[step]}
        return _kept(self._by_step[step])

    def kept_by_weight(self) -> dict[str, float]:
        return {name: tally.kept for name, tally in self._tallies[Role.WEIGHT].items()}

    def _sums(self) -> Iterator[tuple[str, _Tally, RemedyKind]]:
        """The moments and the running sums, each with its name in a sentence and its remedy."""
        for name, tally in self._tallies[Role.STATE].items():
            yield f"The optimizer's {name}", tally, RemedyKind.F32_WEIGHTS
        for place, tally in self._tallies[Role.TOTAL].items():
            # A norm's statistics settle by right, so they must be stalled from the start.
            is_settled = (
                not tally.site.is_outside and tally.history[0] >= thresholds.MIN_UPDATE_KEPT
            )
            # A change that is made once is no running sum.
            if len(tally.history) > 1 and not is_settled:
                yield f"The running sum or average {place}", tally, RemedyKind.F32_TOTAL

    def faults(self, steps: int) -> Iterator[Fault]:
        """`steps` is how many the run has made."""
        weights = self._tallies[Role.WEIGHT]
        fault = lost_updates(weights) or lost_later(self._by_step, weights, steps)
        if fault := fault or lost_weight_decay(weights, steps):
            yield fault
        for subject, tally, remedy in self._sums():
            yield from stalled(subject, tally, remedy, steps or tally.calls)


def lost_updates(weights: Mapping[str, _Tally]) -> Fault | None:
    wanted, sizes = defaultdict[int, float](float), Counter[int]()
    for tally in weights.values():
        wanted[tally.group] += tally.wanted
        sizes[tally.group] += tally.size
    losing = {
        name: tally
        for name, tally in weights.items()
        if tally.kept < thresholds.MIN_UPDATE_KEPT
        # What arrives in a few values is mostly chance, unless it is usually little.
        and (tally.size >= thresholds.FEW_VALUES or tally.is_usually_lost)
        and tally.wanted / tally.size
        >= thresholds.NEGLIGIBLE_UPDATE * wanted[tally.group] / sizes[tally.group]
    }
    if not losing:
        return None
    name, worst = min(losing.items(), key=lambda item: item[1].kept)
    which, overall = f"the {len(weights):,} {NARROW[worst.dtype]} weight tensors", ""
    if len(losing) < len(weights) or len(weights) == 1:
        which = name + f" and {counted(len(losing) - 1, 'other weight')}" * (len(losing) > 1)
    if len(losing) < len(weights):
        overall = f" Over all {len(weights):,} weights, it is {_arrived(weights.values())}."
    message = (
        f"Only {_arrived(losing.values())} of the wanted change arrives in {which}.{overall}"
        f" {_dropped(worst.dtype)}"
    )
    if worst.is_copied_back:
        message = (
            f"Updates are lost: the optimizer's f32 weights are overwritten with their"
            f" {NARROW[worst.dtype]} copies between steps, so {_arrived(losing.values())} of the"
            f" wanted change stays in {len(losing):,} of them. {_dropped(worst.dtype)}"
        )
    finding = Finding(Id.LOST_UPDATE, len(losing), message)
    fault = Fault.at(worst.site, Rank.LOST_UPDATE, finding, RemedyKind.F32_WEIGHTS)
    return fault.seen_at(min(tally.first_step or 1 for tally in losing.values()))


def lost_later(
    by_step: Mapping[int, list[Update]], weights: Mapping[str, _Tally], steps: int
) -> Fault | None:
    """A few large updates, as before the learning rate drops, must not stand for a whole run."""
    least = thresholds.MIN_UPDATE_KEPT
    lost = list(
        takewhile(lambda step: (_kept(by_step[step]) or 0) < least, sorted(by_step, reverse=True))
    )
    if len(lost) <= 2 or steps - lost[-1] < thresholds.MOST_STEPS * steps:
        return None
    updates = [update for step in lost for update in by_step[step]]
    tally = weights[max(updates, key=lambda update: update.size).label.name]
    message = (
        f"Updates are lost from step {lost[-1]:,} on: {percent(max(_kept(updates) or 0, 0))} of the"
        f" wanted change arrives in the steps examined since. {_dropped(tally.dtype)}"
    )
    finding = Finding(Id.LOST_UPDATE, len({update.label.name for update in updates}), message)
    return Fault.at(tally.site, Rank.LOST_UPDATE, finding, RemedyKind.F32_WEIGHTS).seen_at(lost[-1])


def lost_merge(updates: list[Update]) -> Fault | None:
    if (kept := _kept(updates)) is None or kept >= thresholds.MIN_UPDATE_KEPT:
        return None
    worst = min(updates, key=lambda update: update.kept)
    which = worst.label.name if len(updates) == 1 else counted(len(updates), "weight")
    message = (
        f"{percent(max(kept, 0))} of the change that is added to {which} arrives."
        f" {_dropped(worst.dtype)} Keep the change apart from the weights, or keep them in f32."
    )
    site = Site(worst.op, "", *worst.place, phase=Phase.UPDATE, is_outside=True)
    return Fault.at(site, Rank.LOST_MERGE, Finding(Id.LOST_UPDATE, len(updates), message), None)


def lost_weight_decay(weights: Mapping[str, _Tally], steps: int) -> Fault | None:
    decayed = [tally for tally in weights.values() if tally.lost_factor]
    if not decayed or not (factor := decayed[0].lost_factor):
        return None
    rank, effect = _lost_decay(factor, steps, thresholds.MIN_LOST_WEIGHT_DECAY)
    message = (
        f"The weight decay is lost in {counted(len(decayed), 'weight')}: a product with"
        f" 1 - {rough(1 - factor)} rounds back to the same {NARROW[decayed[0].dtype]} value."
        f" {effect}"
    )
    finding = Finding(Id.LOST_UPDATE, len(decayed), message)
    fault = Fault.at(decayed[0].site, rank, finding, RemedyKind.F32_WEIGHTS)
    return fault.seen_at(decayed[0].first_step)


def _lost_decay(factor: float, steps: int, least: float) -> tuple[Rank, str]:
    """It is a fault once it comes to `least`. A short run may be a trial of a long one."""
    missing = 1 - factor**steps
    effect = f"The decay that is missing comes to {percent(missing)} in {counted(steps, 'step')}"
    if missing >= least:
        return Rank.LOST_DECAY, f"{effect}."
    half = math.ceil(math.log(0.5, factor))
    return Rank.HARMLESS, f"{effect}, which is no fault yet. It would be 50% in {half:,} steps."


def _dropped(dtype: Any) -> str:
    eps = torch.finfo(dtype).eps
    return (
        f"{NARROW[dtype]} drops a change of under half a ULP, which is {100 * eps / 4:.2g}% to"
        f" {100 * eps / 2:.2g}% of a value."
    )


def stalled(subject: str, tally: _Tally, remedy: RemedyKind, steps: int) -> Iterator[Fault]:
    least, rank = thresholds.MIN_UPDATE_KEPT, Rank.RUNNING_SUM
    if tally.kept < least:
        message = f"{subject} stalls: {_arrived([tally])} of the wanted change arrives."
        message += f" {_dropped(tally.dtype)}"
    elif tally.site.op == "add" and max(tally.history[-2:]) < least:
        # A sum takes all its early terms, and none once it has grown.
        message = f"{subject} has stalled: most of its last examined terms were lost."
        message += f" {_dropped(tally.dtype)}"
    elif tally.lost_factor:
        gross = thresholds.GROSS_ROUNDINGS * rounding_error(tally.dtype)
        rank, effect = _lost_decay(tally.lost_factor, steps, gross)
        message = (
            f"{subject} never decays: a product with {tally.lost_factor:.6g} rounds back to the"
            f" same {NARROW[tally.dtype]} value, so old terms are not forgotten. {effect}"
        )
    else:
        return
    finding = Finding(Id.STALLED_SUM, 1, message)
    yield Fault.at(tally.site, rank, finding, remedy).seen_at(tally.first_step)
