"""The loop of a loss that has a value for each row, and is reduced to one number."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from bf16cli.formats.arrays import Array
from bf16cli.formats.rounding import NEAREST
from bf16cli.ops.accumulators import Piece, Totals
from bf16cli.ops.cascade import cascade
from bf16cli.ops.compiler import POSITION, ROW, Policy, Step, total_step
from bf16cli.ops.expression import apply, walk
from bf16cli.ops.op import Compute
from bf16cli.ops.parser import LOSS_TOTALS
from bf16cli.ops.program import Program, in_order
from bf16cli.reference.formula.loop import Batch, Evaluation, Gathered, Plan
from bf16cli.reference.formula.rows import RowLoop, RowPlan
from bf16cli.tensors.storage import Spool
from bf16cli.tensors.tensor import Span, spans


def _of_all_rows(evaluation: Evaluation) -> Evaluation:
    """What is asked of each row, such as whether it holds a NaN, is added up too."""
    is_total = any(node.function in LOSS_TOTALS for node in walk(evaluation.root))
    return evaluation if is_total else replace(evaluation, root=apply("total", evaluation.root))


class TotalLoop(RowLoop):
    def tasks(self) -> list[Span]:
        return [(0, self.rows)]

    def plan(self, evaluations: Sequence[Evaluation], is_sampled: bool = False) -> Plan:
        # The one result needs every element.
        return _TotalPlan(self, list(map(_of_all_rows, evaluations)), is_sampled=False)

    def gather(self, positions: Array) -> Gathered:
        return Gathered(positions, None)


class _TotalPlan(RowPlan):
    @cached_property
    def _totals(self) -> list[Step]:
        return [s for s in in_order(self.outputs) if s.total and s.total.function in LOSS_TOTALS]

    def _row_outputs(self) -> list[Step]:
        """Whether the row counts, and then its term of each total."""
        counts = total_step("amax", self._inputs(None)["t"], Policy(self.loop.fmt, Compute.FUSED))
        return [counts, *(step.args[0] for step in self._totals)]

    def _spooled(self, spool: Spool, dtype: np.dtype[np.generic]) -> Iterator[Piece]:
        read = spool.reader(0, dtype)
        return (([read(start, stop)[None]], start) for start, stop in spans(0, self.loop.rows))

    @cached_property
    def _result(self) -> Batch:
        spools = [Spool() for _ in range(1 + len(self._totals))]
        for batch in super().batches((0, self.loop.rows)):
            for spool, values in zip(spools, batch.outputs, strict=True):
                spool.append(values)
        counts, *columns = (
            partial(self._spooled, spool, values.dtype)
            for spool, values in zip(spools, batch.outputs, strict=True)
        )
        totals = Totals(self.loop.rows)
        for step, terms in zip(self._totals, columns, strict=True):
            assert step.total
            policy = step.total.policy
            if step.total.function == "total" or policy.accumulator:
                totals.known |= totals.of_rows([step], terms)
                continue
            kept = (
                (values[counted != 0], start + np.flatnonzero(counted))
                for ([values], start), ([counted], _) in zip(terms(), counts(), strict=True)
            )
            total = cascade(kept, policy.fmt, NEAREST if policy.rounding_model else policy.rounding)
            totals.known[step] = np.array([[total]], policy.dtype)
        first = dict.fromkeys((POSITION, ROW), np.zeros((1, 1), int))
        outputs = Program(self.outputs, self._totals).run(first, (1, 1), totals.known)
        return Batch(0, {}, {}, [values.ravel() for values in outputs], totals.stalls(0))

    def batches(self, span: Span) -> Iterator[Batch]:
        yield self._result

    def on(self, gathered: Gathered) -> list[Array]:
        return self._result.outputs
