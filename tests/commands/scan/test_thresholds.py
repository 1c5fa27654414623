"""Each threshold of `scan` decides an answer."""

import numpy as np
from support import normal
from threshold_cases import on_either_side, threshold_tests

import bf16cli
from bf16cli.commands.scan import thresholds
from bf16cli.commands.scan.ranking import far_above_median


def has(finding_id, values, **options):
    return finding_id in [finding.id for finding in bf16cli.scan(values, **options).findings]


def cause(blocks):
    return bf16cli.scan(blocks, dtype="mxfp4").tensors[0].cause


def with_crushed_blocks(count):
    """Of 1,000 blocks, each of these loses 31 of its 32 values."""
    blocks = np.ones((1000, 32))
    blocks[:count, 0] = 1024
    return cause(blocks)


def with_zeros_in_each_block(count):
    blocks = np.ones((4, 32))
    blocks[:, :count] = 1e-3
    return cause(blocks)


def clipping(share):
    """In mxfp4, 7 is clipped to 6, and 1.125 is rounded to 1."""
    blocks = np.full((256, 32), 4.0)
    blocks[0, 0] = 7
    blocks[1:, 1:].flat[: round(64 * (1 / share - 1))] = 1.125
    return blocks


def with_subnormals(count):
    return has("subnormal", np.r_[np.full(count, 1e-5), np.ones(1000 - count)], dtype="f16")


def with_blocks_of(length):
    return has("short-blocks", normal((4, 4, length)), dtype="mxfp4")


def with_update_error(error):
    """In bf16, 1 + 1/8 is exact, and the rest of the step is lost."""
    return has("lost-update", np.ones(4), update=np.full(4, 0.125 / (1 - error)))


def with_error_ratio(ratio):
    """The outlier is exact and alone in its block, so it only adds to the norm."""
    count = round((64 / 1.125) ** 2 / (ratio**2 - 1))
    blocks = np.r_[np.zeros((1, 32)), np.full((count // 32, 32), 1.125)]
    blocks[0, 0] = 64
    return has("flattered", blocks, dtype="mxfp4")


def singles_out(usual_error, worst_error):
    """In e4m3, these values all round to 1."""
    errors = {"a": usual_error, "b": usual_error, "worst": worst_error}
    report = bf16cli.scan(
        {name: np.full(4, 1 / (1 - e)) for name, e in errors.items()}, dtype="e4m3"
    )
    return far_above_median(report) is not None


CASES = [
    on_either_side(
        "MAX_CRUSHED_SHARE", with_crushed_blocks, {10: None, 11: "outliers"}, (0.009, 0.011)
    ),
    on_either_side(
        "MAX_ZERO_SHARE", with_zeros_in_each_block, {8: None, 9: "underflow"}, (0.2, 0.3)
    ),
    on_either_side(
        "MAX_CLIPPING_SHARE",
        lambda share: cause(clipping(share)),
        {0.38: None, 0.42: "clipping"},
        (0.35, 0.45),
    ),
    on_either_side(
        "MIN_MX_CLIPPING_SHARE",
        lambda share: has("clipped", clipping(share), dtype="mxfp4"),
        {0.009: False, 0.011: True},
        (0.008, 0.012),
    ),
    on_either_side(
        "MIN_BITS_TO_KEEP_VALUES",
        lambda bits: has("outliers", np.r_[1024, np.ones(31)], dtype=f"int{bits}_g32"),
        {3: False, 4: True},
        (3, 5),
    ),
    on_either_side("MIN_SUBNORMAL_SHARE", with_subnormals, {9: False, 10: True}, (0.008, 0.012)),
    on_either_side("MAX_SCALE_BITS", with_blocks_of, {8: False, 7: True}, (0.9, 1.2)),
    on_either_side(
        "MIN_UPDATE_ERROR", with_update_error, {0.009: False, 0.011: True}, (0.008, 0.012)
    ),
    on_either_side(
        "MAX_ERROR_RATIO_WITHOUT_OUTLIERS", with_error_ratio, {1.45: False, 1.55: True}, (1.4, 1.6)
    ),
    on_either_side(
        "FAR_ABOVE_MEDIAN",
        lambda error: singles_out(0.01, error),
        {0.019: False, 0.021: True},
        (1.8, 2.2),
    ),
    on_either_side(
        "MIN_NOTABLE_ERROR",
        lambda error: singles_out(1e-4, error),
        {0.0038: False, 0.004: True},
        (0.0035, 0.0045),
    ),
]

test_each_threshold, test_none_is_missing = threshold_tests(thresholds, CASES)
