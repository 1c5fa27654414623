"""The loop of a reduction. Its axis is moved last, and it works on blocks of whole rows."""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.formats.arrays import Array
from bf16cli.ops.accumulators import Piece, Totals
from bf16cli.ops.compiler import POSITION, ROW, Step
from bf16cli.ops.program import Program, expanded, in_order, tabulated
from bf16cli.reference.formula.loop import Batch, Evaluation, Gathered, Loop, Plan
from bf16cli.stats.positions import distinct, distinct_with_places
from bf16cli.stats.workers import tasks_of
from bf16cli.tensors.order import Order
from bf16cli.tensors.tensor import CHUNK, Span, spans


@fast_dataclass
class RowLoop(Loop):
    # The order of the inputs' axes once the reduced one is last.
    axes: tuple[int, ...]
    gives_one_per_row: bool

    @property
    def rows(self) -> int:
        return self.count // self.length

    @property
    def input_order(self) -> Order:
        return Order(self.shape, self.axes)

    @property
    def order(self) -> Order:
        return super().order if self.gives_one_per_row else self.input_order

    def tasks(self) -> list[Span]:
        return tasks_of(self.rows, self.length)

    def plan(self, evaluations: Sequence[Evaluation], is_sampled: bool = False) -> Plan:
        return RowPlan(self, evaluations, is_sampled)

    def rows_of(self, positions: Array) -> Array:
        return positions if self.gives_one_per_row else positions // self.length

    def gather(self, positions: Array) -> Gathered:
        if self.length > CHUNK:
            return Gathered(positions, None)
        wanted = distinct(self.rows_of(positions))[:, None] * self.length + np.arange(self.length)
        arrays = {name: t.take(wanted.ravel()) for name, t in self.tensors.items() if t.count > 1}
        return Gathered(positions, arrays)

    def narrowed(self, gathered: Gathered, chosen: Array) -> Gathered:
        positions = gathered.positions[chosen]
        if gathered.inputs is None:
            return Gathered(positions, None)
        rows, wanted = distinct(self.rows_of(gathered.positions)), distinct(self.rows_of(positions))
        if wanted.size == rows.size:
            return Gathered(positions, gathered.inputs)
        kept = np.searchsorted(rows, wanted)
        arrays = {n: v.reshape(-1, self.length)[kept].ravel() for n, v in gathered.inputs.items()}
        return Gathered(positions, arrays)


def _levels_of_totals(outputs: Sequence[Step]) -> list[list[Step]]:
    """The totals of a row, grouped so that each needs only those of earlier groups."""
    levels: dict[int, list[Step]] = {}
    depth: dict[Step, int] = {}
    for step in in_order(outputs):
        depth[step] = max((depth[arg] for arg in step.args), default=0)
        if step.total and step.per_row:
            levels.setdefault(depth[step], []).append(step)
            depth[step] += 1
    return list(levels.values())


