"""The errors of one result, and the bounds that the noise of the reference sets for them."""

import math
from collections.abc import Iterator
from functools import cached_property, reduce

import torch
from torch import Tensor

from bf16cli.commands.check.record import Reason
from bf16cli.commands.match import thresholds
from bf16cli.commands.match.expectation import ByResult, Expectation, difference
from bf16cli.commands.match.groups import Failure, deviations_allowed, failure_in_groups
from bf16cli.commands.match.results import Key
from bf16cli.dispatch.values import as_real, is_float8

# The smallest normal f32 value. Kernels may flush what is smaller.
_TINY = 2.0**-126
# A typical size is taken from at most about this many elements.
_SIZED = 4096


def ulp(values: Tensor, dtype: torch.dtype) -> Tensor:
    """The spacing of `dtype` at each f32 value. Integers are not rounded to, so theirs is 0."""
    if not dtype.is_floating_point:
        return torch.zeros_like(values)
    info = torch.finfo(dtype if dtype.itemsize <= 4 else torch.float32)
    binade = (values.view(torch.int32) & 0x7F800000).view(torch.float32)
    return binade.clamp_(info.tiny, 2.0**127).mul_(info.eps)


class Errors:
    """One result of the kernel, beside its exact value. All tensors are f32, on the CPU."""

    def __init__(self, expectation: Expectation, key: Key, got: Tensor, exact: Tensor) -> None:
        self.expectation, self.key, self.exact = expectation, key, exact
        self.got = as_real(got.detach()).cpu()
        self.is_float: bool = self.got.is_floating_point()
        self.exact32 = expectation.exact32[key] if key in expectation.exact32 else exact.float()
        self.ulp = ulp(self.exact32, self.got.dtype)
        self.errors = self._errors()
        # The reference has made its own cast to fp8, so storing its result costs nothing more.
        self.half_ulp = self.ulp * (0 if is_float8(self.got) else 0.5)
        # The size of what `excuse` has taken out.
        self.excused: Tensor | float = 0.0
        self._sigma: tuple[tuple[int, int], Tensor, Tensor] | None = None

    def _errors(self) -> Tensor:
        got, dtype = self.got, self.got.dtype
        if not self.is_float:
            return (got.long() - self.exact.long()).float()
        errors = difference(got.float(), self.exact32)
        if errors.sum().isfinite() or dtype.itemsize > 2:
            return errors
        # An overflow stands for any value beyond the format's end.
        end = torch.finfo(dtype).max
        is_overflow = got.float().isinf() & self.exact32.isfinite()
        least = (self.exact32.abs().clamp(min=end) + self.ulp / 2).copysign(got.float())
        return torch.where(is_overflow, least.nan_to_num() - self.exact32, errors)

    @cached_property
    def floor(self) -> float:
        """An error that is too small to matter anywhere, as that of exp in its tail is."""
        if not self.is_float or self.expectation.is_plain_arithmetic:
            return _TINY if self.is_float else 0.0
        some = self.exact32.flatten()[:: 1 + 2 * (self.exact32.numel() // (2 * _SIZED))].abs()
        sizes = some[some.isfinite() & (some > 0)]
        return _TINY + (thresholds.FLOOR * float(sizes.median()) if len(sizes) else 0)

    def part_of(self, by_result: ByResult) -> Tensor:
        """It is zero for a tensor that only the kernel changes."""
        return by_result[self.key] if self.key in by_result else torch.zeros_like(self.errors)

    def f32_bound(self) -> Tensor:
        times = thresholds.TIMES_THE_F32_ERROR if self.is_float else 1
        return (self.part_of(self.expectation.f32_error) * times).add_(self.floor)

    def excess(self, errors: Tensor | None = None) -> Tensor:
        """By how much each error exceeds that of storing the exact value. It may be negative."""
        return (self.errors if errors is None else errors).abs().sub_(self.half_ulp)

    def beyond_f32(self, errors: Tensor | None = None) -> Tensor:
        return self.excess(errors) > self.f32_bound()

    def is_far_beyond_f32(self) -> bool:
        """Whether more runs could not widen the bound enough."""
        is_far = self.excess() > self.f32_bound().mul_(thresholds.FAR_BEYOND_F32)
        # After one run, a bound is that much too small by chance in under 1 element of 250.
        return int(is_far.count_nonzero()) > max(16, is_far.numel() / 20)

    def passing_error(self, is_rounded: bool) -> float:
        """About the largest relative L2 error that would have passed."""
        if not is_rounded:
            return self.relative(self.f32_bound())
        is_few = self.errors.numel() < thresholds.MIN_GROUP
        return self.relative(self.usual_bound if is_few else self.sigma * thresholds.MAX_RMS)

    def excuse(self, effect: Tensor) -> None:
        """Takes a known and accepted effect out of the errors."""
        self.errors = self.errors - effect
        self.excused = self.excused + effect.abs()

    def relative(self, sizes: Tensor) -> float:
        """Their L2 norm, over that of the exact values. Only finite ones count."""
        is_finite = self.exact32.isfinite()
        error, size = (
            float(torch.linalg.vector_norm(each.where(is_finite, 0), dtype=torch.float64))
            for each in (sizes, self.exact32)
        )
        return error / size if size else math.inf if error else 0.0

    def samples(self) -> Iterator[Tensor]:
        return (self.part_of(sample).float() for sample in self.expectation.samples)

    def _measure_noise(self) -> tuple[Tensor, Tensor]:
        expectation, f32_bound = self.expectation, self.f32_bound()
        runs = len(expectation.samples)
        # In these units no square overflows or vanishes.
        unit = f32_bound + (self.ulp if self.is_float else 1)
        squares = torch.zeros_like(unit)
        for sample in self.samples():
            squares.addcmul_(sample.div_(unit), sample)
        rms = squares.div_(runs).sqrt_().mul_(unit)
        floor = self.floor * thresholds.USUAL_FLOOR_GAIN
        if self.is_float:
            bound = (rms + floor) * deviations_allowed(rms.numel(), runs)
        else:
            # An integer may be off by as much as it was seen to be.
            bound = reduce(torch.maximum, map(torch.abs, self.samples()), torch.zeros_like(rms))
        if expectation.loud_runs:
            loud = self.part_of(expectation.loud_error)
            bound = torch.maximum(bound, loud * thresholds.TIMES_THE_LOUD_ERROR)
            rms = torch.where(loud > thresholds.JUMP_RATIO * rms, loud, rms)
        of_storing = (self.ulp if self.is_float else unit.fill_(1)) / math.sqrt(12) + floor
        return torch.hypot(rms, of_storing), torch.maximum(bound, f32_bound)

    def _measured(self) -> tuple[Tensor, Tensor]:
        state = len(self.expectation.samples), self.expectation.loud_runs
        if not self._sigma or self._sigma[0] != state:
            self._sigma = (state, *self._measure_noise())
        return self._sigma[1:]

    @property
    def sigma(self) -> Tensor:
        """The rms error of a kernel that rounds its steps, or the size of a jump that it makes."""
        return self._measured()[0]

    @property
    def usual_bound(self) -> Tensor:
        return self._measured()[1]

    def failure(self, errors: Tensor | None = None, margin: float = 1) -> Failure | None:
        """The first test that these errors fail, if the noise is taken `margin` times."""
        errors = self.errors if errors is None else errors
        # The second half of an ULP is for a kernel that rounds twice, first to its own grid.
        is_far = self.excess(errors).sub_(self.half_ulp) > self.usual_bound * margin
        if is_far.any():
            return Failure(Reason.DISTANCE, is_far)
        scores = errors / self.sigma / margin
        return failure_in_groups(
            scores,
            self.exact32.sign(),
            lambda: (sample.div_(self.sigma) for sample in self.samples()),
            len(self.expectation.samples),
        )
