"""Each threshold of an error bound, between two outputs that lie on either side of it."""

from functools import partial

import numpy as np
from hardware import cases
from hardware.kernels import flash_attention, narrow_accumulator
from support import cast, finding_ids, normal
from threshold_cases import Case, threshold_tests

import bf16cli
from bf16cli.errors import InputError
from bf16cli.reference import thresholds

BF16_EPSILON, F16_EPSILON = 2.0**-7, 2.0**-10


def stored(values, dtype):
    return values.astype(np.float32) if dtype == "f32" else cast(values, dtype)


def compared(got, reference, dtype="bf16", **options):
    return bf16cli.compare(stored(got, dtype), reference, dtype=dtype, **options).to_dict()


def verdict(got, reference, dtype="bf16", **options):
    return compared(got, reference, dtype, **options)["verdict"]


def matrix(rows=32, columns=64):
    return normal((rows, columns)).astype(np.float64)


def noisy(reference, deviation, seed=1):
    return reference + deviation * normal(reference.shape, seed)


def with_one_error(reference, deviation, value, error, dtype="bf16"):
    """The verdict on a noisy output in which the first element has this value and this error."""
    reference.flat[0] = value
    got = noisy(reference, deviation)
    got.flat[0] = value + error
    return verdict(got, reference, dtype)


def one_of_few(count, error=1.5 * F16_EPSILON):
    return with_one_error(np.linspace(1.9, 1.8, count), 0, 1.9, 1.9 * error, "f16")


def error_in_one_of_few(epsilons):
    return one_of_few(8, epsilons * F16_EPSILON)


def mean_error(ulps):
    """Values from 1 to 2, whose noise is too large for most of their errors to go one way."""
    reference = np.random.default_rng(0).uniform(1.2, 1.8, (128, 256))
    return compared(noisy(reference, 0.7 * BF16_EPSILON) + ulps * BF16_EPSILON, reference)["reason"]


def f32_noise(share):
    reference = 1 + matrix() / 100
    return verdict(reference * (1 + share * np.sign(normal(reference.shape, 1))), reference, "f32")


def lone_f32_error(error):
    return with_one_error(matrix(), 0, 2, 2 * error, "f32")


def error_among_f16_noise(epsilons):
    reference = matrix()
    reference[0, 0] = 1.9
    got = noisy(reference, 0.0004)
    got[0, 0] = 1.9 * (1 + epsilons * F16_EPSILON)
    return compared(got, reference, "f16")["failures"]


def error_among_f32_noise(error):
    return with_one_error(matrix(), 3e-6, 2, 2 * error, "f32")


def error_in_small_row(share, large_rows=16):
    reference = matrix()
    reference[:-large_rows] *= 0.01
    reference[0, 0] = 0.02
    got = reference.copy()
    got[-large_rows:] = noisy(reference[-large_rows:], 0.003)
    got[0, 0] *= 1 + share
    return verdict(got, reference)


def small_row_beside(large_rows):
    return error_in_small_row(0.3, large_rows)


def two_rows_too_large(size):
    reference = matrix(32, 256)
    reference[:2] *= size
    got = noisy(reference, 0.001)
    got[:2] = reference[:2] * (1 + 2.5 * BF16_EPSILON)
    return compared(got, reference)["reason"]


def row_that_cancels(size, rows=32):
    reference = matrix(rows)
    got = reference.copy()
    reference[0] *= size
    got[0] = normal(64, 1, 1e-7)
    return verdict(got, reference)


def cancelled_row_among(rows):
    return row_that_cancels(0, rows)


def noisy_tile(share):
    reference = matrix()
    got = reference.copy()
    got[16:, 32:] *= 1 + share * np.sign(normal((16, 32), 1))
    return compared(got, reference, "f16")["cause"]["id"]


def changed_copy(share):
    reference = normal(1000).astype(np.float16)
    got = reference.astype(np.float32)
    got[: int(1000 * share)] *= 1.0001
    return finding_ids(compared(got, reference, "f32"))


