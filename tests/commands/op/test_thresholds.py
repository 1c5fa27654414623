"""Each threshold of `op` and `eval` lies between two inputs that get different answers."""

from unittest.mock import patch

import numpy as np
import pytest
from threshold_cases import Case, threshold_tests

import bf16cli
from bf16cli.commands.op import thresholds
from bf16cli.report.ids import Id

EPSILON = 2.0**-7
CASES = []


def case(name, inputs, moved):
    """The decorated question must be answered no for the first input, and yes for the second."""

    def add(question):
        CASES.append(Case(name, lambda: [bool(question(x)) for x in inputs], [False, True], moved))

    return add


def finds(finding_id, report):
    return any(finding.id == finding_id for finding in report.findings)


def among(count, value, rest, total=1000):
    return np.array([value] * count + [rest] * (total - count), np.float64)


@case("MIN_INPUT_SHARE", (0.45, 0.55), moved=(0.4, 0.6))
def the_cast_is_blamed_for_this_share_of_the_error(share):
    # The first product errs only by its cast, and the second only by its own rounding, of 2**-8.
    a, b = [2 + 2.0**-8 * share / (1 - share), 1.0625], [1, 1.0625]
    with patch.object(thresholds, "MAGNIFIED_CAST_EPSILONS", 0):
        return finds(Id.INPUT_ROUNDING, bf16cli.op("mul", a, b))


def magnified_cast(epsilons):
    """Two values whose difference errs by so many epsilons once the first is cast."""
    difference = 2.0**-6
    return 1 + difference / (1 - epsilons * EPSILON), 1.0


@case("MAGNIFIED_CAST_EPSILONS", (7.5, 8.5), moved=(7, 9))
def a_cast_with_this_error_is_magnified(epsilons):
    return finds(Id.INPUT_ROUNDING, bf16cli.op("sub", *magnified_cast(epsilons)))


@case("MAGNIFIED_PRODUCTS_EPSILONS", (1.8, 2.2), moved=(1.6, 2.4))
def a_matmul_with_this_error_magnifies_its_cast(epsilons):
    a, b = np.array([magnified_cast(epsilons)]), np.array([[1.0], [-1.0]])
    return finds(Id.CANCELLATION, bf16cli.op("matmul", a, b))


@case("CLOSE_DISTRIBUTIONS_EPSILONS", (3.6, 4.4), moved=(3.2, 4.8))
def a_divergence_with_this_error_cancels(epsilons):
    x, log_target = magnified_cast(epsilons)
    report = bf16cli.op("kl_div", -x, -log_target, log_target=True)
    return finds(Id.CLOSE_DISTRIBUTIONS, report)


@case("CANCELLED_ERROR", (0.75, 0.625), moved=(0.3, 0.7))
def a_result_of_so_many_ulp_of_1_has_cancelled(ulp):
    # The sum rounds up to one ULP, which is a third too much for the first and 60% for the second.
    with patch.object(thresholds, "CANCELLED_STEP_EPSILONS", np.inf):
        return finds(Id.CANCELLATION, bf16cli.evaluate("(1 + x) - 1", {"x": ulp * EPSILON}))


@case("ROUNDED_NORMALISER_EPSILONS", (-2.625, -2.25), moved=(3.5, 4.7))
def this_logit_beside_0_loses_digits(logit):
    # The first result is off by 3.8 epsilons for the first logit, and by 4.5 for the second.
    report = bf16cli.op("log_softmax", [0, logit], compute="stepwise")
    return any(f.id == Id.ROUNDED_NORMALISER and f.count == 1 for f in report.findings)


@case("MAX_ROW_SUM_ERROR", (260, 262), moved=(0.015, 0.025))
def a_row_of_so_many_probabilities_misses_1(count):
    # The sum of the exponentials stops at 256.
    return finds(Id.ROW_SUM, bf16cli.op("softmax", np.zeros(count), accumulate="bf16"))


@case("MIN_SATURATED_SHARE", (9, 10), moved=(0.008, 0.012))
def so_many_of_1000_saturated_results_are_reported(count):
    return finds(Id.SATURATED_OUTPUT, bf16cli.op("tanh", among(count, 5, 0.5)))


@case("MIN_CANCELLED_SHARE", (9, 10), moved=(0.008, 0.012))
def so_many_of_1000_cancelled_results_are_reported(count):
    return finds(Id.CANCELLATION, bf16cli.evaluate("(1 + x) - 1", {"x": among(count, 2**-10, 1)}))


@case("MIN_CANCELLED_STEP_SHARE", (49, 50), moved=(0.04, 0.06))
def so_many_of_1000_cancelled_steps_are_reported(count):
    # These lose a quarter of their value, which is too little to count as a cancelled result.
    x = among(count, 0.8 * EPSILON, 1)
    return finds(Id.CANCELLATION, bf16cli.evaluate("(1 + x) - 1", {"x": x}))


@case("MIN_ABSORBED_SHARE", (99, 100), moved=(0.09, 0.11))
def so_many_of_1000_absorbed_operands_are_reported(count):
    return finds(Id.ABSORPTION, bf16cli.op("add", np.ones(1000), among(count, 2**-10, 1)))


def flags(formula, **values):
    return bf16cli.evaluate(formula, values).steps[-1].marks


@case("CANCELLED_STEP_EPSILONS", (7.5, 8.5), moved=(7, 9))
def a_difference_with_this_error_is_flagged(epsilons):
    a, b = magnified_cast(epsilons)
    return Id.CANCELLATION in flags("a - b", a=a, b=b)


@case("CANCELLATION_FACTOR", (0.45, 0.55), moved=(1.6, 2.5))
def taking_this_share_from_a_wrong_operand_is_flagged(share):
    # The first operand is 8% too large.
    x = 0.925 * EPSILON
    return Id.CANCELLATION in flags("((1 + x) - 1) - y", x=x, y=share * EPSILON)


@case("CANCELS_IN_F64", (2.0**-39, 2.0**-41), moved=(2.0**-42, 2.0**-38))
def a_difference_this_small_cancels_in_the_reference(x):
    return Id.F64_CANCELLATION in flags("sqrt(1 + 2*x) - 1", x=x)


@case("HARMFUL_STEP_EPSILONS", (1.8, 2.2), moved=(1.6, 2.4))
def an_unstable_form_with_this_error_is_reported(epsilons):
    x = 2.0**-6 / (1 - epsilons * EPSILON)
    return finds(Id.KNOWN_TRAP, bf16cli.evaluate("log(1 + x)", {"x": x}))


def blame_beside_a_hopeless_element():
    """One element overflows in exp, and 100 lose all their digits in the sum."""
    values = {
        "x": among(1, 89, 0, 101),
        "y": among(1, 1, 2**-10, 101),
        "z": among(1, 2**-10, 1, 101),
    }
    report = bf16cli.evaluate("exp(x)*z*((1 + y) - 1)", values)
    return next(step.blame for step in report.steps if step.expression == "exp(x)")


BLAME = pytest.approx(0.121, abs=0.001)
CASES.append(Case("MAX_BLAMED_ULP", blame_beside_a_hopeless_element, BLAME, (3500, 4600)))

test_the_answer_depends_on_the_threshold, test_every_threshold_has_a_case = threshold_tests(
    thresholds, CASES
)
