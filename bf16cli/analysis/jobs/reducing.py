"""The job of a reduction. Its axis is moved last, and it works on blocks of whole rows."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from bf16cli.analysis.engine import TASK
from bf16cli.analysis.jobs.job import Batch, Job, Recipe, Stream, constants
from bf16cli.errors import InputError
from bf16cli.formats.arrays import Array, round_array
from bf16cli.formats.elements import Format
from bf16cli.ops.accumulators import (
    LOOP_LIMIT,
    NarrowRunningSum,
    Stall,
    WideRunningSum,
    exact_total,
    pairwise_total,
)
from bf16cli.ops.compiler import Compiler, given
from bf16cli.ops.parser import parse
from bf16cli.ops.program import Program
from bf16cli.ops.records import Compute, Op, Total
from bf16cli.tensors.pairing import fits, pair, spread_weight
from bf16cli.tensors.tensor import CHUNK, Span, Tensor, spans
from bf16cli.tensors.views import transposed
from bf16cli.text import shape_text

# By default these reduce everything; the others work along the last axis.
_WHOLE_BY_DEFAULT = ("sum", "mean", "dot")
# How far another order of f32 additions may move a sum, as a share of its terms' sizes.
_REORDERING = 2.0**-22
# Far from the streams of draws that a formula's own steps take.
_ACCUMULATOR_STREAM = 1 << 20


@dataclass(frozen=True)
class _Piece:
    start: int
    shape: tuple[int, int]
    inputs: dict[str, Array]


@dataclass(frozen=True)
class ReductionJob(Job):
    fmt: Format
    tensors: Mapping[str, Tensor]
    shape: tuple[int, ...]
    has_shape: bool
    result_shape: tuple[int, ...]
    length: int
    # The order of the axes once the reduced one is last; None if each row gives one number.
    axes: tuple[int, ...] | None

    @property
    def rows(self) -> int:
        return math.prod(self.shape) // self.length

    def tasks(self) -> list[Span]:
        return spans(0, self.rows, max(1, TASK // self.length))

    def index(self, position: int) -> tuple[int, ...]:
        if self.axes is None:
            return super().index(position)
        moved = np.unravel_index(position, [self.shape[axis] for axis in self.axes])
        return tuple(int(moved[self.axes.index(axis)]) for axis in range(len(self.axes)))

    def in_batch_order(self, results: Tensor) -> Tensor:
        return transposed(replace(results, shape=self.shape), self.axes) if self.axes else results

    def in_result_order(self, batches: Tensor) -> Tensor:
        if not self.axes:
            return super().in_result_order(batches)
        moved = replace(batches, shape=tuple(self.shape[axis] for axis in self.axes))
        return transposed(moved, np.argsort(self.axes).tolist())

    def pieces(self, block: Span) -> Iterator[_Piece]:
        """Several whole rows at once, or one long row in parts."""
        rows = block[1] - block[0]
        for start, stop in spans(block[0] * self.length, block[1] * self.length, CHUNK):
            shape = (rows, (stop - start) // rows)
            inputs = {
                name: tensor.values(start, stop).reshape(shape)
                if tensor.count > 1
                else np.broadcast_to(tensor.values(0, 1), shape)
                for name, tensor in self.tensors.items()
            }
            yield _Piece(start, shape, inputs)

    def stream(self, recipes: Sequence[Recipe]) -> Stream:
        plans = [_Plan(self, recipe) for recipe in recipes]
        rounding = next((r.input_rounding for r in recipes if r.input_rounding), None)

        def batches(span: Span) -> Iterator[Batch]:
            for block in spans(*span, max(1, CHUNK // self.length)):
                runs = [_Run(plan, block) for plan in plans]
                pieces = self.pieces(block) if self.axes is not None else [None]
                for piece in pieces:
                    outputs = [run.output(piece).ravel() for run in runs]
                    inputs = {n: v.ravel() for n, v in piece.inputs.items()} if piece else {}
                    rounded = {n: self.cast(n, v, rounding) for n, v in inputs.items()}
                    start = piece.start if piece else block[0]
                    is_last = not piece or start + outputs[0].size == block[1] * self.length
                    stalls = [stall for run in runs for stall in run.stalls() if is_last]
                    yield Batch(start, block, inputs, rounded, outputs, stalls)

        return batches


class _Plan:
    """A recipe, compiled: a program for the term of each total, and one for the result."""

    def __init__(self, job: ReductionJob, recipe: Recipe) -> None:
        self.job, self.recipe = job, recipe
        scope = constants(recipe, job.length)
        scope |= {name: given(name, bool(recipe.input_rounding)) for name in job.tensors}
        scope |= {total.name: given(total.name, narrow=False) for total in recipe.totals}
        compiler = Compiler(recipe.policy, scope)
        self.terms = {t: Program([compiler.value(parse(t.term).root)]) for t in recipe.totals}
        self.result = Program([recipe.compile(compiler)])


@dataclass
class _Run:
    """A plan at work on one block of rows. It takes the totals, and then gives the outputs."""

    plan: _Plan
    block: Span
    totals: dict[str, Array] = field(default_factory=dict)
    running: dict[Total, NarrowRunningSum | WideRunningSum] = field(default_factory=dict)
    narrow_sums: list[NarrowRunningSum] = field(default_factory=list)

    def __post_init__(self) -> None:
        for total in self.plan.recipe.totals:
            if total.kind == "running":
                self.running[total] = self._narrow_sum() or WideRunningSum()
            else:
                self.totals[total.name] = self._settled(self._total(total))

    def _narrow_sum(self) -> NarrowRunningSum | None:
        recipe, is_large = self.plan.recipe, math.prod(self.plan.job.shape) > LOOP_LIMIT
        if recipe.accumulator is None:
            return None
        stream = _ACCUMULATOR_STREAM + 2 * len(self.narrow_sums)
        self.narrow_sums.append(
            NarrowRunningSum(recipe.accumulator, recipe.policy.rounding, stream, is_large)
        )
        return self.narrow_sums[-1]

    def _values(self, program: Program, piece: _Piece) -> Array:
        job, rounding = self.plan.job, self.plan.recipe.input_rounding
        inputs = {name: job.cast(name, values, rounding) for name, values in piece.inputs.items()}
        return program.run(inputs | self.totals, piece.shape, piece.start)[0]

    def _total(self, total: Total) -> Array:
        job, policy, program = self.plan.job, self.plan.recipe.policy, self.plan.terms[total]

        def terms() -> Iterator[Array]:
            return (self._values(program, piece) for piece in job.pieces(self.block))

        if total.kind == "max":
            return np.asarray(np.max([part.max(axis=1, keepdims=True) for part in terms()], axis=0))
        if narrow := self._narrow_sum():
            for piece in job.pieces(self.block):
                narrow.add(self._values(program, piece), piece.start)
            return narrow.total
        if policy.compute is Compute.IDEAL:
            return exact_total(terms)
        result = pairwise_total(terms())
        if policy.jitter is not None:
            result += (-1) ** policy.jitter * _REORDERING * pairwise_total(map(np.abs, terms()))
        return result

    def _settled(self, total: Array) -> Array:
        policy = self.plan.recipe.policy
        if policy.compute is not Compute.STEPWISE:
            return total
        return round_array(
            total, policy.fmt, policy.rounding, self.block[0], _ACCUMULATOR_STREAM - 1
        )

    def output(self, piece: _Piece | None) -> Array:
        if piece is None:
            piece = _Piece(self.block[0], (self.block[1] - self.block[0], 1), {})
        for total, running in self.running.items():
            terms = self._values(self.plan.terms[total], piece)
            self.totals[total.name] = running.add(terms, piece.start)
        return self._values(self.plan.result, piece)

    def stalls(self) -> Iterator[tuple[int, Stall]]:
        for count, stall in (narrow.stalls() for narrow in self.narrow_sums):
            if stall:
                yield count, replace(stall, row=self.block[0] + stall.row)
                return


def reduction_job(
    op: Op, tensors: Mapping[str, Tensor], fmt: Format, axis: int | None
) -> ReductionJob:
    data, first = pair({name: tensors[name] for name in op.inputs})
    assert first
    shape, has_shape = first.shape, first.has_shape
    rank = len(shape)
    if axis is not None and not -max(rank, 1) <= axis < max(rank, 1):
        raise InputError(f"--axis {axis} is out of range for shape {shape_text(shape)}.")
    is_whole = (axis is None and op.name in _WHOLE_BY_DEFAULT) or not rank
    axis = 0 if is_whole else (-1 if axis is None else axis) % rank
    others = () if is_whole else tuple(other for other in range(rank) if other != axis)
    axes = tuple(range(rank)) if is_whole else (*others, axis)
    length = math.prod(shape) if is_whole else shape[axis]

    def moved(tensor: Tensor) -> Tensor:
        return transposed(tensor, axes) if tensor.count > 1 else tensor

    ready = {name: moved(tensor) for name, tensor in data.items()}
    if weight := tensors.get("w"):
        is_per_row = weight.count > 1 and fits(weight, (length,))
        along = (
            replace(weight, shape=(length,) + (1,) * (rank - 1 - axis)) if is_per_row else weight
        )
        spread = spread_weight(along, shape, first.label)
        ready["w"] = moved(replace(spread, shape=shape) if spread.count > 1 else spread)
    used = parse(op.forward.usual.formula).names
    if any(name in used for name in op.inputs) or op.totals[0].kind == "running":
        return ReductionJob(fmt, ready, shape, has_shape, shape, length, axes)
    result_shape = tuple(shape[other] for other in others)
    return ReductionJob(fmt, ready, shape, has_shape, result_shape, length, None)
