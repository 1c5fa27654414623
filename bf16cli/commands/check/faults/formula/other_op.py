"""The fault of computing a similar op, or the right one on other inputs."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations

from bf16cli.commands.check.faults.formula.replay import replay, replay_closely
from bf16cli.commands.check.faults.model import Observation
from bf16cli.commands.check.faults.prediction import Prediction, predict_range, predict_values
from bf16cli.errors import InputError
from bf16cli.ops import bounds, catalogue
from bf16cli.ops.call import Call, call_of_op
from bf16cli.ops.compiler import RoundingModel
from bf16cli.ops.expression import Node, apply, literal, name, substitute, walk
from bf16cli.ops.op import WEIGHT, Compute, Op, Role
from bf16cli.reference.formula.bound_call import BoundCall
from bf16cli.reference.formula.reference import FormulaSample

# Only the first few inputs are swapped, since each pair takes a replay.
_MAX_SWAPPED = 4


def _names_like(op: Op) -> list[str]:
    groups = (group for group in catalogue.LOOKALIKES if op.name in group)
    return list(dict.fromkeys(like for group in groups for like in group))


def _calls_like(bound_call: BoundCall) -> Iterator[tuple[str, Call]]:
    """The ops that are often confused with this one, each called on the same inputs."""
    call = bound_call.call
    for like in _names_like(call.op):
        try:
            variant = replace(call.variant, parameters={})
            other = call_of_op(like, len(call.op.inputs), bound_call.fmt, variant)
        except InputError:
            continue
        # An alias stands for the same op with other parameters, unless the user chose those.
        is_alias = not call.variant.parameters and other.parameters != call.parameters
        if other.op.name != call.op.name or is_alias:
            yield like, other


def _in_place_of_the_op(observed: Observation[FormulaSample]) -> Iterator[Prediction]:
    sample, bound_call = observed.sample, observed.reference_sample.bound_call
    call = bound_call.call
    for like, other in _calls_like(bound_call):
        message = (
            f"The kernel computes {like}, not {call.op.name}. Check it as {like}, or change it."
        )
        # Every norm's eps means the same, so it carries over. An activation's alpha does not.
        given = call.variant.parameters if call.op.reduces else {}
        parameters = tuple((key, given.get(key, own)) for key, own in other.parameters.items())
        fused = replace(bound_call.fused, root=other.formula.root, parameters=parameters)
        ideal = replace(
            bound_call.evaluation(Compute.IDEAL), root=other.accurate, parameters=parameters
        )
        in_f32 = (replace(fused, root=other.node(form)) for form in other.forms.in_f32)
        for evaluation in (fused, ideal, *in_f32):
            yield replay_closely(observed, evaluation, message)
        if not sample.far.any():
            continue
        # A framework's kernel for the other op rounds each of its operations.
        for form in other.forms.narrow_by_system:
            evaluation = replace(fused, root=other.node(form))
            yield replay_closely(observed, evaluation.under(compute=Compute.STEPWISE), message)
            interval = sample.reference_sample.bounds_of(evaluation, RoundingModel.STEPS)
            fits = bounds.holds(interval, sample.got)
            affected = ~bounds.holds(interval, sample.expected)
            if affected.any():
                yield replace(predict_range(fits, affected, message), is_fitted=True)


def _nodes_like(node: Node) -> Iterator[tuple[str, Node]]:
    """The ops that are often confused with one operation of a formula, each on its operands."""
    op = catalogue.find(node.function, len(node.args)) if node.args else None
    if op is None:
        return
    for like in _names_like(op):
        if (other := catalogue.lookup(like)) != op:
            defaults = map(literal, other.parameters.values())
            yield like, apply(like, *node.args[: len(op.inputs)], *defaults)


def _inside_the_formula(observed: Observation[FormulaSample]) -> Iterator[Prediction]:
    sample, reference_sample = observed.sample, observed.reference_sample
    formula = reference_sample.bound_call.call.formula
    for node in walk(formula.root):
        for like, other in _nodes_like(node):
            message = (
                f"The kernel computes {like} in place of {formula.spell(node)}. Change one of them."
            )
            root = substitute(formula.root, {node: other})
            for compute in Compute:
                meant = reference_sample.bound_call.evaluation(compute).under(wide_factors=True)
                values = reference_sample.run(replace(meant, root=root))
                yield predict_values(sample, values, message, reference_sample.run(meant))


def _other_inputs(call: Call) -> Iterator[tuple[dict[Node, Node], str]]:
    """What a kernel may use in place of some inputs, each with its message."""
    data = [name(i.name) for i in call.inputs if i.role in (Role.DATA, Role.TARGET) and i.is_cast]
    for a, b in combinations(data[:_MAX_SWAPPED], 2):
        yield {a: b, b: a}, f"The kernel has {a.text} and {b.text} the other way round."
    if WEIGHT in call.inputs:
        weight = name(WEIGHT.name)
        yield {weight: literal(1)}, "The kernel leaves out the weight."
        gemma = "The kernel multiplies by 1 + weight, as Gemma does. If meant, give that weight."
        yield {weight: apply("add", literal(1), weight)}, gemma


def _on_other_inputs(observed: Observation[FormulaSample]) -> Iterator[Prediction]:
    fused = observed.reference_sample.bound_call.fused
    for others, message in _other_inputs(observed.reference_sample.bound_call.call):
        evaluation = replace(fused, root=substitute(fused.root, others))
        prediction = replay(observed, evaluation, message)
        if (prediction.affected & observed.sample.far).any():
            yield prediction


def other_op(observed: Observation[FormulaSample]) -> Iterator[Prediction]:
    """The kernel computes a similar op, has one inside its formula, or mixes up its inputs."""
    yield from _in_place_of_the_op(observed)
    if observed.sample.far.any():
        yield from _on_other_inputs(observed)
    if observed.reference_sample.bound_call.call.is_formula:
        yield from _inside_the_formula(observed)
