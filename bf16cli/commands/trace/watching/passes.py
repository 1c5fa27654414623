"""Replays a backward pass with its loss and its model calls, and measures it against f32."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple
from weakref import WeakSet

from torch import Tensor
from torch.linalg import vector_norm

from bf16cli.commands.trace import thresholds
from bf16cli.commands.trace.measurement.memory import MemoryGauge
from bf16cli.commands.trace.measurement.traced_call import TracedCall
from bf16cli.commands.trace.naming import module_text
from bf16cli.commands.trace.record import Phase
from bf16cli.commands.trace.sites import Site, current_phase, rounding_error, sample
from bf16cli.commands.trace.watching import departures
from bf16cli.commands.trace.watching.diagnosis import DEFECTS, OF_A_LOSS, blame_error
from bf16cli.commands.trace.watching.faults import Fault, Rank
from bf16cli.commands.trace.watching.journal import Entry, history_of
from bf16cli.commands.trace.watching.past_call import PastCall
from bf16cli.commands.trace.watching.replay import LOSS, Replay, ReplayedCall, name_as_in_script
from bf16cli.commands.trace.watching.updates import (
    SELECTING,
    Address,
    Label,
    Role,
    Update,
    measure_change,
)
from bf16cli.dispatch.listener import ShadowedOp, ShadowListener
from bf16cli.dispatch.runs import OpLocation
from bf16cli.dispatch.shadow_run import ShadowRun
from bf16cli.dispatch.source import Place
from bf16cli.dispatch.values import NARROW, distance, tensors_in, widened
from bf16cli.errors import InputError
from bf16cli.text import counted, percent


def _leaves(entries: Iterable[Entry]) -> list[Tensor]:
    arguments = tensors_in([entry.arguments for entry in entries])
    return [tensor for tensor in arguments if tensor.requires_grad and tensor.is_leaf]


class BackwardPass:
    """`start` is an entry whose arguments are the losses and the gradients that they are given."""

    def __init__(self, start: Entry) -> None:
        self._start, self._entries = start, history_of(start.parents, runs_models=True)
        called = (e.action.model for e in self._entries if isinstance(e.action, PastCall))
        self.models = list({id(model): model for model in called}.values())

    def trained_weights(self) -> list[Tensor]:
        """Those of its models, and those outside them, such as a learned temperature.

        If there are none, it is the models' inputs that are trained.
        """
        in_models = [w for model in self.models for w in model.parameters() if w.requires_grad]
        weights = in_models + _leaves(entry for entry in self._entries if entry.is_op)
        return list({id(each): each for each in weights or _leaves(self._entries)}.values())

    def casts_outside_models(self) -> list[tuple[Tensor, Place]]:
        """Each weight that an op between the calls casts, with that op's line."""
        casts = (entry for entry in self._entries if entry.is_cast_of_weight)
        return [(weight, cast.place) for cast in casts for weight in _leaves([cast])]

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
    # Of all the gradients together, and of each. None if there is no gradient.
    gradient: float | None
    by_weight: dict[str, float]
    # The weights that have enough values for their error not to be chance, the worst first.
    ranked: list[str]
    # The ops that could not be repeated in f32.
    gaps: list[str]
    # What the models' calls did to their narrow buffers, such as a norm's running mean.
    updates: list[Update]


