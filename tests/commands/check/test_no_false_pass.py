"""A pass rests on no unstated guess, and on no error bound that is wider than rounding."""

import re
from dataclasses import dataclass

import numpy as np
import pytest
from commands.check.outputs import stages, truncated
from support import DTYPES, cast, every_value, normal

import bf16cli
from bf16cli import check, compare
from bf16cli.testing import assert_close, assert_correct

BFLOAT16 = DTYPES["bf16"]


def ids(report):
    return [finding.id for finding in report.findings]


def outcome(report):
    return report.verdict, report.cause and report.cause.id


@pytest.mark.parametrize("narrow", ["bfloat16", "float16"])
def test_an_f32_tensor_is_judged_in_f32(torch, narrow):
    x = torch.from_numpy(normal((40, 50)))
    got = x.tanh().to(getattr(torch, narrow)).float()
    for report in (check("tanh", x, got=got), compare(got, x.double().tanh())):
        assert (report.dtype, *outcome(report)) == ("f32", "fail", "narrow-output")
    assert compare(got, x.double().tanh(), dtype=narrow).passed


def test_only_numpy_and_text_may_hold_bf16_in_a_wider_type(bf16):
    x = normal((40, 50))
    for got in (cast(x), np.asfortranarray(cast(x)), cast(x).astype(float)):
        report = compare(got, x)
        assert (report.dtype, report.verdict) == ("bf16", "exact")
        assert "judged as bf16" in bf16("compare", got, x).words
    assert compare(cast(x, "f16"), x).dtype == "f32"
    assert compare(cast(x), x).stored_as == "f32"
    assert compare(cast(x), x, dtype="bf16").stored_as is None


def test_a_step_count_beside_f32_tensors_is_f32():
    w = normal(100)
    report = compare({"w": w, "step": np.float32(1000)}, {"w": w, "step": np.float32(1001)})
    assert (report.verdict, report.tensors[0].name) == ("fail", "step")


def test_f64_passes_only_if_it_is_equal_or_within_a_limit():
    x = normal(100).astype(float)
    assert assert_close(0.1, 0.1).verdict == assert_close(x, x).verdict == "exact"
    with pytest.raises(bf16cli.InputError, match="f64"):
        compare(x, x * (1 + 1e-9))
    limits = [{"rtol": 1e-8}, {"rtol": 1e-10}, {"max_error": 1e-8}, {"max_error": 1e-10}]
    assert [compare(x, x * (1 + 1e-9), **limit).passed for limit in limits] == [True, False] * 2


def test_integers_must_be_equal(bf16):
    assert not compare(np.array([100, 200, 300]), [101, 202, 303]).passed
    assert not compare([128, 198], [129, 198]).passed
    assert not compare(1000, 1001).passed
    assert not compare(np.array([256]), np.array([257.0])).passed
    assert compare([50257, 198], [50257, 198]).verdict == "exact"
    assert not check("sum", np.array([1000, 1]), got=np.array(1000)).passed
    assert bf16.json("compare 1000 1001")["verdict"] == "exact"


def test_a_cast_of_the_inputs_is_part_of_the_error():
    angles = np.arange(4096, dtype=np.float32) / 3
    got, true = np.cos(cast(angles)).astype(BFLOAT16), np.cos(angles.astype(float))
    report = check("cos", angles, got=got)
    assert outcome(report) == ("fail", "cast-inputs")
    error = np.linalg.norm(got.astype(float) - true) / np.linalg.norm(true)
    assert report.findings[0].rel_l2 == pytest.approx(error, 1e-4)
    assert report.rel_error.l2 < 0.002
    assert not check("cos", angles, got=got, rtol=0.01).passed
    assert check("cos", angles, got=got, allow="cast-inputs", strict=True).verdict == "usual"
    assert ids(meant := check("cos", angles, got=got, compute="fused")) == ["cast-inputs"]
    assert meant.passed
    got[-40:] = 0
    assert outcome(check("cos", angles, got=got, allow="cast-inputs")) == ("fail", "region")


def test_a_slight_cast_passes_and_is_told():
    x = normal(1000)
    report = check("tanh", x, got=np.tanh(cast(x)).astype(BFLOAT16))
    assert (report.passed, ids(report)) == (True, ["cast-inputs"])
    assert ids(check("relu", x, got=cast(x).clip(0).astype(BFLOAT16))) == []


