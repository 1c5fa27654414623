"""Mistakes in what an op's kernel computes. Each is replayed on the inputs."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from bf16cli.analysis.judging.allowance import reach
from bf16cli.analysis.judging.check import OpExcerpt
from bf16cli.analysis.judging.fit import fit
from bf16cli.analysis.judging.standard import Grade
from bf16cli.analysis.judging.suspects.prediction import Case, Prediction, predicting
from bf16cli.engine.job import Ending, Recipe
from bf16cli.engine.problem import pose
from bf16cli.errors import InputError
from bf16cli.formats.elements import F16, Format, ieee_like
from bf16cli.formats.printing import brief
from bf16cli.ops import bounds, catalogue
from bf16cli.ops.call import bind
from bf16cli.ops.compiler import Liberty
from bf16cli.ops.expression import Node, apply, name, substitute, walk
from bf16cli.ops.op import Compute
from bf16cli.tensors.tensor import CHUNK

# Between f16's 11 bits and f32's 24: Hopper's fp8 accumulator keeps about 14.
SHORT_FORMATS = [ieee_like(f"e8m{bits}", 8, bits) for bits in (8, 9, 11, 12, 13, 14, 15)]


def _replayed(case: Case[OpExcerpt], recipe: Recipe, message: str) -> Prediction:
    return predicting(case.sample, case.sample.excerpt.run(recipe), message)


def _closely(case: Case[OpExcerpt], recipe: Recipe, message: str) -> Prediction:
    """A kernel of another op is right about that op, and not just nearer to it."""
    sample, values = case.sample, case.sample.excerpt.run(recipe)
    prediction = predicting(sample, values, message)
    is_close = np.abs(sample.got - values) <= max(sample.fmt.epsilon, F16.epsilon) * np.abs(values)
    return replace(prediction, fits=prediction.exact | (prediction.fits & is_close))


def _sums(root: Node) -> list[Node]:
    return [node for node in walk(root) if node.function in ("sum", "mean", "cumsum", "total")]


def other_op(case: Case[OpExcerpt]) -> Iterator[Prediction]:
    sample, problem = case.sample, case.sample.excerpt.problem
    call = problem.call
    for other_name in (n for group in catalogue.LOOKALIKES if call.op.name in group for n in group):
        try:
            other = bind(
                other_name, len(call.op.inputs), problem.fmt, replace(call.variant, parameters={})
            )
        except InputError:
            continue
        if other.op.name == call.op.name and (
            call.variant.parameters or other.parameters == call.parameters
        ):
            continue
        shared = {
            key: value
            for key, value in call.variant.parameters.items()
            if key in other.parameters and call.op.reduces
        }
        message = f"The kernel computes {other_name}, not {call.op.name}."
        message += f" Check it as {other_name}, or change it."
        for recipe, root in (
            (problem.fused, other.formula.root),
            (problem.recipe(Compute.IDEAL), other.accurate),
            *((problem.fused, other.node(form)) for form in other.forms.in_f32),
        ):
            changed = replace(
                recipe, root=root, parameters=tuple({**other.parameters, **shared}.items())
            )
            yield _closely(case, changed, message)
        # A framework's kernel for the other op rounds its steps.
        for form in other.forms.narrow_by_system if sample.far.any() else ():
            recipe = replace(changed, root=other.node(form), ending=Ending.STORED)
            yield _closely(case, recipe.under(compute=Compute.STEPWISE), message)
            reached = sample.excerpt.run(reach(recipe, Liberty.STEPS))
            shows, fits = ~bounds.holds(reached, sample.expected), bounds.holds(reached, sample.got)
            if shows.any():
                yield Prediction(message, np.zeros_like(fits), fits, shows, is_fitted=True)


def known_slip(slip: str, case: Case[OpExcerpt]) -> Iterator[Prediction]:
    """One that the catalogue writes out."""
    problem = case.sample.excerpt.problem
    if known := problem.call.forms.slips.get(slip):
        yield _replayed(case, problem.written_as(known.form), known.message)


def wrong_parameter(case: Case[OpExcerpt]) -> Iterator[Prediction]:
    sample, problem = case.sample, case.sample.excerpt.problem
    # A fit replays a hundred times, so it takes a few rows of those that are blamed.
    positions, stretch = sample.excerpt.positions, sample.standard.stretch
    blamed = np.unique(positions[case.blamed] // stretch)
    chosen = blamed[:: 1 + blamed.size * 24 // sample.standard.affordable_stretches]
    few = np.isin(positions // stretch, chosen) & np.isfinite(sample.got)
    if not problem.call.parameters or not few.any():
        return
    excerpt = sample.standard.at(positions[few])
    assert isinstance(excerpt, OpExcerpt)
    for parameter, meant in problem.call.parameters.items():

        def with_value(value: float, parameter: str = parameter) -> Recipe:
            values = {**problem.call.parameters, parameter: value}
            return replace(problem.exact, parameters=tuple(values.items()))

        sizes = [2.0**power for power in range(-40 if 0 < meant < 1e-3 else -14, 8)]
        guesses = [0.0, meant, *sizes, *(-size for size in sizes[-14:] if parameter != "eps")]
        value = fit(lambda v: excerpt.run(with_value(v)), sample.got[few], sample.fmt, guesses)
        message = (
            f"{parameter} is {brief(value, 9)}, not {brief(meant)}. Change the kernel, or check it"
            f" with `{parameter}={brief(value, 9)}`."
        )
        stored = replace(with_value(value), ending=Ending.STORED)
        yield replace(_replayed(case, stored, message), is_fitted=True)


def wrong_axis(case: Case[OpExcerpt]) -> Iterator[Prediction]:
    sample, problem = case.sample, case.sample.excerpt.problem
    rows = problem.rows
    if not rows or problem.call.ends_reduced or not (sample.grades == Grade.OUTSIDE).any():
        return
    tensors = {
        name: rows.input_order.undone(tensor) if tensor.count > 1 else tensor
        for name, tensor in rows.tensors.items()
    }
    # Each sampled element lies in another row of the other axis, so take few where rows are long.
    flat = rows.order.flat(sample.excerpt.positions)
    for axis in (axis for axis in rows.axes[:-1] if rows.shape[axis] > 1):
        other = pose(problem.call, tensors, replace(problem.method, axis=axis))
        if other.job.result_count != rows.result_count:
            continue
        positions = other.job.order.position(flat)
        assert other.rows
        wanted = other.rows.rows_of(positions)
        affordable = np.unique(wanted)[: max(1, 16 * CHUNK // other.rows.length)]
        known = np.isin(wanted, affordable)
        inputs = other.job.gather(positions[known])
        values = sample.got.copy()
        values[known] = other.job.plan([other.fused], is_sampled=True).on(inputs)[0]
        message = (
            f"It works along axis {axis}, not {rows.axes[-1]}. Check the axis and the strides."
        )
        prediction = predicting(sample, values, message)
        if prediction.fits[known].mean() > 0.75:
            yield prediction


def overflow(case: Case[OpExcerpt]) -> Iterator[Prediction]:
    sample, problem = case.sample, case.sample.excerpt.problem
    root, count = problem.fused.root, name("n")
    if not problem.rows or not (case.blamed & ((sample.got == 0) | ~np.isfinite(sample.got))).any():
        return
    for fmt in dict.fromkeys([problem.fmt, F16]):
        cast = "store" if fmt is problem.fmt else fmt.name
        sums = {node: apply(cast, node) for node in _sums(root)}
        both = sums | {count: apply(cast, count)}
        squares = {n: apply(cast, n) for node in sums for n in node.args if not n.is_leaf}
        for what, narrowed in (
            ("A sum passes", sums),
            ("The terms of a sum pass", squares),
            ("The count passes", {count: both[count]}),
            ("The sum and the count both pass", both),
        ):
            values = sample.excerpt.run(replace(problem.fused, root=substitute(root, narrowed)))
            is_lost = (values == 0) | ~np.isfinite(values)
            message = f"{what} {brief(fmt.max_value)}, where {fmt.name} ends. Keep them in f32."
            yield predicting(sample, np.where(is_lost, values, sample.expected), message)


def narrow_accumulator(formats: Sequence[Format], case: Case[OpExcerpt]) -> Iterator[Prediction]:
    problem = case.sample.excerpt.problem
    if not problem.rows or not (case.sample.grades >= Grade.STRAY).any():
        return
    is_short = problem.fmt.width < 16 and formats is SHORT_FORMATS
    for fmt in (*[problem.fmt] * is_short, *formats):
        width = f"{1 - round(np.log2(fmt.epsilon))} bits" if fmt in SHORT_FORMATS else fmt.name
        message = f"Every partial sum is rounded to {width}. Accumulate in f32."
        # Formats without a dtype of their own are added in a slow loop.
        if fmt not in SHORT_FORMATS or problem.rows.length <= 4096:
            for compute in (Compute.FUSED, Compute.STEPWISE)[: 2 - (fmt in SHORT_FORMATS)]:
                yield _replayed(case, problem.recipe(compute).under(accumulator=fmt), message)


def stepwise(case: Case[OpExcerpt]) -> Iterator[Prediction]:
    sample, problem = case.sample, case.sample.excerpt.problem
    message = (
        f"Intermediate results are rounded to {problem.fmt.name}. Compute in f32 and round once."
    )
    forms = problem.call.forms
    for form in (forms.usual, *forms.textbook) if (sample.grades >= Grade.STRAY).any() else ():
        recipe = problem.written_as(form)
        otherwise = sample.excerpt.run(recipe)
        for literals in ({}, {"wide_factors": True}, {"wide_literals": True}):
            values = sample.excerpt.run(recipe.under(compute=Compute.STEPWISE, **literals))
            yield predicting(sample, values, message, otherwise)


def f32_formula(case: Case[OpExcerpt]) -> Iterator[Prediction]:
    """Its errors match by region, not to the bit, since each libm cancels in its own way."""
    sample, problem = case.sample, case.sample.excerpt.problem
    fault = "overflows" if (case.blamed & ~np.isfinite(sample.got)).any() else "cancels"
    cure = f"`bf16 ops {problem.call.op.name}` shows a form that does not."
    none, reached, gross = np.zeros(sample.got.size, bool), [], []
    for form in problem.call.forms.textbook if (sample.grades == Grade.OUTSIDE).any() else ():
        recipe = problem.written_as(form)
        reached.append(bounds.holds(sample.excerpt.run(reach(recipe, Liberty.FLUSH)), sample.got))
        gross.append(sample.is_far(sample.excerpt.run(recipe)))
        message = f"The errors are like those of {form}, which {fault} in f32. {cure}"
        yield Prediction(message, none, reached[-1] & sample.differs, gross[-1])
    if len(reached) > 1 and not problem.rows:
        # A formula that is not on record fails as one of these does, on a whole range of inputs.
        x, shows = sample.excerpt.first_input, none.copy()
        for side in (x[case.blamed & sample.far & half] for half in (x < 0, x > 0)):
            shows |= (
                (side.size > 4) & (side.min(initial=np.inf) <= x) & (x <= side.max(initial=-np.inf))
            )
        message = f"The errors are those of some formula that {fault} in f32. {cure}"
        if shows.any():
            yield Prediction(message, none, np.logical_or.reduce(reached) & sample.differs, shows)
