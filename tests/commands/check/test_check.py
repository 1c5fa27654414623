"""Kernels written in PyTorch, each with one planted mistake, and correct ones beside them."""

import math

import numpy as np
import pytest
from support import DTYPES, EXAMPLES, cast, every_value, finding_ids, normal

INPUTS = {"all": every_value(), "random": cast(normal(10_000, scale=3))}
each_input = pytest.mark.parametrize("x", INPUTS.values(), ids=INPUTS)
OPS = ["exp", "tanh", "sigmoid", "silu", "gelu", "square", "softplus", "sqrt"]


def kernel(torch, name):
    return (
        getattr(torch.nn.functional, name)
        if name in ("silu", "gelu", "softplus")
        else getattr(torch, name)
    )


def in_f32(torch, name, x):
    return kernel(torch, name)(torch.from_numpy(x)).numpy()


def truncated(y):
    return np.where(np.isnan(y), y, (y.view(np.uint32) & 0xFFFF0000).view(np.float32))


def ties_away(y):
    return np.where(np.isnan(y), y, (y.view(np.uint32) + 0x8000 & 0xFFFF0000).view(np.float32))


def flushed(y):
    return np.where(np.abs(cast(y)) < 2.0**-126, np.float32(0), cast(y))


def outcome(bf16, *words, got):
    """Whether the output passes, and the id of its cause."""
    report = bf16.json("check", *words, "--got", got, status=None)
    return report["verdict"] != "fail", report["cause"] and report["cause"]["id"]


def cause(bf16, *words, got):
    return outcome(bf16, *words, got=got)[1]


@each_input
@pytest.mark.parametrize("name", OPS)
@pytest.mark.parametrize(
    ("store", "mistake"),
    [(truncated, "truncation"), (ties_away, "ties-away"), (flushed, "flush-to-zero")],
)
def test_a_faulty_store_is_named_wherever_it_changes_the_output(
    bf16, torch, name, store, mistake, x
):
    y = in_f32(torch, name, x)
    ideal = bf16.results("op", name, x, "--compute ideal")
    is_changed = np.isfinite(x) & ~np.isnan(y) & (store(y) != cast(y)) & (store(y) != ideal)
    if store is ties_away and name in ("silu", "gelu"):
        pytest.skip("their ties are those of f32's own noise, which may go either way")
    judged = outcome(bf16, name, x, got=store(y))
    if is_changed.any():
        # The frameworks flush subnormal values too.
        assert judged == (store is flushed, mistake)
    else:
        # A store that spoils no result must change neither the verdict nor the cause.
        assert judged == outcome(bf16, name, x, got=cast(y))
        assert judged in ((True, None), (True, "f32-formula"), (True, "convention"))


EAGER = {
    "sigmoid": lambda torch, x: 1 / (1 + torch.exp(-x)),
    "silu": lambda torch, x: x * torch.sigmoid(x),
    "swish": lambda torch, x: x / (1 + torch.exp(-x)),
    "gelu": lambda torch, x: x * 0.5 * (1 + torch.erf(x / math.sqrt(2))),
    "gelu_tanh": lambda torch, x: (
        0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    ),
    "mish": lambda torch, x: x * torch.tanh(torch.nn.functional.softplus(x)),
    "softplus": lambda torch, x: torch.log1p(torch.exp(x)),
    "hardswish": lambda torch, x: x * (x + 3).clamp(0, 6) / 6,
    "elu": lambda torch, x: torch.where(x > 0, x, torch.exp(x) - 1),
}


@each_input
@pytest.mark.parametrize("name", EAGER)
def test_rounding_every_step(bf16, torch, name, x):
    got = EAGER[name](torch, torch.from_numpy(x).bfloat16()).float().numpy()
    # Its exp overflows, which is the larger fault.
    overflows = name == "softplus" and x is INPUTS["all"]
    assert cause(bf16, name, x, got=got) == ("f32-formula" if overflows else "stepwise")


