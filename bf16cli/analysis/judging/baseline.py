"""`compare` with a baseline: the allowance comes from the errors of a trusted result."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from bf16cli.analysis.judging.compare import TensorExcerpt, TensorStandard
from bf16cli.analysis.judging.standard import Grade
from bf16cli.errors import InputError
from bf16cli.formats.arrays import Array, spacing
from bf16cli.formats.elements import Format
from bf16cli.formats.encoding import same_values
from bf16cli.formats.printing import rough
from bf16cli.formats.rounding import Rounding
from bf16cli.measures.sums import norm, ratio
from bf16cli.records.verdict import Baseline
from bf16cli.tensors.pairing import describe, fits
from bf16cli.tensors.tensor import Tensor, spans

# An element may err this many times the baseline's worst, each in proportion to its size. Twice,
# as in FlashAttention's tests, fails about one sound kernel in a hundred.
_TIMES_THE_WORST = 3
# Beyond this relative L2 error a baseline would pass an output of zeros.
_WORST_BASELINE = 0.4
# The baseline's worst error is sought in so many runs of so many neighbours. An element's size
# comes from its row, so scattered elements would each need a read.
_RUNS = _RUN_LENGTH = 256


def _drawn_runs(count: int) -> Array:
    if count <= _RUNS * _RUN_LENGTH:
        return np.arange(count)
    starts = np.random.default_rng(0).integers(count, size=(_RUNS, 1))
    return np.unique((starts + np.arange(_RUN_LENGTH)).clip(max=count - 1))


class BaselineExcerpt(TensorExcerpt):
    _standard: "BaselineStandard"

    @cached_property
    def baseline(self) -> Array:
        return self._standard.baseline.take(self.positions).astype(np.float64)

    def error_units(self, fmt: Format) -> Array:
        """In proportion to the sizes, but no finer than the subnormal values are."""
        return np.maximum(self._sizes * fmt.epsilon, spacing(np.zeros(1), fmt))

    def grades(self, got: Array) -> Array:
        units = self.error_units(self._standard.fmt)
        most = np.fmax(np.abs(self.baseline - self.exact), self._standard.worst_error * units)
        is_as_good = np.isfinite(got) & (np.abs(got - self.exact) <= _TIMES_THE_WORST * most)
        is_as_good = (is_as_good & np.isfinite(most)) | same_values(got, self.baseline)
        beyond = np.where(is_as_good, Grade.AS_BASELINE, Grade.OUTSIDE)
        return np.where(super().grades(got) == Grade.NOISE, Grade.NOISE, beyond)


class BaselineStandard(TensorStandard):
    def __init__(
        self, got: Tensor, reference: Tensor, baseline: Tensor, fmt: Format, rounding: Rounding
    ) -> None:
        super().__init__(got, reference, fmt, rounding)
        if not fits(baseline, self.reference.shape):
            raise InputError(f"Shapes do not match: {describe(got)}, but {describe(baseline)}.")
        self.baseline = replace(baseline, shape=self.reference.shape)
        self.tensors.append(self.baseline)
        self.rel_l2 = self._baseline_error()
        if self.rel_l2 > _WORST_BASELINE:
            raise InputError(
                f"The baseline is too far from the reference to judge by: its relative L2 error is"
                f" {rough(self.rel_l2)}. Both must be results of the same computation."
            )
        excerpt = self.at(_drawn_runs(got.count))
        errors = np.abs(excerpt.baseline - excerpt.exact) / excerpt.error_units(fmt)
        # In error units. Correct rounding alone errs by half of one.
        self.worst_error = float(errors.max(initial=0.5, where=np.isfinite(errors)))

    def _baseline_error(self) -> float:
        error = size = 0.0
        for span in spans(0, self.reference.count):
            exact = self.reference.values(*span).astype(np.float64)
            errors = self.baseline.values(*span) - exact
            is_finite = np.isfinite(errors)
            error = np.hypot(error, norm(errors[is_finite]))
            size = np.hypot(size, norm(exact[is_finite]))
        return float(ratio(error, size)) if size or not error else np.inf

    def at(self, positions: Array) -> BaselineExcerpt:
        return BaselineExcerpt(self, positions)

    def record(self, rel_l2: float) -> Baseline:
        return Baseline(self.rel_l2, rel_l2 / self.rel_l2 if self.rel_l2 else None)
