"""Follows a formula step by step, to find the one that loses the digits."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import filterfalse

import numpy as np

from bf16cli.analysis.engine import Workers
from bf16cli.analysis.inspection.marks import MARKS, StepValues
from bf16cli.analysis.jobs.job import Batch
from bf16cli.analysis.jobs.problem import Problem
from bf16cli.analysis.measures.statistics import Sums
from bf16cli.analysis.measures.sums import how_many, ratio
from bf16cli.analysis.records import Trace, TraceStep
from bf16cli.errors import InputError
from bf16cli.formats.arrays import Array, spacing
from bf16cli.formats.elements import F32, Format
from bf16cli.ops import catalogue
from bf16cli.ops.compiler import Compiler, Policy, given
from bf16cli.ops.expression import Formula, Node, apply, name, walk
from bf16cli.ops.program import Program
from bf16cli.ops.records import Compute
from bf16cli.ops.traps import accurate_nodes, cured, find_trap
from bf16cli.tensors.tensor import Span

# Keeps one hopeless element from deciding the blame alone.
_MAX_WEIGHT = 4096


def _operands(node: Node) -> tuple[Node, ...]:
    """An f32(...) part has no steps of its own, and an op's parameters count as such parts."""
    if node.function == "f32":
        return ()
    op = catalogue.find(node.function, len(node.args))
    kept = len(node.args) if op is None else len(op.inputs) - ("n" in op.inputs)
    return (*node.args[:kept], *(apply("f32", arg) for arg in node.args[kept:]))


def _in_order(node: Node, seen: dict[Node, None]) -> dict[Node, None]:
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


@dataclass
class _Row:
    sums: Sums = field(default_factory=Sums)
    maxima: dict[str, float] = field(
        default_factory=lambda: dict.fromkeys(("added", "ulp", "rel"), 0.0)
    )
    first: tuple[float, float, float] | None = None

    def add(self, step: StepValues, live: Array, marks: Mapping[str, Array], fmt: Format) -> None:
        self.sums.add(live=how_many(live), rel=step.error[live].sum())
        self.sums.add(**{mark: how_many(found & live) for mark, found in marks.items()})
        added = np.abs(step.added)
        sizes = {"added": added, "ulp": added / spacing(step.exact, fmt), "rel": step.error}
        for key, size in sizes.items():
            counted = live & np.isfinite(size)
            self.maxima[key] = float(np.max(size, initial=self.maxima[key], where=counted))
        self.first = self.first or (step.reference.item(0), step.value.item(0), step.added.item(0))

    def merge(self, later: "_Row") -> None:
        self.sums.update(later.sums)
        self.maxima = {key: max(value, later.maxima[key]) for key, value in self.maxima.items()}
        self.first = self.first or later.first