def test_a_cast_that_overflows_fails():
    x = 1e5 + 100 * normal(100)
    with np.errstate(over="ignore"):
        got = np.sqrt(x.astype(np.float16))
    assert outcome(check("sqrt", x, got=got)) == ("fail", "cast-inputs")


@pytest.mark.parametrize(
    ("cause", "narrowed"), [("bf16-inputs", cast), ("tf32-inputs", lambda x: truncated(x, 13))]
)
def test_a_matmul_may_be_allowed_its_narrow_inputs(cause, narrowed):
    a, b = normal((30, 200)), normal((200, 40), 1)
    got = narrowed(a) @ narrowed(b)
    report = check("matmul", a, b, got=got)
    assert (*outcome(report), ids(report)) == ("fail", cause, ["cast-inputs"])
    assert check("matmul", a, b, got=got, allow=[cause]).verdict == "usual"
    short = narrowed(a)[:, :-1] @ narrowed(b)[:-1]
    assert outcome(check("matmul", a, b, got=short, allow=cause)) == ("fail", "dropped-k-tail")


def test_only_known_causes_can_be_allowed(bf16):
    assert "cast-inputs" in bf16.error("check tanh 1 --got 1 --allow region")
    assert "beyond-the-format" in bf16.error("compare 1 1 --allow rounded-constant")


@pytest.mark.parametrize(
    ("formula", "scalars", "cause"),
    [
        ("0.999*m + (1 - 0.999)*g", {}, "rounded-constant"),
        ("b*m + (1 - b)*g", {"b": 0.999}, "cast-inputs"),
    ],
)
def test_a_rounded_constant_excuses_no_gross_error(formula, scalars, cause):
    m, g = normal(4096, 0, 1e-3).astype(BFLOAT16), normal(4096, 1).astype(BFLOAT16)
    inputs = {"m": m, "g": g, **scalars}
    assert outcome(check(formula, inputs, got=m)) == ("fail", cause)
    assert check(formula, inputs, got=m, allow="rounded-constant").verdict == "usual"
    right = (0.999 * m.astype(float) + 0.001 * g.astype(float)).astype(BFLOAT16)
    assert check(formula, inputs, got=right).passed


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_rms_norm_may_have_pytorchs_default_eps(torch, dtype):
    x = torch.from_numpy(normal((20, 256), scale=0.02)).to(getattr(torch, dtype))
    got = torch.nn.functional.rms_norm(x, (256,))
    report = check("rms_norm", x, got=got)
    assert (report.passed, ids(report)) == (True, ["default-eps"])
    assert not check("rms_norm", x, got=got, eps=1e-5).passed


def test_the_assertions_want_equal_shapes():
    x = normal((8, 16)).astype(BFLOAT16)
    pairs = [(x[0][:, None], x[0]), (x[:1], x[:1].T), (np.ones((8, 8)), np.ones((1, 1)))]
    for got, want in [*pairs, ({"a": x[None], "b": x}, {"a": x, "b": x})]:
        assert compare(got, want).passed
        with pytest.raises(AssertionError, match=r"^layer 3\n"):
            assert_close(got, want, msg="layer 3")
    with pytest.raises(AssertionError, match="SHAPES"):
        assert_correct("abs", x[0], got=abs(x[0])[:, None], msg=str.upper)
    with pytest.raises(AssertionError):
        assert_correct("matmul", x, np.eye(16), got=x[None])
    total = x.astype(float).sum(-1).astype(BFLOAT16)
    assert_correct("sum", x, axis=-1, got=total)
    assert_correct("sum", x, axis=-1, got=total[:, None])
    with pytest.raises(AssertionError):
        assert_correct("sum", x, axis=-1, got=total[None])


def test_a_named_reduction_gives_one_number(torch):
    x, t = torch.from_numpy(normal((64, 10))).bfloat16(), torch.arange(64) % 10
    losses = torch.nn.functional.cross_entropy(x.float(), t, reduction="none").bfloat16()
    assert check("cross_entropy", x, t, got=losses).passed
    with pytest.raises(bf16cli.InputError, match="one number"):
        check("cross_entropy", x, t, got=losses, reduction="sum")


