"""What the user asked to compute, as a job with the recipes that belong to it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from bf16cli.analysis.jobs.elementwise import ElementwiseJob
from bf16cli.analysis.jobs.job import Job, Recipe
from bf16cli.analysis.records import Subject
from bf16cli.errors import InputError
from bf16cli.formats.elements import Format
from bf16cli.formats.rounding import Rounding
from bf16cli.ops.call import Call
from bf16cli.ops.compiler import Policy
from bf16cli.ops.expression import Formula, Node
from bf16cli.ops.parser import parse
from bf16cli.ops.records import Compute, Family, Form
from bf16cli.ops.traps import accurate_nodes
from bf16cli.tensors.pairing import pair, spread_weight
from bf16cli.tensors.tensor import Tensor


@dataclass(frozen=True)
class Problem:
    name: str
    job: Job
    formula: Formula
    # The formula and the accurate form, both on cast inputs, and the latter left in f64.
    usual: Recipe
    exact: Recipe
    compute: Compute
    # None for an expression.
    call: Call | None = None
    accumulator: Format | None = None

    @property
    def fmt(self) -> Format:
        return self.job.fmt

    @property
    def rounding(self) -> Rounding:
        return self.usual.policy.rounding

    @property
    def reference(self) -> Recipe:
        return replace(self.exact, input_rounding=None)

    @property
    def result(self) -> Recipe:
        return replace(self.recipe(self.compute), accumulator=self.accumulator)

    @property
    def partly_rounded(self) -> Form | None:
        return self.call.forms.partly_rounded if self.call else None

    def recipe(self, compute: Compute) -> Recipe:
        if compute is Compute.IDEAL:
            return replace(self.exact, stored=True)
        if compute is Compute.STEPWISE and self.partly_rounded:
            return self.usual.written_as(self.partly_rounded)
        return self.usual.computed(compute)

    def subject(self) -> Subject:
        call, job = self.call, self.job
        direction, system = "forward", None
        if call:
            if call.variant.backward:
                direction = "backward from y" if call.variant.from_output else "backward"
            is_usual = self.compute is call.op.default_compute and not self.accumulator
            if is_usual:
                system = call.op.system
            if self.partly_rounded:
                system = "PyTorch" if self.compute is Compute.STEPWISE else None
        return Subject(
            op=self.name,
            dtype=self.fmt.name,
            compute=self.compute.value,
            rounding=self.rounding.mode.value,
            count=math.prod(job.shape),
            shape=job.shape,
            result_shape=job.result_shape,
            input_names=tuple(job.tensors),
            parameters=dict(self.usual.parameters),
            direction=direction,
            system=system,
            reduction=call.reduction if call else None,
            ftz=self.rounding.ftz,
        )


def _recipe(root: Node, fmt: Format, rounding: Rounding) -> Recipe:
    return Recipe(root, Policy(fmt, Compute.FUSED, rounding), rounding.for_inputs())


def _exact(recipe: Recipe) -> Recipe:
    return replace(recipe.computed(Compute.IDEAL), stored=False)


def op_problem(
    call: Call,
    tensors: Mapping[str, Tensor],
    fmt: Format,
    rounding: Rounding,
    compute: Compute | None = None,
    axis: int | None = None,
    accumulator: Format | None = None,
) -> Problem:
    op = call.op
    job: Job
    if op.totals:
        from bf16cli.analysis.jobs.reducing import reduction_job

        job = reduction_job(op, tensors, fmt, axis)
    elif axis is not None:
        raise InputError(f"--axis belongs to the reductions, and {op.name} is not one.")
    else:
        weights = {name: t for name, t in tensors.items() if name in ("w", "q")}
        _, first = pair({name: t for name, t in tensors.items() if name not in weights})
        if first and first.count > 1:
            weights = {n: spread_weight(t, first.shape, first.label) for n, t in weights.items()}
        paired, first = pair({**tensors, **weights})
        assert first
        shape, has_shape = first.shape, first.has_shape
        unit_inputs = ("p", "t") if op.family is Family.LOSS else ()
        wide_inputs = ("n",) if "n" in op.inputs else ()
        job = ElementwiseJob(fmt, paired, shape, has_shape, shape, unit_inputs, wide_inputs)
    if accumulator and compute is Compute.IDEAL:
        raise InputError("--compute ideal has no accumulator. Drop it, or drop --accumulate.")
    formula = parse(call.forms.usual.formula)
    base = replace(_recipe(formula.root, fmt, rounding), parameters=tuple(call.parameters.items()))
    usual, exact = base.written_as(call.forms.usual), _exact(base.written_as(call.forms.accurate))
    return Problem(
        op.name, job, formula, usual, exact, compute or op.default_compute, call, accumulator
    )


def expression_problem(
    text: str, tensors: Mapping[str, Tensor], fmt: Format, rounding: Rounding, compute: Compute
) -> Problem:
    formula = parse(text, frozenset(tensors))
    paired, first = pair(tensors)
    shape, has_shape = (first.shape, first.has_shape) if first else ((1,), False)
    # A typed number is like a Python scalar in PyTorch, so f32(n) sees all its digits.
    wide = tuple(name for name, tensor in paired.items() if tensor.is_literal and tensor.count == 1)
    job = ElementwiseJob(fmt, paired, shape, has_shape, shape, wide_inputs=wide)
    usual = _recipe(formula.root, fmt, rounding)
    exact = _exact(replace(usual, root=accurate_nodes(formula.root)[formula.root]))
    return Problem(text, job, formula, usual, exact, compute)
