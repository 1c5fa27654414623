"""`compare` with a baseline or on logits, and how failures are placed."""

import ml_dtypes
import numpy as np
import pytest
from scipy.special import rel_entr, softmax
from support import cast, normal

import bf16cli


def test_kl_and_ratios_are_scipys():
    reference = normal((3, 50, 700), scale=4).astype(np.float64)
    reference[..., :9] = -np.inf
    got = cast(reference)
    logits = bf16cli.compare(got, reference, logits=True).logits
    p, q = softmax(reference, -1), softmax(got.astype(np.float64), -1)
    kl = rel_entr(p, q).sum(-1)
    ratios = np.take_along_axis(q / (p + 1e-300), p.argmax(-1)[..., None], -1)
    assert (logits.rows, logits.ties) == (150, 0)
    assert logits.top1_flips == (got.argmax(-1) != reference.argmax(-1)).sum()
    assert (logits.kl.mean, logits.kl.max) == pytest.approx((kl.mean(), kl.max()))
    assert (logits.ratio.min, logits.ratio.max) == pytest.approx((ratios.min(), ratios.max()))


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_lost_logit_is_infinitely_far(value):
    logits = bf16cli.compare([[1, value], [1, 2]], [[1, 2], [1, 2]], logits=True).logits
    assert (logits.kl.mean, logits.top1_flips, logits.ratio.min) == (np.inf, 1, 0)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"baseline": [1, 2, 3]}, "Shapes do not match"),
        ({"baseline": [[9], [9]]}, "too far from the reference"),
        ({"logits": True}, "last axis of 2 to"),
    ],
)
def test_refusals(options, cause):
    with pytest.raises(bf16cli.InputError, match=cause):
        bf16cli.compare([[1], [2]], [[1], [2]], **options)


def test_a_baseline_must_hold_every_output():
    tensors = {"a": [1.0], "b": [2.0]}
    with pytest.raises(bf16cli.InputError, match="lacks a, b"):
        bf16cli.compare(tensors, tensors, baseline=np.ones(2))


def test_a_baseline_excuses_noise_like_its_own_but_no_bias():
    reference = normal((64, 256)).astype(np.float64)
    got, baseline = (cast(reference + normal(reference.shape, seed, 0.03)) for seed in (1, 2))
    assert not bf16cli.compare(got, reference).passed
    report = bf16cli.compare(got, reference, baseline=baseline)
    assert (report.verdict, report.baseline.ratio) == ("usual", pytest.approx(1, abs=0.05))
    assert bf16cli.compare(cast(got + 0.04), reference, baseline=baseline).reason == "bias"
    noisy = cast(reference + 2.5 * (got - reference))
    assert not bf16cli.compare(noisy, reference, baseline=baseline).passed


@pytest.mark.parametrize(
    ("shape", "index", "message"),
    [
        ((5000,), np.s_[-13:], "the last 13 elements, all zero"),
        ((96, 128), np.s_[32:48, 64:80], "rows 32 to 47, columns 64 to 79, all zero"),
        ((96, 128), np.s_[:, 1::2], "every second lane (the odd ones), all zero"),
        ((3000, 700), np.s_[2900:2916, 64:80], "rows 2900 to 2915, columns 64 to 79, all zero"),
    ],
)
def test_failures_are_placed_wherever_they_lie(shape, index, message):
    reference = 5 + normal(shape)
    got = cast(reference)
    got[index] = 0
    report = bf16cli.compare(got, reference)
    assert (report.cause.id, report.where.message) == ("region", message)
    assert [tuple(ends) for ends in report.where.box] == [
        (axis.min(), axis.max()) for axis in np.nonzero(got == 0)
    ]


def test_a_faulty_output_is_offered_no_tolerance(bf16):
    x = normal((40, 40))
    ran = bf16("compare", cast(x.T.copy()), x)
    assert "the expected output, transposed" in ran.words
    assert "atol" not in ran.words


def test_there_is_no_cause_without_a_mismatch():
    report = bf16cli.compare([1, 2.015625], [1, 2.01], max_ulp=0.1)
    assert (report.passed, report.cause, report.worst[0].inputs) == (False, None, (2.01,))


def test_equal_calls_give_equal_reports():
    assert bf16cli.compare([1, np.nan], [1, 2]) == bf16cli.compare([1, np.nan], [1, 2])
    assert bf16cli.encode(1) == bf16cli.encode(1) != bf16cli.encode(2)


@pytest.mark.parametrize(
    ("written", "read", "effect"),
    [
        ("float8_e4m3fn", "float8_e4m3fnuz", "values halve, and 0x80 is NaN"),
        ("float8_e5m2fnuz", "float8_e5m2", "values double"),
        ("float8_e4m3fn", "float8_e5m2", "split at the wrong bit"),
    ],
)
def test_bits_read_as_another_format_are_explained(written, read, effect):
    weights = (normal(1024) * 20).astype(getattr(ml_dtypes, written))
    misread = weights.view(getattr(ml_dtypes, read)).astype(np.float32)
    words = " ".join(str(bf16cli.compare(misread, weights)).split())
    assert "where the same bits, read as" in words
    assert effect in words
