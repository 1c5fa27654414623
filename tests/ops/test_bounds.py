"""Interval arithmetic, held to the values at points inside the intervals."""

import numpy as np
import pytest

from bf16cli.formats.arrays import round_array
from bf16cli.formats.elements import BF16, E4M3, F16
from bf16cli.ops import bounds
from bf16cli.ops.primitives import PRIMITIVES

KINDS = ["positive", "negative", "mixed", "point", "special"]
SPECIAL = [0.0, -0.0, np.inf, -np.inf, 1e-42, -1e-42, 3e38, 1e39, 1.0, -1.0]


@pytest.fixture(autouse=True)
def quietly():
    with np.errstate(all="ignore"):
        yield


def intervals(kind, seed):
    rng = np.random.default_rng(seed)
    ends = rng.choice(SPECIAL, (2, 300)) if kind == "special" else rng.normal(size=(2, 300))
    ends = {"positive": abs(ends), "negative": -abs(ends), "point": ends[:1]}.get(kind, ends)
    return bounds.spanning(list(ends))


def points_in(interval):
    middle = np.nan_to_num(interval.low / 2 + interval.high / 2).clip(interval.low, interval.high)
    return interval.low, middle, interval.high


@pytest.mark.parametrize("function", ["add", "sub", "mul", "div", "max", "lt"])
@pytest.mark.parametrize("first", KINDS)
@pytest.mark.parametrize("second", KINDS)
def test_a_result_holds_every_value_and_is_no_wider(function, first, second):
    a, b = intervals(first, 0), intervals(second, 1)
    result = bounds.applied(function, a, b)
    values = np.array([PRIMITIVES[function].run(x, y) for x in points_in(a) for y in points_in(b)])
    assert all(bounds.holds(result, each).all() for each in values)
    if "special" not in (first, second) and (function, second) != ("div", "mixed"):
        assert result.nan is None
        assert np.array_equal(result.low, values.min(axis=0))
        assert np.array_equal(result.high, values.max(axis=0))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "change",
    [
        bounds.with_f32_rounding,
        lambda b: bounds.with_relative_error(b, 0.25),
        lambda b: bounds.within_f32(b, flushes=True),
        lambda b: bounds.perhaps_rounded(b, F16),
        lambda b: bounds.applied("mul", b, b),
    ],
)
def test_a_nan_elsewhere_changes_no_interval(kind, change):
    """It takes the array off each quick path."""
    plain = intervals(kind, 2)
    with_nan = bounds.spanning([np.append(end, np.nan) for end in plain.ends])
    assert np.array_equal(change(plain).packed()["low"], change(with_nan).low[:-1], equal_nan=True)
    assert np.array_equal(change(plain).high, change(with_nan).high[:-1], equal_nan=True)


@pytest.mark.parametrize("fmt", [BF16, F16, E4M3])
@pytest.mark.parametrize("kind", KINDS)
def test_a_value_that_may_be_rounded_is_held_both_ways(fmt, kind):
    interval = intervals(kind, 3)
    result = bounds.perhaps_rounded(interval, fmt)
    for end in interval.ends:
        assert bounds.holds(result, end).all()
        assert bounds.holds(result, round_array(end, fmt)).all()