class RowPlan(Plan):
    loop: RowLoop

    def __init__(self, loop: RowLoop, evaluations: Sequence[Evaluation], is_sampled: bool) -> None:
        super().__init__(loop, evaluations, is_sampled)
        outputs = tabulated(self._row_outputs(), self.table_keys())
        # A long row is read once for each level of its totals, and then once more for the outputs.
        levels, is_long = _levels_of_totals(outputs), loop.length > CHUNK
        self._outputs, self._row_totals = outputs, [step for level in levels for step in level]
        known = set(self._row_totals if is_long else ())
        self._passes = [
            (level, Program([s.args[0] for s in level], known)) for level in levels if is_long
        ]
        self._program = Program(outputs, known)
        self._has_running_sum = any(s.total and not s.per_row for s in in_order(outputs))
        self._totals_by_row: dict[int, dict[Step, Array]] = {}
        self._resumed = threading.local()

    def _row_outputs(self) -> list[Step]:
        return self.outputs

    def _piece(
        self, inputs: dict[str, Array], start: int, shape: tuple[int, int]
    ) -> dict[str, Array]:
        row = start // self.loop.length
        arrays = {POSITION: np.broadcast_to(start, shape), ROW: np.broadcast_to(row, (shape[0], 1))}
        for operand in (i for i in self.varying if i.name in inputs):
            arrays |= self.prepared(operand, inputs[operand.name].reshape(shape), start)
        return arrays

    def _pieces(self, block: Span) -> Iterator[dict[str, Array]]:
        """Several whole rows at once, or one long row in parts."""
        loop, rows = self.loop, block[1] - block[0]
        for start, stop in spans(block[0] * loop.length, block[1] * loop.length):
            inputs = {i.name: loop.tensors[i.name].values(start, stop) for i in self.varying}
            yield self._piece(inputs, start, (rows, (stop - start) // rows))

    def _run(self, program: Program, piece: dict[str, Array], totals: Totals) -> list[Array]:
        totaller = partial(totals.of_piece, start=int(piece[POSITION].flat[0]))
        return program.run(piece, piece[POSITION].shape, totals.known, totaller)

    def _terms(self, program: Program, block: Span, totals: Totals) -> Iterator[Piece]:
        for piece in self._pieces(block):
            shape, start = piece[POSITION].shape, int(piece[POSITION].flat[0])
            yield [expanded(terms, shape) for terms in self._run(program, piece, totals)], start

    def _flat(self, outputs: list[Array], shape: tuple[int, ...]) -> list[Array]:
        shape = (shape[0], 1) if self.loop.gives_one_per_row else shape
        return [expanded(values, shape).ravel() for values in outputs]

    def _after_passes(self, block: Span) -> Totals:
        """The block's totals, of which those of a long row are known by now."""
        totals = Totals(self.loop.count)
        for level, program in self._passes:
            totals.known |= totals.of_rows(level, partial(self._terms, program, block, totals))
        return totals

    def batches(self, span: Span) -> Iterator[Batch]:
        loop = self.loop
        for block in spans(*span, max(1, CHUNK // loop.length)):
            totals = self._after_passes(block)
            for piece in self._pieces(block):
                start, shape = int(piece[POSITION].flat[0]), piece[POSITION].shape
                outputs = self._flat(self._run(self._program, piece, totals), shape)
                is_last = (
                    loop.gives_one_per_row or start + outputs[0].size == block[1] * loop.length
                )
                stalls = totals.stalls(block[0]) if is_last else []
                if loop.gives_one_per_row:
                    yield Batch(block[0], {}, {}, outputs, stalls)
                    break
                yield replace(self.batch(start, piece, outputs), stalls=stalls)

    def on(self, gathered: Gathered) -> list[Array]:
        loop, positions = self.loop, gathered.positions
        if gathered.inputs is None and self._has_running_sum:
            return self._along_long_rows(positions)
        rows, places = distinct_with_places(loop.rows_of(positions))
        columns = 0 if loop.gives_one_per_row else positions - (rows * loop.length)[places]
        if gathered.inputs is None:
            flat = rows[places] * loop.length + columns
            inputs = {i.name: loop.tensors[i.name].take(flat) for i in self.varying}
            return self._given_totals(inputs, self._totals_of_long_rows(rows), places)
        shape, picks = (rows.size, loop.length), places * loop.length + columns
        piece = self._piece(gathered.inputs, 0, shape)
        if 4 * picks.size < rows.size * loop.length and not self._has_running_sum:
            totals = self._run(Program(self._row_totals), piece, Totals(loop.count))
            inputs = {name: values[picks] for name, values in gathered.inputs.items()}
            return self._given_totals(inputs, totals, places)
        outputs = self._flat(self._run(self._program, piece, Totals(loop.count)), shape)
        return [values.take(places if loop.gives_one_per_row else picks) for values in outputs]

    def _given_totals(
        self, inputs: dict[str, Array], totals: list[Array], places: Array
    ) -> list[Array]:
        """The outputs of some elements alone. `places` has each one's place in the totals."""
        shape = (places.size, 1)
        known = {step: v[places] for step, v in zip(self._row_totals, totals, strict=True)}
        outputs = Program(self._outputs, known).run(self._piece(inputs, 0, shape), shape, known)
        return self._flat(outputs, shape)

    def _totals_of_long_rows(self, rows: Array) -> list[Array]:
        """They are kept, since each takes a pass over its row."""
        for row in set(rows.tolist()) - self._totals_by_row.keys():
            self._totals_by_row[row] = self._after_passes((row, row + 1)).known
        known = [self._totals_by_row[row] for row in rows.tolist()]
        return [np.concatenate([each[step] for each in known]) for step in self._row_totals]

    def _along_long_rows(self, positions: Array) -> list[Array]:
        """Asked for ever later positions, it goes on where it stopped, and so stays linear."""
        order = np.argsort(positions)
        left, found, last = positions[order], [], self._resumed
        while left.size:
            row = int(self.loop.rows_of(left[:1])[0])
            if getattr(last, "row", None) != row or last.batch.start > left[0]:
                last.row, last.batches = row, self.batches((row, row + 1))
                last.batch = next(last.batches)
            while (stop := last.batch.start + last.batch.outputs[0].size) <= left[0]:
                last.batch = next(last.batches)
            here, left = np.split(left, [np.searchsorted(left, stop)])
            found.append([values[here - last.batch.start] for values in last.batch.outputs])
        return [np.concatenate(parts)[np.argsort(order)] for parts in zip(*found, strict=True)]
