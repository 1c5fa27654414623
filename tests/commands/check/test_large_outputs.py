"""Outputs of many batches, of which the plainly right results are judged in bulk."""

import mpmath
import numpy as np
import pytest
from commands.check.outputs import truncated
from support import ALL_DTYPES, cast, every_value, normal

import bf16cli
from bf16cli.commands.check.statistics import FigureStats
from bf16cli.reference.formula.loop import TABLE_THRESHOLD
from bf16cli.tensors.tensor import CHUNK

COUNT = 5 * CHUNK + 5000


def flattened(value, path=""):
    if isinstance(value, dict | list):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {k: v for key, part in items for k, v in flattened(part, f"{path}/{key}").items()}
    return {path: value}


def assert_as_without_the_bulk(judge, monkeypatch):
    """Each element must count as it would if it had a closer look."""
    with monkeypatch.context() as patched:
        patched.setattr(FigureStats, "is_worth_sifting", False)
        slow = flattened(judge().to_dict())
    near = {k: pytest.approx(v, rel=1e-5, abs=0) for k, v in slow.items() if isinstance(v, float)}
    assert flattened(judge().to_dict()) == slow | near


def spoiled(values, dtype, rng):
    """Some results one ULP off, and some anything at all."""
    ladder = np.unique(every_value(dtype))
    got, near, wild = values.copy(), rng.choice(values.size, 300), rng.choice(values.size, 30)
    got[near] = ladder.take(
        np.searchsorted(ladder, got[near]) + rng.choice([-1, 1], 300), mode="clip"
    )
    got[wild] = rng.choice(ladder, 30)
    return got


@pytest.mark.parametrize("wide", [np.float32, np.float64])
@pytest.mark.parametrize("dtype", ["bf16", "f16", "e4m3"])
def test_compare_gives_the_same_report(monkeypatch, dtype, wide):
    rng, values = np.random.default_rng(0), every_value(dtype)
    ladder = np.unique(values[np.isfinite(values)]).astype(float)
    reference = normal(COUNT)
    odd = [
        0,
        np.nan,
        np.inf,
        1e-42,
        3.4e38,
        465,
        65520,
        *rng.choice(ladder[1:] / 2 + ladder[:-1] / 2, 9),
    ]
    reference[rng.choice(COUNT, 2000)] = rng.choice(odd, 2000)
    got = spoiled(cast(reference, dtype), dtype, rng).astype(ALL_DTYPES[dtype])
    assert_as_without_the_bulk(lambda: bf16cli.compare(got, reference.astype(wide)), monkeypatch)


@pytest.mark.parametrize("options", [{}, {"rounding": "truncate"}, {"ftz": True}])
@pytest.mark.parametrize("name", ["relu", "softmax"])
def test_check_gives_the_same_report(monkeypatch, tmp_path, name, options):
    rng, x = np.random.default_rng(1), cast(normal((COUNT // 120, 120), scale=3))
    x.flat[rng.choice(x.size, 20)] = rng.choice([-np.inf, np.nan, 1e-39], 20)
    bf16cli.op(name, x, compute="ideal", out=tmp_path / "y.npy", **options)
    got = spoiled(np.load(tmp_path / "y.npy").ravel(), "bf16", rng).reshape(x.shape)
    assert_as_without_the_bulk(lambda: bf16cli.check(name, x, got=got, **options), monkeypatch)


def test_the_figures_equal_a_plain_computation():
    reference = normal(COUNT).astype(float)
    reference[::5] = 0
    expected = cast(reference)
    got = cast(reference * (1 + normal(COUNT, 1, 1e-5)))
    error, report = np.abs(got - reference), bf16cli.compare(got, reference)
    with np.errstate(divide="ignore"):
        ulp = error / 2 ** (np.maximum(np.floor(np.log2(np.abs(reference))), -126) - 7)
    assert report.mismatches == np.sum(got != expected) > 100
    assert report.away_from_zero == np.sum(np.abs(got) > np.abs(expected))
    assert (report.ulp_error.mean, report.ulp_error.max) == pytest.approx((ulp.mean(), ulp.max()))
    nonzero = reference != 0
    assert report.rel_error.mean == pytest.approx(np.mean(error[nonzero] / abs(reference[nonzero])))
    floor = np.linalg.norm(expected - reference)
    assert report.floor_ratio == pytest.approx(np.linalg.norm(error) / floor, rel=1e-9)
    assert [e.index[0] for e in report.worst] == np.argsort(-ulp, kind="stable")[:5].tolist()


@pytest.mark.parametrize("seed", range(8))
def test_ties_that_noise_moves_are_no_rounding_mode(seed):
    reference = normal(2_000_000, seed)
    got = cast(reference * (1 + normal(reference.size, seed + 100, 1e-6)))
    report = bf16cli.compare(got, reference)
    assert (report.verdict, report.cause.id) == ("close", "f32-formula")


@pytest.mark.parametrize("target", [0, 1, 1e-30, 0.25])
@pytest.mark.parametrize("p", [0, 1e-45, 1e-30, 3e-17, 1e-9, 0.3, 1 - 2**-24, 1])
def test_the_reference_of_a_large_bce_is_mpmaths(p, target):
    preds, targets = (np.full(TABLE_THRESHOLD + 1, value, np.float32) for value in (p, target))
    with mpmath.workprec(400):
        p, t = mpmath.mpf(float(preds[0])), mpmath.mpf(float(targets[0]))
        loss = (t - 1) * max(mpmath.log(1 - p), -100) - t * max(mpmath.log(p), -100)
    reference = bf16cli.op("bce", preds, targets).worst[0].reference
    assert np.float32(reference) == np.float32(loss)


@pytest.mark.parametrize(
    ("index", "message"),
    [
        (np.s_[32:96, 64:128], "rows 32 to 95, columns 64 to 127"),
        (np.s_[:, 1::2], "every second lane (the odd ones)"),
        (np.s_[512:], "the last 512 rows"),
    ],
)
def test_a_local_bias_is_placed_exactly(index, message):
    reference = normal((1024, 1024))
    got = cast(reference * (1 + normal(reference.shape, 1, 1e-6)))
    got[index] = truncated(reference)[index]
    report = bf16cli.compare(got, reference)
    assert (report.reason, report.where.message) == ("bias", message)
