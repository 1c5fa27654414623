"""Decides whether anyone is to blame, or the error is only ordinary rounding."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from enum import IntEnum
from typing import Any, TypeVar

import torch

from bf16cli.commands.trace.tape import Site
from bf16cli.fast_dataclass import fast_dataclass

Key = TypeVar("Key", bound=Hashable)

# The relative L2 error of one rounding, in units of the format's epsilon.
_ROUNDING_PER_EPSILON = 0.21
# Harm is counted in roundings of the output. A sound module is seldom worth more than 3.
HARM = 4.0
GROSS_HARM = 4 * HARM
# The least share that accuses a module, by what else is seen at its op. With a cause less will do,
# since a cancellation, say, also enlarges the shares of the ops before it.
_SHARE_ALONE, _SHARE_WITH_CAUSE, _SHARE_WITH_DEFECT = 0.4, 0.2, 0.1
_HARM_WITH_DEFECT = 1.5
# One value may be rounded this many times worse than is usual: by half an epsilon.
_WORST_ROUNDING = 0.5 / _ROUNDING_PER_EPSILON
# n ordinary roundings add up to about the root of n. A loop must do this many times that harm.
_LOOP_MARGIN = 1.5
# The least share for which a module is kept in f32 along with the culprit, and the same for one
# that runs the culprit's code.
_SHARE_OF_ACCOMPLICE, _SHARE_OF_SAME_CODE = 0.15, 0.01
# A layer with under this part of the worst layer's share is not making the same mistake.
_ALIKE = 0.25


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

    # Only a rounding. In a deep and sensitive model the output feels every one.
    NONE = 0
    # Something that enlarges the rounding, such as a cancellation.
    CAUSE = 1
    # What sound code never does, such as an overflow, even if it does little harm here.
    DEFECT = 2


@fast_dataclass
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
        calls = leading(self.sites)
        least_harm = max(HARM, _LOOP_MARGIN * math.sqrt(len(calls) / len(self.modules)))
        if calls[0].has_few_values:
            least_harm *= _WORST_ROUNDING
        return self.share >= _SHARE_ALONE and self.harm >= least_harm

    @property
    def has_notable_defect(self) -> bool:
        is_notable = self.share >= _SHARE_WITH_DEFECT and self.harm >= _HARM_WITH_DEFECT
        return is_notable and self.evidence is Evidence.DEFECT


def suspects(
    sites: Sequence[Site],
    model: torch.nn.Module,
    roundings: float,
    examine: Callable[[list[Site]], Evidence],
) -> list[Suspect]:
    """The largest share first. `roundings` is the whole error, in roundings of the output."""
    classes = {name: type(module) for name, module in model.named_modules(remove_duplicate=False)}

    def family(site: Site) -> tuple[Any, str]:
        kind = classes[site.module]
        # The layers of one class run the same code. But PyTorch's own, such as Linear, are alike
        # only where they have the same place in their blocks.
        is_stock = kind.__module__.startswith("torch.")
        return kind, re.sub(r"\d+", "*", site.module) if is_stock else ""

    def suspect(modules: dict[str, list[Site]]) -> Suspect:
        own = [site for group in modules.values() for site in group]
        share = max(share_of(own), 1e-30)
        evidence = examine(leading(own)) if share >= _SHARE_WITH_DEFECT else Evidence.NONE
        harm = roundings * math.sqrt(share / len(modules))
        return Suspect(family(own[0]), list(modules), own, harm, evidence)

    found = []
    for group in grouped(sites, family).values():
        modules = grouped(group, lambda site: site.module)
        worst = share_of(next(iter(modules.values())))
        alike = {name: own for name, own in modules.items() if share_of(own) >= _ALIKE * worst}
        if len(alike) > 1 and (together := suspect(alike)).evidence:
            found.append(together)
            modules = {name: own for name, own in modules.items() if name not in alike}
        found += [suspect({name: own}) for name, own in modules.items()]
    return sorted(found, key=lambda suspect: -suspect.share)


def accused(ranked: Sequence[Suspect]) -> list[Suspect]:
    """The culprit and then its accomplices, or nobody."""
    guilty = [s for s in ranked if s.is_heavy] or [s for s in ranked if s.has_notable_defect]
    if not guilty:
        return []
    culprit = guilty[0]

    def is_accomplice(other: Suspect) -> bool:
        is_same_code = culprit.evidence and other.family == culprit.family
        least_share = _SHARE_OF_SAME_CODE if is_same_code else _SHARE_OF_ACCOMPLICE
        return other is not culprit and other.harm >= HARM and other.share >= least_share

    return [culprit, *filter(is_accomplice, ranked)]
