"""Each threshold of the verdict lies between two outputs that get different answers."""

from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
from commands.check.outputs import (
    BFLOAT16,
    TwoSidedCases,
    both_ways,
    compared,
    expected_values,
    output,
    references,
    sample_of,
    scattered,
    stages,
)
from hardware.cases import case_named
from support import cast, normal
from threshold_cases import threshold_tests

import bf16cli
from bf16cli.commands.check import thresholds
from bf16cli.commands.check.assess import framework_behaviour
from bf16cli.commands.check.bias import mean_bias, one_sided_bias
from bf16cli.commands.check.cause import lie_in_noisy_rows
from bf16cli.commands.check.effective_bits import effective_bits
from bf16cli.commands.check.faults.contraction.noise import error_bound
from bf16cli.commands.check.findings import with_hint
from bf16cli.commands.check.index_patterns import pattern_of
from bf16cli.commands.check.record import Reason
from bf16cli.commands.check.rms_ratio import has_excess_rms
from bf16cli.commands.check.visible_rounding import shows_rounding
from bf16cli.formats.elements import BF16
from bf16cli.reference.base import ErrorClass
from bf16cli.report.ids import Id
from bf16cli.stats.locations import Places

case = TwoSidedCases()
SQUARE = (80, 80)


def is_one_sided(ulps, baseline=None):
    return one_sided_bias(sample_of(ulps, 0, baseline), ErrorClass.FLUSHED) is not None


def has_mean_bias(ulps, fractions=0, baseline=None):
    return mean_bias(sample_of(ulps, fractions, baseline)) is not None


# --- How much evidence a test needs ---


@case("MIN_SAMPLES", (19, 20), moved=(19, 21))
def so_many_errors_upward_are_a_bias(count):
    return compared(scattered(1000, {1: count})).reason is Reason.BIAS


@case("SMALL_OUTPUT_SHARE", (9, 10), moved=(1 / 8.5, 1 / 7))
def so_many_errors_of_80_are_enough(count):
    return sample_of(both_ways(80, count)).has_enough_errors_above(ErrorClass.FLUSHED)


@case("SMALL_OUTPUT_SAMPLES", (3, 4), moved=(3, 5))
def so_many_errors_of_16_are_enough(count):
    return sample_of(both_ways(16, count)).has_enough_errors_above(ErrorClass.FLUSHED)


@case("SIGMAS", (50, 62), moved=(2, 4))
def so_many_errors_of_100_are_worse_than_the_baseline(count):
    return compared(both_ways(100, count), baseline=np.zeros(100)).reason is Reason.SPREAD


# --- A bias among the errors outside the error bound ---


@case("ONE_SIDED_SHARE", (94, 96), moved=(0.93, 0.97))
def so_many_of_100_errors_upward_are_a_bias(up):
    return compared(scattered(4000, {1: up, -1: 100 - up})).reason is Reason.BIAS


@case("MIN_BIAS_ULP", (0.11, 0.13), moved=(0.08, 0.12))
def this_mean_of_many_errors_is_a_bias(mean):
    return is_one_sided(scattered(6400, {1: 500 + int(mean * 6400), -1: 500}))


@case("MAJORITY_SHARE", (0.59, 0.61), moved=(0.58, 0.62))
def with_a_large_mean_this_share_upward_is_a_bias(share):
    return is_one_sided(scattered(4000, {1: int(share * 4000), -1: int((1 - share) * 4000)}))


@case("ERROR_DEVIATION_ULP", (0.16, 0.19), moved=(0.35, 0.65))
def this_mean_of_400_errors_is_a_bias(mean):
    return is_one_sided(scattered(400, {1: 60 + int(mean * 400), -1: 60}))


@case("STOCHASTIC_ODDS", (780, 820), moved=(3.4, 4.7))
def errors_upward_pass_if_so_many_references_lie_above(above):
    fractions = scattered(1000, {0.2: above, -0.2: 1000 - above})
    return compared(scattered(1000, {1: 100}), fractions).passed


@case("SHARE_BESIDE_BASELINE", (730, 770), moved=(0.72, 0.78))
def beside_a_baseline_so_many_of_1000_upward_are_a_bias(up):
    return is_one_sided(scattered(1000, {1: up, -1: 1000 - up}), baseline=np.zeros(1000))


# --- A bias in the mean of the errors ---


@case("MEAN_SIGMAS", (370, 440), moved=(2.5, 6))
def so_many_upward_beside_200_downward_are_a_bias(up):
    return has_mean_bias(scattered((32, 32), {1: up, -1: 200}))


