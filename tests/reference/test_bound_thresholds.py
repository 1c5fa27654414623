"""Each coefficient of the bounds of matmul and attention, on inputs where it is a large part."""

import numpy as np
from error_bounds import bound_case, bound_in_ulp
from support import normal
from threshold_cases import threshold_tests

from bf16cli.reference import bound_thresholds


def matmul_bound(terms):
    """Of a product whose every result is the sum of these terms."""
    a, b = np.tile(np.float32(terms), (4, 1)), np.ones((len(terms), 8), np.float32)
    return bound_in_ulp("matmul", a, b)


def distinct_terms(count):
    return np.linspace(1, 1.9, count)


def sum_that_cancels():
    terms = distinct_terms(64)
    return matmul_bound([*np.stack([terms, -terms], axis=1).ravel(), 1])


def sum_of_one_sign():
    return matmul_bound(distinct_terms(1024))


def terms_that_differ_in_bit_13():
    return matmul_bound(1 + np.arange(256) % 8 / 2**13)


def attention_bound(q, k, v, **options):
    return bound_in_ulp("attention", *map(np.float32, (q, k, v)), scale=1, **options)


def two_keys(query, **options):
    """The scores are equal, and as large as the query."""
    return attention_bound(np.full((4, 2), query), np.eye(2), [[1] * 8, [2] * 8], **options)


def many_keys():
    return attention_bound(np.zeros((4, 8)), normal((64, 8)), np.tile([[1.0], [-0.9]], (32, 8)))


CASES = [
    bound_case("SUM_NOISE_FACTOR", sum_that_cancels, 2203, (3.5, 4.5)),
    bound_case("TRUNCATION_ROUNDINGS", sum_of_one_sign, 835, (0.9, 1.1)),
    bound_case("EQUAL_TERM_BITS", terms_that_differ_in_bit_13, 203, (11, 13)),
    bound_case("SCORE_NOISE_FACTOR", lambda: two_keys(100), 1199, (1.8, 2.2)),
    bound_case("TOP_SCORE_SHARE", lambda: two_keys(100), 1199, (0.2, 0.3)),
    bound_case("EXP_ROUNDINGS", lambda: two_keys(0), 68, (28, 36)),
    bound_case(
        "MASK_ROUNDINGS", lambda: two_keys(0, mask=np.full((4, 2), -100.0)), 818, (3.5, 4.5)
    ),
    bound_case("WEIGHT_ERROR_NORMS", many_keys, 758, (3, 4)),
    bound_case("WEIGHT_ERROR_SUMS", lambda: two_keys(0), 68, (1.1, 1.4)),
]

test_the_answer_depends_on_the_threshold, test_every_threshold_has_a_case = threshold_tests(
    bound_thresholds, CASES
)
