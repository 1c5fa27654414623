import tracemalloc

import numpy as np
import pytest

import bf16cli
from bf16cli.engine import contraction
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
