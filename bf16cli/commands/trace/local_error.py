"""Splits the error of one op's results by who made it, and keeps what its derivative needs."""

import math
from collections.abc import Container
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from torch import Tensor
from torch.linalg import vector_norm

from bf16cli.commands.trace.blame import GROSS_HARM, rounding_error
from bf16cli.commands.trace.calls import Call
from bf16cli.commands.trace.shadow import Shadowed
from bf16cli.commands.trace.tape import Operand, Site
from bf16cli.commands.trace.values import NARROW, distance, finite_part, is_plain, sample, widened

# These only move values, so they have no error of their own.
_MOVING = {"embedding", "index", "index_select", "gather", "cat", "stack", "clone", "repeat"}
# The derivative of these is the same everywhere.
_LINEAR = _MOVING | {"add", "sub", "rsub", "neg", "sum", "mean", "cumsum", "copy", "to_copy"}
# For these the derivative at the midpoint is exact, however large the error is.
_BILINEAR = {"mul", "mm", "bmm", "addmm", "baddbmm", "convolution"}
# A result has jumped where it moved this many times as far as its argument.
_JUMP = 2
# Past this relative error a derivative is too rough a guide.
_FAR = 0.05
# For a weight of this size, making its op once more is cheaper than its gradient.
_LARGE = 1 << 14


@dataclass
class Versions:
    """An op's results in f32, as the errors of its arguments are let in one kind after another."""

    shadow: list[Tensor]
    # With their errors, except for the cast of a large weight and for NaN and inf.
    carried: list[Tensor]
    # With that weight's cast too.
    with_cast: list[Tensor]
    # With NaN and inf too: on the real arguments.
    with_all: list[Tensor]


class Measured(NamedTuple):
    """What was found in one result."""

    # The errors that enter the run here, and who answers for each.
    errors: list[tuple[Site, Tensor]]
    # Where it is NaN or inf though its shadow is not, and the site at which that began.
    lost: Tensor | None = None
    origin: Site | None = None


