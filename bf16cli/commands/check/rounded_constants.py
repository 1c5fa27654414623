"""The verdict on a kernel that holds a parameter or a constant in its output's format."""

from dataclasses import replace

import numpy as np

from bf16cli.commands.check import thresholds
from bf16cli.commands.check.departures import as_usual, failed_by, has_no_fault, is_gross
from bf16cli.commands.check.guesses import Guess
from bf16cli.commands.check.record import CheckRecord, Reason
from bf16cli.formats.arrays import Array
from bf16cli.formats.printing import brief, rough
from bf16cli.report.ids import Id
from bf16cli.report.records import Finding
from bf16cli.stats.sums import norm, ratio
from bf16cli.stats.typical_size import outlier_bound


def verdict_if_parameter_is_rounded(guess: Guess) -> CheckRecord | None:
    """The verdict on an output that fails, if it is right for a rounded parameter."""
    record, fmt, options = guess.record, guess.computation.fmt, guess.report_options
    if has_no_fault(record) or not (rounded := guess.computation.with_rounded_parameters()):
        return None
    if not guess.is_clearly_worse_than(rounded):
        return None
    if not has_no_fault(as_rounded := guess.with_computation(rounded).record):
        return None
    given = guess.computation.parameters
    name = next(name for name, value in given.items() if value != rounded.parameters[name])
    headline = (
        f"The {name} is rounded to {fmt.name}: {brief(given[name])} becomes"
        f" {brief(rounded.parameters[name])}. That makes a relative L2 error of"
        f" {rough(record.rel_error.l2)}."
    )
    is_refused = options.is_strict or is_gross(record.rel_error.l2, fmt)
    if is_refused and Id.ROUNDED_CONSTANT not in options.allowed:
        return failed_by(record, Id.ROUNDED_CONSTANT, headline, f"Keep the {name} in f32.")
    message = f"The figures below are for the rounded {name}. If its error matters, keep it in f32."
    finding = Finding(Id.ROUNDED_CONSTANT, as_rounded.count, message)
    return as_usual(replace(as_rounded, findings=[finding, *as_rounded.findings]), headline)


def verdict_if_constant_is_magnified(guess: Guess) -> CheckRecord | None:
    """A failure for an output that passes only by a rounded constant whose error is gross.

    The error bound allows for rounded constants, since the frameworks have them. But where the op
    magnifies that rounding many times, the output is of no use, however usual it is.
    """
    record, fmt = guess.record, guess.computation.fmt
    may_have_rounded = record.verdict == "usual" or record.reason is Reason.STRICT
    if not may_have_rounded or Id.ROUNDED_CONSTANT in guess.report_options.allowed:
        return None
    if not (wide_constants := guess.computation.with_wide_constants()):
        return None
    positions, got = guess.sample
    exact = guess.computation.exact_at(positions)
    rel_l2, without_outliers = record.rel_error.l2, _relative_errors(got, exact)[1]
    if not is_gross(rel_l2, fmt, without_outliers):
        return None

    # The error is gross. Could rounded constants make it, and would the output fail without them?
    extremes = [exact, *guess.computation.results_with_rounded_constants(positions)]
    errors = (_relative_errors(values, exact) for values in extremes)
    if not any(is_gross(whole, fmt, ordinary) for whole, ordinary in errors):
        return None
    if has_no_fault(failure := guess.with_computation(wide_constants).record):
        return None

    remainder = _finite_norm(np.fmin.reduce([np.abs(got - values) for values in extremes]))
    if remainder > thresholds.MAX_SHARE_BESIDE_CONSTANTS * _finite_norm(got - exact):
        # It fails, but rounded constants do not predict its values, so they are not named.
        return failure
    also = "" if is_gross(rel_l2, fmt) else f", or {rough(without_outliers)} without outliers"
    headline = (
        f"A constant is rounded to {fmt.name}, which makes a relative L2 error of"
        f" {rough(rel_l2)}{also}."
    )
    return failed_by(failure, Id.ROUNDED_CONSTANT, headline, "Keep the constants in f32.")


def _finite_norm(values: Array) -> float:
    return norm(values[np.isfinite(values)])


def _relative_errors(values: Array, exact: Array) -> tuple[float, float]:
    """The relative L2 error of all the values, and that of those which are not outliers."""
    errors, is_ordinary = values - exact, np.abs(exact) <= outlier_bound(np.abs(exact))
    return (
        ratio(_finite_norm(errors), _finite_norm(exact)),
        ratio(_finite_norm(errors[is_ordinary]), _finite_norm(exact[is_ordinary])),
    )
