"""Against real PyTorch, where it is installed, on seeded random data."""

import importlib
import random

import numpy as np
import pytest
from support import RECORDINGS, assert_same, cast, normal, steps_apart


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


def assert_loss_and_gradient(bf16, torch, name, x, target, dtype, words, **options):
    leaf = narrow(torch, x, dtype).requires_grad_()
    given = narrow(torch, target, dtype) if target.dtype == np.float32 else torch.tensor(target)
    expected = getattr(torch.nn.functional, name)(leaf, given, **options)
    g = np.array(normal(tuple(expected.shape), 9))
    expected.backward(narrow(torch, g, dtype))
    words = ["op", name, x, target, "--dtype", dtype, "--reduction", options["reduction"], *words]
    if options["reduction"] == "none":
        assert_same(bf16.results(*words), wide(expected))
    else:
        assert bf16.json(*words)["reduced"]["result"] == expected.item()
    # PyTorch's f32 exp is not correctly rounded, which now and then moves a result one step.
    apart = steps_apart(bf16.results(*words, "--backward --grad", g), wide(leaf.grad), dtype)
    assert apart.max() <= 1
    assert apart.sum() <= (3 if name == "cross_entropy" else 0)


@pytest.mark.parametrize("dtype", ["bf16", "f16"])
@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize("shape", [(9,), (600, 7), (5, 4, 9, 8)])
@pytest.mark.parametrize("kind", ["indexes", "weighted indexes", "soft", "weighted soft"])
def test_cross_entropy(bf16, torch, kind, shape, reduction, dtype):
    rng, axis = np.random.default_rng(3), min(1, len(shape) - 1)
    target, words, options = rng.dirichlet([1] * shape[-1], shape[:-1]).astype(np.float32), [], {}
    if "indexes" in kind:
        target = np.array(rng.integers(2, shape[axis], shape[:axis] + shape[axis + 1 :]))
        target.flat[5::7] = options["ignore_index"] = 1
        words += ["--ignore-index 1"]
    if "weighted" in kind:
        w = 0.2 + rng.random(shape[axis], np.float32)
        options["weight"], words = narrow(torch, w, dtype), [*words, "--weight", w]
    x = normal(shape, 1, 3)
    assert_loss_and_gradient(
        bf16, torch, "cross_entropy", x, target, dtype, words, reduction=reduction, **options
    )


@pytest.mark.parametrize("rows", [1, 16, 17, 257, 4097, 70_001])
def test_the_cascade_sum_at_each_level(bf16, torch, rows):
    x, classes = normal((rows, 2), rows), np.random.default_rng(rows).choice([0, 1, -100], rows)
    classes[-1] = 0
    expected = torch.nn.functional.cross_entropy(narrow(torch, x), torch.tensor(classes))
    assert bf16.json("op cross_entropy", x, classes)["reduced"]["result"] == expected.item()


@pytest.mark.filterwarnings("ignore:reduction")
@pytest.mark.parametrize("dtype", ["bf16", "f16"])
@pytest.mark.parametrize("reduction", ["none", "sum", "mean", "batchmean"])
@pytest.mark.parametrize("log_target", [False, True])
def test_kl_div(bf16, torch, log_target, reduction, dtype):
    x, t = (wide(torch.tensor(normal((37, 30), seed, 3)).log_softmax(-1)) for seed in (1, 2))
    t, words = (t, ["--log-target"]) if log_target else (np.exp(t) * (t > -9), [])
    assert_loss_and_gradient(
        bf16, torch, "kl_div", x, t, dtype, words, reduction=reduction, log_target=log_target
    )


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "layer_norm", "rms_norm"])
def test_gradients_of_row_ops(bf16, torch, name):
    x, g, w = cast(normal((50, 64), 1, 3) + 1), cast(normal((50, 64), 2)), cast(normal(64, 3))

    def run(dtype):
        leaf, weight = (
            torch.tensor(x, dtype=dtype, requires_grad=True),
            torch.tensor(w, dtype=dtype),
        )
        options = {"normalized_shape": (64,), "weight": weight, "eps": 1e-5}
        y = getattr(torch.nn.functional, name)(leaf, **(options if "norm" in name else {"dim": -1}))
        y.backward(torch.tensor(g, dtype=dtype))
        return wide(y), wide(leaf.grad)

    words = ["--backward --grad", g, *["--weight", w] * ("norm" in name)]
    ideal = bf16.results("op", name, x, *words, "--compute ideal")
    assert steps_apart(ideal, cast(run(torch.float64)[1])).sum() <= 1
    y, expected = run(torch.bfloat16)
    compute = "--compute stepwise" * (name != "rms_norm")
    assert np.mean(bf16.results("op", name, x, *words, compute) == expected) > 0.999
    if "softmax" in name:
        assert np.mean(bf16.results("op", name, y, *words, "--from-output") == expected) > 0.999


def test_layer_norm_adds_its_bias(bf16, torch):
    x, w, b = normal((50, 64), 6), normal(64, 7), normal(64, 8)
    x64, w64, b64 = (narrow(torch, v).double() for v in (x, w, b))
    expected = cast(wide(torch.nn.functional.layer_norm(x64, (64,), w64, b64)))
    assert (
        steps_apart(bf16.results("op layer_norm", x, "--weight", w, "--bias", b), expected).max()
        <= 1
    )


def test_stepwise_row_reductions_equal_eager_pytorch(bf16, torch):
    np.save("x.npy", x := normal((200, 33), 5, 3))
    t = narrow(torch, x)
    expected = (t.softmax(-1) * t.log_softmax(-1)).sum(-1) + t.mean(-1)
    ours = bf16.results("eval 'sum(softmax(x)*log_softmax(x)) + mean(x)' x=x.npy")
    np.testing.assert_array_equal(ours, wide(expected))
