"""Replays a backward pass with its loss and its model calls, and measures it against f32."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor
from torch.linalg import vector_norm

from bf16cli.commands.trace import thresholds
from bf16cli.commands.trace.sites import rounding_error
from bf16cli.commands.trace.watching.diagnosis import blame_error
from bf16cli.commands.trace.watching.faults import Fault, Rank
from bf16cli.commands.trace.watching.journal import Entry, history_of
from bf16cli.commands.trace.watching.past_call import PastCall
from bf16cli.commands.trace.watching.replay import LOSS, Replay, ReplayedCall
from bf16cli.dispatch.listener import ShadowedOp, ShadowListener
from bf16cli.dispatch.values import NARROW, distance, tensors_in
from bf16cli.errors import InputError
from bf16cli.text import counted, percent


class BackwardPass:
    """`start` is an entry whose arguments are the losses and the gradients that they are given."""

    def __init__(self, start: Entry) -> None:
        self._start, self._entries = start, history_of(start.parents, runs_models=True)
        called = (e.action.model for e in self._entries if isinstance(e.action, PastCall))
        self.models = list({id(model): model for model in called}.values())

    def leaves(self) -> list[Tensor]:
        """What it gives gradients to outside the models, such as a learned temperature."""
        arguments = [entry.arguments for entry in self._entries if entry.is_op]
        return [t for t in tensors_in(arguments) if t.requires_grad and t.is_leaf]

    def replayed(self, weights: Mapping[str, Tensor]) -> ReplayedCall:
        if any(entry.hides_gradient for entry in (self._start, *self._entries)):
            raise InputError(
                "Its gradient goes through code that cannot be replayed, such as an autograd"
                " Function outside the models, another thread or a compiled function."
            )
        losses, seeds = self._start.arguments
        values = {f"{LOSS} {n + 1}" if n else LOSS: loss for n, loss in enumerate(losses)}
        return ReplayedCall(Replay(values, self._start.parents, weights, seeds))


class PassErrors(NamedTuple):
    """Relative L2 errors."""

    dtype: Any
    loss: float
    # Of all the gradients together, and of each.
    gradient: float
    by_weight: dict[str, float]
    # The weights that have enough values for their error not to be chance, the worst first.
    ranked: list[str]
    # The ops that could not be repeated in f32.
    gaps: list[str]


class _Overview(ShadowListener):
    def __init__(self) -> None:
        self.dtype: Any = None
        self.gaps: dict[str, None] = {}

    def on_op(self, op: ShadowedOp) -> None:
        self.dtype = next((t.dtype for t in op.results if t.dtype in NARROW), self.dtype)
        if op.is_gap:
            self.gaps[op.location.op] = None


class _Sizes(NamedTuple):
    """The L2 norms of a gradient's shadow and of its error."""

    shadow: float
    error: float
    elements: int


def measure_pass(traced: ReplayedCall) -> PassErrors | None:
    """None for a pass that is all in f32."""
    overview = _Overview()
    pairs = traced.with_shadows(overview)
    if overview.dtype is None:
        return None
    sizes = {
        name: _Sizes(float(vector_norm(shadow)), float(vector_norm(real - shadow)), real.numel())
        for name, (real, shadow) in pairs.items()
        if not name.startswith(LOSS)
    }
    sizes = {name: size for name, size in sizes.items() if math.isfinite(size.error)}
    total = math.hypot(*(size.shadow for size in sizes.values()))
    typical = total / math.sqrt(sum(size.elements for size in sizes.values()) or 1)
    # The true gradient of a bias before a softmax or a norm is 0, so all of it is noise.
    least = thresholds.NEGLIGIBLE_GRADIENT * typical
    errors = {
        name: size.error / size.shadow
        for name, size in sizes.items()
        if size.shadow > least * math.sqrt(size.elements)
    }
    ranked = [name for name in errors if sizes[name].elements >= thresholds.FEW_VALUES]
    return PassErrors(
        overview.dtype,
        distance(*pairs[LOSS]),
        math.hypot(*(size.error for size in sizes.values())) / (total or 1),
        errors,
        sorted(ranked, key=lambda name: -errors[name]),
        list(overview.gaps),
    )


class GradientJudge:
    """Explains the passes that are far off, until it finds a fault."""

    def __init__(self) -> None:
        self.fault: Fault | None = None
        # The largest errors of the loss and of a gradient that were explained, with no fault.
        self._cleared = {True: 0.0, False: 0.0}

    def judge(self, traced: ReplayedCall, errors: PassErrors, step: int) -> None:
        least = thresholds.MIN_GRADIENT_ERROR
        far = [name for name in errors.ranked if errors.by_weight[name] >= least]
        candidates = [(name, errors.by_weight[name]) for name in far[:1]]
        if errors.loss >= thresholds.GROSS_ROUNDINGS * rounding_error(errors.dtype):
            candidates.append((LOSS, errors.loss))
        for name, error in candidates:
            if self.fault or error < self._cleared[name == LOSS] * thresholds.WORSE_CALL_FACTOR:
                continue
            self._cleared[name == LOSS] = error
            effect = f"The loss is {percent(error)} off."
            if name != LOSS:
                others = f", and {counted(len(far) - 1, 'other')} over {least:.0%}" * (len(far) > 1)
                effect = f"The gradient of {name} is {percent(error)} off{others}."
            fault = blame_error(traced, name, errors.dtype, effect, Rank.GRADIENT)
            self.fault = fault and fault.seen_at(step)
