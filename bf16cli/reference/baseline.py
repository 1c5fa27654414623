"""`compare` with a baseline: the allowance comes from the errors of a trusted result."""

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
from bf16cli.reference.base import ErrorClass
from bf16cli.reference.tensor import TensorReference, TensorSample
from bf16cli.report.records import Baseline
from bf16cli.stats.sums import norm, ratio
from bf16cli.stats.typical_size import neighbourhoods
from bf16cli.tensors.pairing import describe, fits
from bf16cli.tensors.tensor import Tensor, spans

# An element may err this many times the baseline's worst, each in proportion to its size. Twice,
# as in FlashAttention's tests, fails about one sound kernel in a hundred.
_TIMES_THE_WORST = 3
# Beyond this relative L2 error a baseline would pass an output of zeros.
_WORST_BASELINE = 0.4


class BaselineSample(TensorSample):
    _reference: "BaselineReference"

    @cached_property
    def baseline(self) -> Array:
        return self._reference.baseline.take(self.positions).astype(np.float64)

    def error_units(self, fmt: Format) -> Array:
        """In proportion to the sizes, but no finer than the subnormal values are."""
        return np.maximum(self.sizes * fmt.epsilon, spacing(np.zeros(1), fmt))

    def bias_units(self, fmt: Format) -> Array:
        units = super().bias_units(fmt)
        errors = np.abs(self.baseline - self.exact) / units
        scaled: Array = units * max(1, float(np.median(np.append(errors[np.isfinite(errors)], 0))))
        return scaled

    def framework_results(self) -> Iterator[Array]:
        yield self.baseline

    def _of_a_cancelled_row(self) -> Array:
        """A row may cancel in this kernel and not in the baseline, as in flash attention's dQ.

        It then errs as the large rows do. A row of zeros was never written.
        """
        around, which = neighbourhoods(self.positions, self.tensor.shape)
        rows = self._reference.output.take(around.ravel()).reshape(around.shape)
        is_written = np.count_nonzero(rows, axis=1) > 0
        most = _TIMES_THE_WORST * self._reference.worst_absolute
        allowed: Array = np.minimum(self._shown_in_large_rows(), most) * is_written[which]
        return allowed

    def _beyond_noise(self, got: Array, is_near: Array) -> Array:
        reference, errors = self._reference, np.abs(got - self.exact)
        shown = np.maximum(self._shown(), reference.baseline_noise.allowed(self.exact, self.sizes))
        most = _TIMES_THE_WORST * reference.worst_error * self.error_units(reference.fmt)
        allowed = np.fmax(
            _TIMES_THE_WORST * np.abs(self.baseline - self.exact), np.minimum(shown, most)
        )
        if not (is_near | (errors <= allowed)).all():
            allowed = np.maximum(allowed, self._of_a_cancelled_row())
        is_as_good = is_near | ((errors <= allowed) & np.isfinite(allowed))
        is_as_good |= same_values(got, self.baseline)
        return np.where(is_as_good, ErrorClass.AS_BASELINE, ErrorClass.OUTSIDE)


class BaselineReference(TensorReference):
    # A rounding early in a deep computation moves the whole result. In SmolLM2's gradients of
    # weights, that takes up to 0.14 of the baseline's error beyond chance.
    most_bias = 0.25

    def __init__(
        self, got: Tensor, reference: Tensor, baseline: Tensor, fmt: Format, rounding: Rounding
    ) -> None:
        super().__init__(got, reference, fmt, rounding)
        if not fits(baseline, self.tensor.shape):
            raise InputError(f"Shapes do not match: {describe(got)}, but {describe(baseline)}.")
        self.baseline = replace(baseline, shape=self.tensor.shape)
        self.tensors.append(self.baseline)
        self.rel_l2 = self._baseline_error()
        if self.rel_l2 > _WORST_BASELINE:
            raise InputError(
                f"The baseline is too far from the reference to judge by: {baseline.label} has a"
                f" relative L2 error of {rough(self.rel_l2)}. Both must be results of the same"
                " computation."
            )
        absolute = np.abs(self.baseline.take(self.drawn.positions) - self.drawn.exact)
        errors = absolute / self.drawn.error_units(fmt)
        # In error units. Correct rounding alone errs by half of one.
        self.worst_error = float(errors.max(initial=0.5, where=np.isfinite(errors)))
        self.worst_absolute = float(absolute.max(initial=0, where=np.isfinite(absolute)))
        self.baseline_noise = self.noise_of(self.baseline)

    def _baseline_error(self) -> float:
        error = size = 0.0
        for span in spans(0, self.tensor.count):
            exact = self.tensor.values(*span).astype(np.float64)
            trusted = self.baseline.values(*span)
            # Only near the format's end may a trusted result overflow.
            is_lost = np.isnan(trusted) | (
                np.isinf(trusted) & (2 * abs(exact) < self.fmt.max_value)
            )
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
