"""The reference of `compare --baseline`: its error bound comes from a trusted result's errors."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from bf16cli.errors import InputError
from bf16cli.formats.arrays import Array, spacing
from bf16cli.formats.elements import Format
from bf16cli.formats.encoding import same_values
from bf16cli.formats.printing import rough
from bf16cli.formats.rounding import Rounding
from bf16cli.reference import thresholds
from bf16cli.reference.base import ErrorClass
from bf16cli.reference.tensor import TensorReference, TensorSample
from bf16cli.report.records import Baseline
from bf16cli.stats.sums import norm, ratio
from bf16cli.stats.typical_size import neighbourhoods
from bf16cli.tensors.pairing import describe, fits
from bf16cli.tensors.tensor import Tensor, spans


class BaselineSample(TensorSample):
    _reference: "BaselineReference"

    @cached_property
    def baseline(self) -> Array:
        return self._reference.baseline.take(self.positions).astype(np.float64)

    def error_units(self, fmt: Format) -> Array:
        """An epsilon of each element's size, but no less than the gap between subnormal values."""
        return np.maximum(self.sizes * fmt.epsilon, spacing(np.zeros(1), fmt))

    def bias_units(self, fmt: Format) -> Array:
        """The usual units, times the baseline's median error in them if that is over 1."""
        units = super().bias_units(fmt)
        errors = np.abs(self.baseline - self.exact) / units
        scaled: Array = units * max(1, float(np.median(np.append(errors[np.isfinite(errors)], 0))))
        return scaled

    def framework_results(self) -> Iterator[Array]:
        yield self.baseline

    def _beyond_noise(self, got: Array, is_near: Array) -> Array:
        reference, times = self._reference, thresholds.TIMES_THE_BASELINE
        errors = np.abs(got - self.exact)
        # An element may err as the baseline does there, or as either result does elsewhere, so long
        # as that is not far beyond the baseline's worst.
        here = times * np.abs(self.baseline - self.exact)
        elsewhere = np.maximum(
            self._shown_noise(), reference.baseline_noise.allowed(self.exact, self.sizes)
        )
        limit = times * reference.worst_error * self.error_units(reference.fmt)
        allowed = np.fmax(here, np.minimum(elsewhere, limit))
        if not (is_near | (errors <= allowed)).all():
            allowed = np.maximum(allowed, self._allowed_if_row_cancels())
        is_as_good = is_near | ((errors <= allowed) & np.isfinite(allowed))
        is_as_good |= same_values(got, self.baseline)
        return np.where(is_as_good, ErrorClass.AS_BASELINE, ErrorClass.OUTSIDE)

    def _allowed_if_row_cancels(self) -> Array:
        """A row may cancel in this kernel and not in the baseline, as in flash attention's dQ.

        It then errs as the large rows do. A row of zeros has no such excuse: it was never written.
        """
        neighbours, row_of = neighbourhoods(self.positions, self.tensor.shape)
        rows = self._reference.output.take(neighbours.ravel()).reshape(neighbours.shape)
        is_written = np.count_nonzero(rows, axis=1) > 0
        limit = thresholds.TIMES_THE_BASELINE * self._reference.worst_absolute
        allowed: Array = np.minimum(self._noise_of_large_rows(), limit) * is_written[row_of]
        return allowed


class BaselineReference(TensorReference):
    def __init__(
        self, got: Tensor, reference: Tensor, baseline: Tensor, fmt: Format, rounding: Rounding
    ) -> None:
        super().__init__(got, reference, fmt, rounding)
        self.bound = replace(
            self.bound, max_bias=thresholds.MAX_BIAS_BESIDE_BASELINE, is_guessed=False
        )
        if not fits(baseline, self.tensor.shape):
            raise InputError(f"Shapes do not match: {describe(got)}, but {describe(baseline)}.")
        self.baseline = replace(baseline, shape=self.tensor.shape)
        self.tensors.append(self.baseline)
        self.rel_l2 = self._baseline_error()
        if self.rel_l2 > thresholds.MAX_BASELINE_ERROR:
            raise InputError(
                f"The baseline is too far from the reference to judge by: {baseline.label} has a"
                f" relative L2 error of {rough(self.rel_l2)}. Both must be results of the same"
                " computation."
            )
        sample = self.random_sample
        absolute = np.abs(self.baseline.take(sample.positions) - sample.exact)
        in_units = absolute / sample.error_units(fmt)
        # The baseline's worst error in error units. Correct rounding alone errs by half of one.
        self.worst_error = float(in_units.max(initial=0.5, where=np.isfinite(in_units)))
        self.worst_absolute = float(absolute.max(initial=0, where=np.isfinite(absolute)))
        self.baseline_noise = self.noise_of(self.baseline)

    def _baseline_error(self) -> float:
        """Its relative L2 error, which is infinite if it has a NaN or an inf without cause."""
        error = size = 0.0
        may_overflow_from = thresholds.MIN_OVERFLOWING_SHARE * self.fmt.max_value
        for span in spans(0, self.tensor.count):
            exact = self.tensor.values(*span).astype(np.float64)
            trusted = self.baseline.values(*span)
            is_lost = np.isnan(trusted) | (np.isinf(trusted) & (abs(exact) < may_overflow_from))
            if (is_lost & np.isfinite(exact)).any():
                return np.inf
            errors = trusted - exact
            is_finite = np.isfinite(errors)
            error = np.hypot(error, norm(errors[is_finite]))
            size = np.hypot(size, norm(exact[is_finite]))
        return float(ratio(error, size)) if size or not error else np.inf

    def at(self, positions: Array) -> BaselineSample:
        return BaselineSample(self, positions)

    def baseline_record(self, rel_l2: float) -> Baseline:
        return Baseline(self.rel_l2, rel_l2 / self.rel_l2 if self.rel_l2 else None)