def test_empty_arrays_are_exact():
    empty = np.zeros((0, 3), np.float32)
    assert assert_close(empty, empty).verdict == "exact"
    assert assert_correct("silu", empty, got=empty).verdict == "exact"
    for other in (np.zeros((0, 4)), np.zeros((1, 3))):
        with pytest.raises(AssertionError):
            assert_close(empty, other)
        with pytest.raises(AssertionError):
            assert_correct("silu", other, got=empty)


def test_every_part_of_a_models_output_is_compared():
    class Cache:
        def __init__(self, keys):
            self.layers, self.kind = [{"keys": keys}], np.float32

    @dataclass
    class Output:
        logits: np.ndarray
        cache: Cache
        name: str = "a"

    x = normal((4, 8))
    assert compare(Output(x, Cache(x)), Output(x, Cache(x))).verdict == "exact"
    for other, name in [
        (Output(x, Cache(2 * x)), "cache.layers.0.keys"),
        (Output(x, Cache(x), "b"), "name"),
    ]:
        report = compare(Output(x, Cache(x)), other)
        assert (report.verdict, report.tensors[0].name) == ("fail", name)
    assert not compare((1, 2, 3, 4, x), (1, 2, 3, 4, 2 * x)).passed


def noisy(reference, seed):
    return (reference + normal(reference.shape, seed, 0.03)).astype(BFLOAT16)


def test_a_baseline_may_be_a_tree():
    want = normal((64, 256)).astype(float), {"dx": normal((64, 256), 1).astype(float)}
    got, baseline = ((noisy(want[0], n), {"dx": noisy(want[1]["dx"], n)}) for n in (2, 3))
    assert not compare(got, want).passed
    report = compare(got, want, baseline=baseline)
    assert [row.baseline.ratio for row in report.tensors] == pytest.approx([1, 1], abs=0.05)
    assert report.verdict == "usual"
    got[1]["dx"] = noisy(1.025 * want[1]["dx"], 4)
    rows = compare(got, want, baseline=baseline).tensors
    assert [row.name for row in rows if row.verdict == "fail"] == ["1.dx"]
    assert compare(got, want, baseline=baseline).reason == "bias"


def test_max_error_takes_the_place_of_the_verdict(bf16):
    want = normal((64, 256)).astype(float)
    got = noisy(want, 1)
    assert [compare(got, want, max_error=x).passed for x in (0.04, 0.02)] == [True, False]
    assert compare(cast(want), want, max_error=1e-4).reason == "max-error"
    limits = [1e-3, 1e-4, "kl=1e-3,l2=0.04", "kl=1e-3,l2=0.02", {"l2": 0.04}]
    verdicts = [compare(got, want, logits=True, max_error=x).passed for x in limits]
    assert verdicts == [True, False, True, False, True]
    gate = bf16.json("compare --max-error kl=1e-4", cast(got), want, status=1)["gate"]
    assert (gate["max_error"], gate["passed"]) == ({"kl": 1e-4}, False)
    got[0, 0] = np.nan
    assert not compare(got, want, max_error=10).passed


def test_max_error_holds_each_tensor_of_a_checkpoint():
    want = {"large": normal((64, 256)), "small": normal(8, 1, 1e-3), "ids": np.arange(3)}
    got = want | {"large": noisy(want["large"], 2)}
    assert compare(got, want, max_error=0.04).passed
    for change in ({"small": 1.1 * want["small"]}, {"ids": np.arange(1, 4)}, {"more": 1.0}):
        assert not compare(got | change, want, max_error=0.04).passed


@pytest.mark.parametrize("cause", ["beyond-the-format", "unquantised-differs"])
def test_a_quantised_checkpoints_cause_may_be_allowed(cause):
    w = normal((64, 64))
    scale = np.abs(w).max(keepdims=True) / np.float32(448)
    want = {"l.weight": w, "norm.weight": np.ones(64, np.float32)}
    correct = want | {"l.weight": (w / scale).astype(DTYPES["e4m3"]), "l.weight_scale": scale}
    faults = {
        "beyond-the-format": {"l.weight_scale": 2 * scale},
        "unquantised-differs": {"norm.weight": np.zeros(64, np.float32)},
    }
    for name, fault in faults.items():
        verdict = compare(correct | fault, want, allow=cause).verdict
        assert verdict == ("usual" if name == cause else "fail")