def error_at_value(value):
    return with_one_error(matrix(), 6e-8, value, 8e-5, "f32")


def large_element_among_noise(deviation):
    return with_one_error(matrix(), deviation, 1, 2 * BF16_EPSILON)


def error_of_small_element(error):
    return with_one_error(matrix(), 0.0005, 0.01, error)


def error_of_small_f32_element(error):
    return with_one_error(matrix(), 1e-6, 0.01, error, "f32")


def noisy_larger_element(rank, count):
    """Whether an error at a zero fails, if only the `rank`th larger element has such an error."""
    reference = np.random.default_rng(0).uniform(0, 1, count) ** 1.5
    reference[0] = 0
    got = reference.copy()
    got[np.argsort(reference)[[0, rank]]] += 0.001
    # One more error at a zero, so that the first is not excused for being the only one.
    reference[1], got[1] = 0, -0.001
    return compared(got, reference, "f16")["failures"]


def noisy_element_in_large_output(rank):
    return noisy_larger_element(rank, 1024 * 4)


def noisy_element_in_small_output(rank):
    return noisy_larger_element(rank, 200)


def tiny_elements(count, size=2.0**-12, total=512):
    """`count` elements are tiny, and one of them has the noise of the large ones."""
    reference = np.random.default_rng(0).uniform(1, 2, total)
    got = noisy(reference, 0.003)
    reference[:count] *= size
    got[:count] = reference[:count]
    got[0] += 0.003
    return verdict(got, reference)


def tiny_elements_among_many(count):
    return tiny_elements(count, 2.0**-7, 1024)


def elements_smaller_by(octaves):
    return tiny_elements(200, 2.0**-octaves, 512)


def error_beside_baseline(times):
    reference = 1 + matrix() / 100
    baseline, got = (reference + 0.01 * np.sign(normal(reference.shape, seed)) for seed in (1, 2))
    got[0, 0] = reference[0, 0] + 0.01 * times
    return verdict(got, reference, "f16", baseline=stored(baseline, "f16"))


def is_refused(baseline, reference):
    try:
        compared(reference, reference, "f16", baseline=stored(baseline, "f16"))
    except InputError:
        return True
    return False


def baseline_with_error(share):
    return is_refused(matrix() * (1 + share), matrix())


def baseline_that_overflows(share):
    return is_refused(np.array([np.inf, 1, 2]), np.array([65504 * share, 1, 2]))


def bias_beside_baseline(deviations):
    reference = np.random.default_rng(0).uniform(1.2, 1.8, (64, 256))
    got, baseline = noisy(reference, 0.01) + 0.01 * deviations, noisy(reference, 0.01, 2)
    return compared(got, reference, "f16", baseline=stored(baseline, "f16"))["reason"]


def norm_that_cancels(epsilons):
    """Rows with a large mean, for which a variance of E[x^2] - E[x]^2 can be anything in f32."""
    x = cast(300 + normal((16, 64), scale=2), "f16")
    exact = (x - x.mean(1, np.float64, keepdims=True)) / x.std(1, np.float64, keepdims=True)
    got = cast(exact * (1 + epsilons * F16_EPSILON * np.sign(normal((16, 1), 1))), "f16")
    return bf16cli.check("layer_norm", x, got=got, dtype="f16").verdict


def attention_of(q, k, v):
    weights = np.exp(q.astype(np.float64) @ k.T / np.sqrt(q.shape[1]))
    return weights @ v / weights.sum(axis=1, keepdims=True)


def attention_with_offset(offset):
    q, k, v = (cast(normal((128, 32), seed)) for seed in range(3))
    got = cast(attention_of(q, k, v) + offset)
    return bf16cli.check("attention", q, k, v, got=got).to_dict()["reason"]


