"""Decides whether anyone is to blame, or the error is only ordinary rounding."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from bf16cli.tracing.tape import Site

Key = TypeVar("Key", bound=Hashable)

# The relative L2 error of one rounding, in units of the format's epsilon.
_ROUNDING_PER_EPSILON = 0.21
# A suspect has at least this share, and does as much harm as this many roundings of the output.
# The modules of the clean models in the tests stay under 3 roundings.
_SHARE, HARM = 0.4, 4.0
# Several grave faults leave each other smaller shares.
_SHARE_IF_GRAVE, _GRAVE_HARM = 0.15, 30.0
# Less will do where the op is seen to do what sound code never does.
_SHARE_IF_SEEN, _HARM_IF_SEEN = 0.1, 1.5
# A module is kept in f32 along with the culprit from this share on.
_ACCOMPLICE = 0.15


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


@dataclass(frozen=True)
class Suspect:
    """One module, or the same module in several layers."""

    modules: list[str]
    sites: list[Site]
    # How many roundings of the output one of these modules is worth.
    harm: float

    @property
    def share(self) -> float:
        return share_of(self.sites)


def _suspect(sites: list[Site], roundings: float) -> Suspect:
    modules = grouped(sites, lambda site: site.module)
    # Layers with under a quarter of the worst one's share are not doing the same thing.
    least = share_of(next(iter(modules.values()))) / 4
    names = [name for name, own in modules.items() if share_of(own) >= least] or list(modules)
    harm = roundings * math.sqrt(max(share_of(sites), 1e-30) / len(names))
    return Suspect(names, [site for name in names for site in modules[name]], harm)


def suspects(sites: Sequence[Site], model: torch.nn.Module, roundings: float) -> list[Suspect]:
    """By share. `roundings` is the whole error, in roundings of the output."""
    classes = {name: type(module) for name, module in model.named_modules(remove_duplicate=False)}

    def family(site: Site) -> Hashable:
        kind = classes[site.module]
        # All that is written in one class is one piece of code, but not every Linear is alike.
        is_stock = kind.__module__.startswith("torch.")
        return re.sub(r"\d+", "*", site.module) if is_stock else kind

    return [_suspect(group, roundings) for group in grouped(sites, family).values()]


def _is_heavy(suspect: Suspect) -> bool:
    if suspect.share >= _SHARE_IF_GRAVE and suspect.harm >= _GRAVE_HARM:
        return True
    # An op in a loop rounds n times, and ordinary roundings add up as the root of n.
    repeats = len(leading(suspect.sites)) / len(suspect.modules)
    return suspect.share >= _SHARE and suspect.harm >= max(HARM, 1.5 * math.sqrt(repeats))


def accused(ranked: Sequence[Suspect], is_seen: Callable[[Suspect], bool]) -> Suspect | None:
    heavy = [suspect for suspect in ranked if _is_heavy(suspect)]
    light = (s for s in ranked if s.share >= _SHARE_IF_SEEN and s.harm >= _HARM_IF_SEEN)
    return heavy[0] if heavy else next(filter(is_seen, light), None)


def with_accomplices(guilty: Suspect, ranked: Sequence[Suspect]) -> list[Suspect]:
    others = [s for s in ranked if s is not guilty and s.share >= _ACCOMPLICE and s.harm >= HARM]
    return [guilty, *others]
