import tracemalloc

import numpy as np
import pytest

import bf16cli
from bf16cli.reference import blocked as contraction
from bf16cli.testing import assert_correct


@pytest.fixture
def sdpa(torch):
    torch.manual_seed(0)

    def attend(q, k, v, mask=None, causal=False, scale=None):
        is_grouped = min(q.ndim, k.ndim) > 2 and q.shape[-3] > k.shape[-3]
        return torch.nn.functional.scaled_dot_product_attention(
            q, k, v, mask, is_causal=causal, scale=scale, enable_gqa=is_grouped
        )

    return attend


@pytest.mark.parametrize("block", [2000, contraction.BLOCK])
@pytest.mark.parametrize(
    ("queries", "keys"),
    [((20,), (33,)), ((3, 33), (3, 20)), ((2, 6, 20), (2, 2, 33)), ((2, 4, 1), (1, 1, 33))],
)
@pytest.mark.parametrize("masking", ["none", "causal", "padding", "additive"])
def test_the_reference_is_that_of_pytorch(torch, sdpa, monkeypatch, block, queries, keys, masking):
    monkeypatch.setattr(contraction, "BLOCK", block)
    q, k, v = torch.randn(*queries, 8), torch.randn(*keys, 8), torch.randn(*keys, 5)
    options = {
        "none": {"scale": 0.3},
        "causal": {"causal": True},
        "padding": {"mask": torch.rand(1, keys[-1]) < 0.7},
        "additive": {"mask": torch.randn(*queries, keys[-1]).double()},
    }[masking]
    if masking == "additive":
        options["mask"] = options["mask"].float().double()
    want = sdpa(q.double(), k.double(), v.double(), **options).float()
    assert bf16cli.check("attention", q, k, v, got=want, **options).verdict == "exact"
    assert not bf16cli.check("attention", q, k, v.flip(-2), got=want, **options).passed
    assert bf16cli.op("attention", q, k, v, **options).rel_error.l2 < 0.02


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("data", ["flat", "equal keys", "huge scores", "lowest mask", "-1e4 mask"])
def test_hard_data_is_no_false_alarm(torch, sdpa, dtype, data):
    dtype = getattr(torch, dtype)
    q, k, v = torch.randn(3, 1, 2, 300, 32).to(dtype)
    mask = None
    if data == "flat":
        q = 0 * q
    elif data == "equal keys":
        k[..., 1:, :], v[..., 1:, :] = k[..., 1:2, :].clone(), v[..., 1:2, :].clone()
    elif data == "huge scores":
        q, k = 30 * q, 30 * k
    else:
        low = torch.finfo(dtype).min if data == "lowest mask" else -1e4
        mask = torch.full((300, 300), low, dtype=dtype).triu()
    assert_correct("attention", q, k, v, mask=mask, got=sdpa(q, k, v, mask), strict=True)
    scores = q.float() @ k.float().mT * 32**-0.5 + (0 if mask is None else mask.float())
    got = (scores.softmax(-1).to(dtype).float() @ v.float()).to(dtype)
    assert_correct("attention", q, k, v, mask=mask, got=got, strict=True)


def test_a_hidden_nan_may_spread_or_not(torch, sdpa):
    q, k, v = torch.randn(3, 1, 1, 40, 16).bfloat16()
    contained = sdpa(q, k, v, causal=True)
    v[..., 30, 2] = contained[..., 30:, 2] = torch.nan
    assert bf16cli.check("attention", q, k, v, causal=True, got=contained).verdict == "close"
    contained[..., 2] = torch.nan
    assert bf16cli.check("attention", q, k, v, causal=True, got=contained).verdict == "usual"
    assert not bf16cli.check("attention", q, k, v, causal=True, got=contained.nan_to_num()).passed


