"""Every quick way to a rounded running sum, against one rounding for each term."""

import gfloat
import gfloat.formats
import ml_dtypes
import numpy as np
import pytest
from support import normal

import bf16cli
from bf16cli.formats import running_sums
from bf16cli.formats.arrays import round_array, round_with_draws
from bf16cli.formats.elements import BF16, E4M3, F16, F32, TF32
from bf16cli.formats.rounding import Mode, Rounding

LENGTH = 1500


def rows_of_terms(fmt):
    """Sums that wander, grow, stay among the subnormals, overflow, and meet NaN."""
    x = normal((6, LENGTH), 1).astype(np.float64)
    x[1] = np.abs(x[1])
    x[2] *= 4 * fmt.min_positive
    x[3] *= fmt.max_value / 16
    x[4, 700], x[4, 900] = np.inf, -np.inf
    x[5, 0] = 100
    return round_array(x, fmt)


@pytest.mark.parametrize("repeats", [1, 11])
@pytest.mark.parametrize("mode", Mode)
@pytest.mark.parametrize(("fmt", "ftz"), [(BF16, False), (F16, True), (E4M3, False), (TF32, False)])
@np.errstate(all="ignore")
def test_partial_sums_equal_a_rounding_for_each_term(fmt, ftz, mode, repeats):
    terms, rounding = np.tile(rows_of_terms(fmt), (repeats, 1)), Rounding(mode, ftz=ftz)
    drawn, carry = np.random.default_rng(0).random(terms.shape), np.zeros(len(terms))
    got = running_sums.partial_sums(carry, terms, fmt, rounding, drawn, is_large=False)
    expected = np.empty_like(got)
    for n in range(LENGTH):
        wide = carry.astype(np.float64) + terms[:, n]
        expected[:, n] = carry = round_with_draws(wide, fmt, rounding, drawn[:, n])
    np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize("count", [1, 40])
@pytest.mark.parametrize("kind", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("fmt", "name"), [(BF16, "bfloat16"), (F16, "binary16"), (F32, "binary32")]
)
def test_running_sum_equals_gfloat(fmt, name, kind, count):
    parts = np.random.default_rng(0).standard_normal((200, count)).astype(kind)
    # In f64 that is just past a tie of bf16, and in f32 it is the tie.
    parts[0] = 1 + 2.0**-8 + 2.0**-40
    declared, expected = getattr(gfloat.formats, f"format_info_{name}"), np.zeros(count, kind)
    for part in parts:
        wide = (expected + part).astype(np.float64)
        expected = gfloat.round_ndarray(declared, wide).astype(kind)
    np.testing.assert_array_equal(running_sums.running_sum(parts, fmt), expected)


@pytest.mark.parametrize("rows", [1, 100])
@pytest.mark.parametrize(("via_f32", "expected"), [(True, 1.0), (False, 0.99609375)])
def test_via_f32_applies_to_each_partial_sum_of_any_number_of_rows(rows, via_f32, expected):
    x = np.tile(np.float32([1, -(2.0**-30)]), (rows, 1))
    options = {"accumulate": "bf16", "rounding": "truncate", "via_f32": via_f32}
    assert bf16cli.op("sum", x, axis=1, **options).worst[0].result == expected


def test_a_long_sum_in_a_format_that_ml_dtypes_lacks():
    report = bf16cli.op("sum", np.ones(400_000, np.float32), accumulate="tf32")
    assert report.reduced.result == 2048


def test_a_long_matmul_carries_its_accumulators_from_part_to_part():
    a = normal((12, 50_000)).astype(ml_dtypes.bfloat16)
    report = bf16cli.op("matmul", a, np.ones(50_000, np.float32))
    expected = np.add.accumulate(a, axis=1)[:, -1].astype(np.float32)
    assert report.alternatives["bf16 accumulator"].results == expected.tolist()
