"""The emulation of a formula: all its evaluations run side by side in one pass over the inputs."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from bf16cli.formats.arrays import round_array
from bf16cli.formats.elements import F32
from bf16cli.ops.expression import walk
from bf16cli.ops.op import Compute, Family, Role
from bf16cli.reference.emulation import EmulatedBatch, Emulation, ReducedLoss
from bf16cli.reference.formula.bound_call import BoundCall
from bf16cli.reference.formula.loop import Ending, Evaluation
from bf16cli.tensors.tensor import Span

# The stream of stochastic draws for a loss's last rounding, far from those of its operations.
_REDUCED_STREAM = 1 << 21


def _alternatives(bound_call: BoundCall) -> dict[str, Evaluation]:
    """The other ways to compute it that are worth a comparison."""
    call, method = bound_call.call, bound_call.method
    if call.is_formula:
        return {way.value: bound_call.evaluation(way) for way in (Compute.STEPWISE, Compute.FUSED)}
    if call.op.family is not Family.REDUCTION:
        return {}
    compute = Compute.FUSED if method.compute is Compute.IDEAL else method.compute
    wide, narrow = bound_call.evaluation(compute), method.accumulator or method.fmt
    ways = {"f32 accumulator": wide, f"{narrow.name} accumulator": wide.under(accumulator=narrow)}
    if call.forms.partly_rounded:
        other = Compute.FUSED if compute is Compute.STEPWISE else Compute.STEPWISE
        ways[other.value] = bound_call.evaluation(other)
    return ways


class FormulaEmulation(Emulation):
    def __init__(
        self, bound_call: BoundCall, probes: Mapping[str, Evaluation], has_alternatives: bool
    ) -> None:
        call, loop, narrow = bound_call.call, bound_call.loop, bound_call.method.accumulator
        self._bound_call, self.subject = bound_call, bound_call.subject()
        self.tensors, self.axis_name = list(loop.tensors.values()), loop.axis_name
        self.data = [loop.tensors[i.name] for i in loop.signature if i.role is not Role.TARGET]
        self.accumulator = narrow or (F32 if call.op.family is Family.REDUCTION else None)
        is_typed_in = all(tensor.is_literal for tensor in self.tensors)
        self.lists_results = bool(bound_call.rows) or is_typed_in or loop.result_count == 1
        self.has_totals = bool(call.reduction or bound_call.rows)
        functions = {node.function for node in walk(bound_call.exact.root)}
        self.may_overflow_f64 = not functions.isdisjoint({"exp", "expm1", "pow"})

        main = (
            bound_call.result,
            replace(bound_call.reference, ending=Ending.F32_IF_HELD),
            replace(bound_call.exact, ending=Ending.F32),
        )
        others = _alternatives(bound_call) if has_alternatives else {}
        # Equal evaluations are computed once, so each is known by its place among the outputs.
        evaluations = list(dict.fromkeys([*main, *probes.values(), *others.values()]))
        self._main = [evaluations.index(evaluation) for evaluation in main]
        self._probes = {label: evaluations.index(probe) for label, probe in probes.items()}
        self._alternatives = {label: evaluations.index(other) for label, other in others.items()}
        self._plan = loop.plan(evaluations)

    def tasks(self) -> list[Span]:
        return self._bound_call.loop.tasks()

    def batches(self, task: Span) -> Iterator[EmulatedBatch]:
        for batch in self._plan.batches(task):
            result, reference, exact = (batch.outputs[place] for place in self._main)
            yield EmulatedBatch(
                batch.start,
                result,
                reference,
                exact,
                {label: batch.outputs[place] for label, place in self._alternatives.items()},
                {label: batch.outputs[place] for label, place in self._probes.items()},
                batch.inputs,
                batch.rounded,
                batch.stalls,
            )

    def reduced_loss(self, result_total: float, reference_total: float) -> ReducedLoss | None:
        bound_call = self._bound_call
        call, method, count = bound_call.call, bound_call.method, bound_call.loop.result_count
        if not call.reduction:
            return None
        totals = np.array([result_total, reference_total])
        totals /= call.divisor.given if call.divisor else count if call.reduction == "mean" else 1
        if bound_call.rows or method.accumulator or call.reduction == "batchmean":
            # These round their partial sums, so the total takes a pass of its own.
            whole = bound_call.totalled
            (batch,) = whole.loop.plan([whole.result]).batches(whole.loop.tasks()[0])
            result, stalls = batch.outputs[0], batch.stalls
        else:
            result = round_array(totals[:1], method.fmt, method.rounding, 0, _REDUCED_STREAM)
            stalls = None
        reference = totals[1] if abs(totals[1]) > F32.max_value else np.float32(totals[1])
        return ReducedLoss(float(reference), result.item(), stalls)
