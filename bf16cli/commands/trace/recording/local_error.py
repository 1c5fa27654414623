"""Splits the error of one op's results by its source, and keeps what the op's derivative needs."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from torch import Tensor
from torch.linalg import vector_norm

from bf16cli.commands.trace import thresholds
from bf16cli.commands.trace.recording.tape import TapeOperand, provenance
from bf16cli.commands.trace.sites import Site, rounding_error, sample
from bf16cli.dispatch.listener import ShadowedOp
from bf16cli.dispatch.shadow_run import BIT_CAST
from bf16cli.dispatch.values import NARROW, distance, finite_part, widened

# These only move values, so they have no local error.
_MOVING = {"embedding", "index", "index_select", "gather", "cat", "stack", "clone", "repeat"}
# The derivative of these is the same everywhere.
_LINEAR = _MOVING | {"add", "sub", "rsub", "neg", "sum", "mean", "cumsum", "copy", "to_copy"}
# For these the derivative at the midpoint is exact, however large the error is.
_BILINEAR = {"mul", "mm", "bmm", "addmm", "baddbmm", "convolution"}
# From this many elements on, the effect of a weight's cast is found by repeating its op once more.
# That gives the same share as the weight's gradient would, and takes less time and memory.
_LARGE_WEIGHT = 1 << 14


@dataclass
class ResultVersions:
    """An op's results in f32, as the errors of its arguments are added one kind after another."""

    # With none of them.
    shadow: list[Tensor]
    # With all but the cast of a large weight, and NaN and inf.
    with_errors: list[Tensor]
    # With that weight's cast too.
    with_cast: list[Tensor]
    # With NaN and inf too, which is to say on the real arguments.
    with_all: list[Tensor]


class ResultErrors(NamedTuple):
    # The errors that enter the run in this result, each with the site that caused it.
    errors: list[tuple[Site, Tensor]]
    # Marks where it is NaN or inf though its shadow is not, and the site at which that began.
    not_finite: Tensor | None = None
    origin: Site | None = None