def transposed_with_noise(ulps):
    a, b = (cast(normal(shape, 3)) for shape in ((32, 4), (4, 32)))
    got = a.astype(np.float64) @ b
    got = cast(got * (1 + ulps * BF16_EPSILON * np.sign(normal(got.shape, 4))))
    return bf16cli.check("matmul", a, b, got=got.T.copy()).to_dict()["cause"]["id"]


def query_without_keys(mean, error):
    q, k, v = (cast(normal((8, 8), seed)) for seed in range(3))
    v[:, 0] = [1, -1, 1, -1, 1, -1, 0, 8 * mean]
    mask = np.arange(8)[:, None] + np.zeros(8) > 0
    got = attention_of(q, k, v)
    got[0] = v.mean(axis=0, dtype=np.float64)
    got[0, 0] += error
    return bf16cli.check("attention", q, k, v, mask=mask, got=cast(got)).to_dict()["verdict"]


def error_of_large_mean(epsilons):
    return query_without_keys(1, epsilons * BF16_EPSILON)


def error_of_tiny_mean(error):
    return query_without_keys(2.0**-24, error)


def between(name, answer, answers, moved):
    """`answers` maps two arguments, one on each side of the threshold, to what they must give."""
    return Case(name, lambda: {each: answer(each) for each in answers}, answers, moved)


def sum_rounded_every(length, depth):
    """The verdict on a bf16 sum that is rounded so often, if split-K is allowed."""
    kernel = partial(narrow_accumulator, accumulator="bf16", tile=length, fmt="bf16")
    case = cases.matmul(kernel, depth=depth)
    return bf16cli.check("matmul", *case.inputs, got=case.stored(), allow="split-k-rounded").verdict


def error_beside_accumulator(error):
    _, case = cases.case_named("f16 accumulator")
    got = case.result.copy()
    got.flat[np.abs(got).argmin()] += error
    return bf16cli.check(
        "matmul", *case.inputs, got=case.stored(got), allow="f16-accumulator"
    ).verdict


def v_with_magnitudes(count):
    """Whether an fp8 attention's V is known for fp8, once it is scaled."""
    q, k, v = (x.astype(np.float32) for x in cases.attention("e4m3").inputs)
    v = np.copysign(np.abs(v).clip(np.unique(np.abs(v))[-count]), v)
    got = cases.stored(0.37 * flash_attention(q, k, v, "e4m3"), "bf16")
    return bf16cli.check("attention", q, k, v * np.float32(0.37), got=got).passed


