"""Finds a pass that uses casts of the weights from before their last update.

Autocast keeps each weight's cast until its outermost block ends. A replay casts afresh, so it
would not show this. The script's own autograd graph does, since its nodes are numbered in order.
"""

import torch
from torch import Tensor

from bf16cli.commands.trace.record import RemedyKind
from bf16cli.commands.trace.sites import Site
from bf16cli.commands.trace.watching.faults import Fault, Rank
from bf16cli.dispatch.private import casts_of_leaves, is_inside_autocast, newest_node_number
from bf16cli.dispatch.source import Place
from bf16cli.report.ids import Id
from bf16cli.report.records import Finding
from bf16cli.text import counted


class StaleCasts:
    def __init__(self) -> None:
        self._newest_at_pass = -1
        # By the id of each weight that was updated under autocast, the last node from before that.
        self._outdated: dict[int, int] = {}

    def note_pass(self) -> None:
        self._newest_at_pass = newest_node_number()

    def note_update(self, weights: list[Tensor]) -> None:
        if is_inside_autocast() and torch.is_autocast_cache_enabled():
            self._outdated |= dict.fromkeys(map(id, weights), self._newest_at_pass)

    def fault(self, losses: list[Tensor], place: Place) -> Fault | None:
        casts = casts_of_leaves(losses) if self._outdated else ()
        stale = {id(leaf) for node, leaf in casts if node <= self._outdated.get(id(leaf), -1)}
        if not stale:
            return None
        message = (
            f"The forward pass uses casts of {counted(len(stale), 'weight')} from before the last"
            " update. Autocast keeps its casts until its outermost block ends, and the update is"
            " inside that block."
        )
        site = Site("to_copy", "", *place, is_outside=True)
        finding = Finding(Id.STALE_CAST, len(stale), message)
        return Fault.at(site, Rank.NO_PROGRESS, finding, RemedyKind.FRESH_CASTS)