OVERFLOWING = {
    "softplus": lambda x: (1 + x.exp()).log(),
    "soft_relu": lambda x: x.exp().log1p(),
    "sigmoid": lambda x: x.exp() / (1 + x.exp()),
    "tanh": lambda x: ((2 * x).exp() - 1) / ((2 * x).exp() + 1),
    "silu": lambda x: x * x.exp() / (1 + x.exp()),
    "mish": lambda x: x * ((1 + x.exp()) ** 2 - 1) / ((1 + x.exp()) ** 2 + 1),
    "logistic": lambda x: (x / 2).exp() ** 2 / (1 + (x / 2).exp() ** 2),
    "eltwise_mish": lambda x: x * (x.exp() + 1).log().sinh() / (x.exp() + 1).log().cosh(),
    "log_sigmoid": lambda x: x.sigmoid().log(),
}


@pytest.mark.parametrize("x", [INPUTS["all"], cast(normal(10_000, scale=50))], ids=INPUTS)
@pytest.mark.parametrize("name", OVERFLOWING)
def test_an_f32_formula_that_overflows(bf16, torch, name, x):
    got = cast(OVERFLOWING[name](torch.from_numpy(x)).numpy())
    assert cause(bf16, name, x, got=got) == "f32-formula"


@each_input
@pytest.mark.parametrize(("meant", "approximate"), [("gelu_erf", "tanh"), ("gelu_tanh", "none")])
def test_the_wrong_gelu(bf16, torch, meant, approximate, x):
    got = cast(torch.nn.functional.gelu(torch.from_numpy(x), approximate=approximate).numpy())
    assert cause(bf16, meant, x, got=got) == "other-op"


@pytest.mark.parametrize("name", ["tanh", "sigmoid", "silu", "gelu"])
def test_a_truncating_backward_kernel(bf16, torch, name):
    x, g = INPUTS["random"], cast(normal(10_000, 9))
    leaf = torch.from_numpy(x).requires_grad_()
    kernel(torch, name)(leaf).backward(torch.from_numpy(g))
    assert (
        cause(bf16, name, x, "--backward --grad", g, got=truncated(leaf.grad.numpy()))
        == "truncation"
    )


def test_f32_noise_at_ties_is_not_taken_for_ties_away(bf16, torch):
    x = cast(normal(10_000, 1, 2), "f16")
    leaf = torch.from_numpy(x).requires_grad_()
    torch.nn.functional.gelu(leaf).sum().backward()
    got = cast(leaf.grad.numpy(), "f16")
    assert cause(bf16, "gelu --backward --dtype f16", x, got=got) == "f32-formula"


def test_pytorchs_own_behaviour_is_called_usual(bf16, torch):
    x, t = INPUTS["random"], (normal(10_000, 1) > 0).astype(np.float32)
    leaf, target = torch.from_numpy(x).bfloat16().requires_grad_(), torch.from_numpy(t).bfloat16()
    losses = torch.nn.functional.binary_cross_entropy_with_logits(leaf, target, reduction="none")
    got = losses.detach().float().numpy()
    report = bf16.json("check bce_with_logits", x, t, "--got", got)
    assert report["verdict"] == "usual"
    assert (report["cause"]["id"], report["cause"]["usual_in"]) == ("stepwise", "PyTorch")
    assert (
        bf16.json("check bce_with_logits --compute stepwise", x, t, "--got", got)["verdict"]
        == "exact"
    )
    leaf.sigmoid().sum().backward()
    report = bf16.json("check sigmoid --backward", x, "--got", leaf.grad.float().numpy())
    assert (report["cause"]["id"], report["cause"]["usual_in"]) == ("stepwise", "PyTorch")


def test_pytorchs_matmul_is_close_until_one_element_is_spoiled(bf16, torch):
    a, b = (torch.from_numpy(normal((512, 512), seed)).bfloat16() for seed in (1, 2))
    got, reference = (a @ b).float().numpy(), (a.double() @ b.double()).numpy()
    assert bf16.json("compare", got, reference)["verdict"] == "close"
    got[400, 7] = cast(got[400, 7] + 2)
    report = bf16.json("compare", got, reference, status=1)
    assert (report["failures"], report["worst"][0]["index"]) == (1, [400, 7])


