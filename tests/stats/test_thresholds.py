"""Each of the thresholds that several commands share decides an answer."""

import numpy as np
from support import ALL_DTYPES
from threshold_cases import Case, on_either_side, threshold_tests

import bf16cli
from bf16cli.commands.scan.options import ScanSettings
from bf16cli.formats.elements import BF16
from bf16cli.session import open_session
from bf16cli.stats import thresholds
from bf16cli.stats.bad_scales import may_only_be_dead
from bf16cli.stats.deviation import Deviation
from bf16cli.stats.typical_size import neighbourhoods, row_length, typical_sizes


def is_damaged(error):
    got, reference = np.float32([1 + error]), np.ones(1)
    return bool(Deviation(got, reference, reference, BF16).damaged().size)


def regions_of_failures(second):
    values = np.float32([1, second, *range(16, 64)])
    got = values.copy()
    got[:2] = 0
    return len(bf16cli.check("relu", values, got=got).regions)


def counts_in_the_typical_size(value):
    return bool(typical_sizes(np.array([[0.5, 0.75, 1, 1.25, value]]))[0] > 2)


def findings(values, **options):
    return [finding.id for finding in bf16cli.scan(values, **options).findings]


def whole_with_evidence(bits):
    """bf16 has one fractional bit from 64 to 128, so each of these odd numbers gives one bit."""
    return findings(np.float32([65, 67, 71, 73, 79, 83, 89][:bits]), dtype="e4m3")


def rounded_with_evidence(bits):
    """Each of these uses the last bit of bf16, whose ULP is 2 from 256 and 4 from 512."""
    return findings(np.float32([516, *range(258, 258 + 4 * (bits - 2), 4)]))


def rounded_with_repeats(mean):
    """These lie in one binade, so only their repeats can show that they were rounded."""
    return findings(np.resize(np.arange(258, 418, 4, dtype=np.float32), round(40 * mean)))


def with_last_bit_at(place):
    """Of 100 values on a coarse grid, only this one uses the last bit of f16."""
    values = np.float32(1 + np.arange(1, 101) / 128)
    values[place] += 2.0**-10
    return findings(values, dtype="f16")


def has_bad_scale(scales, elements=448.0):
    """The weight has a row of 32 elements for each scale."""
    scales = np.float32(scales).reshape(-1, 1)
    stored = np.broadcast_to(elements, (len(scales), 32)).astype(ALL_DTYPES["e4m3"], order="C")
    return "bad-scale" in findings({"l.weight": stored, "l.weight_scale": scales / 448})


def with_huge_weights(count):
    return has_bad_scale([1, 1, 1, 1000], np.where(np.arange(32) < count, 448.0, 1.0))


def with_tiny_blocks_in_a_row(count):
    """Whether `convert` would take them for a dead channel. The row has 8 blocks."""
    powers = np.full((8, 8), 120, np.uint8)
    powers[0, :count] = 90
    layer = {"l.weight": np.ones((8, 256), ALL_DTYPES["e4m3"]), "l.weight_scale": powers}
    with open_session(ScanSettings.parse({})) as session:
        return may_only_be_dead(session.source("input", layer).tensors)


def with_dead_rows(count):
    return has_bad_scale([1e-9] * count + [1] * (30 - count))


ROUNDED, WHOLE, INTEGERS = ["already-rounded"], ["whole-numbers"], ["integers-collide"]
CASES = [
    on_either_side("DAMAGED_ERROR", is_damaged, {0.24: False, 0.26: True}, (0.2, 0.3)),
    on_either_side("REGION_GAP_BINADES", regions_of_failures, {3.5: 1, 4.5: 2}, (1.5, 2.5)),
    on_either_side("OUTLIER_FACTOR", counts_in_the_typical_size, {15: True, 17: False}, (14, 18)),
    on_either_side(
        "MIN_ROW_LENGTH", lambda length: row_length((10, length)), {15: 150, 16: 16}, (15, 17)
    ),
    Case(
        "MAX_RUN_LENGTH",
        lambda: neighbourhoods(np.array([0]), (5000,))[0].shape,
        (1, 1024),
        (512, 2048),
    ),
    on_either_side("MIN_EVIDENCE_BITS", whole_with_evidence, {6: WHOLE, 7: INTEGERS}, (6, 8)),
    on_either_side(
        "MIN_EVIDENCE_BITS_OF_ROUNDING", rounded_with_evidence, {20: [], 21: ROUNDED}, (20, 22)
    ),
    on_either_side("MIN_MEAN_REPEATS", rounded_with_repeats, {1.9: [], 2: ROUNDED}, (1.8, 2.2)),
    on_either_side("SMALLEST_SHARE", with_last_bit_at, {24: ROUNDED, 25: []}, (0.2, 0.3)),
    on_either_side(
        "MAX_WEIGHT", lambda size: has_bad_scale([size] * 4), {65e3: False, 66e3: True}, (6e4, 7e4)
    ),
    on_either_side(
        "MIN_LARGEST_WEIGHT",
        lambda size: has_bad_scale([size] * 4),
        {7e-8: False, 5e-8: True},
        (2.0**-25, 2.0**-23),
    ),
    on_either_side(
        "HUGE_WEIGHT_FACTOR",
        lambda size: has_bad_scale([1, 1, 1, size]),
        {250: False, 260: True},
        (200, 300),
    ),
    on_either_side(
        "MIN_HUGE_WEIGHT",
        lambda size: has_bad_scale([1e-3, 1e-3, 1e-3, size]),
        {0.9: False, 1.1: True},
        (0.8, 1.2),
    ),
    on_either_side("MAX_HUGE_WEIGHT_SHARE", with_huge_weights, {8: False, 9: True}, (0.2, 0.3)),
    on_either_side(
        "TINY_SCALE_FACTOR",
        lambda size: has_bad_scale([1, 1, 1, size]),
        {1e-6: False, 9e-7: True},
        (2.0**-21, 2.0**-19),
    ),
    on_either_side("DEAD_LINE_SHARE", with_tiny_blocks_in_a_row, {4: False, 5: True}, (0.4, 0.7)),
    on_either_side("COMMONLY_DEAD_SHARE", with_dead_rows, {9: True, 11: False}, (0.25, 0.4)),
]

test_each_threshold, test_none_is_missing = threshold_tests(thresholds, CASES)
