"""The backward pass over the tape, which gives each site its share of the error at the output."""

import math

import torch
from torch import Tensor

from bf16cli.commands.trace import thresholds
from bf16cli.commands.trace.attribution.derivatives import operand_gradients
from bf16cli.commands.trace.measurement.outputs import MeasuredOutput
from bf16cli.commands.trace.recording.tape import (
    Tape,
    TapeGap,
    TapeOp,
    TapeOperand,
    TapeResult,
    provenance,
)
from bf16cli.commands.trace.sites import Site
from bf16cli.dispatch.shadow_store import ShadowedStorage, StorageView
from bf16cli.dispatch.values import finite_part, widened
from bf16cli.reporter import Reporter


def assign_shares(
    tape: Tape, target: MeasuredOutput, values: Tensor, error: float, reporter: Reporter
) -> None:
    """Sets each site's `share`, and frees the tape's ops. `values` is the narrow run's output."""
    if math.isinf(error) and (origin := tape.not_finite_origin(target.name)):
        _share_not_finite(tape, origin, reporter)
    elif 0 < error < math.inf:
        _share_finite_error(tape, target, values, target.relative(error), reporter)
    tape.ops.clear()


def _share_finite_error(
    tape: Tape, target: MeasuredOutput, values: Tensor, error: float, reporter: Reporter
) -> None:
    output, gradient, backward = tape.outputs[target.name], target.gradient(values), _BackwardPass()
    if output and provenance(output).casts:
        # The model returns a weight or an input as it is.
        provenance(output).writer.share += _dot(gradient, values - output.values)
    elif output:
        backward.add(output.view, gradient)

    # That explains the error against the shadow. The shadow itself is off the real f32 run where
    # it follows the narrow run: after a gap, a dropped imaginary part or a flipped decision.
    rest = _dot(gradient, (output.values if output else values) - target.reference)
    rest -= backward.bridge([op for op in tape.ops if isinstance(op, TapeGap)], rest, error)
    tape.has_bridged_gap = bool(backward.bridged)
    backward.run(tape.ops, reporter)
    flips = sum(site.flips for site in tape.flipped)
    if made_real := [site for site in tape.sites if site.drops_imaginary]:
        for site in made_real:
            site.share += rest / len(made_real)
    elif flips and tape.module_outputs.first_diverging is None:
        for site in tape.flipped:
            site.share += rest * site.flips / flips


def _share_not_finite(tape: Tape, origin: Site, reporter: Reporter) -> None:
    """An overflow takes all the blame. A 0/0 or a log(0) passes it to the ops that made the 0."""
    if origin in tape.invalid_ops:
        backward = _BackwardPass()
        for operand, gradient in tape.invalid_ops[origin]:
            backward.pass_on(operand, gradient)
        position = [op.site for op in tape.ops].index(origin)
        del tape.ops[position:]
        backward.run(tape.ops, reporter)
    if not any(site.share for site in tape.sites):
        origin.share = 1.0


def _dot(left: Tensor, right: Tensor) -> float:
    total = float((left * right).sum())
    return total if math.isfinite(total) else float(finite_part(left * right).sum())


class _BackwardPass:
    """Holds a gradient for each storage. A site's share is its error times the gradient there."""

    def __init__(self) -> None:
        self._gradients: dict[ShadowedStorage, Tensor] = {}
        # The share that enters at the operands of each gap.
        self.bridged: dict[Site, float] = {}

    def bridge(self, gaps: list[TapeGap], rest: float, error: float) -> float:
        """Gives the gaps' operands a share of `rest` by the size of their errors, and returns that.

        They get no more than they could cause if no gap amplified them. `error` is the output's.
        """
        squares = sum(gap.error**2 for gap in gaps)
        if not squares or rest <= 0:
            return 0.0
        total = min(rest, squares * (thresholds.AMPLIFYING_GAIN / error) ** 2)
        self.bridged = {gap.site: total * gap.error**2 / squares for gap in gaps}
        return total

    def run(self, ops: list[TapeOp | TapeGap], reporter: Reporter) -> None:
        """Empties the list, which frees each op's tensors as soon as it is done."""
        total = len(ops)
        while ops:
            reporter.progress("sharing out the error", total - len(ops), total)
            if isinstance(op := ops.pop(), TapeGap):
                self._start_at(op)
            else:
                self._go_back_through(op)

    def _start_at(self, gap: TapeGap) -> None:
        if share := self.bridged.get(gap.site):
            differences: list[Tensor] = [operand.difference for operand in gap.operands]
            squares = sum(map(_dot, differences, differences))
            for operand, difference in zip(gap.operands, differences, strict=True):
                self.pass_on(operand, difference * (share / (squares or math.inf)))

    def add(self, view: StorageView, gradient: Tensor) -> None:
        storage = view.storage
        if storage not in self._gradients:
            dtype = widened(storage.dtype)
            self._gradients[storage] = torch.zeros(storage.size, dtype=dtype, device=storage.device)
        view.add_to(self._gradients[storage], gradient)

    def pass_on(self, operand: TapeOperand, gradient: Tensor) -> None:
        if operand.cast:
            operand.cast.share += _dot(gradient, operand.difference)
        else:
            self.add(operand.view, gradient)

    def _take(self, result: TapeResult) -> Tensor | None:
        """Removes the gradient of a result from its storage, and returns it."""
        flat = self._gradients.get(result.view.storage)
        if flat is None:
            return None
        gradient = result.view.within(flat)
        if result.is_new:
            del self._gradients[result.view.storage]
        else:
            # The values that were overwritten here reach the output only through this op.
            gradient, overwritten = gradient.clone(), gradient
            overwritten.zero_()
        return gradient if result.not_finite is None else gradient.masked_fill(result.not_finite, 0)

    def _go_back_through(self, op: TapeOp) -> None:
        taken = [(result, self._take(result)) for result in op.results]
        gradients = [(result, gradient) for result, gradient in taken if gradient is not None]
        for result, gradient in gradients:
            for site, error in result.errors:
                site.share += _dot(gradient, error)
        if not gradients or not op.operands:
            return
        for operand, gradient in zip(op.operands, operand_gradients(op, gradients), strict=True):
            if gradient is not None:
                is_finite = math.isfinite(gradient.sum())
                self.pass_on(operand, gradient if is_finite else finite_part(gradient))
