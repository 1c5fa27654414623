"""Faults that show only on extreme inputs: overflowing sums, NaN and inf, and unstable forms."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from bf16cli.commands.check.faults import thresholds
from bf16cli.commands.check.faults.formula.replay import FormulaObservation
from bf16cli.commands.check.faults.generic.positions import SPECIAL_VALUES_MESSAGE
from bf16cli.commands.check.faults.prediction import (
    Prediction,
    predict_positions,
    predict_range,
    predict_values,
)
from bf16cli.formats.arrays import Array
from bf16cli.formats.elements import F16
from bf16cli.formats.encoding import same_values
from bf16cli.formats.printing import brief
from bf16cli.ops import bounds
from bf16cli.ops.compiler import RoundingModel
from bf16cli.ops.expression import Node, apply, literal, name, substitute, walk


def overflow(observed: FormulaObservation) -> Iterator[Prediction]:
    """A sum, its terms or its count are held in a narrow format, and overflow it."""
    sample, bound_call = observed.sample, observed.reference_sample.bound_call
    if not bound_call.rows or not _looks_overflowed(sample.got[observed.to_explain]).any():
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
            values = np.where(_looks_overflowed(values), values, sample.expected)
            message = f"{what} {brief(fmt.max_value)}, where {fmt.name} ends. Keep them in f32."
            yield predict_values(sample, values, message)


def _looks_overflowed(values: Array) -> Array:
    """An overflow gives inf or NaN, or 0 if it happens in a divisor."""
    mask: Array = (values == 0) | ~np.isfinite(values)
    return mask


def _overflowing(cast: str, node: Node) -> Node:
    """The node with only the cast's overflows. An underflow's zero would be taken for one."""
    narrowed = apply(cast, node)
    return apply("where", apply("isfinite", narrowed), node, narrowed)


def special_values(observed: FormulaObservation) -> Iterator[Prediction]:
    """The output is wrong only where an input or the reference is NaN or infinite."""
    sample, bound_call = observed.sample, observed.reference_sample.bound_call

    def holds(condition: Node) -> Array:
        return observed.reference_sample.run(replace(bound_call.exact, root=condition)) > 0

    special = ~np.isfinite(sample.exact)
    for operand in bound_call.call.inputs:
        is_special = apply("eq", apply("isfinite", name(operand.name)), literal(0))
        if not bound_call.rows or not bound_call.rows.gives_one_per_row:
            special |= holds(is_special)
        # In a reduction, one such input can turn the whole row into NaN.
        if bound_call.rows:
            special |= holds(apply("amax", is_special)) & np.isnan(sample.got)
    yield predict_positions(special, SPECIAL_VALUES_MESSAGE)


def f32_formula(observed: FormulaObservation) -> Iterator[Prediction]:
    """The kernel uses a textbook form of the op, which cancels or overflows even in f32.

    Each math library cancels in its own way, so this predicts intervals and not exact values.
    """
    sample, bound_call = observed.sample, observed.reference_sample.bound_call
    if not observed.fails_by_distance:
        return
    fault = "cancels" if np.isfinite(sample.got[observed.to_explain]).all() else "overflows"
    rewrite = f"`bf16 ops {bound_call.call.op.name}` shows a form that does not."
    forms, fits_any = bound_call.call.forms.textbook, np.zeros(sample.got.size, bool)
    for form in forms:
        evaluation = bound_call.written_as(form)
        interval = sample.reference_sample.bounds_of(evaluation, RoundingModel.FLUSH)
        fits = bounds.holds(interval, sample.got) & sample.differs
        fits_any |= fits
        lacks_shift = "amax" in bound_call.call.forms.usual and "amax" not in form
        advice = "Subtract the row's largest value from x first." if lacks_shift else rewrite
        message = f"The errors are like those of {form}, which {fault} in f32. {advice}"
        values = sample.reference_sample.run(evaluation)
        prediction = predict_range(fits, sample.is_far(values), message)
        yield prediction
        # An overflow does match bit for bit, and so beats a fault that only shares its zeros.
        if (prediction.affected & ~np.isfinite(values)).any():
            yield replace(prediction, matches=same_values(values, sample.got))
    # A form that the catalogue lacks fails like one of these, and on a whole range of inputs.
    if len(forms) > 1 and not bound_call.rows:
        failing = observed.to_explain & sample.far
        affected = in_failing_ranges(sample.reference_sample.first_input, failing)
        if affected.any():
            message = f"The errors are those of some formula that {fault} in f32. {rewrite}"
            yield predict_range(fits_any, affected, message)


def in_failing_ranges(x: Array, is_failing: Array) -> Array:
    """A mask of the inputs that lie between failing ones, on each side of zero."""
    inside = np.zeros(x.size, bool)
    for side in (x < 0, x > 0):
        failing = x[side & is_failing]
        if failing.size >= thresholds.MIN_FAILURES_IN_RANGE:
            inside |= (failing.min() <= x) & (x <= failing.max())
    return inside
