import numpy as np
import pytest
from support import EXAMPLES, cast, finding_ids, normal

from bf16cli.cli.terminal import Terminal
from bf16cli.reference.formula.loop import TABLE_THRESHOLD
from bf16cli.reporter import Reporter
from bf16cli.stats.workers import TASK
from bf16cli.tensors.tensor import CHUNK

REAL = [EXAMPLES / "preds.npy", EXAMPLES / "targets.npy"]


def test_the_real_classifier(bf16):
    report = bf16.json("op bce", *REAL)
    assert report["reduced"] == {"reference": pytest.approx(0.447801, abs=5e-7), "result": 3.21875}
    assert [(f["id"], f["count"]) for f in report["findings"]] == [("saturated-probability", 9)]
    assert bf16.json("op bce --dtype f16", *REAL)["reduced"]["result"] == 1.66796875
    logits = bf16.json("op bce_with_logits", EXAMPLES / "logits.npy", REAL[1])
    assert logits["reduced"] == {
        "reference": pytest.approx(0.447799, abs=5e-7),
        "result": 0.447265625,
    }


def test_the_report_fits_one_screen(bf16):
    lines = bf16("op bce", *REAL).out.splitlines()
    assert len(lines) <= 24
    assert max(map(len, lines)) <= 80


@pytest.mark.parametrize("count", [1000, 3 * CHUNK + 17, TABLE_THRESHOLD + 2 * CHUNK])
@pytest.mark.parametrize("scale", [1e-12, 2, 1e15])
def test_statistics_equal_a_plain_computation(bf16, count, scale):
    x = normal(count, scale=scale)
    x[::7] = 0
    r = (x.astype(float) ** 2).astype(np.float32).astype(float)
    m = cast(x).astype(float) ** 2
    y = cast(m).astype(float)
    error, nonzero = np.abs(y - r), r != 0
    with np.errstate(divide="ignore"):
        ulp = error / 2 ** (np.maximum(np.floor(np.log2(r)), -126) - 7)
    report = bf16.json("op square", x)
    parts = np.array([np.abs(m - r).sum(), 0, np.abs(y - m).sum()])
    expected = {
        "abs_error": {"max": error.max(), "mean": error.mean(), "rms": np.sqrt(np.mean(error**2))},
        "rel_error": {
            "max": (error[nonzero] / r[nonzero]).max(),
            "mean": (error[nonzero] / r[nonzero]).mean(),
            "l2": np.linalg.norm(error) / np.linalg.norm(r),
        },
        "ulp_error": {"max": ulp.max(), "mean": ulp.mean(), "bias": np.sign(y - cast(r)).mean()},
        "budget": dict(zip(("inputs", "arithmetic", "output"), parts / parts.sum(), strict=True)),
    }
    for group, values in expected.items():
        assert {key: report[group][key] for key in values} == pytest.approx(values, rel=1e-6, abs=0)
    assert [e["index"][0] for e in report["worst"]] == np.argsort(-ulp, kind="stable")[:5].tolist()
    for part in report["histogram"][1:]:
        assert part["count"] == np.sum((ulp > part["low"]) & (ulp <= float(part["high"])))
    assert sum(part["count"] for part in report["histogram"]) == count


@pytest.mark.parametrize("dtype", ["bf16", "f16", "e4m3"])
@pytest.mark.parametrize(
    "command", ["bce", "bce --backward --reduction sum", "bce_with_logits --pos-weight 2"]
)
def test_tables_change_no_result(bf16, command, dtype):
    rng = np.random.default_rng(1)
    p = rng.random(TABLE_THRESHOLD + 5000, np.float32)
    t = (rng.random(p.size) < p).astype(np.float32)
    t[CHUNK + 3] = 0.3
    whole = bf16.results("op", command, p, t, "--dtype", dtype)
    halves = [
        bf16.results("op", command, *pair, "--dtype", dtype)
        for pair in zip(np.split(p, 2), np.split(t, 2), strict=True)
    ]
    np.testing.assert_array_equal(whole, np.concatenate(halves))