class OpMeasurement:
    """Measures one op and fills in its site. `casts` has each input's cast site, or None."""

    def __init__(self, site: Site, op: ShadowedOp, casts: list[Site | None], dtype: Any) -> None:
        self._site, self._op, self._call, self._casts, self._dtype = site, op, op.call, casts, dtype
        # By their numbers, the inputs that have a shadow.
        self._shadowed = {n: provenance(s) for n, s in enumerate(op.input_shadows) if s}
        site.sources = [casts[n] or source.writer for n, source in self._shadowed.items()]
        origins = (source.not_finite_origin for source in self._shadowed.values())
        self._origin = next(filter(None, origins), None)
        site.reads_not_finite = self._origin is not None
        large_weights = (
            number
            for number, cast in enumerate(casts)
            if cast and cast.op == "weight" and op.inputs[number].numel() >= _LARGE_WEIGHT
        )
        # The number of the input that is a large cast weight, if there is one.
        self._weight = next(large_weights, None)
        # Marks where the op made NaN or inf of finite arguments without overflowing, as 0/0 does.
        self.invalid: Tensor | None = None

    def _finite_input(self, number: int) -> Tensor:
        """The real argument, with its shadow's values in place of NaN and inf."""
        values = self._op.widened_input(number)
        if number in self._shadowed and self._shadowed[number].not_finite_origin:
            return values.where(values.isfinite(), self._op.wide_input(number))
        return values

    def versions(self) -> ResultVersions:
        op, call, numbers = self._op, self._call, range(len(self._op.inputs))
        rounds = any(tensor.dtype in NARROW for tensor in op.results) and call.name not in _MOVING
        if not self._shadowed:
            with_all = op.wide_results
        elif rounds or not call.traits.is_builtin or call.name == BIT_CAST:
            with_all = call.repeat(
                [op.widened_input(number) for number in numbers], like=op.results
            )
        else:
            with_all = [widened(tensor) for tensor in op.results]
        with_cast = with_all
        if self._origin:
            with_cast = call.repeat(
                [self._finite_input(number) for number in numbers], like=op.results
            )
        with_errors = with_cast
        if self._weight is not None:
            values = [
                op.wide_input(n) if n == self._weight else self._finite_input(n) for n in numbers
            ]
            with_errors = (
                call.repeat(values, like=op.results) if len(self._shadowed) > 1 else op.wide_results
            )
        return ResultVersions(op.wide_results, with_errors, with_cast, with_all)

    def errors(self, number: int, versions: ResultVersions) -> ResultErrors:
        site, result = self._site, self._op.results[number]
        values, shadow = widened(result), versions.shadow[number]
        with_all, with_cast = versions.with_all[number], versions.with_cast[number]
        local = values - with_all
        local_size = float(vector_norm(local))
        is_finite = math.isfinite(local_size) and not self._origin
        local = local if is_finite else finite_part(local)
        errors = [(site, local)] if local_size else []
        # Of several results, the first that has an error is sampled, or else one that is far off.
        is_far_off = number and local_size > thresholds.MAX_ERROR_FOR_DERIVATIVE * vector_norm(
            with_all
        )
        if site.exact is None or (local_size and not site.accumulated_error) or is_far_off:
            site.dtype, site.exact, site.rounded = result.dtype, sample(with_all), sample(values)
        site.accumulated_error = max(site.accumulated_error, distance(values, shadow))
        if self._weight is not None and (cast := self._casts[self._weight]):
            effect = with_cast - versions.with_errors[number]
            errors.append((cast, effect if is_finite else finite_part(effect)))
        if is_finite:
            if self._call.name.startswith("clamp") and local_size:
                # A clamp that guards f16 hides an overflow.
                site.note_overflow(with_all, with_all.abs() > values.abs().max())
            return ResultErrors(errors)
        if self._origin:
            errors.append((self._origin, finite_part(values - with_cast - local)))
        not_finite = shadow.isfinite() & ~values.isfinite()
        if not not_finite.any():
            return ResultErrors(errors)
        return ResultErrors(errors, not_finite, self._origin_of(not_finite, with_all))

    def _origin_of(self, not_finite: Tensor, with_all: Tensor) -> Site:
        """The site at which a result's NaN and inf began: an earlier one, or else this one."""
        self._site.note_overflow(with_all, not_finite & with_all.isfinite())
        if self._origin and (not_finite & ~with_all.isfinite()).any():
            return self._origin
        if not self._site.overflows:
            self.invalid = not_finite
        return self._site

    @cached_property
    def _needs_secant(self) -> bool:
        """Whether a derivative would not tell what the arguments' errors do to the results.

        Read it only after `errors`, which finds the accumulated error.
        """
        call, site = self._call, self._site
        if call.name in _LINEAR or call.name in _BILINEAR:
            return False
        largest = max(each.accumulated_error for each in (site, *site.sources))
        is_far = largest > thresholds.MAX_ERROR_FOR_DERIVATIVE
        return is_far or call.has_jumps or not call.traits.is_builtin

    def propagated(self, number: int, versions: ResultVersions) -> Tensor | None:
        """What the arguments' errors do to a result, if a derivative would not tell."""
        if not self._needs_secant:
            return None
        return finite_part(versions.with_errors[number] - versions.shadow[number])

    def jumps(self, propagated: Tensor) -> Tensor | None:
        """Marks where an ordinary error takes the argument across a jump of the op, if it does.

        That is a flipped decision, and no fault of the rounding that tipped the value over. If the
        argument is further off, there is a fault before this op, and that keeps the blame.
        """
        if not self._call.has_jumps or list(self._shadowed) != [0]:
            return None
        argument, shadow = self._finite_input(0), self._op.wide_input(0)
        has_jumped = propagated.abs() > thresholds.JUMP_FACTOR * (argument - shadow).abs()
        ordinary = thresholds.GROSS_ROUNDINGS * rounding_error(self._dtype)
        return has_jumped if distance(argument, shadow) <= ordinary and has_jumped.any() else None

    def operands(self) -> tuple[list[TapeOperand], list[Tensor]]:
        """The arguments that bring an error, and a value of every argument to differentiate at."""
        op, name, operands, midpoint = self._op, self._call.name, [], []
        is_linear = name in _LINEAR or (name in _BILINEAR and self._weight is not None)
        needs_difference = self._needs_secant or self.invalid is not None
        for number, (tensor, shadow) in enumerate(zip(op.inputs, op.input_shadows, strict=True)):
            if shadow is None:
                # The model may yet overwrite an index or a mask.
                midpoint.append(tensor if op.is_stored(number) else tensor.clone())
            elif number == self._weight:
                midpoint.append(shadow.values)
            else:
                wide = shadow.values
                operand = TapeOperand(number, shadow.view, cast=self._casts[number])
                if operand.cast or needs_difference:
                    operand.difference = finite_part(self._finite_input(number) - wide)
                operands.append(operand)
                if is_linear:
                    # Any value gives the same derivative, so no memory is spent on one.
                    midpoint.append(wide.new_zeros(()).expand(wide.shape))
                else:
                    midpoint.append(wide.mul(0.5).add_(self._finite_input(number), alpha=0.5))
        return operands, midpoint

    def gradients_of_invalid(self, operands: list[TapeOperand]) -> list[tuple[TapeOperand, Tensor]]:
        """Gradients that blame the `invalid` results on the relative errors of the arguments.

        A NaN has no derivative. So each element of an argument gets a share in proportion to the
        square of its relative error, and the shares add up to 1.
        """
        assert self.invalid is not None
        found = []
        for operand in operands:
            assert operand.difference is not None
            shadow = self._op.wide_input(operand.number)
            weights = finite_part(operand.difference / shadow / shadow)
            if self._call.traits.is_pointwise:
                weights = (weights * self.invalid).sum_to_size(shadow.shape)
            found.append((operand, weights))
        total = sum((weights * operand.difference).sum() for operand, weights in found)
        return [(operand, finite_part(weights / total)) for operand, weights in found]