@case("MEAN_CLIP_UNITS", (450, 560), moved=(3.2, 4.8))
def so_many_large_errors_move_the_mean(count):
    baseline = both_ways(SQUARE, 128, size=12, seed=5)
    return has_mean_bias(scattered(SQUARE, {12: count}), baseline=baseline)


@case("MAX_FRAMEWORK_BIAS_RATIO", (0.4, 0.45), moved=(1.3, 1.7))
def this_mean_exceeds_a_correct_kernels_fifth_of_a_ulp(mean):
    return has_mean_bias(scattered(SQUARE, {1: int(mean * 6400)}), fractions=0.2)


@case("UNITS_PER_FRAMEWORK_NOISE", (580, 830), moved=(2.4, 4.5))
def so_many_errors_are_a_bias_beside_others_where_the_baseline_is_noisy(count):
    baseline = both_ways(SQUARE, 2560, size=2)
    return has_mean_bias(scattered(SQUARE, {2: 2560, 1: count}), baseline=baseline)


@case("FINEST_ULP", (22, 30), moved=(0.8 * 2.0**-15, 1.25 * 2.0**-15))
def this_offset_in_ulp_of_f32_is_a_bias(ulp):
    exact = references((32, 32))
    return bf16cli.compare((exact + ulp * 2.0**-23).astype(np.float32), exact).one_sided


@case("SHARED_ROW_ULP", (0.6, 0.72), moved=(0.8, 1.25))
def this_mean_of_four_rows_is_a_bias(mean):
    return has_mean_bias(scattered((4, 256), {1: int(mean * 1024)}))


@case("MIN_ROWS", (7, 9), moved=(6, 10))
def so_many_rows_show_a_mean_of_a_third(rows):
    return has_mean_bias(scattered((rows, 256), {1: 85 * rows}))


def with_outlying_rows(ulps, count=2):
    ulps[:count] = 2
    return ulps