class Measurement:
    """For each tensor argument, `held` has its shadow and `casts` the site of its cast, or None."""

    def __init__(
        self,
        site: Site,
        call: Call,
        inputs: list[Tensor],
        held: list[Shadowed | None],
        casts: list[Site | None],
        dtype: Any,
    ) -> None:
        self._site, self._call, self._inputs, self._casts = site, call, inputs, casts
        self._dtype = dtype
        self._held = {number: shadowed for number, shadowed in enumerate(held) if shadowed}
        blocks = [shadowed.place.block for shadowed in self._held.values()]
        site.sources = [
            casts[n] or shadowed.place.block.writer for n, shadowed in self._held.items()
        ]
        self._origin = next((block.origin for block in blocks if block.origin), None)
        site.gets_not_finite = self._origin is not None
        large = [
            number
            for number, cast in enumerate(casts)
            if cast and cast.op == "weight" and inputs[number].numel() >= _LARGE
        ]
        # The number of the argument that is a large cast weight, if there is one.
        self._weight = large[0] if large else None
        self._widened: dict[int, Tensor] = {}
        # Where the op made NaN or inf of finite arguments, without overflowing.
        self.spoiled: Tensor | None = None

    def _wide(self, number: int) -> Tensor:
        if number not in self._widened:
            self._widened[number] = widened(self._inputs[number])
        return self._widened[number]

    def _exact(self, number: int) -> Tensor:
        return self._held[number].exact if number in self._held else self._wide(number)

    def _finite(self, number: int) -> Tensor:
        """The real argument, with its shadow's values in place of NaN and inf."""
        values = self._wide(number)
        if number in self._held and self._held[number].place.block.origin:
            return values.where(values.isfinite(), self._exact(number))
        return values

    def versions(self, results: list[Tensor]) -> Versions:
        call, numbers = self._call, range(len(self._inputs))
        shadow = call.on([self._exact(number) for number in numbers])
        if len(shadow) != len(results):
            raise ValueError("The op has other results in f32.")
        rounds = any(tensor.dtype in NARROW for tensor in results) and call.name not in _MOVING
        if not self._held:
            with_all = shadow
        elif rounds or not call.traits.is_builtin or call.name == "bit-cast":
            with_all = call.on([self._wide(number) for number in numbers])
        else:
            with_all = [widened(tensor) for tensor in results]
        with_cast = call.on([self._finite(n) for n in numbers]) if self._origin else with_all
        carried = with_cast
        if self._weight is not None:
            values = [self._exact(n) if n == self._weight else self._finite(n) for n in numbers]
            carried = call.on(values) if len(self._held) > 1 else shadow
        return Versions(shadow, carried, with_cast, with_all)

    def measure(self, number: int, result: Tensor, versions: Versions) -> Measured:
        site, values = self._site, widened(result)
        shadow, with_all = versions.shadow[number], versions.with_all[number]
        with_cast, errors = versions.with_cast[number], []
        own = values - with_all
        own_size = float(vector_norm(own))
        is_finite = math.isfinite(own_size) and not self._origin
        own = own if is_finite else finite_part(own)
        if own_size:
            errors.append((site, own))
        if site.exact is None or (own_size and not site.drift):
            site.dtype, site.exact, site.rounded = result.dtype, sample(with_all), sample(values)
        site.drift = max(site.drift, distance(values, shadow))
        if self._weight is not None and (cast := self._casts[self._weight]):
            effect = with_cast - versions.carried[number]
            errors.append((cast, effect if is_finite else finite_part(effect)))
        if is_finite:
            if self._call.name.startswith("clamp") and own_size:
                # A clamp that guards f16 hides an overflow.
                site.note_overflow(with_all, with_all.abs() > values.abs().max())
            return Measured(errors)
        if self._origin:
            errors.append((self._origin, finite_part(values - with_cast - own)))
        lost = shadow.isfinite() & ~values.isfinite()
        if not lost.any():
            return Measured(errors)
        site.note_overflow(with_all, lost & with_all.isfinite())
        if self._origin and (lost & ~with_all.isfinite()).any():
            return Measured(errors, lost, self._origin)
        if not site.overflows:
            self.spoiled = lost
        return Measured(errors, lost, site)

    @cached_property
    def _is_far(self) -> bool:
        """Whether a derivative would not tell what the arguments' errors do to the results.

        Ask only after `measure`, which finds the drift.
        """
        call, site = self._call, self._site
        if call.name in _LINEAR or call.name in _BILINEAR:
            return False
        drift = max(place.drift for place in (site, *site.sources))
        return drift > _FAR or call.has_jumps or not call.traits.is_builtin

    def carried(self, number: int, versions: Versions) -> Tensor | None:
        """What the arguments' errors do to a result, if a derivative would not tell."""
        if not self._is_far:
            return None
        return finite_part(versions.carried[number] - versions.shadow[number])

    def jumps(self, carried: Tensor) -> Tensor | None:
        """Where an ordinary error takes the argument across a jump of the op, if it does.

        That is a flipped decision, and no fault of whichever rounding tipped the value over. An
        argument that is further off has a fault before it, which keeps the blame.
        """
        if not self._call.has_jumps or list(self._held) != [0]:
            return None
        argument, exact = self._finite(0), self._exact(0)
        has_jumped = carried.abs() > _JUMP * (argument - exact).abs()
        is_ordinary = distance(argument, exact) <= GROSS_HARM * rounding_error(self._dtype)
        return has_jumped if is_ordinary and has_jumped.any() else None

    def operands(self, stored: Container[Any]) -> tuple[list[Operand], list[Tensor]]:
        """The arguments that bring an error, and a value of every argument to differentiate at."""
        operands, midpoint, name = [], [], self._call.name
        is_linear = name in _LINEAR or (name in _BILINEAR and self._weight is not None)
        needs_difference = self._is_far or self.spoiled is not None
        for number, tensor in enumerate(self._inputs):
            if number == self._weight:
                midpoint.append(self._exact(number))
            elif number not in self._held:
                # The model may yet overwrite an index or a mask.
                is_stored = is_plain(tensor) and tensor.untyped_storage() in stored
                midpoint.append(tensor if is_stored else tensor.clone())
            else:
                exact, cast = self._exact(number), self._casts[number]
                operand = Operand(number, self._held[number].place, cast=cast)
                if cast or needs_difference:
                    operand.difference = finite_part(self._finite(number) - exact)
                operands.append(operand)
                if is_linear:
                    # Any value gives the same derivative, so no memory is spent on one.
                    midpoint.append(exact.new_zeros(()).expand(exact.shape))
                else:
                    midpoint.append(exact.mul(0.5).add_(self._finite(number), alpha=0.5))
        return operands, midpoint

    def spoiling_slopes(self, operands: list[Operand]) -> list[tuple[Operand, Tensor]]:
        """Slopes that share out the arguments' relative errors, where they made NaN or inf."""
        assert self.spoiled is not None
        found = []
        for operand in operands:
            assert operand.difference is not None
            exact = self._exact(operand.number)
            weights = finite_part(operand.difference / exact / exact)
            if self._call.traits.is_pointwise:
                weights = (weights * self.spoiled).sum_to_size(exact.shape)
            found.append((operand, weights))
        total = sum((weights * operand.difference).sum() for operand, weights in found)
        return [(operand, finite_part(weights / total)) for operand, weights in found]
