"""Faults in what the kernel sets out to compute: a known bug, the bias, or a parameter."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from bf16cli.commands.check.faults.fit import fit
from bf16cli.commands.check.faults.formula.replay import FormulaObservation, replay
from bf16cli.commands.check.faults.prediction import Prediction
from bf16cli.formats.arrays import Array
from bf16cli.formats.printing import brief
from bf16cli.ops.expression import apply, literal, name, substitute
from bf16cli.ops.op import BIAS
from bf16cli.reference.formula.bound_call import BoundCall
from bf16cli.reference.formula.loop import Ending, Evaluation
from bf16cli.reference.formula.reference import FormulaSample
from bf16cli.report.ids import Id

# A fit replays the formula about a hundred times, so it uses one part in this many of a sample.
_FITTED_PART = 24


def unbiased_variance(observed: FormulaObservation) -> Iterator[Prediction]:
    return _known_bug(Id.UNBIASED_VARIANCE, observed)


def misplaced_eps(observed: FormulaObservation) -> Iterator[Prediction]:
    return _known_bug(Id.MISPLACED_EPS, observed)


def _known_bug(cause: Id, observed: FormulaObservation) -> Iterator[Prediction]:
    """Replays the wrong formula that the op's catalogue entry lists for this cause, if any."""
    bound_call = observed.reference_sample.bound_call
    if known_bug := bound_call.call.forms.known_bugs.get(cause):
        yield replay(observed, bound_call.written_as(known_bug.form), known_bug.message)


def bias_missing(observed: FormulaObservation) -> Iterator[Prediction]:
    return _bias_added(0, "The bias is not added.", observed)


def bias_twice(observed: FormulaObservation) -> Iterator[Prediction]:
    return _bias_added(2, "The bias is added twice.", observed)


def _bias_added(times: int, message: str, observed: FormulaObservation) -> Iterator[Prediction]:
    bound_call, bias = observed.reference_sample.bound_call, name(BIAS.name)
    if BIAS in bound_call.call.inputs and observed.exceeds_bound:
        for evaluation in bound_call.framework_evaluations():
            root = substitute(evaluation.root, {bias: apply("mul", literal(times), bias)})
            yield replay(observed, replace(evaluation, root=root), message)


def wrong_parameter(observed: FormulaObservation) -> Iterator[Prediction]:
    """One parameter, such as eps, has another value. Each is fitted to the output in turn."""
    sample, bound_call = observed.sample, observed.reference_sample.bound_call
    if not bound_call.call.parameters or not (at := _elements_to_fit(observed)).any():
        return
    part = sample.reference.at(sample.reference_sample.positions[at])
    assert isinstance(part, FormulaSample)
    for parameter, meant in bound_call.call.parameters.items():
        value = _fitted_parameter(part, sample.got[at], parameter)
        message = (
            f"{parameter} is {brief(value, 9)}, not {brief(meant)}. Change the kernel, or check it"
            f" with `{parameter}={brief(value, 9)}`."
        )
        stored = replace(_with_parameter(bound_call, parameter, value), ending=Ending.STORED)
        yield replace(replay(observed, stored, message), is_fitted=True)


def _elements_to_fit(observed: FormulaObservation) -> Array:
    """A mask of the finite results in a few of the runs of neighbours that hold errors."""
    sample, reference = observed.sample, observed.sample.reference
    run_of = sample.reference_sample.positions // reference.sampling.run_length
    wrong_runs = np.unique(run_of[sample.differs if observed.has_bias else observed.to_explain])
    chosen = wrong_runs[:: 1 + wrong_runs.size * _FITTED_PART // reference.sampling.max_runs]
    return np.logical_and(np.isin(run_of, chosen), np.isfinite(sample.got))


def _fitted_parameter(reference_sample: FormulaSample, got: Array, parameter: str) -> float:
    bound_call = reference_sample.bound_call
    meant = bound_call.call.parameters[parameter]
    # The search starts from powers of two. For a value like eps, they go down to about 1e-12.
    lowest_power = -40 if 0 < meant < 1e-3 else -14
    positive = [2.0**power for power in range(lowest_power, 8)]
    negative = [] if parameter == "eps" else [-(2.0**power) for power in range(-6, 8)]

    def predict(value: float) -> Array:
        return reference_sample.run(_with_parameter(bound_call, parameter, value))

    return fit(predict, got, bound_call.fmt, [0.0, meant, *positive, *negative])


def _with_parameter(bound_call: BoundCall, parameter: str, value: float) -> Evaluation:
    values = {**bound_call.call.parameters, parameter: value}
    return replace(bound_call.exact, parameters=tuple(values.items()))
