"""What happened at one step of a formula: the error that it adds, and the flags that it gets."""

import math
from functools import cached_property, reduce

import numpy as np

from bf16cli.commands.op import thresholds
from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.formats.arrays import Array
from bf16cli.formats.elements import F32, Format
from bf16cli.formats.encoding import same_values
from bf16cli.ops.parser import ROW_CALLS
from bf16cli.ops.primitives import PRIMITIVES
from bf16cli.report.ids import Id
from bf16cli.stats.sums import largest

# The flags, in the order of a report. Each but "nan" leads to a finding with the same id.
FLAGS = (
    Id.ABSORPTION,
    Id.CANCELLATION,
    Id.OVERFLOW,
    Id.UNDERFLOW,
    Id.INFINITY,
    "nan",
    Id.F64_CANCELLATION,
    Id.F64_OVERFLOW,
)

# Masks that broadcast to any shape.
NOWHERE, EVERYWHERE = np.zeros((1, 1), bool), np.ones((1, 1), bool)

_SUMS = ("add", "sub")
_ALGEBRAIC = ("div", "sqrt", "pow", "square", "round", "floor", "ceil")


def _fits_f32(values: Array) -> Array:
    fits: Array = values == values.astype(np.float32)
    return fits


@fast_dataclass
class StepValues:
    """Its arrays broadcast to (rows, columns): a constant is held once, and so is a row's total."""

    function: str
    # The step's value in the format, and in the reference.
    value: Array
    reference: Array
    # Its function in f64 on the operands that the format gave it, so without its own rounding.
    exact: Array
    operands: list["StepValues"]

    def _relative_error(self, values: Array) -> Array:
        error: Array = values - self.reference
        error /= self.reference
        np.abs(error, out=error)
        most = largest(error.ravel())
        if not most <= 1:
            np.fmin(error, 1, out=error)
        if math.isnan(most):
            error *= ~same_values(values, self.reference)
        return error

    @cached_property
    def error(self) -> Array:
        """The relative error so far. It is at most 1, which stands for 'no digit is right'."""
        return self._relative_error(self.value)

    @cached_property
    def passed_on(self) -> list[Array]:
        """The share of each operand's relative error that reaches this step's result."""
        if self.function in _SUMS:
            return [np.fmin(np.abs(each.reference / self.reference), 1) for each in self.operands]
        if not self.operands:
            return []
        most = reduce(np.maximum, (operand.error for operand in self.operands))
        return [np.fmin(self._relative_error(self.exact) / most, 1)] * len(self.operands)

    @cached_property
    def is_finite(self) -> bool:
        """If so, it has none of the flags for NaN and infinity. Huge values may give False."""
        return all(math.isfinite(np.vdot(x, x)) for x in (self.value, self.exact, self.reference))

    @cached_property
    def added(self) -> Array:
        """The error of this step's own rounding."""
        added: Array = self.value - self.exact
        return added if self.is_finite else np.where(same_values(self.value, self.exact), 0, added)

    def _any_operand(self, tests: list[Array]) -> Array:
        return reduce(np.logical_or, tests) if tests else NOWHERE

    @cached_property
    def has_inexact_operand(self) -> Array:
        return self._any_operand([operand.is_inexact_in_f64 for operand in self.operands])

    @cached_property
    def is_inexact_in_f64(self) -> Array:
        """Where the reference may have been rounded, in this step or in an earlier one."""
        result, args = self.reference, [operand.reference for operand in self.operands]
        own: Array | bool
        if not args:
            own = ~_fits_f32(result) if self.function == "literal" else False
        elif self.function in _SUMS:
            second = args[1] if self.function == "add" else -args[1]
            own = (result - args[0] != second) | (result - second != args[0])
        elif self.function == "mul":
            own = ~(_fits_f32(args[0]) & _fits_f32(args[1]))
        elif self.function in _ALGEBRAIC:
            own = ~_fits_f32(result)
        else:
            is_exact = self.function in PRIMITIVES and PRIMITIVES[self.function].is_exact
            own = not is_exact and args[0] != 0
        return self.has_inexact_operand | own

    def cancels_in_f64(self) -> Array:
        if self.function not in _SUMS:
            return NOWHERE
        size = thresholds.CANCELS_IN_F64 * np.abs(self.operands[0].reference)
        cancels: Array = np.abs(self.reference) < size
        return cancels & self.has_inexact_operand if cancels.any() else NOWHERE

    def _nonfinite_flags(self) -> dict[str, Array]:
        value, exact, args = self.value, self.exact, [operand.value for operand in self.operands]
        flags: dict[str, Array] = {Id.OVERFLOW: ~np.isfinite(value) & np.isfinite(exact)}
        # In a reduction, another element of the row may have brought these two.
        if self.function not in ROW_CALLS:
            was_finite = ~self._any_operand([~np.isfinite(arg) for arg in args])
            was_nan = self._any_operand([np.isnan(arg) for arg in args])
            flags[Id.INFINITY] = np.isinf(exact) & was_finite & np.isfinite(self.reference)
            flags["nan"] = np.isnan(exact) & ~was_nan & ~np.isnan(self.reference)
        if self.function in (*_SUMS, "mul", "square", "exp", "expm1"):
            lost = self._any_operand([~np.isfinite(o.reference) for o in self.operands])
            flags[Id.F64_OVERFLOW] = np.isinf(self.reference) & ~lost
        return flags

    def flags(self, fmt: Format, inherited_error: Array) -> dict[str, Array]:
        """Masks, by flag. `inherited_error` is the relative error from the operands."""
        value, exact, args = self.value, self.exact, [operand.value for operand in self.operands]
        flags = {} if self.is_finite else self._nonfinite_flags()
        if (is_zero := value == 0).any():
            flags[Id.UNDERFLOW] = is_zero & (np.abs(exact) > 0)
            if self.function == "f32":
                # A zero that f32's range does not explain comes from a step inside.
                flags[Id.UNDERFLOW] = flags[Id.UNDERFLOW] & (np.abs(exact) < F32.min_normal)
        if self.function in (*_SUMS, "mul", "div"):
            size = np.abs(value)
            is_operand = self._any_operand([size == np.abs(arg) for arg in args])
            flags[Id.ABSORPTION] = is_operand & (value != exact) & np.isfinite(value)
        if self.function in _SUMS:
            factor = thresholds.CANCELLATION_FACTOR
            limit = thresholds.CANCELLED_STEP_EPSILONS * fmt.epsilon
            is_lost = self.error > np.maximum(limit, factor * inherited_error)
            flags[Id.CANCELLATION] = is_lost & (size < np.abs(args[0]) / factor)
        return flags
