"""Mistakes in what an op's kernel computes. Each is replayed on the inputs."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from bf16cli.commands.check.faults.fit import fit
from bf16cli.commands.check.faults.generic.unpredicted import AT_SPECIAL_VALUES
from bf16cli.commands.check.faults.model import Observation
from bf16cli.commands.check.faults.prediction import (
    Prediction,
    loosely,
    marking,
    predicting,
)
from bf16cli.formats.arrays import Array
from bf16cli.formats.elements import BF16, F16, Format, ieee_like
from bf16cli.formats.encoding import same_values
from bf16cli.formats.printing import brief
from bf16cli.ops import bounds
from bf16cli.ops.compiler import RoundingModel
from bf16cli.ops.expression import Node, apply, literal, name, substitute, walk
from bf16cli.ops.op import BIAS, Compute
from bf16cli.reference.formula.bound_call import BoundCall, bind_tensors
from bf16cli.reference.formula.error_bound import bounded
from bf16cli.reference.formula.loop import Ending, Evaluation
from bf16cli.reference.formula.reference import FormulaSample
from bf16cli.tensors.tensor import CHUNK

# Accumulators of 9 to 16 bits, other than f16's 11. Hopper's for fp8 keeps about 14.
SHORT_FORMATS = [ieee_like(f"e8m{bits}", 8, bits) for bits in (8, 9, 11, 12, 13, 14, 15)]
# They have no dtype, so they are added in a slow loop, and only in rows up to this long.
_LONGEST_SHORT_SUM = 4096
# A fit replays a hundred times, so it takes this share of a full sample.
_FITTED_SHARE = 24
# The inputs that are read to replay another axis, and the share of results that must then fit.
_MOST_INPUTS, _MOST_RESULTS = 8 * CHUNK, 0.75
# Fewer failing inputs make no range.
_LEAST_IN_A_RANGE = 5


def _replayed(
    observed: Observation[FormulaSample], evaluation: Evaluation, message: str
) -> Prediction:
    return predicting(observed.sample, observed.reference_sample.run(evaluation), message)


def closely(
    observed: Observation[FormulaSample], evaluation: Evaluation, message: str
) -> Prediction:
    """For a mistake that resembles others: the output must match it, and not just lie nearer."""
    sample, values = observed.sample, observed.reference_sample.run(evaluation)
    prediction = predicting(sample, values, message)
    is_close = np.abs(sample.got - values) <= max(sample.fmt.epsilon, F16.epsilon) * np.abs(values)
    return replace(prediction, fits=prediction.exact | (prediction.fits & is_close))


def _slipped(cause: str, observed: Observation[FormulaSample]) -> Iterator[Prediction]:
    bound_call = observed.reference_sample.bound_call
    if known_bug := bound_call.call.forms.known_bugs.get(cause):
        yield _replayed(observed, bound_call.written_as(known_bug.form), known_bug.message)


unbiased_variance = partial(_slipped, "unbiased-variance")
misplaced_eps = partial(_slipped, "misplaced-eps")


def _padded(root: Node, inputs: list[Node], lanes: int) -> Node:
    """The formula on a row that has this many more lanes, whose inputs are 0."""
    totals: dict[Node, Node] = {}
    for node in (node for node in walk(root) if node.function in ("sum", "amax")):
        own = apply(node.function, substitute(node.args[0], totals))
        lane = substitute(node.args[0], totals | dict.fromkeys(inputs, literal(0)))
        all_lanes = apply("mul", literal(lanes), lane)
        is_sum = node.function == "sum"
        totals[node] = apply("add", own, all_lanes) if is_sum else apply("max", own, lane)
    return substitute(root, totals)


def zero_padding(observed: Observation[FormulaSample]) -> Iterator[Prediction]:
    bound_call = observed.reference_sample.bound_call
    if not bound_call.rows or not observed.exceeds_bound:
        return
    length, root = bound_call.rows.length, bound_call.fused.root
    inputs = [name(operand.name) for operand in bound_call.call.inputs]
    blocks = [2**power for power in range(2, (length - 1).bit_length() + 1)]
    for lanes in sorted({-length % block for block in blocks} - {0}):
        padded = f"Each row of {length:,} is padded to {length + lanes:,} with zeros"
        message = f"{padded}, which count in its sums. Mask those lanes, with -inf before an exp."
        with_lanes = _padded(root, inputs, lanes)
        yield _replayed(observed, replace(bound_call.fused, root=with_lanes), message)
        if name("n") in walk(root):
            message = f"{padded}, which count in its mean. Divide by the row's own length."
            with_count = substitute(with_lanes, {name("n"): literal(length + lanes)})
            yield closely(observed, replace(bound_call.fused, root=with_count), message)


def _bias_added(
    times: int, message: str, observed: Observation[FormulaSample]
) -> Iterator[Prediction]:
    bound_call, bias = observed.reference_sample.bound_call, name(BIAS.name)
    if BIAS in bound_call.call.inputs and observed.exceeds_bound:
        wrong = {bias: apply("mul", literal(times), bias)}
        for evaluation in bound_call.framework_evaluations():
            yield _replayed(
                observed, replace(evaluation, root=substitute(evaluation.root, wrong)), message
            )


bias_missing = partial(_bias_added, 0, "The bias is not added.")
bias_twice = partial(_bias_added, 2, "The bias is added twice.")


def _with_parameter(bound_call: BoundCall, parameter: str, value: float) -> Evaluation:
    values = {**bound_call.call.parameters, parameter: value}
    return replace(bound_call.exact, parameters=tuple(values.items()))


def _fitted_parameter(reference_sample: FormulaSample, got: Array, parameter: str) -> float:
    bound_call = reference_sample.bound_call
    meant = bound_call.call.parameters[parameter]
    is_tiny = 0 < meant < 1e-3
    positive = [2.0**power for power in range(-40 if is_tiny else -14, 8)]
    negative = [] if parameter == "eps" else [-(2.0**power) for power in range(-6, 8)]

    def predict(value: float) -> Array:
        return reference_sample.run(_with_parameter(bound_call, parameter, value))

    return fit(predict, got, bound_call.fmt, [0.0, meant, *positive, *negative])


def wrong_parameter(observed: Observation[FormulaSample]) -> Iterator[Prediction]:
    sample, reference, bound_call = (
        observed.sample,
        observed.sample.reference,
        observed.reference_sample.bound_call,
    )
    if not bound_call.call.parameters:
        return
    stretch_of = sample.reference_sample.positions // reference.run_length
    blamed = np.unique(stretch_of[sample.differs if observed.has_bias else observed.to_explain])
    chosen = blamed[:: 1 + blamed.size * _FITTED_SHARE // reference.most_sampled_runs]
    few = np.isin(stretch_of, chosen) & np.isfinite(sample.got)
    if not few.any():
        return
    reference_sample = reference.at(sample.reference_sample.positions[few])
    assert isinstance(reference_sample, FormulaSample)
    for parameter, meant in bound_call.call.parameters.items():
        value = _fitted_parameter(reference_sample, sample.got[few], parameter)
        message = (
            f"{parameter} is {brief(value, 9)}, not {brief(meant)}. Change the kernel, or check it"
            f" with `{parameter}={brief(value, 9)}`."
        )
        stored = replace(_with_parameter(bound_call, parameter, value), ending=Ending.STORED)
        yield replace(_replayed(observed, stored, message), is_fitted=True)


def wrong_axis(observed: Observation[FormulaSample]) -> Iterator[Prediction]:
    sample, bound_call = observed.sample, observed.reference_sample.bound_call
    rows = bound_call.rows
    if not rows or bound_call.call.ends_reduced or not observed.fails_by_distance:
        return
    as_given = {
        name: rows.input_order.undone(tensor) if tensor.count > 1 else tensor
        for name, tensor in rows.tensors.items()
    }
    flat = rows.order.flat(sample.reference_sample.positions)
    for axis in (axis for axis in rows.axes[:-1] if rows.shape[axis] > 1):
        other = bind_tensors(bound_call.call, as_given, replace(bound_call.method, axis=axis))
        if other.loop.result_count != rows.result_count:
            continue
        assert other.rows
        positions = other.loop.order.position(flat)
        # Along that axis, each sampled element lies in a row of its own, so only some are replayed.
        row_of = other.rows.rows_of(positions)
        affordable = np.unique(row_of)[: max(1, _MOST_INPUTS // other.rows.length)]
        is_replayed = np.isin(row_of, affordable)
        inputs = other.loop.gather(positions[is_replayed])
        values = sample.got.copy()
        values[is_replayed] = other.loop.plan([other.fused], is_sampled=True).on(inputs)[0]
        message = (
            f"It works along axis {axis}, not {rows.axes[-1]}. Check the axis and the strides."
        )
        prediction = predicting(sample, values, message)
        if prediction.fits[is_replayed].mean() > _MOST_RESULTS:
            yield prediction


def _is_lost(values: Array) -> Array:
    """An overflow gives inf or NaN, or 0 if it is in a divisor."""
    is_lost: Array = (values == 0) | ~np.isfinite(values)
    return is_lost


def _overflowing(cast: str, node: Node) -> Node:
    """The cast, without its underflows, whose zeros would pass for those of an overflow."""
    narrowed = apply(cast, node)
    return apply("where", apply("isfinite", narrowed), node, narrowed)


def overflow(observed: Observation[FormulaSample]) -> Iterator[Prediction]:
    sample, bound_call = observed.sample, observed.reference_sample.bound_call
    if not bound_call.rows or not _is_lost(sample.got[observed.to_explain]).any():
        return
    root, count = bound_call.fused.root, name("n")
    sums = [node for node in walk(root) if node.function in ("sum", "mean", "cumsum", "total")]
    terms = [term for node in sums for term in node.args if not term.is_leaf]
    for fmt in dict.fromkeys([bound_call.fmt, F16]):
        cast = "store" if fmt is bound_call.fmt else fmt.name
        for what, nodes in (
            ("A sum passes", sums),
            ("The terms of a sum pass", terms),
            ("The count passes", [count]),
            ("The sum and the count both pass", [*sums, count]),
        ):
            narrowed = substitute(root, {node: _overflowing(cast, node) for node in nodes})
            values = sample.reference_sample.run(replace(bound_call.fused, root=narrowed))
            message = f"{what} {brief(fmt.max_value)}, where {fmt.name} ends. Keep them in f32."
            yield predicting(sample, np.where(_is_lost(values), values, sample.expected), message)


def _summed_in(fmt: Format, observed: Observation[FormulaSample]) -> Iterator[Prediction]:
    bound_call = observed.reference_sample.bound_call
    if bound_call.rows and observed.exceeds_bound:
        message = f"Every partial sum is rounded to {fmt.name}. Accumulate in f32."
        for compute in (Compute.FUSED, Compute.STEPWISE):
            yield _replayed(
                observed, bound_call.evaluation(compute).under(accumulator=fmt), message
            )


bf16_accumulator = partial(_summed_in, BF16)
f16_accumulator = partial(_summed_in, F16)


def short_accumulator(observed: Observation[FormulaSample]) -> Iterator[Prediction]:
    bound_call = observed.reference_sample.bound_call
    if bound_call.fmt.width < 16:
        yield from _summed_in(bound_call.fmt, observed)
    if bound_call.rows and bound_call.rows.length <= _LONGEST_SHORT_SUM and observed.exceeds_bound:
        for fmt in SHORT_FORMATS:
            bits = fmt.fraction_bits + 1
            message = f"Every partial sum is rounded to {bits} bits. Accumulate in f32."
            yield _replayed(observed, bound_call.fused.under(accumulator=fmt), message)


def _in_the_inputs_format(observed: Observation[FormulaSample]) -> Iterator[Prediction]:
    """Eager code rounds a step to the format of its operands, whatever the output's is."""
    bound_call = observed.reference_sample.bound_call
    root, arrays = (
        bound_call.fused.root,
        {n: t for n, t in bound_call.loop.tensors.items() if t.count > 1},
    )
    for fmt in (fmt for fmt in (BF16, F16) if fmt is not bound_call.fmt):
        narrow = {name(n) for n, tensor in arrays.items() if tensor.element.fmt is fmt}
        wide = set(map(name, arrays)) - narrow
        for node in walk(root):
            if wide.intersection(node.args) or narrow.intersection(node.args):
                (wide if wide.intersection(node.args) else narrow).add(node)
        steps = {node for node in narrow if not node.is_leaf}
        last = {root, *(arg for node in wide for arg in node.args)} & steps
        message = (
            f"Steps on the {fmt.name} inputs are rounded to {fmt.name}, as in eager code, though"
            f" the output is {bound_call.fmt.name}. Widen those inputs first. If it is meant,"
            f" check a formula with {fmt.name}(...) around those steps."
        )
        for rounded in filter(None, (last, steps)):
            yield _replayed(
                observed, replace(bound_call.fused, root=_cast(root, rounded, fmt)), message
            )


