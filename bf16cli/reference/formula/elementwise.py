"""The loop of an op or a formula that works element by element."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.formats.arrays import Array
from bf16cli.ops.compiler import POSITION
from bf16cli.ops.expression import Node
from bf16cli.ops.op import Role
from bf16cli.ops.program import Program, TableKey, labelled_key, tabulated
from bf16cli.reference.formula.loop import Batch, Evaluation, Gathered, Loop, Plan
from bf16cli.stats.workers import tasks_of
from bf16cli.tensors.tensor import CHUNK, Span, spans

# Bounds the memory that the outputs of one batch take, when there are many evaluations.
_BATCH_VALUES = 16 * CHUNK
# With more evaluations, as `op` has, the arrays of a whole chunk overflow a core's own cache.
_CACHED_EVALUATIONS = 2


def _are_labels(values: Array) -> bool:
    return values[0] in (0, 1) and bool(((values == 0) | (values == 1)).all())


@fast_dataclass
class ElementwiseLoop(Loop):
    # What a reference's form may be replaced by: see `Forms.quick`.
    quick_forms: Mapping[Node, Sequence[Node]]

    def tasks(self) -> list[Span]:
        return tasks_of(self.result_count)

    def plan(self, evaluations: Sequence[Evaluation], is_sampled: bool = False) -> Plan:
        return _ElementwisePlan(self, evaluations, is_sampled)

    def gather(self, positions: Array) -> Gathered:
        arrays = {name: t.take(positions) for name, t in self.tensors.items() if t.count > 1}
        return Gathered(positions, arrays)

    def narrowed(self, gathered: Gathered, chosen: Array) -> Gathered:
        arrays = {name: values[chosen] for name, values in (gathered.inputs or {}).items()}
        return Gathered(gathered.positions[chosen], arrays)


class _ElementwisePlan(Plan):
    def __init__(
        self, loop: ElementwiseLoop, evaluations: Sequence[Evaluation], is_sampled: bool
    ) -> None:
        super().__init__(loop, evaluations, is_sampled)
        most = CHUNK if len(evaluations) <= _CACHED_EVALUATIONS else CHUNK // 2
        self._size = min(most, 1 << (_BATCH_VALUES // (len(evaluations) + 1)).bit_length())
        keys = self.table_keys()

        def program(keys: list[TableKey], for_labels: bool) -> Program:
            def quickened(evaluation: Evaluation) -> Evaluation:
                is_reference = (
                    not evaluation.input_rounding and not evaluation.policy.rounding_model
                )
                forms = loop.quick_forms.get(evaluation.root) if is_reference else None
                return replace(evaluation, root=forms[for_labels]) if forms else evaluation

            is_quickened = keys and loop.quick_forms
            outputs = (
                self.compiled([*map(quickened, evaluations)]) if is_quickened else self.outputs
            )
            return Program(tabulated(outputs, keys))

        self._program = program(keys, for_labels=False)
        # A quicker program, for the chunks of a loss whose targets are all 0 or 1.
        self._for_labels = None
        has_targets = [i.role for i in self.varying[:2]] == [Role.DATA, Role.TARGET]
        if has_targets and len(keys) == len(self.varying):
            (data,), (self._targets,) = keys[0].values, keys[1].values
            labelled = labelled_key(data, self._targets, loop.fmt)
            self._for_labels = program([labelled, *keys], for_labels=True)

    def _run(self, inputs: dict[str, Array], start: int, count: int) -> Batch:
        program, arrays = self._program, {POSITION: np.broadcast_to(start, count)}
        for operand in self.varying:
            values = inputs[operand.name]
            if self._for_labels and operand.role is Role.TARGET and _are_labels(values):
                program = self._for_labels
                arrays |= {
                    operand.name: values,
                    self._targets: values.astype(np.float32, copy=False),
                }
            else:
                arrays |= self.prepared(operand, values, start)
        return self.batch(start, arrays, program.run(arrays, (count,)))

    def batches(self, span: Span) -> Iterator[Batch]:
        for start, stop in spans(*span, self._size):
            inputs = {i.name: self.loop.tensors[i.name].values(start, stop) for i in self.varying}
            yield self._run(inputs, start, stop - start)

    def on(self, gathered: Gathered) -> list[Array]:
        return self._run(gathered.inputs or {}, 0, gathered.positions.size).outputs
