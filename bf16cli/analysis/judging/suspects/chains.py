"""Mistakes at one place in a user's formula."""

from collections.abc import Iterator
from dataclasses import replace

from bf16cli.analysis.judging.check import OpExcerpt
from bf16cli.analysis.judging.suspects.prediction import Case, Prediction, predicting
from bf16cli.ops import catalogue
from bf16cli.ops.expression import Node, apply, literal, substitute, walk
from bf16cli.ops.op import Compute


def _lookalikes(node: Node) -> Iterator[tuple[str, Node]]:
    op = catalogue.find(node.function, len(node.args)) if node.args else None
    groups = [group for group in catalogue.LOOKALIKES if op and op.name in group]
    for name in dict.fromkeys(name for group in groups for name in group):
        other = catalogue.lookup(name)
        if op and other != op:
            defaults = map(literal, other.parameters.values())
            yield name, apply(name, *node.args[: len(op.inputs)], *defaults)


def other_call(case: Case[OpExcerpt]) -> Iterator[Prediction]:
    sample, problem = case.sample, case.sample.excerpt.problem
    formula = problem.call.formula
    for node in walk(formula.root) if problem.call.is_formula else ():
        for name, other in _lookalikes(node):
            message = f"The kernel computes {name} in place of {formula.spell(node)}."
            root = substitute(formula.root, {node: other})
            for compute in Compute:
                meant = problem.recipe(compute).under(wide_factors=True)
                values, otherwise = map(sample.excerpt.run, (replace(meant, root=root), meant))
                yield predicting(sample, values, f"{message} Change one of them.", otherwise)
