"""Each coefficient of a formula's error bound, on inputs where it is a large part of the bound."""

import numpy as np
from error_bounds import bound_case, bound_in_ulp
from threshold_cases import Case, threshold_tests

import bf16cli
from bf16cli.ops import thresholds


def bound_of(formula, x, **options):
    """A formula that subtracts most of its result magnifies one rounding to many ULP."""
    return bound_in_ulp(formula, {"x": np.float32(x)}, **options)


def jax_sum_bound(grad):
    """For the gradient of log_softmax, JAX adds up `grad` in bf16."""
    x, grad = np.zeros((2, len(grad)), np.float32), np.float32([grad, grad])
    return bound_in_ulp("log_softmax", x, grad=grad, backward=True, dtype="bf16")


def rounded_terms_bound():
    return bound_of("sum(x*x*x)", [[1.0625, -1.0546875] * 64] * 2, dtype="bf16")


def has_exact_references():
    """f64 drops the 2**-60 beside the 1, unless the sum is added again."""
    terms = (2.0**-28 + 2.0**-60, 2.0**-30 + 2.0**-60)
    sums = (bf16cli.evaluate("sum(x) - y", {"x": [1, t, -1], "y": t}) for t in terms)
    return [report.reduced.reference == 0 for report in sums]


def stalls():
    """A bf16 sum of ones stops at 256, where two epsilons are 4."""
    reports = (bf16cli.op("sum", np.ones(256 + lost), accumulate="bf16") for lost in (4, 5))
    return [any(finding.id == "stalled-sum" for finding in r.findings) for r in reports]


def passes_with_errors(op, function, x, errors):
    """Whether an f32 output may be so far off at x, if it may use approximate functions."""
    x = np.float32([x, x])
    got = (
        np.float32(function(x.astype(np.float64)) + np.array([error, -error])) for error in errors
    )
    return [
        bf16cli.check(op, x, got=y, dtype="f32", allow="approximate-function").passed for y in got
    ]


def approximation_case(name, op, x, errors, moved):
    return Case(
        name, lambda: passes_with_errors(op, getattr(np, op), x, errors), [True, False], moved
    )


CASES = [
    approximation_case("APPROXIMATE_TANH_ERROR", "tanh", 0.5, (6e-6, 9e-6), (1e-5, 2e-5)),
    approximation_case("APPROXIMATE_TANH_TAIL", "tanh", 5, (2e-6, 3.2e-6), (5, 20)),
    approximation_case("APPROXIMATE_LOG_ERROR", "log", 1.001, (3e-7, 4e-7), (2.5e-7, 5e-7)),
    bound_case("FUNCTION_ROUNDINGS", lambda: bound_of("sin(x) - 0.46875", [0.5] * 2), 246, (7, 9)),
    bound_case("EXP_ARGUMENT_ROUNDINGS", lambda: bound_of("exp(x)", [60] * 2), 94, (1.5, 2.5)),
    bound_case("DIVISION_ROUNDINGS", lambda: bound_of("x/3 - 1", [3.015625] * 2), 386, (1, 3)),
    bound_case("PARTIAL_SUM_OF_TOTAL", lambda: bound_of("sum(x)", [1] * 4096), 19, (0.4, 0.6)),
    bound_case(
        "PARTIAL_SUM_NORMS", lambda: bound_of("sum(x)", [1, -1] * 128 + [1]), 647, (4.5, 5.5)
    ),
    bound_case(
        "BLOCK_SUM_EPSILONS_OF_TOTAL", lambda: jax_sum_bound([1.0625] + [1] * 255), 82, (1.5, 2.5)
    ),
    bound_case("BLOCK_SUM_EPSILONS_OF_NORM", lambda: jax_sum_bound([0.125, 8, -8, 0]), 274, (5, 7)),
    bound_case("ROUNDED_TERM_NORMS", rounded_terms_bound, 47, (2, 4)),
    Case("CANCELLED_F64_SUM", has_exact_references, [False, True], (2.0**-32, 2.0**-28)),
    Case("STALL_EPSILONS", stalls, [False, True], (1.5, 2.5)),
]

test_the_answer_depends_on_the_threshold, test_every_threshold_has_a_case = threshold_tests(
    thresholds, CASES
)
