"""`check`: the standard is what an op gives on the kernel's inputs."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import lru_cache

import numpy as np

from bf16cli.analysis.judging.scene import Scene
from bf16cli.analysis.judging.standard import References, Standard
from bf16cli.engine.job import Ending, Recipe
from bf16cli.engine.problem import Method, Problem, pose
from bf16cli.errors import InputError
from bf16cli.formats.arrays import Array
from bf16cli.formats.elements import IntegerFormat
from bf16cli.ops.call import Call
from bf16cli.ops.op import Compute
from bf16cli.tensors.pairing import describe, fits
from bf16cli.tensors.tensor import Span, Tensor
from bf16cli.tensors.views import broadcast
from bf16cli.text import shape_text


def pose_for(got: Tensor, call: Call, tensors: Mapping[str, Tensor], method: Method) -> Problem:
    """A loss is judged per element unless the output is one value. Scalars fit any output."""
    are_scalars = all(tensor.count == 1 for tensor in tensors.values())
    is_reduced = bool(call.reduction) and got.count == 1 and not are_scalars
    call = replace(call, ends_reduced=is_reduced, reduction=call.reduction if is_reduced else None)
    if are_scalars and tensors and not call.op.reduces:
        name, scalar = next(iter(tensors.items()))
        tensors = {**tensors, name: broadcast(replace(scalar, shape=()), got.shape)}
    problem = pose(call, tensors, method)
    if not fits(got, problem.job.result_shape, problem.job.has_shape):
        raise InputError(
            f"Shapes do not match: {describe(got)}, but {call.op.name} gives"
            f" {shape_text(problem.job.result_shape)} here. An output is never broadcast."
        )
    return problem


class OpStandard(Standard):
    def __init__(self, problem: Problem) -> None:
        job, self.problem = problem.job, problem
        self.subject, self.fmt, self.rounding = problem.subject(), job.fmt, problem.method.rounding
        self.order, self.tensors = job.order, list(job.tensors.values())
        self.axis_name = job.axis_name
        recipes = [problem.result]
        if problem.method.compute is Compute.IDEAL:
            recipes.append(replace(problem.exact, ending=Ending.F32))
        self._plan = job.plan(recipes)

    def tasks(self) -> list[Span]:
        return self.problem.job.tasks()

    def references(self, span: Span) -> Iterator[References]:
        for batch in self._plan.batches(span):
            expected, reference = batch.outputs[0], batch.outputs[-1]
            if isinstance(self.fmt, IntegerFormat):
                reference = reference.clip(self.fmt.lowest, self.fmt.max_value)
            yield References(batch.start, reference, expected, batch.inputs, batch.rounded)

    def allows(self, positions: Array, got: Array) -> Array:
        return np.zeros(positions.size, bool)

    def scene(self, positions: Array, got: Array, expected: Array, failing: Array) -> Scene:
        job = self.problem.job
        excerpt = job.excerpt(positions)

        @lru_cache(8)
        def run(recipe: Recipe) -> Array:
            return job.plan([recipe]).on(excerpt)[0]

        exact = run(self.problem.exact)
        return Scene(self.fmt, self.rounding, got, expected, exact, failing, self.problem, run)
