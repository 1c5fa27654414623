"""Follows a formula step by step, to find the one that loses the digits."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import astuple, field, replace
from functools import reduce
from itertools import filterfalse

import numpy as np

from bf16cli.commands.op import thresholds
from bf16cli.commands.op.flags import EVERYWHERE, FLAGS, NOWHERE, StepValues
from bf16cli.errors import InputError
from bf16cli.fast_dataclass import mutable_dataclass
from bf16cli.formats.arrays import Array, spacing
from bf16cli.formats.elements import F32, Format
from bf16cli.ops.compiler import Compiler, Policy, given, operands_of
from bf16cli.ops.expression import Formula, Node, apply, name, walk
from bf16cli.ops.op import Compute
from bf16cli.ops.parser import ROW_CALLS, parse
from bf16cli.ops.program import Program, expanded
from bf16cli.ops.unstable_forms import accurate_nodes, find_rewrite, rewritten_with
from bf16cli.reference.computation import Computation
from bf16cli.reference.formula.bound_call import BoundCall
from bf16cli.reference.formula.loop import Batch, Ending
from bf16cli.report.ids import Id
from bf16cli.report.records import FormulaStep, Steps
from bf16cli.stats.mergeable import Stats, first, merged_by
from bf16cli.stats.sums import how_many, largest, ratio
from bf16cli.stats.workers import Workers
from bf16cli.tensors.tensor import Span


def _operands(node: Node) -> tuple[Node, ...]:
    """An f32(...) part is one step, from the inputs that it takes as cast."""
    if node.function != "f32":
        return operands_of(node)
    users = (part for part in walk(node) if part.function != "f32")
    operands = (operand for part in users for operand in operands_of(part))
    return tuple(dict.fromkeys(operand for operand in operands if operand.function == "name"))


def _in_order(node: Node, seen: dict[Node, None]) -> dict[Node, None]:
    """The steps up to this one, each after its operands."""
    if node not in seen:
        for operand in _operands(node):
            _in_order(operand, seen)
        seen[node] = None
    return seen


def _alone(node: Node, fmt: Format) -> Program:
    """The step's own function in f64, on operands that are given by position."""
    names = [str(position) for position in range(len(node.args))]
    compiler = Compiler(Policy(fmt, Compute.IDEAL), {n: given(n, narrow=False) for n in names})
    return Program([compiler.value(apply(node.function, *map(name, names)))])


def _within(live: Array, values: Array) -> Array:
    """Zero, or False, for the elements that do not count."""
    return values if live is EVERYWHERE else values * live


@mutable_dataclass
class _Blame(Stats):
    """The growth of the relative error, weighted by the final error in ULP and by its size."""

    by_ulp: float = 0.0
    by_size: float = 0.0


