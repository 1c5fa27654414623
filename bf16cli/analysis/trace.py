"""Follows a formula step by step, to find the one that loses the digits."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import filterfalse

import numpy as np

from bf16cli.analysis.engine import Span, Workers
from bf16cli.analysis.job import Batch
from bf16cli.analysis.problem import Problem
from bf16cli.analysis.records import Trace, TraceStep
from bf16cli.analysis.statistics import Sums
from bf16cli.analysis.sums import how_many, ratio
from bf16cli.errors import InputError
from bf16cli.floats.arrays import Array, spacing
from bf16cli.floats.encoding import same_values
from bf16cli.floats.formats import F32, Format
from bf16cli.ops import catalogue
from bf16cli.ops.compiler import Compiler, Policy, given
from bf16cli.ops.expression import Formula, Node, apply, name, walk
from bf16cli.ops.primitives import PRIMITIVES
from bf16cli.ops.program import Program
from bf16cli.ops.records import Compute
from bf16cli.ops.traps import accurate_nodes, cured, find_trap

# A step that is off by this many epsilons has lost digits that rounding alone would have kept.
LOST_EPSILONS = 8
# A difference this small beside its inexact operands has few digits left even in f64.
CANCELS_IN_F64 = 2.0**-40
# Keeps one hopeless element from deciding the blame alone.
_MAX_WEIGHT = 4096
_MARKS = (
    "absorption",
    "cancellation",
    "overflow",
    "underflow",
    "infinity",
    "nan",
    "f64-cancellation",
)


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


def _relative_error(value: Array, reference: Array) -> Array:
    """At most 1, which stands for 'no digit is right'."""
    error = np.nan_to_num(np.abs(value - reference) / np.abs(reference), nan=1).clip(0, 1)
    return np.where(same_values(value, reference), 0, error)


def _is_inexact_in_f64(function: str, result: Array, args: list[Array]) -> Array:
    inexact: Array
    if function in ("add", "sub"):
        second = args[1] if function == "add" else -args[1]
        inexact = (result - args[0] != second) | (result - second != args[0])
    elif function in PRIMITIVES and PRIMITIVES[function].is_exact:
        inexact = np.zeros(result.shape, bool)
    else:
        # Operands of 24 bits multiply exactly; other functions are exact at few points but 0.
        short = [values == values.astype(np.float32) for values in (*args, result)]
        is_algebraic = function in ("div", "sqrt", "pow", "square", "round", "floor", "ceil")
        inexact = (
            ~(short[0] & short[1])
            if function == "mul"
            else ~short[-1]
            if is_algebraic
            else args[0] != 0
        )
    return inexact


@dataclass
class _Row:
    sums: Sums = field(default_factory=Sums)
    maxima: dict[str, float] = field(
        default_factory=lambda: dict.fromkeys(("added", "ulp", "rel"), 0.0)
    )
    first: tuple[float, float, float] | None = None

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
        self.is_plain_in_f64 = {
            node for node in self.nodes if accurate.get(node) in set(walk(accurate[root]))
        }

    def _live(
        self, values: Mapping[Node, Array], references: Mapping[Node, Array]
    ) -> dict[Node, Array]:
        """The elements for which each step counts: `where` and a factor of 0 mute some."""
        live = {self.root: np.ones(values[self.root].shape, bool)}
        for node in reversed(self.nodes):
            for position, operand in enumerate(_operands(node)):
                mask = live[node]
                if node.function == "where" and position:
                    mask = mask & ((values[node.args[0]] != 0) == (position == 1))
                elif node.function == "mul":
                    other = node.args[1 - position]
                    is_muted = (values[other] == 0) & (references[other] == 0) & (values[node] == 0)
                    mask = mask & ~(is_muted & (references[operand] != 0))
                live[operand] = live.get(operand, False) | mask
        return live

    def add(self, rows: dict[Node, _Row], batch: Batch) -> None:
        count, fmt = len(self.nodes), self.problem.fmt
        values = {
            n: v.astype(np.float64) for n, v in zip(self.nodes, batch.outputs[1:], strict=False)
        }
        references = dict(zip(self.nodes, batch.outputs[1 + count :], strict=True))
        errors = {node: _relative_error(values[node], references[node]) for node in self.nodes}
        final = references[self.root]
        miss = np.where(errors[self.root] > 0, np.abs(values[self.root] - final), 0)
        by_ulp = np.where(miss == 0, 0, np.fmin(miss / spacing(final, fmt), _MAX_WEIGHT))
        by_size = np.where(np.isfinite(miss), miss, 0)
        live, inexact = self._live(values, references), dict[Node, Array]()
        for node in self.nodes:
            operands, value, row = _operands(node), values[node], rows[node]
            args = [values[operand] for operand in operands]
            exact, before = references[node], np.zeros(value.shape)
            inexact[node] = (
                exact != exact.astype(np.float32) if node.function == "literal" else before > 0
            )
            if operands:
                (exact,) = self.alone[node].run(
                    {str(n): v for n, v in enumerate(args)}, value.shape
                )
                before = np.max([errors[operand] * live[operand] for operand in operands], axis=0)
            added = np.where(same_values(value, exact), 0, value - exact)
            marks = self._marks(node.function, value, exact, args, errors[node], before)
            marks["infinity"] &= np.isfinite(references[node])
            marks["nan"] &= ~np.isnan(references[node])
            if operands:
                wide = [references[operand] for operand in operands]
                inherited = np.logical_or.reduce([inexact[operand] for operand in operands])
                inexact[node] = inherited | _is_inexact_in_f64(
                    node.function, references[node], wide
                )
                if (
                    node.function in ("add", "sub")
                    and node in self.is_plain_in_f64
                    and not find_trap(node)
                ):
                    marks["f64-cancellation"] = inherited & (
                        np.abs(references[node]) < CANCELS_IN_F64 * np.abs(wide[0])
                    )
            counts = live[node]
            growth = (errors[node] - before).clip(0) * counts
            row.sums.add(
                live=how_many(counts),
                rel=errors[node][counts].sum(),
                by_ulp=(by_ulp * growth).sum(),
                by_size=(by_size * growth).sum(),
                **{mark: how_many(found & counts) for mark, found in marks.items()},
            )
            sizes = {
                "added": np.abs(added),
                "ulp": np.abs(added) / spacing(exact, fmt),
                "rel": errors[node],
            }
            for key, size in sizes.items():
                row.maxima[key] = float(
                    np.max(size, initial=row.maxima[key], where=counts & np.isfinite(size))
                )
            row.first = row.first or (float(references[node][0]), float(value[0]), float(added[0]))

    def _marks(
        self,
        function: str,
        value: Array,
        exact: Array,
        args: list[Array],
        error: Array,
        before: Array,
    ) -> dict[str, Array]:
        from_finite = np.logical_and.reduce([np.isfinite(value) | True, *map(np.isfinite, args)])
        marks = {
            "overflow": ~np.isfinite(value) & np.isfinite(exact),
            "underflow": (value == 0) & (np.abs(exact) > 0),
            "infinity": np.isinf(exact) & from_finite,
            "nan": np.isnan(exact) & ~np.logical_or.reduce([value > np.inf, *map(np.isnan, args)]),
        }
        if function in ("add", "sub", "mul", "div"):
            is_operand = (np.abs(value) == np.abs(args[0])) | (np.abs(value) == np.abs(args[1]))
            marks["absorption"] = is_operand & (value != exact) & np.isfinite(value)
        if function in ("add", "sub"):
            is_lost = (error >= LOST_EPSILONS * self.problem.fmt.epsilon) & (error > 2 * before)
            marks["cancellation"] = is_lost & (np.abs(value) < np.abs(args[0]) / 2)
        return marks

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
            marks={mark: int(row.sums[mark]) for mark in _MARKS if row.sums[mark]},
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
