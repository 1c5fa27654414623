import numpy as np
import pytest
from scipy import special
from support import DTYPES, assert_same, cast, finding_ids, normal, steps_apart

from bf16cli.ops.accumulators import LOOP_LIMIT
from bf16cli.tensors.tensor import CHUNK

ORACLES = {
    "sum": np.sum,
    "mean": np.mean,
    "cumsum": np.cumsum,
    "softmax": special.softmax,
    "log_softmax": special.log_softmax,
    "logsumexp": special.logsumexp,
    "rms_norm": lambda x, axis: x / np.sqrt(np.mean(x * x, axis, keepdims=True) + 1e-5),
    "layer_norm": lambda x, axis: (
        (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + 1e-5)
    ),
}


@pytest.mark.parametrize("name", ORACLES)
@pytest.mark.parametrize(
    ("shape", "axis"), [((5, 6, 7), 0), ((5, 6, 7), 1), ((5, 6, 7), -1), ((2, CHUNK + 9), 1)]
)
def test_against_f64(bf16, name, shape, axis):
    x = cast(normal(shape) + 0.5)
    expected = ORACLES[name](x.astype(np.float64), axis=axis)
    ideal = bf16.results("op", name, x, "--compute ideal --axis", axis)
    assert ideal.shape == expected.shape
    assert steps_apart(ideal, cast(expected)).max() <= 1
    np.testing.assert_allclose(bf16.results("op", name, x, "--axis", axis), expected, 2**-7, 1e-5)
    worst = bf16.json("op", name, x, "--axis", axis)["worst"][0]
    assert worst["reference"] == pytest.approx(expected[tuple(worst["index"])], rel=1e-6)
    assert bf16.json("check", name, x, "--axis", axis, "--got", ideal)["verdict"] == "exact"


def test_default_axes(bf16):
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    assert bf16.json("op sum", x)["reduced"] == {"reference": 15, "result": 15}
    assert bf16.json("op dot", x, x)["reduced"]["result"] == 55
    assert bf16.results("op cumsum", x).tolist() == [[0, 1, 3], [3, 7, 12]]
    assert "out of range" in bf16.error("op sum", x, "--axis 2")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(CHUNK + 1000,), (LOOP_LIMIT + 7,), (100, 50), (9000, 40)])
def test_the_narrow_accumulator_equals_ml_dtypes(bf16, shape, dtype):
    x = normal(shape, 1)
    with np.errstate(all="ignore"):
        expected = np.add.accumulate(x.astype(DTYPES[dtype]), axis=-1).astype(np.float32)
    options = f"--dtype {dtype} --accumulate {dtype} --axis -1"
    np.testing.assert_array_equal(bf16.results("op cumsum", x, options), expected)
    np.testing.assert_array_equal(bf16.results("op sum", x, options), expected[..., -1])


def test_the_f32_accumulator_passes_2_to_the_24(bf16):
    report = bf16.json("op sum", np.ones(2**24 + 2**18, bool))
    assert report["reduced"] == {"reference": 2**24 + 2**18, "result": 2**24 + 2**18}


def test_a_stalled_sum_is_placed_and_stochastic_rounding_cures_it(bf16):
    quarters = np.full(3000, 0.25, np.float32)
    report = bf16.json("op sum --accumulate bf16", quarters)
    assert report["reduced"] == {"reference": 750, "result": 64}
    assert "from element 256 on" in report["findings"][0]["message"]
    totals = [
        bf16.json("op sum --accumulate bf16 --rounding stochastic --seed", seed, quarters)[
            "reduced"
        ]["result"]
        for seed in range(40)
    ]
    assert len(set(totals)) > 5
    assert np.mean(totals) == pytest.approx(750, abs=30)


def test_a_short_healthy_sum_has_no_finding(bf16):
    assert finding_ids(bf16.json("op sum", normal(50))) == []


def test_masked_softmax(bf16):
    assert_same(bf16.results("op softmax 0,-inf,0"), [0.5, 0, 0.5])
    assert_same(bf16.results("op logsumexp -inf,-inf"), -np.inf)


def test_a_stochastic_sum_does_not_stall(bf16):
    quarters = np.full(3000, 0.25, np.float32)
    assert bf16.json("op sum", quarters, "--rounding stochastic --seed 4")["findings"] == []
