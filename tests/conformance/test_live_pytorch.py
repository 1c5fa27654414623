"""Against real PyTorch, where it is installed, on seeded random data."""

import importlib
import random

import numpy as np
import pytest
from support import RECORDINGS, cast, normal, steps_apart


def narrow(torch, values, name="bf16"):
    return torch.from_numpy(values).to({"bf16": torch.bfloat16, "f16": torch.float16}[name])


def wide(tensor):
    return tensor.detach().float().numpy()


def test_the_recorder_makes_the_recording_again(torch):
    fresh = importlib.import_module("tests.conformance.record_torch").tables()
    with np.load(RECORDINGS / "torch_bce.npz") as kept:
        assert set(fresh) == set(kept)
        for key in (key for key in kept if key.startswith("bce")):
            np.testing.assert_array_equal(fresh[key], kept[key])


@pytest.mark.parametrize("dtype", ["bf16", "f16"])
@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("loss", ["bce", "bce_with_logits", "pos_weight"])
def test_losses_and_their_gradients(bf16, torch, loss, weighted, reduction, dtype):
    rng = np.random.default_rng(7)
    shape = (257, 7)
    x = rng.random(shape, np.float32) if loss == "bce" else normal(shape, 1, 4)
    t, w, q = (
        rng.random(shape, np.float32),
        2 * rng.random(7, np.float32),
        3 * rng.random(7, np.float32),
    )
    g = normal(shape, 2) if reduction == "none" else np.array(0.7, np.float32)
    options = {"weight": narrow(torch, w, dtype)} if weighted else {}
    words = ["op", "bce" if loss == "bce" else "bce_with_logits", x, t, f"--reduction {reduction}"]
    words += ["--dtype", dtype, *(["--weight", w] if weighted else [])]
    if loss == "pos_weight":
        options["pos_weight"] = narrow(torch, q, dtype)
        words += ["--pos-weight", q]
    functional = torch.nn.functional
    function = (
        functional.binary_cross_entropy
        if loss == "bce"
        else functional.binary_cross_entropy_with_logits
    )
    leaf = narrow(torch, x, dtype).requires_grad_()
    expected = function(leaf, narrow(torch, t, dtype), reduction=reduction, **options)
    expected.backward(narrow(torch, g, dtype))
    if reduction == "none":
        np.testing.assert_array_equal(bf16.results(*words), wide(expected))
    else:
        assert bf16.json(*words)["reduced"]["result"] == expected.item()
    np.testing.assert_array_equal(bf16.results(*words, "--backward --grad", g), wide(leaf.grad))


def random_expression(rng, depth):
    if not depth:
        return rng.choice(["a", "b", "c", f"L({rng.uniform(0.01, 9):.3f})"])
    left, right = random_expression(rng, depth - 1), random_expression(rng, rng.randrange(depth))
    return f"({left} {rng.choice('+-*/')} {right})"


@pytest.mark.parametrize("seed", range(25))
def test_stepwise_arithmetic_equals_eager_pytorch(bf16, torch, seed):
    text = f"a + {random_expression(random.Random(seed), 4)}"
    arrays = {name: normal(500, seed + n, 3) for n, name in enumerate("abc")}
    for name, values in arrays.items():
        np.save(f"{name}.npy", values)
    scope = {name: narrow(torch, values) for name, values in arrays.items()}
    expected = eval(text, {"L": lambda v: torch.tensor(v, dtype=torch.bfloat16)}, scope)
    ours = bf16.results("eval", [text.replace("L", "")], "a=a.npy b=b.npy c=c.npy")
    np.testing.assert_array_equal(ours, wide(expected))


@pytest.mark.parametrize("name", ["exp", "tanh", "sigmoid", "silu"])
def test_a_single_call_is_within_one_step(bf16, torch, name):
    x = normal(20_000, 3, 5)
    np.save("x.npy", x)
    expected = getattr(torch.nn.functional if name == "silu" else torch, name)(narrow(torch, x))
    assert steps_apart(bf16.results(f"eval {name}(x) x=x.npy"), wide(expected)).max() <= 1


def test_f32_factor_is_what_pytorch_does_with_a_scalar(bf16, torch):
    x = normal(5000)
    np.save("x.npy", x)
    np.testing.assert_array_equal(
        bf16.results("eval x*f32(0.1) x=x.npy"), wide(narrow(torch, x) * 0.1)
    )


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("name", ["sum", "mean", "softmax", "cumsum"])
def test_the_f32_accumulator_is_within_one_step(bf16, torch, name, axis):
    x = np.abs(normal((300, 500), 4))
    expected = wide(getattr(narrow(torch, x), name)(axis))
    assert steps_apart(bf16.results("op", name, x, "--axis", axis), expected).max() <= 1


def test_stepwise_log_softmax_is_pytorchs(bf16, torch):
    x = normal((400, 33), 5, 3)
    ours = bf16.results("op log_softmax --compute stepwise", x)
    assert np.mean(ours == wide(narrow(torch, x).log_softmax(-1))) > 0.999


@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
def test_norms_with_a_weight(bf16, torch, name):
    x, w = normal((50, 64), 6), normal(64, 7)
    function = getattr(torch.nn.functional, name)
    expected = function(narrow(torch, x).double(), (64,), narrow(torch, w).double(), eps=1e-5)
    assert steps_apart(bf16.results("op", name, x, "--weight", w), cast(wide(expected))).max() <= 1
