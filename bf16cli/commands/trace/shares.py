"""The way back along the tape, which gives each site its share of the error at the output."""

import math

import torch
from torch import Tensor

from bf16cli.commands.trace.derivatives import operand_slopes
from bf16cli.commands.trace.outputs import Target
from bf16cli.commands.trace.recorder import Recorder
from bf16cli.commands.trace.tape import Block, Operand, Place, Result, Site, Step
from bf16cli.commands.trace.values import finite_part, widened
from bf16cli.reporter import Reporter


def _dot(left: Tensor, right: Tensor) -> float:
    total = float((left * right).sum())
    return total if math.isfinite(total) else float(finite_part(left * right).sum())


class _Sweep:
    """Holds, for each block, how much a change in each of its elements adds to the error."""

    def __init__(self) -> None:
        self._slopes: dict[Block, Tensor] = {}

    def add(self, place: Place, slope: Tensor) -> None:
        block = place.block
        if block not in self._slopes:
            dtype = widened(block.dtype)
            self._slopes[block] = torch.zeros(block.size, dtype=dtype, device=block.device)
        place.add_to(self._slopes[block], slope)

    def pass_on(self, operand: Operand, slope: Tensor) -> None:
        if operand.cast:
            operand.cast.share += _dot(slope, operand.difference)
        else:
            self.add(operand.place, slope)

    def _take(self, result: Result) -> Tensor | None:
        flat = self._slopes.get(result.place.block)
        if flat is None:
            return None
        slope = result.place.within(flat)
        if result.is_new:
            del self._slopes[result.place.block]
        else:
            # The values that were overwritten here reach the output only through this op.
            slope, overwritten = slope.clone(), slope
            overwritten.zero_()
        return slope if result.lost is None else slope.masked_fill(result.lost, 0)

    def _go_back(self, step: Step) -> None:
        taken = [(result, self._take(result)) for result in step.results]
        slopes = [(result, slope) for result, slope in taken if slope is not None]
        for result, slope in slopes:
            for site, error in result.errors:
                site.share += _dot(slope, error)
        if not slopes or not step.operands:
            return
        for operand, slope in zip(step.operands, operand_slopes(step, slopes), strict=True):
            if slope is not None:
                self.pass_on(operand, slope if math.isfinite(slope.sum()) else finite_part(slope))

    def run(self, steps: list[Step], reporter: Reporter) -> None:
        """Empties the list, which frees each step's tensors as soon as it is done."""
        total = len(steps)
        while steps:
            reporter.progress("sharing out the error", total - len(steps), total)
            self._go_back(steps.pop())


def share_error(tape: Recorder, target: Target, values: Tensor, reporter: Reporter) -> None:
    """Sets each site's share of a finite error. `values` is the narrow run's output."""
    output, slope, sweep = tape.outputs[target.name], target.slope(values), _Sweep()
    if output and output.place.block.casts:
        # The model returns a weight or an input as it is.
        output.place.block.writer.share += _dot(slope, values - output.exact)
    elif output:
        sweep.add(output.place, slope)
    sweep.run(tape.steps, reporter)

    # The sweep explains the error against the shadow. The shadow itself is off the real f32 run
    # where it follows the narrow run: in a dropped imaginary part, or in a flipped decision.
    rest = _dot(slope, (output.exact if output else values) - target.reference)
    flips = sum(site.flips for site in tape.flipped)
    if made_real := [site for site in tape.sites if site.drops_imaginary]:
        for site in made_real:
            site.share += rest / len(made_real)
    elif flips and tape.returns.diverging is None:
        for site in tape.flipped:
            site.share += rest * site.flips / flips


def share_not_finite(tape: Recorder, origin: Site, reporter: Reporter) -> None:
    """An overflow has all the blame. A 0/0 or a log(0) passes it on to who spoiled its input."""
    if origin in tape.spoiled:
        sweep = _Sweep()
        for operand, slope in tape.spoiled[origin]:
            sweep.pass_on(operand, slope)
        position = [step.site for step in tape.steps].index(origin)
        del tape.steps[position:]
        sweep.run(tape.steps, reporter)
    if not any(site.share for site in tape.sites):
        origin.share = 1.0