def _cast(root: Node, steps: set[Node], fmt: Format) -> Node:
    done: dict[Node, Node] = {}
    for node in (node for node in walk(root) if node in steps):
        done[node] = apply(fmt.name, substitute(node, done))
    return substitute(root, done)


def stepwise(observed: Observation[FormulaSample]) -> Iterator[Prediction]:
    sample, bound_call = observed.sample, observed.reference_sample.bound_call
    if not observed.exceeds_bound:
        return
    yield from _in_the_inputs_format(observed)
    message = (
        f"Intermediate results are rounded to {bound_call.fmt.name}. Compute in f32 and round once."
    )
    for form in (bound_call.call.forms.usual, *bound_call.call.forms.textbook):
        evaluation = bound_call.written_as(form)
        rounded_once = sample.reference_sample.run(evaluation)
        for literals in ({}, {"wide_factors": True}, {"wide_literals": True}):
            values = sample.reference_sample.run(
                evaluation.under(compute=Compute.STEPWISE, **literals)
            )
            yield predicting(sample, values, message, rounded_once)


def special_values(observed: Observation[FormulaSample]) -> Iterator[Prediction]:
    sample, reference_sample = observed.sample, observed.reference_sample
    exact, rows = reference_sample.bound_call.exact, reference_sample.bound_call.rows
    special = ~np.isfinite(sample.exact)
    for operand in reference_sample.bound_call.call.inputs:
        is_special = apply("eq", apply("isfinite", name(operand.name)), literal(0))
        if not rows or not rows.gives_one_per_row:
            special |= reference_sample.run(replace(exact, root=is_special)) > 0
        # In a reduction, one such input can turn the whole row into NaN.
        if rows:
            in_row = reference_sample.run(replace(exact, root=apply("amax", is_special))) > 0
            special |= in_row & np.isnan(sample.got)
    yield marking(special, AT_SPECIAL_VALUES)