@pytest.mark.parametrize("seed", range(8))
def test_32_truncated_values_fail(seed):
    x = normal(32, seed)
    assert outcome(compare(truncated(x), x)) == ("fail", "truncation")


def test_a_small_error_that_stands_out_of_the_noise_fails(torch):
    logits = torch.from_numpy(normal((16, 1000), scale=8)).bfloat16()
    want, got = logits.double().log_softmax(-1), logits - logits.logsumexp(-1, keepdim=True)
    assert compare(got, want).passed
    got[torch.arange(16), want.argmax(-1)] += 0.4
    assert not compare(got, want).passed


def test_a_zero_in_gelus_tail_is_f32_noise(torch):
    x = torch.from_numpy(normal((4, 1024), scale=3)).bfloat16()
    gelu = torch.nn.GELU("tanh")
    assert compare(gelu(x), gelu(x.double())).passed


@pytest.mark.parametrize("causal", [False, True])
def test_an_attention_that_truncates_twice_fails(causal):
    q, k, v = cast(normal((3, 2, 256, 64))).astype(float)
    weights = np.exp(np.where(np.tri(256, dtype=bool) | (not causal), q @ k.mT / 8, -np.inf))
    weights /= weights.max(-1, keepdims=True)
    got = truncated(truncated(weights) @ v / weights.sum(-1, keepdims=True))
    report = check("attention", q, k, v, got=got, causal=causal)
    assert (report.reason, report.cause.id) == ("bias", "truncation")


def test_an_attention_may_round_its_scale():
    q, k, v = cast(normal((3, 2, 72, 32), scale=2), "f16").astype(float)
    weights = np.exp(q @ k.mT * float(np.float16(32**-0.5)))
    got = (weights @ v / weights.sum(-1, keepdims=True)).astype(np.float16)
    report = check("attention", q, k, v, got=got)
    assert (report.verdict, ids(report)) == ("usual", ["rounded-constant"])


def test_rows_that_are_only_noisier_are_no_region():
    want = normal((32, 512)).astype(BFLOAT16)
    got = np.concatenate([want[:28], noisy(want[28:].astype(float), 1)])
    assert outcome(compare(got, want)) == ("fail", "unexplained")
    assert "cannot tell" in " ".join(str(compare(got, want)).split())


def test_failures_are_placed_by_their_class_of_value(bf16):
    values = every_value("f16")
    is_subnormal = (np.abs(values) < 2.0**-14) & (values != 0)
    decoded, tiny = values.copy(), values[is_subnormal]
    decoded[is_subnormal] = tiny / 2 + np.copysign(2.0**-15, tiny)
    for words in (["all --dtype f16"], [values]):
        report = bf16.json("compare", decoded, *words, status=1)
        assert (report["failures"], report["cause"]["id"]) == (2046, "unexplained")
        assert "subnormal" in report["where"]["message"]
    x = cast(normal(2000))
    report = check("elu", x, got=np.where(x < 0, x / 3, x).astype(BFLOAT16))
    assert "negative" in report.where.message


def test_the_screen_lists_the_errors_that_show_the_fault():
    want = normal((16, 64)).astype(float)
    want[0, :5] = 1e-30
    got = noisy(want, 1)
    got[7, 9] += 3
    report = compare(got, want)
    assert report.worst[0].index[0] == 0
    assert tuple(report.largest[0].index) == (7, 9)
    listed = re.findall(r"^ *\[(\d+),(\d+)\] ", str(report), re.MULTILINE)
    assert [tuple(map(int, index)) for index in listed] == [tuple(e.index) for e in report.largest]


@pytest.mark.parametrize("mask", [-1e4, -1e9, 1e9])
def test_a_mask_hides_no_error_from_max_error(mask):
    x = normal((64, 64))
    want, got = np.where(x > 2, mask, x), np.where(x > 2, mask, 1.1 * x).astype(BFLOAT16)
    for pair in ((got, want), ((got, got), (want, want))):
        assert [compare(*pair, max_error=limit).passed for limit in (0.05, 0.2)] == [False, True]


