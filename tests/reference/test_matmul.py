import ml_dtypes
import numpy as np
import pytest
from support import cast, finding_ids, normal

import bf16cli
from bf16cli.reference import blocked as contraction
from bf16cli.reference import matmul
from bf16cli.testing import assert_correct

BF16 = ml_dtypes.bfloat16


def drawn(*shape, seed=0, dtype=BF16):
    return normal(int(np.prod(shape)), seed).reshape(shape).astype(dtype)


def product(a, b):
    return np.asarray(a.astype(np.float32) @ b.astype(np.float32))


A, B = drawn(24, 200), drawn(200, 32, seed=1)
C = product(A, B)


@pytest.fixture(params=["whole", "in small blocks"])
def blocks(request, monkeypatch):
    if request.param != "whole":
        monkeypatch.setattr(contraction, "BLOCK", 300)
        monkeypatch.setattr(matmul, "BLOCK", 300)
        monkeypatch.setattr(matmul, "_TILE", 4)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((70,), (70,)),
        ((70,), (70, 9)),
        ((9, 70), (70,)),
        ((70,), (3, 70, 9)),
        ((3, 5, 70), (70,)),
        ((2, 3, 5, 70), (70, 9)),
        ((5, 70), (3, 70, 9)),
        ((2, 1, 5, 70), (3, 70, 9)),
        ((1, 5, 70), (1, 1, 70, 9)),
        ((40, 2, 3), (40, 3, 2)),
        ((6, 1), (1, 7)),
    ],
)
def test_shapes_are_those_of_numpy(blocks, left, right, tmp_path):
    a, b = drawn(*left), drawn(*right, seed=1)
    exact = np.asarray(a.astype(float) @ b.astype(float))
    bias = drawn(*exact.shape[-1:], seed=2)
    want = np.asarray(exact + bias.astype(float)).astype(BF16)
    report = assert_correct("matmul", a, b, got=want, bias=bias, out=tmp_path / "c.npy")
    assert (report.verdict, report.result_shape) == ("exact", exact.shape)
    np.testing.assert_array_equal(np.load(tmp_path / "c.npy"), want.astype(np.float32))
    turned = b.mT.copy() if b.ndim > 1 else b
    assert bf16cli.check("matmul", a, turned, got=want, bias=bias, transpose_b=True).passed
    assert bf16cli.op("matmul", a, b, bias=bias).ulp_error.max < 0.51
    want.flat[-1] += 1
    wrong = bf16cli.check("matmul", a, b, got=want, bias=bias)
    assert wrong.where.box == [(size - 1, size - 1) for size in exact.shape]


@pytest.mark.parametrize(
    ("inputs", "options", "words"),
    [
        ((A, B.T), {}, r"\(24, 200\).*\(32, 200\).*fit with `transpose_b=True`"),
        ((A, B), {"transpose_b": True}, "fit without `transpose_b=True`"),
        ((A, B[:7]), {}, r"200 against 7 values\.$"),
        ((drawn(2, 3, 4), drawn(5, 4, 3)), {}, "batch axis"),
        ((A, B), {"bias": drawn(24)}, r"\(24\).*\(24, 32\)"),
        ((A, B[:, :5]), {}, r"\(24, 32\).*gives \(24, 5\)"),
        ((A, 2.0), {}, "Shapes do not fit|an axis"),
        ((A,), {}, "takes 2 inputs"),
        ((A, B), {"causal": True}, "takes no `causal`"),
        ((A, B), {"axis": 0}, "takes no `axis`"),
        ((A, B), {"backward": True}, "takes no `backward`"),
        ((A, B), {"accumulate": "bf16"}, "Drop `compute` and `accumulate`"),
        ((A, B), {"dtype": "s8"}, "gives floats"),
        ((A[:, :0], B[:0]), {}, "no |empty"),
    ],
)
def test_what_does_not_fit_is_refused(inputs, options, words):
    with pytest.raises(bf16cli.InputError, match=words):
        bf16cli.check("matmul", *inputs, got=C.astype(BF16), **options)


@pytest.mark.parametrize(
    "option", ["--causal", "--scale 0", "--mask 1", "--transpose-b", "--bias 1"]
)
def test_other_ops_refuse_these_options(bf16, option):
    assert option.split()[0] in bf16.error("op gelu 1", option)
    assert option.split()[0] in bf16.error("check gelu 0 --got 0", option)


def test_one_step_beyond_the_allowance_fails():
    got = C.astype(BF16)
    got.view(np.uint16).flat[np.abs(C).argmax()] += 1
    report = bf16cli.check("matmul", A, B, got=got)
    assert (report.verdict, report.failures, report.max_steps) == ("fail", 1, 1)
    assert "further off than a correct kernel's" in " ".join(str(report).split())
    assert bf16cli.check("matmul", A, B, got=got, max_ulp=2).passed


