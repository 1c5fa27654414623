"""Decides whether anyone is to blame, or the error is only ordinary rounding."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, TypeVar

import torch

from bf16cli.tracing.tape import Site

Key = TypeVar("Key", bound=Hashable)

# The relative L2 error of one rounding, in units of the format's epsilon.
_ROUNDING_PER_EPSILON = 0.21
# A suspect has at least this share, and does as much harm as this many roundings of the output.
# A sound module is seldom worth more than 3.
_SHARE, HARM = 0.4, 4.0
# One value may be rounded this many times worse than is usual: by half an epsilon.
_WORST_ROUNDING = 0.5 / _ROUNDING_PER_EPSILON
# Where a cause is seen: a cancellation, say, also enlarges the shares of the ops before it.
_SHARE_WITH_CAUSE = 0.2
# Less will do where the op is seen to do what sound code never does.
_SHARE_IF_SEEN, _HARM_IF_SEEN = 0.1, 1.5
# A module is kept in f32 along with the culprit from this share on.
_ACCOMPLICE = 0.15
# And from this one, if it runs the same code.
_TRIFLE = 0.01


def rounding_error(dtype: Any) -> float:
    return float(torch.finfo(dtype).eps * _ROUNDING_PER_EPSILON)


def share_of(sites: Iterable[Site]) -> float:
    return sum(site.share for site in sites)


def grouped(sites: Iterable[Site], key: Callable[[Site], Key]) -> dict[Key, list[Site]]:
    """The group with the largest share comes first."""
    groups = defaultdict(list)
    for site in sites:
        groups[key(site)].append(site)
    return dict(sorted(groups.items(), key=lambda group: -share_of(group[1])))


def leading(sites: Iterable[Site]) -> list[Site]:
    """The calls of the one op on one line that has the largest share, the largest first."""
    groups = grouped(sites, lambda site: (site.file, site.line, site.op))
    return sorted(next(iter(groups.values())), key=lambda site: -site.share)


class Evidence(IntEnum):
    """What can be seen at an op, apart from its share."""

    # It rounds, and the output feels that. In a deep and sensitive model, every op does.
    NONE = 0
    CAUSE = 1
    # It does what sound code never does, however little harm that does here.
    MALPRACTICE = 2


@dataclass(frozen=True)
class Suspect:
    """One module, or the same module in several layers."""

    family: Hashable
    modules: list[str]
    sites: list[Site]
    # How many roundings of the output one of these modules is worth.
    harm: float
    evidence: Evidence

    @property
    def share(self) -> float:
        return share_of(self.sites)

    @property
    def is_heavy(self) -> bool:
        if self.evidence:
            return self.share >= _SHARE_WITH_CAUSE and self.harm >= HARM
        # An op in a loop rounds n times, and ordinary roundings add up as the root of n.
        calls = leading(self.sites)
        least = max(HARM, 1.5 * math.sqrt(len(calls) / len(self.modules)))
        least *= _WORST_ROUNDING if calls[0].has_few_values else 1
        return self.share >= _SHARE and self.harm >= least

    @property
    def is_seen(self) -> bool:
        is_notable = self.share >= _SHARE_IF_SEEN and self.harm >= _HARM_IF_SEEN
        return is_notable and self.evidence is Evidence.MALPRACTICE


def suspects(
    sites: Sequence[Site],
    model: torch.nn.Module,
    roundings: float,
    examine: Callable[[list[Site]], Evidence],
) -> list[Suspect]:
    """By share. `roundings` is the whole error, in roundings of the output."""
    classes = {name: type(module) for name, module in model.named_modules(remove_duplicate=False)}

    def family(site: Site) -> tuple[Any, str]:
        kind = classes[site.module]
        # All that is written in one class is one piece of code, but not every Linear is alike.
        return kind, re.sub(r"\d+", "*", site.module) * kind.__module__.startswith("torch.")

    def suspect(modules: dict[str, list[Site]]) -> Suspect:
        own = [site for group in modules.values() for site in group]
        share = max(share_of(own), 1e-30)
        evidence = examine(leading(own)) if share >= _SHARE_IF_SEEN else Evidence.NONE
        harm = roundings * math.sqrt(share / len(modules))
        return Suspect(family(own[0]), list(modules), own, harm, evidence)

    found = []
    for group in grouped(sites, family).values():
        modules = grouped(group, lambda site: site.module)
        # Layers with under a quarter of the worst one's share are not doing the same thing.
        worst = share_of(next(iter(modules.values())))
        alike = {name: own for name, own in modules.items() if share_of(own) >= worst / 4}
        if len(alike) > 1 and (together := suspect(alike)).evidence:
            found.append(together)
            modules = {name: own for name, own in modules.items() if name not in alike}
        found += [suspect({name: own}) for name, own in modules.items()]
    return sorted(found, key=lambda suspect: -suspect.share)


def accused(ranked: Sequence[Suspect]) -> list[Suspect]:
    """The culprit and then its accomplices, or nobody."""
    guilty = ([s for s in ranked if s.is_heavy] or [s for s in ranked if s.is_seen])[:1]
    if not guilty:
        return []
    (culprit,) = guilty
    same_code = culprit.family if culprit.evidence else None
    others = [s for s in ranked if s is not culprit and s.harm >= HARM and s.share >= _TRIFLE]
    return guilty + [s for s in others if s.share >= _ACCOMPLICE or s.family == same_code]