@case("MIN_ROW_LENGTH", (7, 8), moved=(7, 9))
def rows_of_this_length_can_stand_out(length):
    sample = sample_of(with_outlying_rows(np.zeros((64, length))))
    # Only an op has rows this short. `compare` would join them.
    with patch.object(type(sample.reference_sample), "rows", np.arange(64 * length) // length):
        return mean_bias(sample) is not None


@case("OUTLYING_ROW_RATIO", (11, 10), moved=(11, 13))
def two_rows_stand_out_from_rows_with_so_many_errors(count):
    ulps = np.zeros((64, 64))
    ulps[::2, :count], ulps[1::2, :count] = 1, -1
    return has_mean_bias(with_outlying_rows(ulps))


@case("MIN_OUTLYING_ROWS", (1, 2), moved=(1, 3))
def so_many_rows_that_stand_out_are_a_bias(count):
    return has_mean_bias(with_outlying_rows(np.zeros((32, 64)), count))


# --- The rms error ---


@case("MAX_RMS_RATIO", (0.46, 0.53), moved=(2.3, 2.5))
def this_share_of_errors_of_one_ulp_is_too_many(share):
    return compared(both_ways(SQUARE, int(share * 6400))).reason is Reason.SPREAD


@case("RMS_CLIP_UNITS", (0.11, 0.135), moved=(1.8, 2.2))
def this_share_of_errors_of_three_ulps_is_too_many(share):
    sample = sample_of(both_ways(SQUARE, int(share * 6400), size=3))
    return has_excess_rms(sample, ErrorClass.FLUSHED)


@case("MAX_BASELINE_RATIO", (0.34, 0.4), moved=(1.9, 2.1))
def this_share_of_errors_is_worse_than_the_baseline(share):
    ulps = both_ways(4000, int(share * 4000))
    return compared(ulps, baseline=np.zeros(4000)).reason is Reason.SPREAD


# --- Whether rounded intermediate results show ---


def cancelling(count):
    """Inputs of a*b - c whose results all differ, and rise by some ULP if a*b is rounded."""
    rng = np.random.default_rng(3)
    a, b = cast(rng.uniform(1.1, 1.4, (2, 20 * count)))
    is_rounded_up = cast(a * b) - a * b > 2.0**-9
    a = a * np.float32(2) ** rng.integers(0, 40, a.size, np.int16)
    a, b = a[is_rounded_up], b[is_rounded_up]
    c = cast(0.98 * a * b)
    distinct = np.sort(np.unique(a * b - c, return_index=True)[1])[:count]
    return {"a": a[distinct], "b": b[distinct], "c": c[distinct]}


def checked(inputs, ulps, dtype=BFLOAT16):
    """`check` of a*b - c, on an output that is so many ULP off."""
    a, b, c = (inputs[name].astype(float) for name in "abc")
    words = (a * b - c).astype(dtype).view(np.int16)
    return bf16cli.check("a*b - c", inputs, got=(words + np.int16(ulps)).view(dtype))


@case("MIN_MOVABLE", (64, 63), moved=(63, 65))
def a_large_error_passes_beside_so_many_exact_results(count):
    return checked(cancelling(count + 1), scattered(count + 1, {3: 1})).passed


@case("MIN_MOVED_SHARE", (4, 6), moved=(0.003, 0.007))
def a_large_error_passes_beside_so_many_small_ones(count):
    return checked(cancelling(1000), scattered(1000, {3: 1, 1: count})).passed


# Exactly, this gives 176.5 ULP of its result. With a rounded product it gives 192.
ONE_CANCELLATION = {"a": 1.5078125, "b": 1.2578125, "c": 1.875}


@case("MIN_DOMINANT_RESULTS", (5, 6), moved=(4.9, 6.1))
def an_error_unlike_a_frameworks_passes_among_so_many_large_results(count):
    is_large = np.arange(40) < count
    scales = {"a": 2.0**-50, "b": 1, "c": 2.0**-50}
    inputs = {
        name: np.where(is_large, ONE_CANCELLATION[name], values * scales[name])
        for name, values in cancelling(40).items()
    }
    return checked(inputs, 10 * (np.arange(40) == 0)).passed


@case("MAX_ULP_OF_FEW", ([2, 2, 1, 1], [2, 2, 0, 0]), moved=(1.4, 1.6))
def four_subnormal_results_may_be_so_many_ulps_off(ulps):
    inputs = {"a": np.arange(10, 14) * 2.0**-12, "b": np.full(4, 2.0**-12), "c": np.zeros(4)}
    return shows_rounding(stages(checked, inputs, ulps, np.float16).sample)


@case("MAX_UNREPLAYED_SHARE", (3, 2), moved=(1 / 10, 1 / 6))
def one_result_may_be_so_many_ulps_from_a_frameworks(ulps):
    inputs = {name: np.array([value]) for name, value in ONE_CANCELLATION.items()}
    return shows_rounding(stages(checked, inputs, [16 + ulps]).sample)


# --- The cause, where no fault model fits ---


@case("MOSTLY_NOISE", (7, 8), moved=(0.65, 0.85))
def noise_is_the_cause_if_so_many_of_ten_errors_are_at_near_ties(count):
    fractions = scattered(1000, {0.499: count})
    return compared(scattered(1000, {1: 10}), fractions).cause.id == Id.F32_FORMULA


@case("MAX_SHARE_OUTSIDE_BEHAVIOUR", (17, 21), moved=(0.04, 0.06))
def rounded_steps_explain_so_many_errors_beside_one_that_they_cannot_cause(count):
    judged = stages(checked, cancelling(1000), scattered(1000, {-1: 1, 1: count}))
    behaviour = framework_behaviour(judged.sample, judged.stats, ErrorClass.ROUNDED_STEPS, False)
    return behaviour is ErrorClass.ROUNDED_STEPS


@case("MIN_NOISY_SHARE", (19, 21), moved=(0.18, 0.22))
def a_row_of_100_with_so_many_errors_is_noisy(count):
    sample = sample_of(both_ways((1, 100), count))
    return lie_in_noisy_rows(sample, sample.differs)


@case("HINT_SHARE", (45, 55), moved=(0.4, 0.6))
def so_many_failures_of_100_get_a_hint(count):
    report = compared(both_ways(100, count, size=30))
    return with_hint(report, "A hint.").cause != report.cause


# --- Where the failures lie ---


def pattern(indexes, size):
    indexes = np.asarray(indexes)
    return pattern_of(Places.of(indexes, np.zeros(indexes.size), (size,)))


@case("MIN_FAILING_SHARE", (28, 32), moved=(0.27, 0.33))
def so_many_failures_fill_a_range_of_100(count):
    inner = 201 + np.flatnonzero(scattered(98, {1: count - 2}))
    return pattern([200, *inner, 299], 1000) is not None


@case("MIN_EXPECTED_OUTSIDE", (9, 10), moved=(9, 11))
def a_tail_shows_beside_so_many_right_elements(count):
    return pattern(range(count, count + 20), count + 20) is not None


@case("MAX_PATTERN_CHANCE", (45, 60), moved=(0.005, 0.02))
def four_neighbours_are_a_pattern_among_so_many(size):
    return pattern(range(10, 14), size) is not None


@case("MIN_REPEATS", (3, 4), moved=(3, 5))
def so_many_neighbours_are_a_pattern(count):
    return pattern(range(10, 10 + count), 10_000) is not None


@case("MAX_RUNS", (5, 4), moved=(3, 5))
def so_many_runs_are_a_pattern(count):
    starts = np.array([100, 1333, 2777, 5003, 8111])[:count]
    return pattern((starts[:, None] + np.arange(10)).ravel(), 10_000) is not None


@case("MAX_LANE_RUNS", ([2, 7, 20], [2, 7]), moved=(1, 3))
def these_lanes_of_32_are_listed(lanes):
    found = pattern(np.flatnonzero(np.isin(np.arange(4096) % 32, lanes)), 4096)
    return found is not None and found.axes[0].lanes == tuple(lanes)


@case("MAX_NARROWER_SHARE", (40, 50), moved=(0.45, 0.65))
def a_gap_of_this_length_splits_a_range_of_100(gap):
    return len(pattern([*range(200, 217), *range(217 + gap, 300)], 1000).axes[0].runs) == 2


@case("NEARLY_ALL", (920, 880), moved=(0.87, 0.93))
def so_many_of_1000_are_a_part(count):
    return pattern(range(count), 1000) is not None


@case("MAX_SHARE_OF_CLASS", (45, 55), moved=(0.4, 0.6))
def a_range_of_so_many_of_100_negative_values_goes_by_value(count):
    signs = np.ones(1000)
    signs[200:300] = -1
    exact = signs * expected_values(1000)
    got = exact.copy()
    got[200 : 200 + count] = 0
    return stages(bf16cli.compare, got.astype(BFLOAT16), exact).location.value_class is not None


@case("CLEAR_MISS_ULP", (0.505, 0.511), moved=(0.503, 0.513))
def results_with_this_ulp_error_are_clear_misses(ulp):
    sample = sample_of(scattered(100, {1: 10}), fractions=1 - ulp)
    return sample.are_clear_misses(sample.differs)


# --- The effective bits of a matmul's sums ---


@case("MIN_SHOWING_MISMATCHES", (9, 10), moved=(9, 11))
def so_many_mismatches_measure_the_accumulator(count):
    exact = references(1000, fractions=np.linspace(-0.49, 0.49, 1000))
    sums = SimpleNamespace(exact=exact, sums=exact, norms=exact, term_count=64)
    got = output(scattered(1000, {1: count})).astype(np.float32)
    return not effective_bits(sums, got, BF16).is_lower_bound


# --- What the screen says. Here the wording is the answer. ---


@case("MAX_OFFERED_ATOL", (8, 7), moved=(1 / 36, 1 / 27))
def a_tolerance_is_offered_for_errors_of_so_many_ulps(size):
    ulps = both_ways(1000, 40, size)
    return "assert_close" in str(compared(ulps, baseline=ulps))


@case("MAX_SHOWN_ULP", (110, 90), moved=(85, 115))
def an_error_of_so_many_ulps_is_shown_in_ulp(size):
    return "max ULP" in str(compared(scattered(100, {-size: 1})))


@case("MIN_RESULTS_FOR_BIAS", (32, 31), moved=(31, 33))
def a_pass_of_so_many_results_asks_for_more(size):
    return "test with more" in " ".join(str(compared(scattered(size, {1: 1}))).split())


@case("MAX_FAILURES_IN_BIAS", (55, 45), moved=(0.4, 0.6))
def the_bias_comes_first_if_so_many_of_100_errors_are_large(count):
    return "100 of 4,000 differ" in str(compared(scattered(4000, {30: count, 1: 100 - count})))


# --- What the kernel was asked to compute ---


def has_finding(report, finding_id):
    return any(finding.id == finding_id for finding in report.findings)


@case("CLEARLY_BETTER_MISFIT", (530, 580), moved=(0.65, 0.95))
def the_input_counts_as_wide_if_so_many_of_1000_results_fit_that(count):
    x = 1000 + normal(1000, scale=20)
    used = np.where(scattered(1000, {1: count}), x, cast(x))
    return has_finding(bf16cli.check("cos", x, got=np.cos(used).astype(BFLOAT16)), Id.WIDE_INPUTS)


def exp_of_cast_input(near, factor=1):
    """The cast makes a relative error of 4.6 epsilons near 20, and of 9.2 near 40."""
    x = np.linspace(near, near + 1, 500, dtype=np.float32)
    return bf16cli.check("exp", x, got=(np.exp(cast(x)) * factor).astype(BFLOAT16))


@case("GROSS_ERROR_EPSILONS", (20, 40), moved=(4, 10))
def a_cast_before_exp_fails_near(x):
    return not exp_of_cast_input(x).passed


@case("CAST_HIDING_SHARE", (5, 3), moved=(0.35, 0.7))
def a_cast_is_mentioned_beside_an_error_of_so_many_epsilons(size):
    return has_finding(exp_of_cast_input(20, 1 + size * BF16.epsilon), Id.CAST_INPUTS)


@case("MAX_SHARE_BESIDE_CONSTANTS", (0.14, 0.09), moved=(0.09, 0.18))
def a_rounded_constant_is_named_if_this_share_of_its_term_is_left(share):
    m, g = normal(1000, 0, 1e-3).astype(BFLOAT16), normal(1000, 1).astype(BFLOAT16)
    got = (m.astype(float) + share * 0.001 * g.astype(float)).astype(BFLOAT16)
    report = bf16cli.check("0.999*m + (1 - 0.999)*g", {"m": m, "g": g}, got=got)
    return report.cause.id == Id.ROUNDED_CONSTANT


# --- Remarks beside the verdict ---


@case("WEAK_BOUND_SHARE", (1 / 18, 1 / 14), moved=(1 / 19, 1 / 13))
def a_pass_is_weak_if_the_error_bound_is_this_share_of_the_result(share):
    def cancelling_to(result, got):
        a, b = np.float32([[1, -1, result]]), np.ones((3, 1), np.float32)
        return bf16cli.check("matmul", a, b, got=np.float32([[got]]), dtype="f32")

    result = error_bound(stages(cancelling_to, 0, got=1).sample).item() / share
    return has_finding(cancelling_to(result, got=result), Id.CANCELLATION)


def has_effective_bits(relative_errors):
    a, b = 1 + cast(normal((2, 32, 32), scale=0.1)).astype(BFLOAT16)
    got = (a.astype(float) @ b.astype(float) * (1 + relative_errors)).astype(BFLOAT16)
    return bf16cli.check("matmul", a, b, got=got).effective_bits is not None


@case("MIN_ACCUMULATOR_MISMATCHES", (90, 115), moved=(0.08, 0.12))
def so_many_errors_in_1024_results_measure_the_accumulator(count):
    return has_effective_bits(both_ways((32, 32), count, size=0.05))


@case("MAX_ACCUMULATOR_ERROR", (0.11, 0.09), moved=(0.08, 0.12))
def errors_of_this_size_measure_the_accumulator(size):
    return has_effective_bits(both_ways((32, 32), 1024, size))


# --- Masks, which `max_error` leaves out ---


def counts_as_a_mask(size, typical):
    """The other values are 10% off, which only shows in `max_error` if the large ones are masks."""
    reference = cast(np.where(np.arange(256) % 4 == 0, -size, typical))
    got = np.where(reference < 0, reference, cast(1.1 * reference))
    return not bf16cli.compare(got, reference, max_error=0.01, dtype="bf16").passed


@case("MIN_MASK_SIZE", (8704, 9216), moved=(8500, 9500))
def a_value_this_large_is_a_mask(size):
    return counts_as_a_mask(size, 1)


@case("MIN_MASK_RATIO", (240, 272), moved=(220, 290))
def a_value_so_many_times_the_others_is_a_mask(ratio):
    return counts_as_a_mask(64 * ratio, 64)


@case("MAX_SHARE_LEFT", (3, 6), moved=(1 / 20, 1 / 4))
def a_replay_that_misses_so_many_rows_leaves_a_fault(rows):
    """Those rows have noise of their own, which is no larger than the accumulator's."""
    _, kernel = case_named("f16 accumulator")
    got = np.tile(kernel.result, (2, 1))
    got[:rows] = kernel.exact[:rows] + normal((rows, 24), 5, np.std(kernel.result - kernel.exact))
    a, b = kernel.inputs
    options = {"got": kernel.stored(got), "allow": "f16-accumulator"}
    return not bf16cli.check("matmul", np.tile(a, (2, 1)), b, **options).passed


@case("MAX_ERROR_LEFT_BY_CAST", (0.61, 0.7), moved=(0.4, 0.99))
def this_share_of_the_errors_of_tf32_is_named(share):
    _, kernel = case_named("TF32 attention")
    got = np.float32(kernel.exact + share * (kernel.result - kernel.exact))
    return bf16cli.check("attention", *kernel.inputs, got=got).cause.id == "tf32-inputs"


test_the_answer_depends_on_the_threshold, test_every_threshold_has_a_case = threshold_tests(
    thresholds, case.all
)
