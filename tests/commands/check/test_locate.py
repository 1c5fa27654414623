"""Where failures lie, as typed patterns. Only the last test is about their wording."""

import numpy as np
import pytest
from commands.check.outputs import BFLOAT16, compared, scattered, stages
from support import normal

import bf16cli
from bf16cli.commands.check.index_patterns import AxisRole, pattern_of
from bf16cli.commands.check.value_classes import ValueClass
from bf16cli.stats.locations import Places


def mask_of(shape, index):
    mask = np.zeros(shape, bool)
    mask[index] = True
    return mask


def pattern_in(mask):
    flat = np.flatnonzero(mask)
    return pattern_of(Places.of(flat, np.zeros(flat.size), mask.shape))


PARTS = {
    "the last element": mask_of(1000, -1),
    "the last 8 elements": mask_of(1000, np.s_[-8:]),
    "the last 3 columns": mask_of((40, 67), np.s_[:, -3:]),
    "the last 5 elements": mask_of((40, 67), np.s_[-1, -5:]),
    "row 7": mask_of((40, 64), 7),
    "rows 16 to 31, columns 32 to 47": mask_of((64, 64), np.s_[16:32, 32:48]),
    "every second lane (the odd ones)": mask_of(1000, np.s_[1::2]),
    "lane 31 of every 32": mask_of(4096, np.s_[31::32]),
    "index 2 of axis 0": mask_of((4, 16, 16), 2),
}


@pytest.mark.parametrize("mask", PARTS.values(), ids=PARTS)
def test_a_pattern_holds_its_failures_and_nothing_else(mask):
    np.testing.assert_array_equal(pattern_in(mask).holds(np.arange(mask.size)), mask.ravel())


@pytest.mark.parametrize(
    ("name", "role", "is_tail", "period", "is_tail_or_lanes"),
    [
        ("the last 8 elements", AxisRole.ELEMENTS, True, 1, True),
        ("the last 3 columns", AxisRole.COLUMNS, True, 1, True),
        ("the last 5 elements", AxisRole.ELEMENTS, True, 1, True),
        ("row 7", AxisRole.ROWS, False, 1, False),
        ("every second lane (the odd ones)", AxisRole.ELEMENTS, False, 2, True),
        ("lane 31 of every 32", AxisRole.ELEMENTS, False, 32, True),
        ("index 2 of axis 0", AxisRole.OUTER, False, 1, False),
    ],
)
def test_a_pattern_says_what_kind_it_is(name, role, is_tail, period, is_tail_or_lanes):
    pattern = pattern_in(PARTS[name])
    axis = pattern.outermost
    assert (axis.role, axis.is_tail, axis.period) == (role, is_tail, period)
    assert pattern.is_tail_or_lanes == is_tail_or_lanes
    assert pattern.is_by_rows == (role is AxisRole.ROWS)


def test_a_tile_is_found_though_half_of_it_passes_by_luck():
    tile = PARTS["rows 16 to 31, columns 32 to 47"]
    pattern = pattern_in(tile & (normal(tile.shape) > 0))
    assert [axis.runs for axis in pattern.axes] == [[(16, 31)], [(32, 47)]]


@pytest.mark.parametrize("shape", [(4096,), (64, 64), (4, 32, 32)])
@pytest.mark.parametrize("count", [1, 2, 5, 50, 2000, 4096])
def test_scattered_failures_form_no_pattern(shape, count):
    patterns = [pattern_in(scattered(shape, {1: count}, seed) > 0) for seed in range(20)]
    assert patterns == [None] * 20


@pytest.mark.parametrize(
    ("value_class", "member"),
    [
        (ValueClass.ZERO, 0),
        (ValueClass.SUBNORMAL, 1e-39),
        (ValueClass.SUBNORMAL_IN_F16, 1e-5),
        (ValueClass.DOUBLE_OVERFLOWS, 3e38),
        (ValueClass.SQUARE_OVERFLOWS, 1e30),
        (ValueClass.OVERFLOWS_F16, 1e6),
        (ValueClass.NEGATIVE, -1),
    ],
)
def test_failures_at_one_class_of_values_are_placed_there(value_class, member):
    is_member = scattered(1000, {1: 50}) > 0
    exact = np.where(is_member, member, 1 + np.abs(normal(1000).astype(float)))
    got = np.where(is_member, np.nan, exact).astype(BFLOAT16)
    location = stages(bf16cli.compare, got, exact).location
    assert (location.value_class, location.pattern) == (value_class, None)
    assert location.places.count == 50


def test_errors_of_one_ulp_are_placed_in_an_output_that_is_only_sampled():
    location = stages(compared, 1.0 * mask_of((1024, 256), np.s_[:, -16:])).location
    assert location.places.count == 1024 * 16
    assert [axis.runs for axis in location.pattern.axes] == [[(0, 1023)], [(240, 255)]]


def test_failures_of_a_tolerance_are_placed_in_place_of_those_of_the_error_bound():
    ulps = 30.0 * mask_of((40, 64), 7) + 10 * mask_of((40, 64), 20)
    assert stages(compared, ulps).location.pattern.outermost.runs == [(7, 7), (20, 20)]
    assert stages(compared, ulps, max_ulp=20).location.pattern.outermost.runs == [(7, 7)]


@pytest.mark.parametrize("words", PARTS)
def test_each_pattern_is_put_into_words(words):
    assert compared(30.0 * PARTS[words]).where.message == words
