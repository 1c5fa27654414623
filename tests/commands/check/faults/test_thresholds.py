"""Each threshold of the fault models lies between two outputs that get different answers."""

from dataclasses import replace
from functools import cache
from unittest.mock import patch

import numpy as np
from commands.check.outputs import (
    BFLOAT16,
    ULP,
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
from support import cast, normal
from threshold_cases import threshold_tests

import bf16cli
from bf16cli.commands.check.faults import thresholds
from bf16cli.commands.check.faults.contraction import noise, truncation
from bf16cli.commands.check.faults.diagnose import is_clearly_better
from bf16cli.commands.check.faults.evidence import Evidence
from bf16cli.commands.check.faults.fit import fit, total_misfit
from bf16cli.commands.check.faults.formula.extremes import in_failing_ranges
from bf16cli.commands.check.faults.generic.layout import layout
from bf16cli.commands.check.faults.generic.positions import is_sorted, stands_out
from bf16cli.commands.check.faults.model import Observation
from bf16cli.commands.check.faults.noisy_part import in_noisy_part
from bf16cli.commands.check.faults.prediction import Prediction, predict_values
from bf16cli.commands.check.record import Reason
from bf16cli.formats.arrays import spacing
from bf16cli.formats.elements import BF16
from bf16cli.report.ids import Id

case = TwoSidedCases()


def observed(sample):
    return Observation(sample, sample.differs, pattern=None, has_bias=False)


# --- When a prediction names a cause ---


def partly_truncated(size, affected, truncated):
    """Truncation would lower `affected` of the results, and `truncated` of those are one lower."""
    fractions = scattered(size, {-0.3: affected, 0.3: size - affected})
    return compared(scattered(size, {-1: truncated}), fractions)


@case("MIN_EXPLAINED", (73, 77), moved=(0.72, 0.78))
def so_many_of_100_name_truncation(count):
    return partly_truncated(200, 100, count).cause.id == Id.TRUNCATION


@case("NEARLY_ALL", (96, 98), moved=(0.95, 0.99))
def so_many_of_100_prove_truncation(count):
    return stages(partly_truncated, 200, 100, count).diagnosis.is_decisive


@case("MAX_CHANCE", (8, 12), moved=(0.005, 0.02))
def two_errors_name_truncation_among_so_many_results(size):
    return partly_truncated(size, 2, 2).cause.id == Id.TRUNCATION


@case("MAX_DECISIVE_CHANCE", (7, 8), moved=(1e-5, 3e-5))
def so_many_truncated_results_of_16_fail(count):
    return partly_truncated(16, count, count).reason is Reason.KNOWN_MISTAKE


def is_convincing(ulps, predicted_ulps):
    sample = sample_of(ulps)
    prediction = predict_values(sample, output(predicted_ulps).astype(np.float32), "")
    return Evidence(sample, sample.differs, prediction).is_convincing()


@case("NEAR_MATCH_CHANCE", (2, 3), moved=(0.09, 0.25))
def so_many_near_matches_convince(count):
    return is_convincing(scattered(100, {-30: count}), scattered(100, {-31: count}))


@case("MAX_RESIDUAL", (4, 3), moved=(1 / 12, 1 / 7))
def a_prediction_may_miss_errors_of_30_ulps_by(ulps):
    return is_convincing(scattered(100, {-30: 10}), scattered(100, {ulps - 30: 10}))


def tripled(size):
    exact = references(size)
    return bf16cli.compare((3 * exact).astype(BFLOAT16), exact)


@case("MIN_FITTED_MATCHES", (3, 4), moved=(3, 5))
def so_many_results_name_a_factor(size):
    return tripled(size).cause.id == Id.SCALE_FACTOR


@case("MIN_FITTED_ROWS", (2, 3), moved=(2, 4))
def so_many_rows_prove_a_factor(rows):
    return stages(tripled, (rows, 256)).diagnosis.is_decisive


@case("BETTER_BY_SIGMAS", (4, 5), moved=(1.9, 2.3))
def a_later_prediction_wins_by_so_many_matches(gain):
    everywhere = np.ones(100, bool)
    matches = np.arange(100) >= gain
    earlier = Prediction("", matches, matches, everywhere)
    later = Prediction("", everywhere, everywhere, everywhere)
    return is_clearly_better(later, earlier, everywhere)


@case("MIN_SCREENED_SHARE", (12, 18), moved=(0.35, 0.65))
def a_reversal_is_tried_if_it_fits_so_many_of_30(count):
    exact = normal(30).astype(float)
    got = np.where(np.arange(30) < count, exact[::-1], 100).astype(BFLOAT16)
    predictions = layout(observed(stages(bf16cli.compare, got, exact).sample))
    return any(prediction.fits.any() for prediction in predictions)


# --- A mistake in a part of the output ---


def has_a_noisy_part(*counts):
    """Each run of 256 results has so many errors of one ULP, which is half a ULP too much."""
    return in_noisy_part(sample_of(np.concatenate([both_ways(256, n) for n in counts]))).any()


@case("QUIET_RUN_ULP", (5, 7), moved=(1 / 330, 1 / 200))
def so_many_errors_make_a_run_noisy_beside_an_exact_one(count):
    return has_a_noisy_part(0, count)


@case("MIN_GAP_BETWEEN_PARTS", (156, 176), moved=(3.7, 4.3))
def so_many_errors_make_a_run_noisy_beside_one_with_40(count):
    return has_a_noisy_part(40, count)


# --- Fitting a factor or a parameter ---


@case("MAX_DISTANCE", (31, 29), moved=(2.0**28, 2.0**32))
def a_nan_fits_worse_than_so_many_errors_of_one_ulp(count):
    return total_misfit(np.array([np.nan])) > total_misfit(np.ones(count))


def is_fitted_as_one(ulps_off, *unexplained_ulps):
    """With the value 1, one result is `ulps_off`. The others are off whatever the value."""

    def predict(value):
        return np.array([value + ulps_off * ULP, *(1 + ULP * np.array(unexplained_ulps))])

    return fit(predict, np.ones(1 + len(unexplained_ulps)), BF16, [0.9]) == 1


@case("ROUND_NUMBER_RATIO", (0.8, 0.68), moved=(1.01, 1.03))
def beside_a_large_error_a_round_number_may_be_off_by(ulps):
    return is_fitted_as_one(ulps, 22_000)


@case("ROUND_NUMBER_MARGIN", (0.512, 0.508), moved=(0.007, 0.013))
def beside_a_perfect_fit_a_round_number_may_be_off_by(ulps):
    return is_fitted_as_one(ulps)


# --- Layouts and regions ---


@case("MIN_FAR_SHARE", (45, 55), moved=(0.4, 0.6))
def a_swap_is_tried_if_so_many_of_100_pairs_are_far_apart(count):
    first = references(100)
    pairs = np.stack([first, first - ULP * scattered(100, {20: count, 1: 100 - count})], axis=1)
    sample = stages(bf16cli.compare, pairs[:, ::-1].ravel().astype(BFLOAT16), pairs.ravel()).sample
    return any(prediction.matches.all() for prediction in layout(observed(sample)))


@case("MIN_SORTED_COUNT", (9, 10), moved=(9, 11))
def so_many_rising_values_are_sorted(count):
    return is_sorted(np.arange(count))


@case("MIN_SORTED_SHARE", (6, 4), moved=(0.87, 0.93))
def values_are_sorted_with_so_many_falls_in_100(falls):
    return is_sorted(np.cumsum([0, *scattered(100, {-1: falls, 1: 100 - falls})]))


def is_a_region(ulps_of_the_tail):
    got = output(np.concatenate([np.zeros(400), ulps_of_the_tail]))
    return bf16cli.check("abs", expected_values(500), got=got).cause.id == Id.REGION


@case("REGION_NOISE_EPSILONS", (2, 4), moved=(1.2, 3))
def a_tail_with_errors_of_so_many_ulps_both_ways_is_a_region(size):
    return is_a_region(both_ways(100, 100, size))


@case("REGION_ONE_SIDED", (93, 97), moved=(0.92, 0.98))
def a_tail_with_so_many_of_100_small_errors_upward_is_a_region(up):
    return is_a_region(scattered(100, {2: up, -2: 100 - up}))


def stands_out_beside(other_errors):
    """The part has 100 errors of 10 ULP, but for its largest, which is 30."""
    ulps = np.concatenate([scattered(100, {10: 99, 30: 1}), scattered(400, other_errors)])
    inside = np.arange(500) < 100
    return stands_out(sample_of(ulps), inside, inside)


@case("MAX_COUNT_OUTSIDE_REGION", (28, 22), moved=(0.2, 0.3))
def a_part_stands_out_beside_so_many_errors(count):
    return stands_out_beside({11: count})


@case("MAX_ERROR_OUTSIDE_REGION", (16, 14), moved=(0.45, 0.55))
def a_part_stands_out_beside_an_error_of_so_many_ulps(size):
    return stands_out_beside({size: 1})


# --- Ops and formulas ---


@case("MIN_CLOSE_TOLERANCE", (1.2e-3, 0.8e-3), moved=(0.7e-3, 1.3e-3))
def another_op_is_named_in_f32_with_this_relative_noise(size):
    x = np.linspace(1, 2, 100, dtype=np.float32)
    got = (x / (1 + np.exp(-x)) * (1 + both_ways(100, 100, size))).astype(np.float32)
    return bf16cli.check("gelu", x, got=got).cause.id == Id.OTHER_OP


@case("MIN_FAILURES_IN_RANGE", (4, 5), moved=(4, 6))
def so_many_failing_inputs_mark_a_range(count):
    return bool(in_failing_ranges(np.arange(1, 101), np.arange(100) < count).any())


# --- Matmul and attention ---


@cache
def matmul_sample(dtype, has_bias=False):
    """Of a matmul whose output is the expected one, but for one result that is a ULP off."""
    a, b = normal((2, 16, 16)).astype(dtype)
    bias = {"bias": normal(16, 1).astype(dtype)} if has_bias else {}
    got = (a.astype(float) @ b.astype(float) + bias.get("bias", 0)).astype(dtype)
    got[0, 0] = np.nextafter(got[0, 0], dtype(np.inf))
    return stages(bf16cli.check, "matmul", a, b, got=got, **bias).sample


def with_misfit(sample, each):
    """Values of which each has this misfit to the output."""
    half_ulp = spacing(sample.got, sample.fmt).astype(float) / 2
    return sample.got + half_ulp + noise.error_bound(sample) * np.expm1(each)


@case("EXPLAINING_RATIO", (5.5, 4.5), moved=(1.7, 2.3))
def this_misfit_is_clearly_better_than_10(each):
    sample = matmul_sample(BFLOAT16)
    return noise.fits_better(sample, with_misfit(sample, each), with_misfit(sample, 10))


def matmul_off_by(error_bounds):
    sample = matmul_sample(np.float32)
    got = sample.exact + both_ways(256, 256, error_bounds) * noise.error_bound(sample)
    return observed(replace(sample, got=got.astype(np.float32)))


def predictions_better_by(ratio, observation):
    sample = observation.sample
    each = noise.misfit(sample, sample.exact) / sample.got.size / ratio
    return list(noise.predict_within_noise(observation, with_misfit(sample, each), ""))


@case("DECISIVE_RATIO", (3.8, 5.5), moved=(3, 5.6))
def within_the_error_bound_a_fault_shows_if_it_fits_better_by(ratio):
    return bool(predictions_better_by(ratio, matmul_off_by(0.5)))


@case("CONCLUSIVE_RATIO", (90, 110), moved=(85, 115))
def the_search_ends_at_a_fault_that_fits_better_by(ratio):
    observation = matmul_off_by(1000)
    assert predictions_better_by(ratio, observation)
    return noise.search_state(observation).is_concluded


def beats_a_rival_that_is_off(ulps):
    sample = matmul_sample(BFLOAT16)
    rival = sample.got + scattered(256, ulps) * spacing(sample.got, BF16)
    return noise.fits_better(sample, sample.got, rival)


@case("MIN_EVIDENCE_BITS", (5, 7), moved=(9, 15))
def so_many_results_of_two_bits_each_are_evidence(count):
    return beats_a_rival_that_is_off({3: count})


@case("MIN_IMPROVED_RESULTS", (1, 2), moved=(1, 3))
def so_many_results_of_20_bits_each_are_evidence(count):
    return beats_a_rival_that_is_off({2**20: count})


@case("NOISIER_RATIO", (1.3, 1.4), moved=(1.25, 1.45))
def so_many_times_a_frameworks_errors_are_noisier(ratio):
    sample = matmul_sample(BFLOAT16, has_bias=True)
    (usual,) = sample.reference_sample.framework_results()
    got = sample.exact + ratio * (usual - sample.exact)
    return noise.is_noisier(observed(replace(sample, got=got)))


@case("MIN_DIFFERING_SHARE", (2, 4), moved=(0.01, 0.04))
def a_bf16_accumulator_is_named_from_so_many_rows_of_100(rows):
    a, b = cast(normal((100, 64))), cast(normal((64, 16), 1))
    a[rows:] = 0
    got = np.zeros((100, 16), np.float32)
    for k in range(0, 64, 2):
        got = cast(got + a[:, k : k + 2].astype(float) @ b[k : k + 2])
    return bf16cli.check("matmul", a, b, got=got).cause.id == Id.BF16_ACCUMULATOR


def attention(q, k, v, scale):
    scores = q.astype(float) @ k.astype(float).T * scale
    weights = np.exp(scores - scores.max(axis=1, keepdims=True))
    return weights @ v.astype(float) / weights.sum(axis=1, keepdims=True)


@case("SAME_SCALE_TOLERANCE", (1.2e-5, 2e-5), moved=(1e-5, 2.5e-5))
def a_scale_that_is_off_by_this_share_is_named(share):
    q, k, v = normal((3, 16, 4), scale=2)
    got = attention(q, k, v, 0.5 * (1 + share)).astype(np.float32)
    return bf16cli.check("attention", q, k, v, got=got).cause.id == Id.WRONG_PARAMETER


# --- Truncation in attention ---


@cache
def attention_sample(queries):
    q, (k, v) = cast(normal((queries, 32), 1)), cast(normal((2, 32, 32)))
    got = attention(q, k, v, 32**-0.5).astype(BFLOAT16)
    got[0, 0] = np.nextafter(got[0, 0], BFLOAT16(np.inf))
    return stages(bf16cli.check, "attention", q, k, v, got=got).sample


def shrunk(sample, ulps):
    return sample.exact - np.sign(sample.exact) * spacing(sample.exact, BF16) * ulps


def shows_truncation(sample, got):
    return any(truncation.in_attention(observed(replace(sample, got=np.float32(got)))))


@case("MAX_QUIET_BOUND", (7, 9), moved=(6.5, 10))
def the_mean_loss_ignores_wild_results_whose_bound_in_ulps_is_over(least):
    sample = attention_sample(32)
    is_wild = noise.error_bound(sample) > least * spacing(sample.exact, BF16)
    return shows_truncation(sample, shrunk(sample, np.where(is_wild, 20, 0.5)))


@case("MEAN_LOSS_TOLERANCE", (0.28, 0.32), moved=(0.17, 0.23))
def this_mean_loss_is_half_a_ulp(loss):
    return truncation.is_half_a_ulp(np.full(100, loss))


@case("MEAN_LOSS_SIGMAS", (0.75, 0.6), moved=(2.5, 3.5))
def a_mean_of_100_losses_is_sure_with_this_noise(size):
    return truncation.is_half_a_ulp(0.5 + both_ways(100, 100, size))


@case("MIN_LOSS_BEYOND_FRAMEWORKS", (0.3, 0.2), moved=(0.15, 0.35))
def half_a_ulp_shows_beside_a_framework_that_loses(ulps):
    sample = attention_sample(32)
    with patch.object(sample.reference_sample, "framework_values", lambda: [shrunk(sample, ulps)]):
        return shows_truncation(sample, shrunk(sample, 0.5))


@case("MIN_SHRUNK_RATIO", (2.5, 0.9), moved=(1.2, 3.5))
def truncation_is_replayed_on_a_framework_with_this_noise(size):
    # So few rows cannot show the mean loss.
    sample = attention_sample(8)
    usual = shrunk(sample, size * normal(sample.got.size, 2)).astype(np.float32)
    got = (usual.view(np.uint32) & 0xFFFF0000).view(np.float32)
    with patch.object(sample.reference_sample, "framework_values", lambda: [usual]):
        return shows_truncation(sample, got)


test_the_answer_depends_on_the_threshold, test_every_threshold_has_a_case = threshold_tests(
    thresholds, case.all
)