def _in_failing_ranges(observed: Observation[FormulaSample]) -> Array:
    """The inputs that lie among those that fail, on each side of zero."""
    x = observed.reference_sample.first_input
    inside = np.zeros(x.size, bool)
    for side in (x < 0, x > 0):
        failing = x[side & observed.to_explain & observed.sample.far]
        if failing.size >= _LEAST_IN_A_RANGE:
            inside |= (failing.min() <= x) & (x <= failing.max())
    return inside


def f32_formula(observed: Observation[FormulaSample]) -> Iterator[Prediction]:
    """Its errors match by region, not to the bit, since each libm cancels in its own way."""
    sample, bound_call = observed.sample, observed.reference_sample.bound_call
    if not observed.fails_by_distance:
        return
    fault = "cancels" if np.isfinite(sample.got[observed.to_explain]).all() else "overflows"
    cure = f"`bf16 ops {bound_call.call.op.name}` shows a form that does not."
    forms, fits_any = bound_call.call.forms.textbook, np.zeros(sample.got.size, bool)
    for form in forms:
        evaluation = bound_call.written_as(form)
        reached = sample.reference_sample.run(bounded(evaluation, RoundingModel.FLUSH))
        fits = bounds.holds(reached, sample.got) & sample.differs
        fits_any |= fits
        lacks_shift = "amax" in bound_call.call.forms.usual and "amax" not in form
        advice = "Subtract the row's largest value from x first." if lacks_shift else cure
        message = f"The errors are like those of {form}, which {fault} in f32. {advice}"
        values = sample.reference_sample.run(evaluation)
        found = loosely(fits, sample.is_far(values), message)
        yield found
        # An overflow does match to the bit, and so outweighs a mistake that only shares its zeros.
        if (found.shows & ~np.isfinite(values)).any():
            yield replace(found, exact=same_values(values, sample.got))
    # A formula that is not on record fails as one of these does, on a whole range of inputs.
    if len(forms) > 1 and not bound_call.rows and (shows := _in_failing_ranges(observed)).any():
        message = f"The errors are those of some formula that {fault} in f32. {cure}"
        yield loosely(fits_any, shows, message)
