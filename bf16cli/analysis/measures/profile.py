"""The largest error at each input value, which is what a plot draws."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from bf16cli.analysis.jobs.job import Job
from bf16cli.analysis.measures.deviation import Deviation
from bf16cli.formats.arrays import Array, round_array
from bf16cli.formats.elements import BF16, F16, Format
from bf16cli.formats.encoding import all_values, table_index


@dataclass(frozen=True)
class ErrorProfile:
    axis: str
    inputs: Array
    ulp: Array
    absolute: Array


def axis_values(inputs: Mapping[str, Array], reference: Array) -> Array:
    """What places an element: the first input that varies, or else the reference."""
    return next((values for values in inputs.values() if values.size == reference.size), reference)


def axis_name(job: Job) -> str:
    return next((n for n, t in job.tensors.items() if t.count == job.result_count), "reference")


def position_format(fmt: Format) -> Format:
    """A format that tells all inputs apart which `fmt` does."""
    return F16 if fmt is F16 else BF16


def position_keys(values: Array, fmt: Format) -> Array:
    fine = position_format(fmt)
    return table_index(round_array(values, fine), fine)


class ProfileTally:
    def __init__(self, fmt: Format) -> None:
        self.fmt = fmt
        self.maxima = np.full((2, 1 << 16), -1.0)

    def add(self, deviation: Deviation, axis: Array) -> None:
        keys = position_keys(axis, self.fmt)
        for maxima, errors in zip(self.maxima, (deviation.ulp, deviation.absolute), strict=True):
            errors = errors.astype(np.float64)
            if deviation.unmeasured is not None:
                errors[deviation.unmeasured] = -1
                errors[deviation.one_sided] = np.inf
            np.maximum.at(maxima, keys, errors)

    def merge(self, later: "ProfileTally") -> None:
        np.maximum(self.maxima, later.maxima, out=self.maxima)

    def record(self, axis: str) -> ErrorProfile:
        inputs = all_values(position_format(self.fmt))
        seen = (self.maxima[0] >= 0) & np.isfinite(inputs)
        return ErrorProfile(axis, inputs[seen].astype(np.float64), *self.maxima[:, seen])
