"""The hardware models against the published facts from which they were made."""

import numpy as np
import pytest
from support import cast, normal

from hardware import kernels
from hardware import special_functions as sfu
from hardware.tensor_cores import mma


def dot(products, gpu, fmt):
    return mma(np.array([products]), np.ones((len(products), 1)), gpu, fmt).item()


@pytest.mark.parametrize(("gpu", "kept"), [("V100", 0), ("A100", 0), ("H100", 4)])
def test_only_a_wider_adder_keeps_small_products(gpu, kept):
    """1 + 3 * 2^-25 + 2^-25 is an f32 value, but each small product needs a 25th bit."""
    small = np.array([[1, 3 * 2.0**-13, 2.0**-13]])
    total = mma(small, np.array([[1], [2.0**-12], [2.0**-12]]), gpu, "f16").item()
    assert total == 1 + kept * 2.0**-25


def test_fp8_sums_keep_14_bits_and_truncate_toward_zero():
    assert dot([256, 2.0**-5], "H100", "e4m3") == 256 + 2.0**-5
    assert dot([256, 2.0**-6], "H100", "e4m3") == dot([256, -(2.0**-6)], "H100", "e4m3") == 256


def test_ada_adds_half_as_many_products_at_once():
    products = [2.0**-6] * 16 + [256]
    assert (dot(products, "Ada", "e4m3"), dot(products, "H100", "e4m3")) == (256.25, 256)


@pytest.mark.parametrize(
    ("model", "exact", "published"),
    [(sfu.ex2, np.exp2, 2.06), (sfu.rcp, np.reciprocal, 0.98), (sfu.tanh, np.tanh, 134)],
)
def test_largest_error_is_near_the_published_one(model, exact, published):
    x = normal(200_000, scale=2)
    wanted = exact(x.astype(np.float64))
    ulps = np.abs(model(x) - wanted) / np.spacing(np.abs(wanted).astype(np.float32))
    assert 0.7 * published < ulps.max() < 1.3 * published


def test_lg2_has_an_absolute_error():
    x = np.linspace(0.7, 1.4, 10_001, dtype=np.float32)
    assert 2 < np.abs(sfu.lg2(x) - np.log2(x.astype(np.float64))).max() * 2**24 < 4


def test_the_scan_is_a_cumulative_sum_where_nothing_rounds():
    x = np.random.default_rng(0).integers(-2, 3, (4, 100))
    np.testing.assert_array_equal(kernels.cumsum(x), x.cumsum(axis=1))


def test_flash_attention_is_an_attention():
    q, k, v = (cast(normal((40, 16), seed), "f16") for seed in range(3))
    weights = np.exp(q.astype(np.float64) @ k.T / 4) * np.tri(40)
    got = kernels.flash_attention(q, k, v, "f16", np.tri(40, dtype=bool), block=16)
    np.testing.assert_allclose(got, weights @ v / weights.sum(axis=1, keepdims=True), atol=2e-3)
