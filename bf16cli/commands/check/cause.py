"""Names the cause of the errors: a fault model, a framework's behaviour, noise, or none."""

import numpy as np

from bf16cli.commands.check import findings, thresholds
from bf16cli.commands.check.assess import Assessment
from bf16cli.commands.check.faults.diagnose import Diagnosis, diagnose
from bf16cli.commands.check.faults.model import FaultModel, Observation
from bf16cli.commands.check.faults.noisy_part import diagnose_noisy_part
from bf16cli.commands.check.faults.table import fault_models_for
from bf16cli.commands.check.locate import Locator
from bf16cli.commands.check.record import Cause
from bf16cli.commands.check.sample import Sample
from bf16cli.formats.arrays import Array
from bf16cli.reference.base import ErrorClass, ReferenceSample
from bf16cli.report.ids import Id
from bf16cli.stats import thresholds as stats_thresholds
from bf16cli.stats.sums import how_many, norm, ratio

# These fault models describe what a correct kernel may do too. They name a cause, and fail nothing.
_OF_CORRECT_KERNELS = (Id.VIA_F32, Id.FLUSH_TO_ZERO)


def try_fault_models(assessment: Assessment, locator: Locator) -> Diagnosis | None:
    """The fault model that predicts the output best, if any predicts it well."""
    sample = assessment.sample
    location = locator.of_errors if assessment.is_faulty else None
    # Failures that go by their value form a pattern of indexes only by accident.
    pattern = location.pattern if location and location.value_class is None else None
    observation = Observation(sample, assessment.to_explain, pattern, assessment.bias is not None)
    models = fault_models_for(sample.reference_sample)
    if assessment.is_faulty:
        return diagnose(observation, models)
    # The output has passed so far. A model can still fail it, by predicting it bit for bit.
    looks_correct = bool(assessment.framework_behaviour or assessment.is_mostly_noise)
    is_settled = looks_correct and not sample.has_enough_errors_above(ErrorClass.FLUSHED)
    tried = [model for model in models if _could_matter(model, assessment, is_settled)]
    whole = diagnose(observation, tried)
    if not tried or (whole and whole.is_decisive):
        return whole
    return diagnose_noisy_part(observation, tried) or whole


def _could_matter(
    model: FaultModel[ReferenceSample], assessment: Assessment, is_settled: bool
) -> bool:
    """Whether a model could change the verdict or the cause of an output that has passed so far.

    Replays take time, so the others are left out. `is_settled` says that noise or a framework's
    behaviour explains the errors, and that they are too few to prove a mistake.
    """
    if model.is_tried_within_noise:
        return True
    if model.id in _OF_CORRECT_KERNELS:
        return not assessment.framework_behaviour
    return not is_settled and (model.can_be_decisive or model.id == Id.STEPWISE)


def cause_of_correct(assessment: Assessment, diagnosis: Diagnosis | None) -> Cause:
    """Why a correct kernel's output differs from the expected one."""
    sample = assessment.sample
    if behaviour := assessment.framework_behaviour:
        covered = how_many(sample.differs & (sample.error_classes <= behaviour))
        explained = ratio(covered, how_many(sample.differs))
        if sample.is_worth_screening:
            sample = sample.at(sample.near_some(sample.error_classes == behaviour))
        usual_in = sample.reference_sample.usual_in(behaviour, sample.got)
        return findings.framework_cause(behaviour, sample.fmt, explained, usual_in)
    if diagnosis:
        return diagnosis.cause
    return _noise(assessment) if assessment.is_mostly_noise else findings.unexplained()


def cause_of_faulty(assessment: Assessment, diagnosis: Diagnosis | None, locator: Locator) -> Cause:
    """Why an output has errors that no correct kernel has."""
    if diagnosis:
        return diagnosis.cause
    if assessment.noise_share == 1 and not assessment.bias:
        return _noise(assessment)
    sample, location = assessment.sample, locator.of_errors
    is_guessed = sample.reference.bound.is_guessed
    goes_by_value = location is not None and location.value_class is not None
    if is_guessed and not goes_by_value and lie_in_noisy_rows(sample, assessment.to_explain):
        return findings.may_be_rounding()
    return findings.unexplained()


def _noise(assessment: Assessment) -> Cause:
    return findings.f32_noise(
        assessment.noise_share,
        exceeds_one_ulp=assessment.stats.figures.forgiven > 0,
        message=assessment.sample.reference.bound.noise_message,
    )


def lie_in_noisy_rows(sample: Sample[ReferenceSample], failing: Array) -> bool:
    """Whether the failures may be just the tail of a slight noise that fills their rows."""
    rows = sample.reference_sample.rows
    in_rows = np.isin(rows, rows[failing]) & np.isfinite(sample.exact)
    error, size = norm((sample.got - sample.exact)[in_rows]), norm(sample.exact[in_rows])
    is_noisy = how_many(sample.differs & in_rows) >= thresholds.MIN_NOISY_SHARE * how_many(in_rows)
    return is_noisy and error < stats_thresholds.DAMAGED_ERROR * size