def test_the_scores_are_never_held_whole():
    q, k, v = np.random.default_rng(0).standard_normal((3, 4096, 4)).astype(np.float16)
    tracemalloc.start()
    report = bf16cli.check("attention", q, k, v, got=0 * v, causal=True, threads=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert not report.passed
    assert peak < 4 * 4096**2


@pytest.mark.parametrize(
    ("shapes", "options", "words"),
    [
        (((4, 8), (5, 7), (5, 8)), {}, r"\(4, 8\).*\(5, 7\).*as many features"),
        (((4, 8), (5, 8), (6, 8)), {}, "as many tokens"),
        (((3, 4, 8), (2, 5, 8), (2, 5, 8)), {}, "must divide"),
        (((8,), (5, 8), (5, 8)), {}, "two axes"),
        (((4, 8), (5, 8), (5, 8)), {"mask": np.ones((5, 4), bool)}, r"\(5, 4\).*\(4, 5\)"),
        (((4, 8), (5, 8), (5, 8)), {"mask": np.arange(5)}, "other than 0 and 1"),
        (((4, 8), (5, 8), (5, 8)), {"scale": np.inf}, "finite"),
        (((4, 8), (5, 8), (5, 8)), {"bias": 1}, "takes no `bias`"),
    ],
)
def test_what_does_not_fit_is_refused(shapes, options, words):
    with pytest.raises(bf16cli.InputError, match=words):
        bf16cli.op("attention", *map(np.ones, shapes), **options)


@pytest.mark.parametrize(("data", "scale"), [("whole", 0.3), ("whole", 1.0), ("outlier", None)])
def test_the_noise_of_f32_scores_is_no_mistake(torch, sdpa, data, scale):
    for seed in range(10):
        torch.manual_seed(seed)
        inputs = [torch.randn(1, 2, 48, 32) for _ in "qkv"]
        gains = torch.tensor([60.0] + [1.0] * 31)
        inputs = [(3 * x).round() if data == "whole" else x * gains for x in inputs]
        assert_correct("attention", *inputs, scale=scale, got=sdpa(*inputs, scale=scale))


def test_nan_is_usual_only_for_a_row_of_minus_infinity(torch, sdpa):
    q, k, v = torch.randn(3, 1, 2, 8, 32).bfloat16()
    seen = (torch.arange(8) != 1)[:, None].expand(8, 8)
    got = sdpa(q, k, v, seen)
    got[..., 1, :] = torch.nan
    report = bf16cli.check("attention", q, k, v, mask=seen.float().log(), got=got)
    assert (report.verdict, report.cause.id) == ("usual", "convention")
    report = bf16cli.check("attention", q, k, v, mask=seen, got=got)
    assert (report.verdict, report.cause.id) == ("fail", "special-values")


def test_a_query_with_a_nan_may_give_zeros(torch, sdpa):
    q, k, v = torch.randn(3, 1, 2, 8, 32).bfloat16()
    got = sdpa(q, k, v)
    q[0, 0, 0, 0], got[0, 0, 0] = torch.nan, 0
    report = bf16cli.check("attention", q, k, v, got=got)
    assert (report.verdict, report.cause.id) == ("usual", "convention")
    got[0, 0, 0] = 1
    assert not bf16cli.check("attention", q, k, v, got=got).passed


def flash_parts(torch, seed, queries):
    """The inputs, and the numerator and the denominator of a kernel that rounds its weights."""
    torch.manual_seed(seed)
    q, k, v = (torch.randn(1, 2, tokens, 64).bfloat16() for tokens in (queries, 300, 300))
    scores = q.float() @ k.float().mT / 8
    weights = (scores - scores.amax(-1, keepdim=True)).exp()
    return (q, k, v), weights.bfloat16().float() @ v.float(), weights.sum(-1, keepdim=True)


@pytest.mark.parametrize("seed", range(4))
def test_a_larger_denominator_is_not_taken_for_padding(torch, seed):
    inputs, output, total = flash_parts(torch, seed, 40)
    report = bf16cli.check("attention", *inputs, got=(output / (total + 1)).bfloat16())
    assert (report.verdict, report.cause.id) == ("fail", "unexplained")


@pytest.mark.parametrize("queries", [1, 4])
def test_truncation_is_found_in_a_few_queries(torch, sdpa, queries):
    inputs, output, total = flash_parts(torch, 0, queries)
    for values in (output / total, sdpa(*(x.double() for x in inputs)).float()):
        assert_correct("attention", *inputs, got=values.bfloat16())
        truncated = (values.view(torch.int32) & -65536).view(torch.float32).bfloat16()
        report = bf16cli.check("attention", *inputs, got=truncated)
        assert (report.verdict, report.cause.id) == ("fail", "truncation")


def test_the_noise_of_flash_attention_is_put_down_to_its_weights(torch):
    inputs, output, total = flash_parts(torch, 0, 16)
    report = bf16cli.check("attention", *inputs, got=(output / total).bfloat16())
    assert "weights rounded to bf16" in report.cause.message
    assert "f32 arithmetic" not in " ".join(str(report).split())


def test_failing_rows_are_said_to_be_those_of_each_head(torch, sdpa):
    q, k, v = torch.randn(3, 2, 4, 96, 32).bfloat16()
    got = sdpa(q, k, v)
    got[0, 1, 64:] = 0
    assert "each head" not in bf16cli.check("attention", q, k, v, got=got).where.message
    got[..., 64:, :] = 0
    report = bf16cli.check("attention", q, k, v, got=got)
    assert report.where.message == "in each head, the last 32 rows, all zero"
