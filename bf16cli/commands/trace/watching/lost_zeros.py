"""Finds a difference that is exactly 0 only because its terms were rounded, and makes a NaN."""

import torch
from torch import Tensor

from bf16cli.commands.trace.sites import Site, current_phase
from bf16cli.commands.trace.watching.replay import ReplayedCall, name_as_in_script
from bf16cli.dispatch.listener import ShadowedOp, ShadowListener
from bf16cli.dispatch.shadow_run import ShadowRun


class _LostZeros(ShadowListener):
    """Tags each result that has a 0 where its shadow has none with the op that began that."""

    def __init__(self) -> None:
        self.has_ended = False
        self.site: Site | None = None

    def on_op(self, op: ShadowedOp) -> None:
        tags = (shadow.view.storage.tag for shadow in op.input_shadows if shadow)
        inherited = next(filter(None, tags), None)
        for number, (view, _) in () if self.has_ended else op.result_views.items():
            result, wide = op.results[number], op.wide_results[number]
            if wide.shape != result.shape:
                continue
            if (~result.isfinite() & wide.isfinite()).any():
                self.has_ended, self.site = True, inherited
            elif (lost := (result == 0) & (wide != 0)).any():
                own = name_as_in_script(Site(*op.location, phase=current_phase()))
                view.storage.tag = own if _cancels(op, lost) else inherited


def _cancels(op: ShadowedOp, lost: Tensor) -> bool:
    is_sum = op.call.name in ("add", "sub", "rsub")
    return is_sum and bool((lost & torch.ne(op.inputs[0], 0)).any())


def difference_behind(traced: ReplayedCall) -> Site | None:
    """The difference whose 0 reaches the op that makes the first NaN or inf, if one does."""
    zeros = _LostZeros()
    traced.run_following(ShadowRun(traced, zeros))
    return zeros.site