def test_the_suggested_tolerances_pass_in_pytorch(bf16, torch):
    x, got = np.load(EXAMPLES / "pre_gelu.npy"), f"{EXAMPLES}/gelu_torch_bf16_bits.npy@bf16"
    tolerance = bf16.json("check gelu", x, "--got", [got])["passes_with"]["mixed"]
    exact = torch.nn.functional.gelu(torch.from_numpy(cast(x)).double())
    output = torch.from_numpy(np.load(got[:-5]).view(np.int16)).view(torch.bfloat16)
    torch.testing.assert_close(output.double(), exact, **tolerance)
    torch.testing.assert_close(output.float(), exact.bfloat16().float(), **tolerance)


def test_pytorchs_gelu_is_the_usual_f32_formula(bf16):
    words = [
        "check gelu",
        EXAMPLES / "pre_gelu.npy",
        "--got",
        [f"{EXAMPLES}/gelu_torch_bf16_bits.npy@bf16"],
    ]
    report = bf16.json(*words)
    assert (report["cause"]["id"], report["cause"]["explained"]) == ("f32-formula", 1)
    assert (report["verdict"], bf16(*words, "--strict").status) == ("usual", 1)
    for option, value in (
        ("--atol", report["passes_with"]["atol"]),
        ("--max-ulp", report["passes_with"]["max_ulp"]),
    ):
        assert bf16(*words, option, value).status == 0
        assert bf16(*words, option, 0.98 * value).status == 1


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_format(bf16, dtype):
    x = cast(normal(5000), dtype)
    exact = np.tanh(x.astype(np.float64))
    ladder = np.unique(every_value(dtype))
    toward_zero = np.copysign(ladder[np.searchsorted(ladder, np.abs(exact), "right") - 1], x)
    assert cause(bf16, "tanh", x, "--dtype", dtype, got=toward_zero) == "truncation"


def test_the_format_follows_a_narrow_output(bf16):
    x = normal(100)
    report = bf16.json("check abs", x, "--got", np.abs(x).astype(np.float16))
    assert (report["dtype"], report["verdict"], report["cause"]) == ("f16", "exact", None)


def test_occasional_one_step_differences_are_close(bf16):
    x = cast(normal(200_000))
    got = cast(np.exp(x) * (1 + normal(x.size, 1, 1e-4)))
    report = bf16.json("check exp", x, "--got", got)
    assert (report["verdict"], report["max_steps"]) == ("close", 1)


@pytest.mark.parametrize("name", ["tanh", "gelu", "sigmoid"])
@pytest.mark.parametrize("spoiled", [1, 30, 3000])
def test_random_corruption_is_unexplained(bf16, name, spoiled):
    x = cast(normal(10_000, scale=2))
    got = bf16.results("op", name, x, "--compute ideal")
    got[np.random.default_rng(0).choice(x.size, spoiled, replace=False)] = cast(normal(spoiled, 5))
    report = bf16.json("check", name, x, "--got", got, status=1)
    assert report["cause"]["id"] == "unexplained"


@pytest.mark.parametrize("name", ["tanh", "gelu", "elu", "softplus", "exp"])
@pytest.mark.parametrize("at", [1e-20, -1e-20, -3, 50])
@pytest.mark.parametrize("factor", [0, 1.5, np.nan])
def test_one_spoiled_element_is_unexplained(bf16, name, at, factor):
    got = bf16.results("op", name, "all --compute ideal")
    spoiled = INPUTS["all"] == cast(at)
    got[spoiled] = cast(got[spoiled] * factor)
    assert cause(bf16, name, "all", got=got) == "unexplained"