CASES = [
    between("TIMES_THE_REPLAY", error_beside_accumulator, {0.14: "usual", 0.22: "fail"}, (1, 4)),
    between(
        "MAX_SPLIT_PARTS",
        lambda parts: sum_rounded_every(128, 128 * parts),
        {16: "usual", 20: "fail"},
        (12, 24),
    ),
    between(
        "MIN_SPLIT_TERMS",
        partial(sum_rounded_every, depth=512),
        {64: "fail", 128: "usual"},
        (64, 256),
    ),
    between("MIN_FP8_MAGNITUDES", v_with_magnitudes, {40: False, 41: True}, (40, 42)),
    between("FEW_RESULTS", one_of_few, {15: "usual", 16: "fail"}, (15, 17)),
    between("EPSILONS_OF_FEW", error_in_one_of_few, {1.4: "usual", 2: "fail"}, (1.4, 3)),
    between("MAX_BIAS", mean_error, {0.09: "spread", 0.13: "bias"}, (0.05, 0.2)),
    between("F32_NOISE", f32_noise, {1.1e-5: "close", 2.2e-5: "usual"}, (2.0**-17, 2.0**-15)),
    between(
        "UNSHOWN_F32_NOISE", lone_f32_error, {1.4e-6: "close", 2.7e-6: "fail"}, (2.0**-20, 2.0**-18)
    ),
    between("MAX_ROUNDING_EPSILONS", error_among_f16_noise, {2.6: 0, 3.6: 1}, (2, 4)),
    between(
        "MAX_F32_ROUNDING",
        error_among_f32_noise,
        {9e-5: "usual", 1.7e-4: "fail"},
        (2.0**-14, 2.0**-12),
    ),
    between("MAX_SMALL_ROW_ERROR", error_in_small_row, {0.4: "usual", 0.6: "fail"}, (1 / 3, 3 / 4)),
    between("SMALL_ROW_SHARE", two_rows_too_large, {0.07: None, 0.14: "bias"}, (1 / 8, 1 / 2)),
    between("LARGE_ROW_QUANTILE", small_row_beside, {3: "fail", 4: "usual"}, (0.8, 0.97)),
    between("F64_NOISE", row_that_cancels, {7e-13: "close", 1.3e-12: "fail"}, (2.0**-41, 2.0**-39)),
    between("MIN_ROWS", cancelled_row_among, {7: "fail", 8: "close"}, (7, 9)),
    between(
        "MIN_REGION_ERROR", noisy_tile, {0.045: "unexplained", 0.09: "region"}, (1 / 32, 1 / 8)
    ),
    between(
        "MAX_MISMATCHES_OF_COPY", changed_copy, {0.45: [], 0.55: ["narrow-reference"]}, (0.4, 0.6)
    ),
    between("LARGE_OCTAVES", error_at_value, {0.3: "fail", 0.55: "usual"}, (0, 2)),
    between(
        "TIMES_THE_QUANTILES",
        large_element_among_noise,
        {5e-4: "fail", 8e-4: "usual"},
        ({0.95: 8, 0.99: 4}, {0.95: 32, 0.99: 16}),
    ),
    between("TIMES_THE_LARGER", error_of_small_element, {0.005: "usual", 0.007: "fail"}, (3, 6)),
    between("LARGER_ELEMENTS", noisy_element_in_large_output, {200: 1, 300: 3}, (128, 512)),
    between("LARGER_SHARE", noisy_element_in_small_output, {40: 0, 70: 2}, (1 / 8, 1 / 2)),
    between(
        "F32_TAIL_FACTOR", error_of_small_f32_element, {8.66e-5: "usual", 1.2e-4: "fail"}, (6, 11)
    ),
    between("TIMES_CHANCE", tiny_elements_among_many, {50: "usual", 95: "fail"}, (2, 8)),
    between("MORE_THAN_CHANCE", tiny_elements, {3: "usual", 4: "fail"}, (1, 3)),
    between("UNRELATED_OCTAVES", elements_smaller_by, {5.2: "usual", 6.2: "fail"}, (3, 5)),
    between("TIMES_THE_BASELINE", error_beside_baseline, {2.5: "usual", 3.5: "fail"}, (2, 4)),
    between("MAX_BASELINE_ERROR", baseline_with_error, {0.35: False, 0.45: True}, (0.3, 0.5)),
    between(
        "MIN_OVERFLOWING_SHARE", baseline_that_overflows, {0.45: True, 0.55: False}, (0.4, 0.6)
    ),
    between(
        "MAX_BIAS_BESIDE_BASELINE", bias_beside_baseline, {0.22: None, 0.35: "bias"}, (0.12, 0.5)
    ),
    between("MAX_ROW_EPSILONS", norm_that_cancels, {5: "usual", 7: "fail"}, (4, 8)),
    between("SIGMAS_IN_BOUND", attention_with_offset, {7.8e-5: None, 1.02e-4: "bias"}, (3, 12)),
    between("REPLAY_NOISE", transposed_with_noise, {0.838: "layout", 1.5: "unexplained"}, (1, 4)),
    between("MEAN_OF_V_EPSILONS", error_of_large_mean, {4: "usual", 5: "fail"}, (3, 5)),
    between(
        "MEAN_OF_V_NOISE", error_of_tiny_mean, {7e-7: "usual", 1.4e-6: "fail"}, (2.0**-21, 2.0**-19)
    ),
]

test_each_threshold, test_none_is_missing = threshold_tests(thresholds, CASES)
