"""Findings on values that leave the format's range."""

import math
from collections.abc import Iterator

import numpy as np

from bf16cli.commands.op.findings.detector import Detector, Elements, Outcome
from bf16cli.formats.arrays import Array
from bf16cli.formats.elements import BF16, F16, Format, IntegerFormat
from bf16cli.formats.printing import brief
from bf16cli.reference.formula.bound_call import BoundCall
from bf16cli.report.ids import Id
from bf16cli.report.records import Finding


def has_less_range(fmt: Format) -> bool:
    """Than f32. Otherwise it is no help against overflow to keep a value in f32."""
    return fmt.max_value < BF16.max_value


def _ends(bound_call: BoundCall) -> str:
    return f"{bound_call.fmt.name} ends at {brief(bound_call.fmt.max_value)}"


class IntegerSaturation(Detector):
    id = Id.INTEGER_SATURATION
    sees_only_damaged = False

    def matches(self, elements: Elements, bound_call: BoundCall) -> Array:
        assert isinstance(bound_call.fmt, IntegerFormat)
        low, high = bound_call.fmt.lowest - 0.5, bound_call.fmt.max_value + 0.5
        return (elements.reference < low) | (elements.reference > high)

    def message(self, outcome: Outcome, bound_call: BoundCall) -> str:
        fmt = bound_call.fmt
        assert isinstance(fmt, IntegerFormat)
        return (
            f"{self.results('saturate')} at the ends of {fmt.name}, {fmt.lowest} and"
            f" {fmt.max_value}. Choose a smaller scale."
        )


class InputOverflow(Detector):
    id = Id.INPUT_OVERFLOW
    sees_only_damaged = False
    is_general = True

    def matches(self, elements: Elements, bound_call: BoundCall) -> Array | None:
        return elements.has_overflowed_input

    def message(self, outcome: Outcome, bound_call: BoundCall) -> str:
        overflow = self.results(Id.OVERFLOW, "input")
        return f"{overflow} in the cast, as {_ends(bound_call)}. Scale the data down."


class Overflow(Detector):
    id = Id.OVERFLOW
    is_general = True

    def matches(self, elements: Elements, bound_call: BoundCall) -> Array:
        size = np.abs(elements.reference)
        is_true: Array = np.isfinite(size) | (elements.result == elements.reference)
        is_true &= np.isinf(elements.result) | (size > bound_call.fmt.max_value)
        return is_true

    def message(self, outcome: Outcome, bound_call: BoundCall) -> str:
        fmt = bound_call.fmt
        if self.instance and abs(self.instance.reference) <= fmt.max_value:
            advice = (
                "Keep that part in f32" if has_less_range(fmt) else "Scale or rewrite that part"
            )
            return (
                f"{self.results('become')} infinite on the way: {self.example(bound_call)}."
                f" An input or a step overflows ({_ends(bound_call)}), or a divisor underflows to"
                f" 0. {advice}."
            )
        return (
            f"{self.results('overflow')} ({_ends(bound_call)}): {self.example(bound_call)}."
            f" Scale the data down, or {'work in logs' if fmt is BF16 else 'use bf16'}."
        )

    def findings(
        self, outcome: Outcome, bound_call: BoundCall, earlier: list[Finding]
    ) -> Iterator[Finding]:
        yield from super().findings(outcome, bound_call, earlier)
        total = outcome.reduced
        is_lost = total and math.isfinite(total.reference) and not math.isfinite(total.result)
        if total and is_lost and not self.count and not outcome.errors.nonfinite_mismatches:
            message = f"The total, {brief(total.reference)}, overflows: {_ends(bound_call)}."
            yield Finding(self.id, 1, f"{message} Use the mean, or keep the total in f32.")


class NewNan(Detector):
    id = Id.NEW_NAN
    is_general = True

    def matches(self, elements: Elements, bound_call: BoundCall) -> Array:
        fmt = bound_call.fmt
        is_overflow = math.isnan(fmt.overflow_value) & (np.abs(elements.reference) > fmt.max_value)
        return np.logical_and(
            np.isnan(elements.result) & ~np.isnan(elements.reference), ~is_overflow
        )

    def message(self, outcome: Outcome, bound_call: BoundCall) -> str:
        return (
            f"{self.results('become')} NaN: {self.example(bound_call)}. Look for the step that"
            " meets 0/0, 0*inf or inf - inf, and keep it in f32 or rewrite it."
        )


class Underflow(Detector):
    id = Id.UNDERFLOW
    is_general = True

    @staticmethod
    def _limit(bound_call: BoundCall) -> float:
        return (
            bound_call.fmt.min_normal
            if bound_call.method.rounding.ftz
            else bound_call.fmt.min_positive
        )

    def matches(self, elements: Elements, bound_call: BoundCall) -> Array:
        size = np.abs(elements.reference)
        found: Array = (elements.result == 0) & ((size > 0) & (size < self._limit(bound_call)))
        return found

    def message(self, outcome: Outcome, bound_call: BoundCall) -> str:
        fmt, limit = bound_call.fmt, brief(self._limit(bound_call), 3)
        or_bf16 = ", or use bf16" if fmt is F16 else ""
        return (
            f"{self.results('underflow')} to 0 ({fmt.name} ends at {limit}):"
            f" {self.example(bound_call)}. If they matter, scale the data up{or_bf16}."
        )