class _Tracer:
    def __init__(self, problem: Problem) -> None:
        self.problem, root = problem, problem.formula.root
        is_fused = problem.compute is Compute.FUSED
        # The last rounding is a step too, where the formula's own steps do not make it.
        needs_store = is_fused or root.function == "f32"
        self.root = apply("store", root) if needs_store else root
        self.nodes = list(_in_order(self.root, {}))
        self.alone = {node: _alone(node, problem.fmt) for node in self.nodes if _operands(node)}
        stepping = replace(
            problem.recipe(Compute.FUSED if is_fused else Compute.STEPWISE), stored=False
        )
        accurate = accurate_nodes(self.root) | dict.fromkeys(
            (root, self.root), problem.reference.root
        )
        references = [accurate.get(node) or accurate[node.args[0]] for node in self.nodes]
        # The root goes first, so that stochastic rounding draws as it does for the report.
        recipes = [replace(stepping, root=node) for node in (self.root, *self.nodes)]
        recipes += [replace(problem.reference, root=node) for node in references]
        self.stream = problem.job.stream(recipes)
        # The steps that the reference computes as written, with no trap's cure in their place.
        in_reference = set(walk(accurate[root]))
        self.uncured = {
            n for n in self.nodes if accurate.get(n) in in_reference and not find_trap(n)
        }

    def _values(self, batch: Batch) -> dict[Node, StepValues]:
        steps: dict[Node, StepValues] = {}
        values, references = batch.outputs[1 : -len(self.nodes)], batch.outputs[-len(self.nodes) :]
        for node, value, reference in zip(self.nodes, values, references, strict=True):
            operands, exact = [steps[operand] for operand in _operands(node)], reference
            if operands:
                args = {str(position): operand.value for position, operand in enumerate(operands)}
                (exact,) = self.alone[node].run(args, value.shape)
            steps[node] = StepValues(
                node.function, value.astype(np.float64), reference, exact, operands
            )
        return steps

    def _live(self, steps: Mapping[Node, StepValues]) -> dict[Node, Array]:
        """The elements for which each step counts: `where` and a factor of 0 mute some."""
        live = {self.root: np.ones(steps[self.root].value.shape, bool)}
        for node in reversed(self.nodes):
            step = steps[node]
            for position, operand in enumerate(_operands(node)):
                mask = live[node]
                if node.function == "where" and position:
                    mask = mask & ((step.operands[0].value != 0) == (position == 1))
                elif node.function == "mul":
                    is_muted = (step.operands[1 - position].reference == 0) & (step.value == 0)
                    mask = mask & ~(is_muted & (steps[operand].reference != 0))
                live[operand] = live.get(operand, False) | mask
        return live

    def add(self, rows: dict[Node, _Row], batch: Batch) -> None:
        fmt, steps = self.problem.fmt, self._values(batch)
        live, final = self._live(steps), steps[self.root]
        miss = np.where(final.error > 0, np.abs(final.value - final.reference), 0)
        by_ulp = np.where(miss == 0, 0, np.fmin(miss / spacing(final.reference, fmt), _MAX_WEIGHT))
        by_size = np.where(np.isfinite(miss), miss, 0)
        for node, step in steps.items():
            errors = [steps[operand].error * live[operand] for operand in _operands(node)]
            inherited = np.max([np.zeros(miss.shape), *errors], axis=0)
            marks = step.marks(fmt, inherited)
            marks["f64-cancellation"] = step.cancels_in_f64() & (node in self.uncured)
            rows[node].add(step, live[node], marks, fmt)
            growth = (step.error - inherited).clip(0) * live[node]
            rows[node].sums.add(by_ulp=(by_ulp * growth).sum(), by_size=(by_size * growth).sum())

    def step(self, node: Node, row: _Row, numbers: Mapping[Node, str], totals: Sums) -> TraceStep:
        formula = self.problem.formula
        is_scalar = self.problem.job.result_count == 1
        reference, result, added = row.first or (0.0, 0.0, 0.0)
        trap = find_trap(node)
        is_last_rounding = node is self.root and node is not formula.root
        last_rounding = f"round to {self.problem.fmt.name}" if is_last_rounding else ""
        numbered = replace(formula, labels={**numbers, **formula.labels})
        # ULP alone would blame harmless tiny values, and size alone only the largest ones.
        shares = [row.sums[key] / totals[key] for key in ("by_ulp", "by_size") if totals[key]]
        return TraceStep(
            expression=last_rounding or formula.spell(node),
            short=last_rounding or numbered.spell(node),
            label=formula.labels.get(node),
            reference=reference if is_scalar else None,
            result=result if is_scalar else None,
            added_error=added if is_scalar else row.maxima["added"],
            added_ulp=row.maxima["ulp"],
            rel_error_max=row.maxima["rel"],
            rel_error_mean=ratio(row.sums["rel"], row.sums["live"]),
            blame=ratio(sum(shares), len(shares)),
            marks={mark: int(row.sums[mark]) for mark in MARKS if row.sums[mark]},
            cure=_spell_cure(formula, *trap) if trap else None,
        )


def _spell_cure(formula: Formula, cure: str, argument: Node) -> str:
    node = cured(cure, argument)
    # Only softplus among the cures has a parameter, and that keeps its default.
    unwritten = {node: 1} if node.function == "softplus" else {}
    return replace(formula, unwritten={**formula.unwritten, **unwritten}).spell(node)


def trace(problem: Problem, workers: Workers) -> Trace:
    if problem.usual.totals:
        raise InputError(f"--steps traces elementwise formulas, and {problem.name} is a reduction.")
    tracer = _Tracer(problem)

    def work(span: Span) -> dict[Node, _Row]:
        rows = {node: _Row() for node in tracer.nodes}
        for batch in tracer.stream(span):
            tracer.add(rows, batch)
        return rows

    def merge(rows: dict[Node, _Row], later: dict[Node, _Row]) -> dict[Node, _Row]:
        for node, row in rows.items():
            row.merge(later[node])
        return rows

    rows = reduce(merge, workers.map("tracing", work, problem.job.tasks()))
    totals = Sums()
    for row in rows.values():
        totals.update(row.sums)

    # A step that `where` never chooses is left out, but one that a factor of 0 mutes is not.
    has_branches = any(node.function == "where" for node in rows)

    def is_operand(node: Node) -> bool:
        return node.is_leaf or (node.function == "f32" and node.args[0].is_leaf)

    def is_telling(node: Node) -> bool:
        varies = any(part.text in problem.job.tensors for part in walk(node))
        is_step = not is_operand(node) and (varies or not problem.call)
        is_run = bool(rows[node].sums["live"]) or not has_branches
        return is_run and (is_step or rows[node].maxima["rel"] > F32.epsilon)

    shown = list(filter(is_telling, rows))
    numbers = {node: f"#{n}" for n, node in enumerate(filterfalse(is_operand, shown), 1)}
    operands = [
        tracer.step(node, rows[node], numbers, totals) for node in filter(is_operand, shown)
    ]
    steps = [tracer.step(node, rows[node], numbers, totals) for node in numbers]
    culprit = max([*steps, *operands], key=lambda step: step.blame, default=None)
    return Trace(operands, steps, culprit.expression if culprit and culprit.blame else None)
