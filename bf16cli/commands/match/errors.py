"""The errors of one result, and the bounds that the noise of the reference sets for them."""

import math
from collections.abc import Iterator
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bf16cli.commands.check.record import Reason
from bf16cli.commands.match import thresholds
from bf16cli.commands.match.expectation import Expectation, difference
from bf16cli.commands.match.groups import Failure, deviations_allowed, failure_in_groups
from bf16cli.commands.match.results import ByResult, Key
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


def count_above(values: Tensor, bounds: Tensor) -> int:
    """NumPy compares and counts several times as fast as PyTorch does."""
    return int(np.count_nonzero(values.numpy() > bounds.numpy()))


def norm(values: Tensor) -> float:
    """The L2 norm of f32 values. It is summed in f64 only if their squares need its range."""
    flat = values.numpy().ravel("K")
    with np.errstate(all="ignore"):
        squares = float(np.square(flat).sum())
    if 2.0**-64 < squares < math.inf:
        return math.sqrt(squares)
    return float(torch.linalg.vector_norm(values, dtype=torch.float64))


class _Noise(NamedTuple):
    # The counts of samples and of loud runs that it was measured from.
    runs: tuple[int, int]
    sigma: Tensor
    bound: Tensor


class Errors:
    """One result of the kernel, beside its exact value. All tensors are f32, on the CPU.

    A method that takes `errors` judges those in place of the kernel's own.
    """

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
        self._noise: _Noise | None = None

    def _errors(self) -> Tensor:
        got, dtype = self.got, self.got.dtype
        if not self.is_float:
            return (got.long() - self.exact.long()).float()
        errors = difference(got.float(), self.exact32)
        if dtype.itemsize > 2 or math.isfinite(errors.sum()):
            return errors
        # An overflow stands for any value beyond the format's end.
        end = torch.finfo(dtype).max
        is_overflow = got.float().isinf() & self.exact32.isfinite()
        least = (self.exact32.abs().clamp(min=end) + self.ulp / 2).copysign(got.float())
        return torch.where(is_overflow, least.nan_to_num() - self.exact32, errors)

    def part_of(self, by_result: ByResult) -> Tensor:
        """This result's tensor. It is zero for one that only the kernel changes."""
        return by_result[self.key] if self.key in by_result else torch.zeros_like(self.errors)

    def excess(self, errors: Tensor | None = None) -> Tensor:
        """By how much each error exceeds that of storing the exact value. It may be negative."""
        return (self.errors if errors is None else errors).abs().sub_(self.half_ulp)

    def excuse(self, effect: Tensor) -> None:
        """Takes a known and accepted effect out of the errors."""
        self.errors = self.errors - effect
        self.excused = self.excused + effect.abs()

    def relative(self, sizes: Tensor) -> float:
        """Their L2 norm, over that of the exact values. Only finite ones count."""
        error, size = norm(sizes), norm(self.exact32)
        if not math.isfinite(size):
            is_finite = self.exact32.isfinite()
            error, size = (norm(each.where(is_finite, 0)) for each in (sizes, self.exact32))
        return error / size if size else math.inf if error else 0.0

    def passing_error(self, is_rounded: bool) -> float:
        """About the largest relative L2 error that would have passed."""
        if not is_rounded:
            return self.relative(self.f32_bound())
        is_few = self.errors.numel() < thresholds.MIN_GROUP
        return self.relative(self.usual_bound if is_few else self.sigma * thresholds.MAX_RMS)

    # --- Against the errors of f32 arithmetic ---

    @cached_property
    def floor(self) -> float:
        """An error that is too small to matter anywhere, as that of exp in its tail is."""
        if not self.is_float:
            return 0.0
        if self.expectation.is_plain_arithmetic:
            return _TINY
        odd_stride = 1 + 2 * (self.exact32.numel() // (2 * _SIZED))
        some = self.exact32.flatten()[::odd_stride].abs()
        sizes = some[some.isfinite() & (some > 0)]
        return _TINY + (thresholds.FLOOR * float(sizes.median()) if len(sizes) else 0)

    def f32_bound(self, places: Tensor | None = None) -> Tensor:
        """The most that f32 arithmetic explains, in the runs so far. `places` are flat indexes."""
        seen = self.part_of(self.expectation.f32_error)
        times = thresholds.TIMES_THE_F32_ERROR if self.is_float else 1
        return ((seen if places is None else seen.take(places)) * times).add_(self.floor)

    def beyond_f32(self, errors: Tensor | None = None) -> Tensor:
        return self.excess(errors) > self.f32_bound()

    @cached_property
    def _suspects(self) -> tuple[Tensor, Tensor]:
        """The places that were beyond the f32 bound when it was last tried, and their excess."""
        excess = self.excess()
        places = torch.from_numpy(np.flatnonzero(excess.numpy() > self.f32_bound().numpy()))
        return places, excess.take(places)

    def is_beyond_f32(self) -> bool:
        """A run can only widen the bound, so each call tries only what the last one left."""
        places, excess = self._suspects
        left = torch.from_numpy(np.flatnonzero(excess.numpy() > self.f32_bound(places).numpy()))
        self._suspects = places.take(left), excess.take(left)
        return bool(len(left))

    def is_far_beyond_f32(self) -> bool:
        """Whether more runs could not widen the bound enough."""
        places, excess = self._suspects
        far = count_above(excess, self.f32_bound(places).mul_(thresholds.FAR_BEYOND_F32))
        # After one run, a bound is that much too small by chance in under 1 element of 250.
        return far > max(16, self.errors.numel() / 20)

    def slack_bound(self) -> Tensor:
        """The f32 bound for what is left of the errors once a fitted effect is taken out.

        The effect's size is a little off, and it may have moved a value to where ULPs are larger.
        """
        coarser = ulp(self.got.float(), self.got.dtype).sub_(self.ulp).clamp_(min=0)
        return self.f32_bound().add_(self.ulp, alpha=thresholds.FIT_SLACK).add_(coarser, alpha=0.5)

    # --- Against the errors of rounding each step ---

    def samples(self) -> Iterator[Tensor]:
        return (self.part_of(sample).float() for sample in self.expectation.samples)

    @property
    def sigma(self) -> Tensor:
        """The rms error of a kernel that rounds its steps, or the size of a jump that it makes."""
        return self._current_noise().sigma

    @property
    def usual_bound(self) -> Tensor:
        """The largest error of such a kernel."""
        return self._current_noise().bound

    def _current_noise(self) -> _Noise:
        runs = len(self.expectation.samples), self.expectation.loud_runs
        if not self._noise or self._noise.runs != runs:
            self._noise = _Noise(runs, *self._measure_noise())
        return self._noise

    def _measure_noise(self) -> tuple[Tensor, Tensor]:
        expectation, f32_bound = self.expectation, self.f32_bound()
        runs = len(expectation.samples)
        spacing = self.ulp if self.is_float else torch.ones_like(self.ulp)
        # In these units no square overflows or vanishes.
        unit = f32_bound + spacing
        squares = torch.zeros_like(unit)
        for sample in self.samples():
            squares.addcmul_(sample.div_(unit), sample)
        rms = squares.div_(runs).sqrt_().mul_(unit)
        floor = self.floor * thresholds.USUAL_FLOOR_GAIN
        if self.is_float:
            bound = (rms + floor).mul_(deviations_allowed(rms.numel(), runs))
        else:
            # An integer may be off by as much as it was seen to be.
            bound = reduce(torch.maximum, map(torch.abs, self.samples()), torch.zeros_like(rms))
        if expectation.loud_runs:
            loud = self.part_of(expectation.loud_error)
            bound = torch.maximum(bound, loud * thresholds.TIMES_THE_LOUD_ERROR)
            rms = torch.where(loud > thresholds.JUMP_RATIO * rms, loud, rms)
        of_storing = (spacing / math.sqrt(12)).add_(floor)
        return torch.hypot(rms, of_storing), torch.maximum(bound, f32_bound)

    def failure(self, errors: Tensor | None = None, margin: float = 1) -> Failure | None:
        """The first test that the errors fail, if the noise is taken `margin` times."""
        errors = self.errors if errors is None else errors
        # The second half of an ULP is for a kernel that rounds twice, first to its own grid.
        excess, bound = self.excess(errors).sub_(self.half_ulp), self.usual_bound * margin
        if count_above(excess, bound):
            return Failure(Reason.DISTANCE, excess > bound)
        return failure_in_groups(
            (errors / self.sigma).div_(margin),
            self.exact32.sign(),
            lambda: (sample.div_(self.sigma) for sample in self.samples()),
            len(self.expectation.samples),
        )