def test_zeros_for_tiny_inputs_and_a_stray_nan_fail(bf16):
    x = cast(normal(1000, scale=1e-20))
    assert bf16("check tanh", x, "--got", np.zeros_like(x)).status == 1
    assert bf16("compare", np.zeros_like(x), x).status == 1
    got = x.copy()
    got[17] = np.nan
    for words in (["check tanh", x, "--got", got], ["compare", got, x, "--atol 1"]):
        report = bf16.json(*words, status=1)
        assert (report["new_nan"], report["worst"][0]["index"]) == (1, [17])
        assert report["passes_with"]["atol"] is None


def test_a_right_overflow_is_exact_and_named(bf16):
    report = bf16.json("check exp 12,0,nan --got inf,1,nan --dtype f16")
    assert (report["verdict"], report["nonfinite_inputs"]) == ("exact", 1)
    assert finding_ids(report) == ["overflow"]
    assert bf16.json("check linear 100,1 --alpha 3 --dtype u8 --got 255,3")["verdict"] == "exact"


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["check tanh 1,2 --got 0.76,0.96"], "--dtype"),
        (["compare 0.76,0.96 0.75,1"], "swap the operands"),
        (["check tanh 1,2 --got 1"], "never broadcast"),
        (["compare 1 1,1"], "Shapes do not match"),
        (["check tanh nan --got 1"], "nothing to judge"),
        (["compare", np.zeros(0), np.zeros(3)], "Shapes do not match"),
        (["check tanh", np.zeros(0), "--got 1"], "no elements"),
    ],
)
def test_refusals(bf16, words, cause):
    assert cause in bf16.error(*words)


def test_a_scalar_pairs_with_any_output(bf16):
    assert bf16.json("compare 1,1,2 1", status=1)["worst"][0]["index"] == [2]
    assert bf16.json("check exp 0 --got 1,1,2", status=1)["worst"][0]["index"] == [2]


def test_a_reduced_loss(bf16):
    p, t = cast(np.random.default_rng(0).uniform(0.1, 0.9, 4000)), np.ones(4000, np.float32)
    losses = -np.log(p.astype(float))
    assert (
        bf16.json("check bce", p, t, "--got", cast(losses.mean()).reshape(1))["verdict"] == "exact"
    )
    narrow_sum = np.add.accumulate(cast(losses).astype(DTYPES["bf16"]))[-1:].astype(np.float32)
    assert cause(bf16, "bce", p, t, "--reduction sum", got=narrow_sum) == "bf16-accumulator"


def test_a_narrow_accumulator_is_named(bf16):
    x = cast(np.abs(normal((40, 2000))))
    partial = np.add.accumulate(x.astype(DTYPES["bf16"]), axis=1).astype(np.float32)
    assert cause(bf16, "sum", x, "--axis 1", got=partial[:, -1]) == "bf16-accumulator"
    assert cause(bf16, "mean", x[0], got=cast(partial[0, -1:] / 2000)) == "bf16-accumulator"
    assert cause(bf16, "cumsum", x, got=partial) == "bf16-accumulator"
    e = np.exp(x - x.max(1, keepdims=True))
    totals = np.add.accumulate(e.astype(DTYPES["bf16"]), axis=1)[:, -1:].astype(np.float32)
    assert cause(bf16, "softmax", x, got=cast(e / totals)) == "bf16-accumulator"
    assert bf16("check sum", x, "--axis 1 --got", cast(x.sum(1))).status == 0


def test_compare_names_the_faults_of_a_cast(bf16):
    x = normal(100_000)
    ties = (x.view(np.uint32) & 0xFFFF0000 | 0x8000).view(np.float32)
    near_ties = ties.astype(np.float64) * (1 + 1e-12)
    tiny = x * np.float32(1e-38)
    cases = {
        "truncation": (truncated(x), x),
        "ties-away": (ties_away(ties), ties),
        "via-f32": (cast(ties), near_ties),
        "flush-to-zero": (flushed(tiny), tiny),
    }
    for mistake, pair in cases.items():
        # Rounding through f32 is what PyTorch does, and no fault.
        assert (
            bf16.json("compare", *pair, status=int(mistake != "via-f32"))["cause"]["id"] == mistake
        )
    assert bf16.json("compare", truncated(x), x, "--rounding truncate")["verdict"] == "exact"
