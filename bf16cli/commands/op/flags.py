"""What happened at one step of a formula: the error that it adds, and the marks that it earns."""

from functools import cached_property

import numpy as np

from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.formats.arrays import Array
from bf16cli.formats.elements import F32, Format
from bf16cli.formats.encoding import same_values
from bf16cli.ops.parser import ROW_CALLS
from bf16cli.ops.primitives import PRIMITIVES

# A step that is off by this many epsilons has lost digits that rounding alone would have kept.
LOST_EPSILONS = 8
# A difference this small beside its inexact operands has few digits left even in f64.
CANCELS_IN_F64 = 2.0**-40
MARKS = (
    "absorption",
    "cancellation",
    "overflow",
    "underflow",
    "infinity",
    "nan",
    "f64-cancellation",
    "f64-overflow",
)

_SUMS = ("add", "sub")
_ALGEBRAIC = ("div", "sqrt", "pow", "square", "round", "floor", "ceil")


def _fits_f32(values: Array) -> Array:
    fits: Array = values == values.astype(np.float32)
    return fits


@fast_dataclass
class StepValues:
    function: str
    # In the format; in the reference; and the function in f64 on the format's operands.
    value: Array
    reference: Array
    exact: Array
    operands: list["StepValues"]

    def _relative_error(self, values: Array) -> Array:
        error = np.abs(values - self.reference) / np.abs(self.reference)
        error = np.nan_to_num(error, nan=1).clip(0, 1)
        return np.where(same_values(values, self.reference), 0, error)

    @cached_property
    def error(self) -> Array:
        """The relative error so far. It is at most 1, which stands for 'no digit is right'."""
        return self._relative_error(self.value)

    @cached_property
    def passed_on(self) -> list[Array]:
        """The share of each operand's relative error that reaches this step's result."""
        if self.function in _SUMS:
            shares = [np.abs(operand.reference / self.reference) for operand in self.operands]
        else:
            most = np.max([operand.error for operand in self.operands], axis=0, initial=0)
            shares = [self._relative_error(self.exact) / most] * len(self.operands)
        return [np.fmin(share, 1) for share in shares]

    @cached_property
    def added(self) -> Array:
        return np.where(same_values(self.value, self.exact), 0, self.value - self.exact)

    def _any_operand(self, tests: list[Array]) -> Array:
        found: Array = np.logical_or.reduce([np.zeros(self.value.shape, bool), *tests])
        return found

    @cached_property
    def has_inexact_operand(self) -> Array:
        return self._any_operand([operand.is_inexact_in_f64 for operand in self.operands])

    @cached_property
    def is_inexact_in_f64(self) -> Array:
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
        size = CANCELS_IN_F64 * np.abs(self.operands[0].reference) if self.function in _SUMS else 0
        cancels: Array = self.has_inexact_operand & (np.abs(self.reference) < size)
        return cancels

    def marks(self, fmt: Format, inherited_error: Array) -> dict[str, Array]:
        value, exact, args = self.value, self.exact, [operand.value for operand in self.operands]
        was_finite = ~self._any_operand([~np.isfinite(arg) for arg in args])
        was_nan = self._any_operand([np.isnan(arg) for arg in args])
        marks = {
            "overflow": ~np.isfinite(value) & np.isfinite(exact),
            "underflow": (value == 0) & (np.abs(exact) > 0),
            "infinity": np.isinf(exact) & was_finite & np.isfinite(self.reference),
            "nan": np.isnan(exact) & ~was_nan & ~np.isnan(self.reference),
        }
        if self.function in (*_SUMS, "mul", "square", "exp", "expm1"):
            lost = self._any_operand([~np.isfinite(o.reference) for o in self.operands])
            marks["f64-overflow"] = np.isinf(self.reference) & ~lost
        if self.function == "f32":
            # A zero that f32's range does not explain comes from a step inside.
            marks["underflow"] &= np.abs(exact) < F32.min_normal
        if self.function in ROW_CALLS:
            # Another element of the row may have brought these.
            del marks["infinity"], marks["nan"]
        if self.function in (*_SUMS, "mul", "div"):
            is_operand = self._any_operand([np.abs(value) == np.abs(arg) for arg in args])
            marks["absorption"] = is_operand & (value != exact) & np.isfinite(value)
        if self.function in _SUMS:
            is_lost = self.error > np.maximum(LOST_EPSILONS * fmt.epsilon, 2 * inherited_error)
            marks["cancellation"] = is_lost & (np.abs(value) < np.abs(args[0]) / 2)
        return marks
