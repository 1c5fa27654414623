"""Runs a faulty version of the formula on the sampled inputs, and predicts its results."""

from dataclasses import replace

import numpy as np

from bf16cli.commands.check.faults import thresholds
from bf16cli.commands.check.faults.model import Observation
from bf16cli.commands.check.faults.prediction import Prediction, predict_values
from bf16cli.reference.formula.loop import Evaluation
from bf16cli.reference.formula.reference import FormulaSample

FormulaObservation = Observation[FormulaSample]


def replay(observed: FormulaObservation, evaluation: Evaluation, message: str) -> Prediction:
    return predict_values(observed.sample, observed.reference_sample.run(evaluation), message)


def replay_closely(
    observed: FormulaObservation, evaluation: Evaluation, message: str
) -> Prediction:
    """As `replay`, but an element fits only if it is within about an epsilon of the prediction.

    That is for a fault that resembles others, each of which would remove most of the error too.
    """
    sample, values = observed.sample, observed.reference_sample.run(evaluation)
    prediction = predict_values(sample, values, message)
    tolerance = max(sample.fmt.epsilon, thresholds.MIN_CLOSE_TOLERANCE)
    is_close = np.abs(sample.got - values) <= tolerance * np.abs(values)
    return replace(prediction, fits=prediction.matches | (prediction.fits & is_close))
