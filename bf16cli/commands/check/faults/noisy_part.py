"""Looks for a mistake that the kernel makes in only a part of the output, as in some of its tiles.

A prediction for the whole output is wrong wherever the kernel is right. So if the sample falls into
a quiet and a noisy part, the noisy part is diagnosed as if it were the whole output.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from bf16cli.commands.check.faults import thresholds
from bf16cli.commands.check.faults.diagnose import Diagnosis, diagnose
from bf16cli.commands.check.faults.fit import excess
from bf16cli.commands.check.faults.model import FaultModel, Observation
from bf16cli.commands.check.sample import Sample
from bf16cli.formats.arrays import Array, spacing
from bf16cli.reference.base import ReferenceSample
from bf16cli.stats.positions import distinct_with_places


def diagnose_noisy_part(
    observed: Observation[ReferenceSample], models: Sequence[FaultModel[Any]]
) -> Diagnosis | None:
    """A diagnosis that fails the output, if the noisy part has one."""
    is_noisy = in_noisy_part(observed.sample)
    if not (is_noisy & observed.to_explain).any():
        return None
    found = diagnose(observed.at(np.flatnonzero(is_noisy)), models)
    # Some rows of a correct kernel may share a factor, and they are the ones that were chosen.
    if not found or not found.is_decisive or found.prediction.is_fitted:
        return None

    def in_whole_sample(mask: Array) -> Array:
        whole = np.zeros_like(is_noisy)
        whole[is_noisy] = mask
        return whole

    prediction = replace(
        found.prediction,
        matches=in_whole_sample(found.prediction.matches),
        fits=in_whole_sample(found.prediction.fits),
        affected=in_whole_sample(found.prediction.affected),
    )
    message = f"{found.cause.message} Only a part of the output has this mistake."
    return Diagnosis(prediction, replace(found.cause, message=message), is_decisive=True)


def in_noisy_part(sample: Sample[ReferenceSample]) -> Array:
    """A mask of the runs whose errors are far larger than those of all the other runs."""
    is_finite = np.isfinite(sample.got + sample.exact)
    positions = sample.reference_sample.positions
    runs = distinct_with_places(positions // sample.reference.sampling.run_length)[1]
    errors = excess(sample.got, sample.exact, sample.fmt)
    ulps = spacing(sample.exact, sample.fmt)
    totals = (np.bincount(runs, np.where(is_finite, each, 0)) for each in (errors, ulps))
    noise = np.nan_to_num(np.divide(*totals)) + thresholds.QUIET_RUN_ULP
    rising = np.sort(noise)
    gaps = rising[1:] / rising[:-1]
    if not gaps.size or gaps.max() < thresholds.MIN_GAP_BETWEEN_PARTS:
        return np.zeros(runs.size, bool)
    mask: Array = (noise > rising[gaps.argmax()])[runs]
    return mask