def test_an_eager_bias_is_usual():
    bias = drawn(32, seed=2) * BF16(8)
    got = C.astype(BF16) + bias
    assert bf16cli.check("matmul", A, B, bias=bias, got=got).verdict == "usual"
    assert not bf16cli.check("matmul", A, B, bias=bias, got=got, strict=True).passed


@pytest.mark.parametrize("casts", ["", "a", "b", "ab"])
def test_wide_inputs_may_be_cast_or_not(casts):
    a, b = drawn(24, 200, dtype=np.float32), drawn(200, 32, seed=1, dtype=np.float32)
    got = product(cast(a) if "a" in casts else a, cast(b) if "b" in casts else b).astype(BF16)
    report = bf16cli.check("matmul", a, b, got=got)
    assert report.verdict in ("exact", "close")
    assert finding_ids(report.to_dict()) == ["cast-inputs"] * bool(casts)


def test_each_input_keeps_its_format():
    a, b = A.astype(ml_dtypes.float8_e4m3fn), B.astype(ml_dtypes.float8_e5m2)
    assert bf16cli.check("matmul", a, b, got=product(a, b).astype(BF16)).verdict == "exact"
    assert not bf16cli.check("matmul", a, b, got=C.astype(BF16)).passed
    assert bf16cli.op("matmul", a, b).budget.inputs == 0


@pytest.mark.parametrize(("dtype", "bits"), [(BF16, 8), (np.float16, 11)])
def test_effective_bits_are_the_accumulators(dtype, bits):
    total = np.zeros(C.shape, np.float32)
    for column, row in zip(A.T.astype(np.float32), B.astype(np.float32), strict=True):
        total = (total + np.outer(column, row)).astype(dtype).astype(np.float32)
    report = bf16cli.check("matmul", A, B, got=total.astype(dtype))
    assert report.effective_bits.value == pytest.approx(bits, abs=0.4)
    assert not report.effective_bits.is_lower_bound
    assert bf16cli.check("matmul", A, B, got=C.astype(BF16)).effective_bits.is_lower_bound


def test_op_adds_in_the_accumulator_that_is_asked_for(bf16, blocks):
    total = np.zeros(C.shape, np.float32)
    for column, row in zip(A.T.astype(np.float32), B.astype(np.float32), strict=True):
        total = cast(total + np.outer(column, row))
    inputs = A.astype(np.float32), B.astype(np.float32)
    np.testing.assert_array_equal(bf16.results("op matmul", *inputs, "--accumulate bf16"), total)


def test_a_pass_on_cancelling_data_is_called_weak():
    half = np.abs(drawn(8, 4096))
    a, b = np.hstack([half, half]), np.vstack([half.T, -half.T[::-1]])
    b[4096:] = -b[:4096] * (1 + drawn(4096, 8, seed=1) / BF16(16))
    report = bf16cli.check("matmul", a, b, got=product(a, b).astype(BF16))
    assert (report.passed, finding_ids(report.to_dict())) == (True, ["cancellation"])
    assert not bf16cli.check("matmul", A, B, got=C.astype(BF16)).findings


def test_tf32_is_found_inside_the_allowance():
    a, b = drawn(16, 32768, dtype=np.float32), drawn(32768, 16, seed=1, dtype=np.float32)
    assert bf16cli.check("matmul", a, b, got=a @ b).passed
    # f16 has the precision of tf32.
    report = bf16cli.check("matmul", a, b, got=product(cast(a, "f16"), cast(b, "f16")))
    assert (report.reason, report.cause.id) == ("known-mistake", "tf32-inputs")


@pytest.mark.parametrize("value", [0.1, 1 / 3, 0.7])
def test_equal_terms_are_no_false_alarm(value):
    a, b = np.full((4, 20000), value, np.float32), np.ones((20000, 4), np.float32)
    b[1::2] *= -0.9
    in_two_lanes = sum(np.cumsum(a[:, n::2, None] * b[n::2], axis=1)[:, -1] for n in (0, 1))
    assert_correct("matmul", a, b, got=in_two_lanes, dtype="f32")


def test_nan_and_inf_must_arrive():
    a = A.copy()
    a[3, 5], a[7, 0] = np.nan, np.inf
    with np.errstate(invalid="ignore"):
        got = product(a, B)
    report = bf16cli.check("matmul", a, B, got=got.astype(BF16))
    assert (report.passed, report.nonfinite_inputs) == (True, 2)
    lost = bf16cli.check("matmul", a, B, got=np.where(np.isnan(got), 0, got).astype(BF16))
    assert (lost.verdict, lost.cause.id) == ("fail", "special-values")
    assert not bf16cli.op("matmul", a, B).findings