@mutable_dataclass
class _Row(Stats):
    """The statistics of one step, which make one row of the table."""

    # The number of elements for which the step counts.
    live: int = 0
    rel_total: float = 0.0
    flags: dict[str, int] = field(default_factory=dict)
    blame: _Blame = field(default_factory=_Blame)
    max_added: float = merged_by(max, 0.0)
    max_ulp: float = merged_by(max, 0.0)
    max_rel: float = merged_by(max, 0.0)
    # The first element's reference, value and added error.
    first: tuple[float, float, float] | None = merged_by(first, None)

    @classmethod
    def of(
        cls,
        step: StepValues,
        live: Array,
        flags: Mapping[str, Array],
        blame: _Blame,
        fmt: Format,
        shape: tuple[int, ...],
    ) -> "_Row":
        def counted(mask: Array) -> int:
            return how_many(mask) * (math.prod(shape) // mask.size)

        def most(sizes: Array) -> float:
            if live is EVERYWHERE and (found := largest(sizes.ravel())) < math.inf:
                return found
            return float(np.where(live & np.isfinite(sizes), sizes, 0).max())

        added, errors, is_zero = np.abs(step.added), expanded(step.error, shape), step.exact == 0
        exact = np.where(is_zero, step.value, step.exact) if is_zero.any() else step.exact
        return cls(
            counted(live),
            float((errors if live is EVERYWHERE else errors[expanded(live, shape)]).sum()),
            {flag: counted(_within(live, found)) for flag, found in flags.items()},
            blame,
            most(added),
            most(added / spacing(exact, fmt)),
            most(step.error),
            # Adding zero clears the sign of a zero.
            (step.reference.item(0), step.value.item(0), step.added.item(0) + 0.0),
        )


@mutable_dataclass
class _Rows(Stats):
    # By the step's place in the formula.
    rows: dict[int, _Row] = field(default_factory=dict)


class _Follower:
    """Computes every step of a formula, in the format and in the reference."""

    def __init__(self, bound_call: BoundCall) -> None:
        self.bound_call, root = bound_call, bound_call.call.formula.root
        is_fused = bound_call.method.compute is Compute.FUSED
        # The last rounding is a step too, where the formula's own steps do not make it.
        needs_store = is_fused or root.function == "f32"
        self.root = apply("store", root) if needs_store else root
        self.nodes = list(_in_order(self.root, {}))
        # A reduction needs whole rows, so the plan gives its unrounded value, and an f32 part's.
        reductions = [node for node in self.nodes if node.function in ROW_CALLS]
        wide_parts = [node for node in self.nodes if node.function == "f32" and _operands(node)]
        self.planned = [*reductions, *wide_parts]
        self.alone = {
            node: _alone(node, bound_call.fmt)
            for node in self.nodes
            if _operands(node) and node not in wide_parts
        }
        stepping = replace(
            bound_call.evaluation(Compute.FUSED if is_fused else Compute.STEPWISE),
            ending=Ending.RAW,
        )
        accurate = accurate_nodes(self.root) | dict.fromkeys(
            (root, self.root), bound_call.reference.root
        )
        references = [accurate.get(node) or accurate[node.args[0]] for node in self.nodes]
        # The root goes first, so that stochastic rounding draws as it does for the report.
        evaluations = [replace(stepping, root=node) for node in (self.root, *self.nodes)]
        evaluations += [replace(bound_call.reference, root=node) for node in references]
        evaluations += [replace(stepping, root=apply("unrounded", node)) for node in reductions]
        evaluations += [replace(bound_call.exact, root=accurate[node]) for node in wide_parts]
        # Steps are followed element by element, even if the result is one value for a row.
        loop = (
            replace(bound_call.rows, gives_one_per_row=False)
            if bound_call.rows
            else bound_call.loop
        )
        self.plan = loop.plan(evaluations)
        # The steps that the reference computes as they are written, and not by a rewrite.
        in_reference = set(walk(accurate[root]))
        self.as_written = {
            n for n in self.nodes if accurate.get(n) in in_reference and not find_rewrite(n)
        }

    def _shape(self, batch: Batch) -> tuple[int, int]:
        """A batch is whole rows, or a part of one."""
        size, rows = batch.outputs[0].size, self.bound_call.rows
        width = min(size, rows.length) if rows else size
        return size // width, width

    def _outputs(self, batch: Batch) -> Iterator[Array]:
        """Without the repeats of a constant, or of a row's one value."""
        for step, output in zip(self.plan.outputs, batch.outputs, strict=True):
            values = output.reshape(self._shape(batch))
            if step.constant is not None:
                yield values[:1, :1]
            else:
                yield values[:, :1].copy() if step.per_row else values

    def _values(self, batch: Batch) -> dict[Node, StepValues]:
        steps: dict[Node, StepValues] = {}
        outputs, count = list(self._outputs(batch))[1:], len(self.nodes)
        values, references = outputs[:count], outputs[count : 2 * count]
        unrounded = dict(zip(self.planned, outputs[2 * count :], strict=True))
        for node, value, reference in zip(self.nodes, values, references, strict=True):
            operands, exact = [steps[operand] for operand in _operands(node)], reference
            if node in unrounded:
                exact = unrounded[node].astype(np.float64)
            elif operands:
                args = {str(position): operand.value for position, operand in enumerate(operands)}
                shape = np.broadcast_shapes(*(arg.shape for arg in args.values()))
                (exact,) = self.alone[node].run(args, shape)
            steps[node] = StepValues(
                node.function, value.astype(np.float64), reference, exact, operands
            )
        return steps

    def _live(self, steps: Mapping[Node, StepValues]) -> dict[Node, Array]:
        """The elements for which each step counts: not those that `where` or a 0 factor drops."""
        live = {self.root: EVERYWHERE}
        for node in reversed(self.nodes):
            step = steps[node]
            for position, operand in enumerate(_operands(node)):
                mask = live[node]
                if node.function == "where" and position:
                    mask = mask & ((step.operands[0].value != 0) == (position == 1))
                elif node.function == "mul" and (step.value == 0).any():
                    is_muted = (step.operands[1 - position].reference == 0) & (step.value == 0)
                    mask = mask & ~(is_muted & (steps[operand].reference != 0))
                either = live.get(operand, NOWHERE) | mask
                live[operand] = EVERYWHERE if either.all() else either
        return live

    def _surviving(self, steps: Mapping[Node, StepValues]) -> dict[Node, Array]:
        """The share of each step's error that reaches the result: a small term's hardly does."""
        shares = {self.root: np.ones((1, 1))}
        for node in reversed(self.nodes):
            for operand, share in zip(_operands(node), steps[node].passed_on, strict=True):
                own = shares[node] * share
                shares[operand] = np.maximum(shares[operand], own) if operand in shares else own
        return shares

    def rows(self, batch: Batch) -> _Rows:
        rows = {}
        fmt, steps, shape = self.bound_call.fmt, self._values(batch), self._shape(batch)
        live, surviving, final = self._live(steps), self._surviving(steps), steps[self.root]
        miss = np.abs(final.value - final.reference)
        if not final.is_finite:
            miss = np.where(final.error > 0, miss, 0)
        by_ulp = np.fmin(miss / spacing(final.reference, fmt), thresholds.MAX_BLAMED_ULP)
        by_size = miss
        if not final.is_finite:
            by_ulp, by_size = np.where(miss == 0, 0, by_ulp), np.where(np.isfinite(miss), miss, 0)
        for node, step in steps.items():
            operands = zip(_operands(node), step.passed_on, strict=True)
            errors = [_within(live[each], steps[each].error) * share for each, share in operands]
            inherited = reduce(np.maximum, errors) if errors else np.zeros((1, 1))
            flags = step.flags(fmt, inherited)
            if node in self.as_written:
                flags[Id.F64_CANCELLATION] = step.cancels_in_f64()
            growth = _within(live[node], (step.error - inherited).clip(0, 1)) * surviving[node]
            blame = _Blame(*(float(expanded(by * growth, shape).sum()) for by in (by_ulp, by_size)))
            rows[self.nodes.index(node)] = _Row.of(step, live[node], flags, blame, fmt, shape)
        return _Rows(rows)

    def step(
        self, node: Node, row: _Row, numbers: Mapping[Node, str], totals: _Blame
    ) -> FormulaStep:
        formula = self.bound_call.call.formula
        is_scalar = self.bound_call.loop.count == 1
        reference, result, added = row.first or (0.0, 0.0, 0.0)
        rewrite = find_rewrite(node)
        is_last_rounding = node is self.root and node is not formula.root
        last_rounding = f"round to {self.bound_call.fmt.name}" if is_last_rounding else ""
        numbered = replace(formula, labels={**numbers, **formula.labels})
        # ULP alone would blame harmless tiny values, and size alone only the largest ones.
        shares = [a / b for a, b in zip(astuple(row.blame), astuple(totals), strict=True) if b]
        return FormulaStep(
            expression=last_rounding or formula.spell(node),
            short=last_rounding or numbered.spell(node),
            label=formula.labels.get(node),
            reference=reference if is_scalar else None,
            result=result if is_scalar else None,
            added_error=added if is_scalar else row.max_added,
            added_ulp=row.max_ulp,
            rel_error_max=row.max_rel,
            rel_error_mean=ratio(row.rel_total, row.live),
            blame=ratio(sum(shares), len(shares)),
            marks={str(flag): row.flags[flag] for flag in FLAGS if row.flags.get(flag)},
            cure=_spell_rewrite(formula, *rewrite) if rewrite else None,
        )


def _spell_rewrite(formula: Formula, rewrite: str, argument: Node) -> str:
    node, parsed = rewritten_with(rewrite, argument), parse(rewrite)
    # A rewrite's parameters keep their defaults, so they are not written out.
    unwritten = {node: parsed.unwritten.get(parsed.root, 0)}
    return replace(formula, unwritten={**formula.unwritten, **unwritten}).spell(node)


def follow_steps(computation: Computation, workers: Workers) -> Steps:
    bound_call = computation.bound_call
    if not bound_call or (bound_call.rows and not bound_call.call.is_formula):
        raise InputError(
            f"`steps` follows a formula, and {computation.op.name} is a reduction. Write it out."
        )
    follower = _Follower(bound_call)

    def work(span: Span) -> _Rows:
        return reduce(Stats.merge, map(follower.rows, follower.plan.batches(span)))

    stats = workers.reading(bound_call.loop.tensors.values()).gather(
        "steps", work, bound_call.loop.tasks()
    )
    rows = {node: stats.rows[place] for place, node in enumerate(follower.nodes)}
    totals = reduce(Stats.merge, (row.blame for row in rows.values()), _Blame())

    # A step that `where` never chooses is left out, but one that is multiplied by 0 is shown.
    has_branches = any(node.function == "where" for node in rows)

    def is_operand(node: Node) -> bool:
        return node.is_leaf or (node.function == "f32" and node.args[0].is_leaf)

    def is_worth_showing(node: Node) -> bool:
        varies = any(part.text in bound_call.loop.tensors for part in walk(node))
        is_step = not is_operand(node) and (varies or bound_call.call.is_formula)
        is_run = bool(rows[node].live) or not has_branches
        return is_run and (is_step or rows[node].max_rel > F32.epsilon)

    shown = list(filter(is_worth_showing, rows))
    numbers = {node: f"#{n}" for n, node in enumerate(filterfalse(is_operand, shown), 1)}
    operands = [
        follower.step(node, rows[node], numbers, totals) for node in filter(is_operand, shown)
    ]
    steps = [follower.step(node, rows[node], numbers, totals) for node in numbers]
    culprit = max([*steps, *operands], key=lambda step: step.blame, default=None)
    blame = culprit.expression if culprit and culprit.blame else None
    return Steps(operands=operands, steps=steps, blame=blame)
