"""The largest error at each input value, which is what a plot draws."""

from collections.abc import Mapping
from dataclasses import field

import numpy as np

from bf16cli.fast_dataclass import mutable_dataclass
from bf16cli.formats.arrays import Array, round_array
from bf16cli.formats.elements import BF16, F16, Format
from bf16cli.formats.encoding import all_values, table_index
from bf16cli.report.records import ErrorProfile
from bf16cli.stats.deviation import Deviation
from bf16cli.stats.mergeable import Stats, first, merged_by


def axis_values(inputs: Mapping[str, Array], reference: Array) -> Array:
    """The values on a plot's x axis: the first input that varies, or else the reference."""
    return next((values for values in inputs.values() if values.size == reference.size), reference)


def position_format(fmt: Format) -> Format:
    """The 16-bit format whose values are the bins of the x axis."""
    return F16 if fmt is F16 else BF16


def position_keys(values: Array, fmt: Format) -> Array:
    fine = position_format(fmt)
    return table_index(round_array(values, fine), fine)


@mutable_dataclass
class ProfileStats(Stats):
    fmt: Format = merged_by(first)
    maxima: Array = field(
        default_factory=lambda: np.full((2, 1 << 16), -1.0), metadata={"merge": np.maximum}
    )

    def add(self, deviation: Deviation, axis: Array) -> None:
        keys = position_keys(axis, self.fmt)
        for maxima, errors in zip(self.maxima, (deviation.ulp, deviation.absolute), strict=True):
            errors = errors.astype(np.float64)
            if deviation.unmeasured is not None:
                errors[deviation.unmeasured] = -1
                errors[deviation.unbounded] = np.inf
            np.maximum.at(maxima, keys, errors)

    def record(self, axis: str) -> ErrorProfile:
        inputs = all_values(position_format(self.fmt))
        seen = (self.maxima[0] >= 0) & np.isfinite(inputs)
        return ErrorProfile(axis, inputs[seen].astype(np.float64), *self.maxima[:, seen])