def test_a_result_that_overflows_is_told():
    a, b = np.full((2, 8), 100, np.float16), np.full((8, 2), 100, np.float16)
    report = bf16cli.check("matmul", a, b, got=np.full((2, 2), np.inf, np.float16))
    assert (report.passed, finding_ids(report.to_dict())) == (True, ["overflow"])
    assert bf16cli.op("matmul", a, b, dtype="f16").findings[0].id == "overflow"


def test_op_gives_the_budget_and_the_accumulators(bf16):
    a, b = drawn(40, 300, dtype=np.float32), drawn(300, 40, seed=1, dtype=np.float32)
    report, exact = bf16.json("op matmul", a, b), a.astype(float) @ b
    from_cast = cast(a).astype(float) @ cast(b)
    error = np.linalg.norm(cast(from_cast) - exact) / np.linalg.norm(exact)
    assert report["rel_error"]["l2"] == pytest.approx(error, rel=1e-3)
    inputs, output = np.abs(from_cast - exact).sum(), np.abs(cast(from_cast) - from_cast).sum()
    assert report["budget"]["inputs"] == pytest.approx(inputs / (inputs + output), abs=1e-3)
    errors = {name: way["rel_error"]["l2"] for name, way in report["alternatives"].items()}
    assert errors["f32 accumulator"] < errors["f16 accumulator"] < errors["bf16 accumulator"]
    assert bf16("op matmul", a, b, "--max-ulp 1").status == 1


def test_a_scaled_format_has_its_blocks_along_the_sum(tmp_path):
    a, b = drawn(8, 64, dtype=np.float32), drawn(64, 40, seed=1, dtype=np.float32)
    want = bf16cli.cast(a, "mxfp4").astype(float) @ bf16cli.cast(b.T, "mxfp4").T
    for given, is_turned in ((b, False), (b.T, True)):
        out = tmp_path / f"{is_turned}.npy"
        bf16cli.op("matmul", a, given, dtype="mxfp4", transpose_b=is_turned, out=out)
        np.testing.assert_allclose(np.load(out), want, atol=1e-5)
    reports = bf16cli.op("matmul", a, b, dtype="bf16,mxfp8,mxfp4").formats.values()
    errors = [report.rel_error.l2 for report in reports]
    assert errors == sorted(set(errors))


def test_workers_change_nothing(blocks):
    got = (C * 1.01).astype(BF16)
    reports = [bf16cli.check("matmul", A, B, got=got, threads=n).to_dict() for n in (1, 3)]
    assert reports[0] == reports[1]
    assert reports[0]["cause"]["id"] == "scale-factor"


def test_the_catalogue_has_them(bf16):
    assert {"matmul", "attention"} <= {op["name"] for op in bf16.json("ops")}
    assert "--transpose-b" in bf16("ops matmul").out


@pytest.mark.parametrize("depth", [65, 129, 257])
def test_an_eager_bias_on_sparse_data_is_no_split_sum(torch, depth):
    torch.manual_seed(0)
    a, w = (torch.randn(s).relu() * (torch.rand(s) > 0.7) for s in ((33, depth), (depth, 17)))
    a, w, bias = a.bfloat16(), w.bfloat16(), torch.randn(17).bfloat16()
    report = bf16cli.check("matmul", a, w, bias=bias, got=a @ w + bias)
    assert (report.verdict, report.cause.id) == ("usual", "stepwise")


def test_a_few_errors_of_one_step_name_no_cause(torch):
    torch.manual_seed(0)
    a, w = torch.randn(1, 2048).abs().bfloat16(), torch.randn(2048, 40).abs().bfloat16()
    report = bf16cli.check("matmul", a, w, got=(a[:, 1:].float() @ w[1:].float()).bfloat16())
    assert (report.verdict, report.cause.id) == ("fail", "unexplained")


def test_one_distinct_result_names_no_cause():
    a, b = np.full((1, 2048), 0.1, np.float32), np.full((2048, 40), 0.1, np.float32)
    report = bf16cli.check("matmul", a, b, got=np.full((1, 40), 20.25, BF16))
    assert (report.verdict, report.cause.id) == ("fail", "unexplained")


@pytest.mark.parametrize(
    ("scale", "value"),
    [(1, np.inf), (1, -np.inf), (0, 1), (1, 1e-39), (1e30, 1), (1e30, np.inf)],
)
def test_a_constant_output_has_no_known_cause(scale, value):
    report = bf16cli.check("matmul", BF16(scale) * A, B, got=np.full(C.shape, value, BF16))
    assert (report.verdict, report.cause.id) == ("fail", "unexplained")