class _Overview(ShadowListener):
    def __init__(self, traced: TracedCall) -> None:
        self._memory, self._is_replay = MemoryGauge(traced.device), isinstance(traced, ReplayedCall)
        self.dtype: Any = None
        self.gaps: dict[str, None] = {}
        # Samples of each buffer that is written to: as it was, and as the last such op left it.
        self._buffers: dict[Address, tuple[Tensor, Tensor, Tensor, Update]] = {}
        # The storages of those from which something is computed. Any other is only overwritten.
        self._read: WeakSet[Any] = WeakSet()

    def on_op(self, op: ShadowedOp) -> None:
        self._memory.add(sum(4 * tensor.numel() for tensor in op.results))
        self.dtype = next((t.dtype for t in op.results if t.dtype in NARROW), self.dtype)
        if op.is_gap:
            self.gaps[op.location.op] = None
            return
        if current_phase() is not Phase.FORWARD:
            return
        if op.call.name not in SELECTING and any(t.is_floating_point() for t in op.results):
            # A copy only overwrites its first argument.
            read = range(1 if op.call.name == "copy" else 0, len(op.inputs))
            self._read.update(op.inputs[n].untyped_storage() for n in read if op.is_stored(n))
        written = op.results[: len(op.call.written)]
        for number, result in enumerate(written):
            if (
                result.dtype in NARROW
                and number in op.result_views
                and result.untyped_storage() in op.stored
                and (op.call.name != "copy" or result.untyped_storage() in self._read)
            ):
                self._note_buffer(op, number, result)

    def _note_buffer(self, op: ShadowedOp, number: int, buffer: Tensor) -> None:
        address, name, module = Address.of(buffer), op.location.op, op.location.module
        earlier = self._buffers.get(address)
        old = earlier[0] if earlier else widened(sample(op.inputs[op.call.written[number]]))
        module = name_as_in_script(Site(name, module)).module if self._is_replay else module
        label = Label(Role.TOTAL, f"in {module_text(module)}")
        place, size = (op.location.file, op.location.line), buffer.numel()
        update = Update(label, name, place, buffer.dtype, size, wanted=0, kept=0, module=module)
        new, shadow = widened(sample(buffer)), sample(op.wide_results[number])
        self._buffers[address] = old, new, shadow, update

    def updates(self) -> Iterator[Update]:
        for old, new, shadow, update in self._buffers.values():
            if change := measure_change(old, new, shadow):
                yield update._replace(wanted=change[0], kept=change[1])

    def on_gap(self, location: OpLocation, inputs: Any) -> None:
        self.gaps[location.op] = None


class _Sizes(NamedTuple):
    """The L2 norms of a gradient's shadow and of its error."""

    shadow: float
    error: float
    elements: int


def buffer_updates(traced: TracedCall) -> list[Update]:
    """What a model call that has no backward pass does to its narrow buffers."""
    overview = _Overview(traced)
    traced.run(ShadowRun(traced, overview))
    return list(overview.updates())


def measure_pass(traced: ReplayedCall, scripts_loss: Tensor) -> PassErrors | None:
    """None for a pass that is all in f32."""
    overview = _Overview(traced)
    pairs = traced.with_shadows(overview)
    if overview.dtype is None:
        return None
    if not traced.has_drawn:
        departures.check_loss(scripts_loss, *pairs[LOSS], overview.dtype)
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
        math.hypot(*(size.error for size in sizes.values())) / total if total else None,
        errors,
        sorted(ranked, key=lambda name: -errors[name]),
        list(overview.gaps),
        list(overview.updates()),
    )


class GradientJudge:
    """Explains the passes of one line that are far off, each time that they have grown worse."""

    def __init__(self) -> None:
        self._first_loss = 0.0
        # The largest errors of the loss and of a gradient that were explained, with no fault.
        self._cleared = {True: 0.0, False: 0.0}

    def judge(self, traced: ReplayedCall, errors: PassErrors, loss: float) -> Fault | None:
        self._first_loss = self._first_loss or abs(loss)
        # What is left of a loss that has converged is a difference of nearly equal values.
        has_converged = abs(loss) < thresholds.CONVERGED_LOSS * self._first_loss
        least = thresholds.MIN_GRADIENT_ERROR
        far = [name for name in errors.ranked if errors.by_weight[name] >= least]
        candidates = [(name, errors.by_weight[name]) for name in far[:1]]
        if errors.loss >= thresholds.GROSS_ROUNDINGS * rounding_error(errors.dtype):
            candidates.append((LOSS, errors.loss))
        for name, error in candidates:
            if error < self._cleared[name == LOSS] * thresholds.WORSE_CALL_FACTOR:
                continue
            self._cleared[name == LOSS] = error
            effect = f"The loss is {percent(error)} off."
            if name != LOSS:
                others = f", and {counted(len(far) - 1, 'other')} over {least:.0%}" * (len(far) > 1)
                effect = f"The gradient of {name} is {percent(error)} off{others}."
            causes = DEFECTS if has_converged else (*DEFECTS, *OF_A_LOSS)
            if fault := blame_error(traced, name, errors.dtype, effect, Rank.GRADIENT, causes):
                return fault
        return None
