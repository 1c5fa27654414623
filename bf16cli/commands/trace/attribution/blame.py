"""Decides whether any module is to blame, or the error is only ordinary rounding."""

import math
import re
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from bf16cli.commands.trace import thresholds
from bf16cli.commands.trace.attribution.causes import CauseStrength
from bf16cli.commands.trace.sites import Site, calls_of_worst_op, grouped, share_of
from bf16cli.fast_dataclass import fast_dataclass


@fast_dataclass
class ModuleGroup:
    """One module, or the same module in several layers."""

    # Equal for groups that run the same code.
    family: Hashable
    modules: list[str]
    sites: list[Site]
    # The error of one of these modules, in roundings of the output.
    roundings: float
    strength: CauseStrength

    @property
    def share(self) -> float:
        return share_of(self.sites)

    @property
    def has_cause(self) -> bool:
        return self.strength is not CauseStrength.NONE

    @property
    def has_large_error(self) -> bool:
        least_share, least_roundings = thresholds.MIN_SHARE_WITH_CAUSE, thresholds.MIN_ROUNDINGS
        if not self.has_cause:
            least_share, calls = thresholds.MIN_SHARE, calls_of_worst_op(self.sites)
            in_a_loop = thresholds.LOOP_MARGIN * math.sqrt(len(calls) / len(self.modules))
            least_roundings = max(least_roundings, in_a_loop)
            if calls[0].has_few_values:
                # A single value may be off by the most that a rounding can be: half an epsilon.
                least_roundings *= 0.5 / thresholds.ROUNDING_PER_EPSILON
        return self.share >= least_share and self.roundings >= least_roundings

    @property
    def has_notable_defect(self) -> bool:
        return (
            self.strength is CauseStrength.DEFECT
            and self.share >= thresholds.MIN_SHARE_WITH_DEFECT
            and self.roundings >= thresholds.MIN_ROUNDINGS_WITH_DEFECT
        )


def module_groups(
    sites: Sequence[Site],
    model: torch.nn.Module,
    roundings: float,
    strength_of: Callable[[list[Site]], CauseStrength],
) -> list[ModuleGroup]:
    """The largest share first. `roundings` is the whole error, in roundings of the output."""
    classes = {name: type(module) for name, module in model.named_modules(remove_duplicate=False)}

    def family(site: Site) -> tuple[Any, str]:
        kind = classes[site.module]
        # The layers of one class run the same code. But PyTorch's own, such as Linear, are alike
        # only where they have the same place in their blocks.
        is_pytorchs = kind.__module__.startswith("torch.")
        return kind, re.sub(r"\d+", "*", site.module) if is_pytorchs else ""

    def group_of(modules: dict[str, list[Site]]) -> ModuleGroup:
        own = [site for group in modules.values() for site in group]
        # A share may be negative, and its root is taken below.
        share, strength = max(share_of(own), 1e-30), CauseStrength.NONE
        if share >= thresholds.MIN_SHARE_WITH_DEFECT:
            strength = strength_of(calls_of_worst_op(own))
        each = roundings * math.sqrt(share / len(modules))
        return ModuleGroup(family(own[0]), list(modules), own, each, strength)

    groups = []
    for of_family in grouped(sites, family).values():
        modules = grouped(of_family, lambda site: site.module)
        least = thresholds.SIMILAR_LAYER_FRACTION * share_of(next(iter(modules.values())))
        similar = {name: own for name, own in modules.items() if share_of(own) >= least}
        if len(similar) > 1 and (together := group_of(similar)).has_cause:
            groups.append(together)
            modules = {name: own for name, own in modules.items() if name not in similar}
        groups += [group_of({name: own}) for name, own in modules.items()]
    return sorted(groups, key=lambda group: -group.share)


def groups_to_blame(ranked: Sequence[ModuleGroup]) -> list[ModuleGroup]:
    """The culprit and then the other contributors, or nobody."""
    at_fault = [group for group in ranked if group.has_large_error]
    at_fault = at_fault or [group for group in ranked if group.has_notable_defect]
    if not at_fault:
        return []
    culprit = at_fault[0]

    def is_contributor(other: ModuleGroup) -> bool:
        least_share = thresholds.MIN_CONTRIBUTOR_SHARE
        if culprit.has_cause and other.family == culprit.family:
            least_share = thresholds.MIN_SAME_CODE_SHARE
        is_large = other.roundings >= thresholds.MIN_ROUNDINGS and other.share >= least_share
        return is_large and other is not culprit

    return [culprit, *filter(is_contributor, ranked)]
