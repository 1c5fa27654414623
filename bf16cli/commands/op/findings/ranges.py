"""Findings on values that leave the format's range."""

import math
from collections.abc import Iterator

import numpy as np

from bf16cli.commands.op.findings.detector import Elements, Outcome, Watch
from bf16cli.formats.arrays import Array
from bf16cli.formats.elements import BF16, F16, Format, IntegerFormat
from bf16cli.formats.printing import brief
from bf16cli.reference.formula.bound_call import BoundCall
from bf16cli.report.records import Finding


def has_less_range(fmt: Format) -> bool:
    """Than f32. Otherwise it is no help against overflow to keep a value in f32."""
    return fmt.max_value < BF16.max_value


def _ends(bound_call: BoundCall) -> str:
    return f"{bound_call.fmt.name} ends at {brief(bound_call.fmt.max_value)}"


class IntegerSaturation(Watch):
    id, needs_damage = "integer-saturation", False

    def matches(self, seen: Elements, bound_call: BoundCall) -> Array:
        assert isinstance(bound_call.fmt, IntegerFormat)
        low, high = bound_call.fmt.lowest - 0.5, bound_call.fmt.max_value + 0.5
        return (seen.reference < low) | (seen.reference > high)

    def message(self, run: Outcome) -> str:
        fmt = run.bound_call.fmt
        assert isinstance(fmt, IntegerFormat)
        return (
            f"{self.results('saturate')} at the ends of {fmt.name}, {fmt.lowest} and"
            f" {fmt.max_value}. Choose a smaller scale."
        )


class InputOverflow(Watch):
    id, needs_damage, is_general = "input-overflow", False, True

    def matches(self, seen: Elements, bound_call: BoundCall) -> Array | None:
        return seen.has_overflowed_input

    def message(self, run: Outcome) -> str:
        overflow = self.results("overflow", "input")
        return f"{overflow} in the cast, as {_ends(run.bound_call)}. Scale the data down."


class Overflow(Watch):
    id, is_general = "overflow", True

    def matches(self, seen: Elements, bound_call: BoundCall) -> Array:
        size = np.abs(seen.reference)
        is_true: Array = np.isfinite(size) | (seen.result == seen.reference)
        is_true &= np.isinf(seen.result) | (size > bound_call.fmt.max_value)
        return is_true

    def message(self, run: Outcome) -> str:
        fmt = run.bound_call.fmt
        if self.instance and abs(self.instance.reference) <= fmt.max_value:
            advice = (
                "Keep that part in f32" if has_less_range(fmt) else "Scale or rewrite that part"
            )
            return (
                f"{self.results('become')} infinite on the way: {self.example(run)}. An input or a"
                f" step overflows ({_ends(run.bound_call)}), or a divisor underflows to 0."
                f" {advice}."
            )
        return (
            f"{self.results('overflow')} ({_ends(run.bound_call)}): {self.example(run)}."
            f" Scale the data down, or {'work in logs' if fmt is BF16 else 'use bf16'}."
        )

    def findings(self, run: Outcome) -> Iterator[Finding]:
        yield from super().findings(run)
        total = run.reduced
        is_lost = total and math.isfinite(total.reference) and not math.isfinite(total.result)
        if total and is_lost and not self.count and not run.errors.nonfinite_mismatches:
            message = f"The total, {brief(total.reference)}, overflows: {_ends(run.bound_call)}."
            yield Finding(self.id, 1, f"{message} Use the mean, or keep the total in f32.")


class NewNan(Watch):
    id, is_general = "new-nan", True

    def matches(self, seen: Elements, bound_call: BoundCall) -> Array:
        fmt = bound_call.fmt
        is_overflow = math.isnan(fmt.overflow_value) & (np.abs(seen.reference) > fmt.max_value)
        return np.logical_and(np.isnan(seen.result) & ~np.isnan(seen.reference), ~is_overflow)

    def message(self, run: Outcome) -> str:
        return (
            f"{self.results('become')} NaN: {self.example(run)}. Look for the step that meets 0/0,"
            " 0*inf or inf - inf, and keep it in f32 or rewrite it."
        )


class Underflow(Watch):
    id, is_general = "underflow", True

    @staticmethod
    def _limit(bound_call: BoundCall) -> float:
        return (
            bound_call.fmt.min_normal
            if bound_call.method.rounding.ftz
            else bound_call.fmt.min_positive
        )

    def matches(self, seen: Elements, bound_call: BoundCall) -> Array:
        size = np.abs(seen.reference)
        found: Array = (seen.result == 0) & ((size > 0) & (size < self._limit(bound_call)))
        return found

    def message(self, run: Outcome) -> str:
        fmt, limit = run.bound_call.fmt, brief(self._limit(run.bound_call), 3)
        return (
            f"{self.results('underflow')} to 0 ({fmt.name} ends at {limit}): {self.example(run)}."
            f" If they matter, scale the data up{', or use bf16' * (fmt is F16)}."
        )