def test_max_error_counts_what_the_measure_leaves_out():
    x = normal((64, 64))
    with np.errstate(over="ignore"):
        assert not compare((1e5 * x).astype(np.float16), 1e5 * x, max_error=0.01).passed
    want = x.copy()
    want[1:, 0] = np.nan
    assert not compare(cast(x), want, logits=True, max_error=1).passed
    assert compare(cast(want), want, logits=True, max_error=1).passed


def test_an_outlier_hides_no_rounded_constant():
    v, g = np.abs(normal(4096, 0, 1e-3)).astype(BFLOAT16), normal(4096, 1).astype(BFLOAT16)
    v[0] = 10
    report = check("0.999*v + (1 - 0.999)*g*g", {"v": v, "g": g}, got=v)
    assert outcome(report) == ("fail", "rounded-constant")


@pytest.mark.parametrize("seed", range(6))
def test_one_peak_is_held_as_one_result(torch, seed):
    a, b = torch.from_numpy(normal((2, 1, 64), seed, 30)).bfloat16()
    eager, inputs = (a + b).softmax(-1), {"a": a, "b": b}
    assert check("softmax(a + b)", inputs, got=eager).passed
    assert not check("softmax(a + b)", inputs, got=1.1 * eager).passed


def test_a_wide_error_bound_hides_no_trip_through_f16(torch):
    x = torch.from_numpy(1000 + normal((16, 64)))
    y = torch.nn.functional.layer_norm(x, (64,))
    assert check("layer_norm", x, got=y).passed
    assert outcome(check("layer_norm", x, got=y.half().float())) == ("fail", "narrow-output")


def test_a_baseline_with_nans_of_its_own_is_refused():
    x = normal(100)
    spoiled = cast(np.where(x > 0, np.nan, x))
    with pytest.raises(bf16cli.InputError, match="too far"):
        compare(spoiled, x, baseline=spoiled)


def test_an_empty_result_of_a_reduction_is_exact():
    x, w = np.zeros((0, 8), np.float32), normal((8, 3))
    assert assert_correct("matmul", x, w, got=x @ w).verdict == "exact"
    assert assert_correct("sum", x, axis=1, got=x.sum(1)).verdict == "exact"
    with pytest.raises(AssertionError):
        assert_correct("sum", x, axis=0, got=x.sum(1))


def test_the_ends_of_two_formats_make_the_same_mask():
    x = normal((64, 64))
    want = np.where(x > 2, np.finfo(np.float32).min, x)
    got = np.where(x > 2, -3.3895314e38, x).astype(BFLOAT16)
    assert compare(got, want, max_error=0.01).passed
    assert not compare(np.where(x > 3, 0, got).astype(BFLOAT16), want, max_error=0.01).passed


def test_a_limit_improves_no_strict_verdict_and_passes_no_lost_tensor():
    want = normal((64, 256))
    got = noisy(want, 1)
    assert compare(got, want, max_error=0.1).verdict == "usual"
    assert not compare(got, want, max_error=0.1, strict=True).passed
    report = compare({"a": got, "b": got}, {"a": want, "c": want}, max_error=0.1)
    assert (report.passed, report.gate.passed, report.reason is None) == (False, False, False)


def test_allow_may_be_repeated(bf16):
    words = "check cos 1000.3 --got 0.5625 --allow cast-inputs --allow rounded-constant"
    assert bf16.json(words)["verdict"] == "usual"


def test_a_fault_that_is_everywhere_is_in_no_class():
    x = normal(2048)
    gelu = x * (1 + np.tanh(0.8 * x)) / 2
    for got, want in ((1.1 * gelu, gelu), (np.ones(64), np.zeros(64))):
        assert stages(compare, got.astype(BFLOAT16), want).location.value_class is None


@pytest.mark.parametrize("seed", range(40))
def test_small_wrong_values_do_not_excuse_each_other(seed):
    exact = np.random.default_rng(seed).uniform(size=(10, 5)) * [1000, 1000, 1000, 1000, 1]
    assert not compare((exact * [1, 1, 1, 1, 0]).astype(BFLOAT16), exact).passed