@pytest.mark.parametrize(
    "command",
    [
        "op gelu x.npy",
        "op exp x.npy --rounding stochastic --seed 3",
        "op softmax x.npy",
        "compare y.npy x.npy",
        "scan x.npy --dtype e4m3",
    ],
)
def test_the_worker_count_changes_nothing(bf16, command, monkeypatch):
    x = normal((TASK // 1000 + 300, 1000), scale=4)
    np.save("x.npy", x)
    np.save("y.npy", cast(x + normal(x.shape, 1, 1e-3)))
    alone = bf16.json(command, "--threads 1", status=None)
    assert bf16.json(command, "--threads 3", status=None) == alone
    monkeypatch.setattr(Terminal, "in_parallel", Reporter.in_parallel)
    assert bf16.json(command, "--threads 2", status=None) == alone


def test_an_error_in_a_worker_names_the_first_index(bf16):
    p = np.full(TASK + 10, 0.5, np.float32)
    p[[-3, -1]] = 1.5
    assert f"index [{p.size - 3}]" in bf16.error("op bce", p, "1 --threads 2")


@pytest.mark.parametrize(
    ("command", "finding", "count"),
    [
        ("bce 0.999,0.5,0.9999 0,0,1", "saturated-probability", 1),
        ("bce 1e-9 1 --dtype f16", "saturated-probability", 1),
        ("bce 0,1 1,0 --dtype f16 --backward", "epsilon-underflow", 2),
        ("bce_with_logits -4.15625,-1 0", "cancellation", 1),
        ("sigmoid 7,0", "saturated-output", 1),
        ("sigmoid 7,0 --backward", "vanishing-gradient", 1),
        ("tanh 4 --backward", "vanishing-gradient", 1),
        ("exp 12,1 --dtype f16", "overflow", 1),
        ("square 30 --dtype e4m3", "overflow", 1),
        ("exp -20,1 --dtype f16", "underflow", 1),
        ("tanh 1e5 --dtype f16", "input-overflow", 1),
        ("div 1e-9 1e-9 --dtype f16", "new-nan", 1),
        ("add 4096 15", "absorption", 1),
        ("sub 1.001 1", "input-rounding", 1),
        ("bce 0.9999 1", "input-rounding", 1),
        ("linear 100,1 --alpha 3 --dtype u8", "integer-saturation", 1),
    ],
)
def test_findings(bf16, command, finding, count):
    assert (finding, count) in [(f["id"], f["count"]) for f in bf16.json("op", command)["findings"]]


@pytest.mark.parametrize(
    "name", ["relu", "tanh", "sigmoid", "gelu", "silu", "exp", "softplus", "mish", "square"]
)
def test_healthy_activations_show_no_finding(bf16, name):
    assert finding_ids(bf16.json("op", name, normal(20_000))) == []


def test_healthy_losses_and_sums_show_no_finding(bf16):
    rng = np.random.default_rng(0)
    p, t = rng.uniform(0.02, 0.98, 5000).astype(np.float32), rng.integers(0, 2, 5000)
    assert finding_ids(bf16.json("op bce", p, t)) == []
    assert finding_ids(bf16.json("op bce_with_logits", normal(5000), t.astype(np.float32))) == []
    assert finding_ids(bf16.json("op add", normal(5000), normal(5000, 1))) == []


def test_only_measured_data_counts_as_already_rounded(bf16):
    assert finding_ids(bf16.json("op relu", cast(normal(100)))) == ["already-rounded"]
    for operand in ("all:-1:1", "3.140625,0.5", np.arange(50.0), np.full(9, 0.25)):
        assert finding_ids(bf16.json("op relu", operand)) == []


def test_gates(bf16):
    x = normal(1000)
    largest = bf16.json("op tanh", x)["ulp_error"]["max"]
    assert bf16("op tanh", x, "--max-ulp", largest).status == 0
    assert bf16("op tanh", x, "--max-ulp", 0.99 * largest).status == 1
    assert bf16("op tanh", x, "--rtol 0.01").status == 0
    assert bf16("op tanh", x, "--atol 1e-5").status == 1
    assert bf16("op tanh", x, "--rtol 0.01 --max-ulp 0.1").status == 1


def test_non_finite_values_never_pass_and_never_enter_a_mean(bf16):
    report = bf16.json("op exp 12,1 --dtype f16 --atol inf", status=1)
    assert (report["new_inf"], report["measured"]) == (1, 1)
    assert report["abs_error"]["mean"] < 0.001
    assert report["worst"][0]["ulp_error"] == "inf"
    report = bf16.json("op gelu -inf,nan,1 --max-ulp 1", status=1)
    assert (report["nonfinite_inputs"], report["new_nan"], report["rel_error"]["l2"]) == (
        2,
        1,
        "inf",
    )


def test_pairing(bf16):
    matrix = np.arange(6, dtype=np.float32).reshape(2, 3)
    assert bf16.json("op add", matrix.reshape(2, 1, 3), matrix)["shape"] == [2, 1, 3]
    assert (
        bf16.results("op add", np.asfortranarray(matrix), "0,1,2,3,4,5").tolist()
        == (2 * matrix).tolist()
    )
    assert bf16.results("op mul 2", matrix).tolist() == (2 * matrix).tolist()
    for other in (matrix.T, matrix[0], matrix.ravel(), "1,2"):
        assert "Shapes do not match" in bf16.error("op add", matrix, other)


def test_a_weight_may_match_the_last_axis_across_chunks(bf16):
    p, w = np.full((30_000, 3), 0.5, np.float32), np.array([1, 2, 4], np.float32)
    expected = np.tile(cast(np.log(2)) * w, (30_000, 1))
    np.testing.assert_array_equal(bf16.results("op bce", p, "1 --weight", w), expected)
    assert bf16.json("op bce 0.5 1 --weight 1,3")["reduced"]["reference"] == pytest.approx(
        2 * np.log(2)
    )


@pytest.mark.parametrize(
    "command", ["op gelu all:-8:8", "check exp 1,200 --got 2.75,1", "compare 1,2 1,2"]
)
@pytest.mark.parametrize(("name", "magic"), [("a.png", b"\x89PNG"), ("a.SVG", b"<?xml")])
def test_plots(bf16, tmp_path, command, name, magic):
    assert bf16(command, "--plot", name).status in (0, 1)
    assert (tmp_path / name).read_bytes().startswith(magic)
    assert "Add --force" in bf16.error(command, "--plot", name)
