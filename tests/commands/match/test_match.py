"""What `match` takes, what it judges, and what it refuses."""

import copy
from functools import partial

import numpy as np
import pytest

import bf16cli
from bf16cli import InputError, match, testing

torch = pytest.importorskip("torch")
from commands.match.helpers import failing, fused, ids, normal, swish, verdicts  # noqa: E402

functional = torch.nn.functional
pytestmark = pytest.mark.usefixtures("torch")
CAPTURED = torch.zeros(8)


def test_the_four_verdicts():
    x = normal(64, 512, dtype=torch.float16, grad=True)
    assert match(torch.neg, torch.neg, x).verdict == "exact"
    assert match(fused(swish), swish, x, strict=True).verdict == "close"
    assert match(swish, swish, x).verdict == "usual"
    assert set(failing(match(swish, swish, x, strict=True)).values()) == {"strict"}
    assert match(functional.silu, swish, x).verdict == "fail"


def test_a_wrong_gradient_fails_alone():
    report = match(lambda x: x * torch.sigmoid(x * 1.5).detach(), swish, normal(16, 32, grad=True))
    assert failing(report) == {"gradient of x": "distance"}


def test_a_loss_must_use_its_incoming_gradient():
    class Loss(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.shape = x.shape
            return x.sum()

        @staticmethod
        def backward(context, gradient):
            return torch.ones(context.shape)

    x = normal(40, dtype=torch.float32, grad=True)
    assert list(failing(match(Loss.apply, lambda x: x.sum(), x))) == ["gradient of x"]


@pytest.mark.parametrize(
    "kernel",
    [
        lambda x: x.flatten() * 2,
        lambda x: (x * 2).half(),
        lambda x: (x * 2).detach(),
        lambda x: None,
        lambda x: (x * 2, x),
    ],
    ids=["shape", "dtype", "no gradient", "missing", "extra"],
)
def test_a_result_of_another_form_fails(kernel):
    assert "unequal" in failing(match(kernel, lambda x: x * 2, normal(4, 8, grad=True))).values()


def test_an_f32_kernel_that_computes_in_bf16_fails():
    x = normal(16, 32, dtype=torch.float32)
    report = match(lambda x: swish(x.bfloat16().float()), swish, x)
    assert (report.verdict, report.cause.id) == ("fail", "cast-inputs")


def test_trees_and_keywords():
    def reference(pair, *, scale):
        return {"sum": (pair["a"] + pair["b"][0]) * scale, "count": len(pair["a"])}

    def kernel(pair, *, scale):
        return (pair["a"] + pair["b"][0]) * scale, 5

    pair, scale = {"a": normal(4, 8, grad=True), "b": [normal(4, 8)]}, normal(8, grad=True)
    report = match(partial(kernel, scale=scale), partial(reference, scale=scale), pair)
    assert len(report.outputs) == 4
    assert list(failing(report)) == ["count"]


def test_modules_have_their_parameters_and_buffers_judged_and_are_not_changed():
    torch.manual_seed(0)
    reference = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8)).bfloat16()
    kernel, before = copy.deepcopy(reference), copy.deepcopy(reference.state_dict())
    x = normal(32, 8)
    report = match(kernel, reference, x)
    assert report.passed
    assert {"gradient of 0.weight", "1.running_var in place"} <= set(verdicts(report))
    for module in (kernel, reference):
        torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
        assert all(parameter.grad is None for parameter in module.parameters())
    kernel[1].momentum = 0.2
    assert "1.running_var in place" in failing(match(kernel, reference, x))


def test_changes_in_place_are_judged_on_copies():
    x = normal(8, 8)
    before = x.clone()
    assert match(lambda x: x.mul_(2), lambda x: x.add_(x), x).verdict == "exact"
    assert list(failing(match(lambda x: x.mul_(2), lambda x: x * 2, x))) == ["x in place"]
    assert list(failing(match(lambda x: x * 2, lambda x: x.mul_(2), x))) == ["x in place"]
    assert torch.equal(x, before)


def test_what_is_removed_is_judged_and_other_state_is_named():
    def evicting(entries):
        return entries.pop() * 2

    assert list(failing(match(lambda e: e[-1] * 2, evicting, [normal(8), normal(8)])))
    weight = normal(8)
    weight.grad = normal(8)
    report = match(lambda w: -w, lambda w: (setattr(w, "grad", None), -w)[1], weight)
    assert list(failing(report)) == ["w.grad in place"]

    class Counting(torch.nn.Module):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return -x

    assert ids(match(torch.neg, Counting(), normal(8))) == ["not-examined"]


def test_a_tie_in_minimum_does_not_excuse_a_wrong_gradient():
    def reference(x):
        return torch.minimum(x * 1.1, x.clamp(-9, 9) * 1.1)

    def kernel(x):
        return torch.cat([x[:-1], x[-1:].detach()]) * 1.1

    x = normal(64, dtype=torch.float32, grad=True)
    assert match(lambda x: x * 1.1, reference, x, strict=True).passed
    assert list(failing(match(kernel, reference, x))) == ["gradient of x"]


def test_an_fp8_result_may_not_be_one_ulp_off():
    def cast(limit, x):
        return (x / x.abs().max().float() * 448).clamp(-limit, limit).to(torch.float8_e4m3fn)

    assert not match(partial(cast, 416), partial(cast, 448), normal(64)).passed


class Caching(torch.nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor, self.cache = factor, torch.zeros(8)

    def forward(self, x):
        self.cache.copy_(x * self.factor)
        return x


class KeyCache:
    def __init__(self):
        self.keys = []


def test_state_outside_buffers_and_inputs_is_judged():
    x, kernel = normal(8), Caching(3)
    assert list(failing(match(kernel, Caching(1), x))) == ["cache in place"]
    assert not kernel.cache.any()

    def step(decay, state, cache):
        state["mean"] = state["mean"] * decay
        cache.keys.append(state["mean"] * 2)

    state, cache = {"mean": x}, KeyCache()
    assert match(partial(step, 0.5), partial(step, 0.5), state, cache).verdict == "exact"
    assert len(failing(match(partial(step, 0.25), partial(step, 0.5), state, cache))) == 2
    assert state["mean"] is x
    assert not cache.keys


def test_a_gradient_that_an_input_holds_is_given_and_judged():
    weight = normal(8, dtype=torch.float32, grad=True)
    weight.grad = normal(8, dtype=torch.float32)
    report = match(lambda w: w.grad.mul_(2).sum() * 0, lambda w: w.grad.mul_(4).sum() * 0, weight)
    assert list(failing(report)) == ["w.grad in place"]


def test_a_write_beside_a_slice_fails():
    def kernel(x):
        x.as_strided((3, 5), x.stride())[:, 4] = 0
        return -x

    assert list(failing(match(kernel, lambda x: -x, normal(4, 8)[:, :4]))) == ["x in place"]


def test_mixed_precision_passes_against_itself_but_a_needless_cast_fails():
    def linear(x, w):
        with torch.autocast("cpu", torch.bfloat16):
            return functional.linear(x, w)

    x, w = (normal(16, 32, dtype=torch.float32, grad=True, seed=n) for n in (0, 1))
    assert match(linear, linear, x, w).verdict == "usual"
    report = match(lambda x: x.exp().float(), lambda x: x.float().exp(), normal(64))
    assert report.cause.id == "narrow-output"


def test_a_kernel_may_reach_an_exact_zero_by_cancelling():
    def kernel(x):
        return x * (torch.arange(64) > 0) + (torch.arange(64) == 0) * 2e-6

    x = torch.linspace(0.5, 1, 64)
    assert match(kernel, lambda x: x.sin().asin() * (torch.arange(64) > 0), x).passed


def test_the_reference_sees_its_own_dtypes():
    def reference(x):
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + torch.finfo(x.dtype).eps)

    def kernel(eps, x):
        return functional.rms_norm(x.float(), (32,), eps=eps).to(x.dtype)

    x = normal(16, 32) / 16
    assert match(partial(kernel, 2**-7), reference, x, strict=True).passed
    assert not match(partial(kernel, 2**-52), reference, x).passed


@pytest.mark.parametrize(
    "reference",
    [
        functional.dropout,
        lambda x: x * np.random.rand(),
        lambda x: torch.from_numpy(x.numpy() * 2),
        normal(3),
        lambda x: CAPTURED.copy_(x) * 2,
        lambda x: (x.bfloat16(), x - x.bfloat16()),
    ],
    ids=["dropout", "NumPy's generator", "leaves PyTorch", "not callable", "captured", "Kahan"],
)
def test_a_reference_that_cannot_be_followed_is_refused(reference):
    with pytest.raises(InputError):
        match(torch.neg, reference, normal(8, dtype=torch.float32))


@pytest.mark.parametrize(
    "options",
    [{"vary_sizes": (8,)}, {"sweep": True, "vary_sizes": (7,)}, {"allow": "layout"}, {"rtol": 1}],
)
def test_bad_options_are_refused(options):
    with pytest.raises((InputError, TypeError)):
        match(torch.neg, torch.neg, normal(8), **options)


def test_a_kernels_exception_is_raised_as_it_is():
    with pytest.raises(ZeroDivisionError):
        testing.assert_matches(lambda x: 1 / 0, torch.neg, normal(8))


def test_a_pass_says_what_it_does_not_cover():
    x = normal(16, 16, grad=True)
    with torch.no_grad():
        assert ids(match(torch.neg, torch.neg, x)) == ["not-examined"]

    report = match(lambda x: (-x, -x), lambda x: (-x, -x.detach()), x)
    assert ids(report) == ["not-examined"]

    def cancelling(x):
        return (x + 100) - 100

    assert ids(match(cancelling, cancelling, x.detach())) == ["weak-test"]
    assert ids(match(torch.zeros_like, lambda x: x * 0, x.detach())) == ["weak-test"]
    assert ids(match(swish, lambda x: swish(x.float()), x.detach())) == ["other-dtype"]


def test_the_assertion_raises_with_the_screen_and_leaves_the_generator_alone():
    x, state = normal(16, 32), torch.get_rng_state()
    assert isinstance(testing.assert_matches(swish, swish, x), bf16cli.MatchReport)
    with pytest.raises(AssertionError) as raised:
        testing.assert_matches(functional.silu, swish, x, msg="first line")
    assert str(raised.value) == f"first line\n{match(functional.silu, swish, x)}"
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("offset", [0, 3])
def test_flash_attention_passes_with_its_gradients(dtype, offset):
    def reference(q, k, v):
        is_future = torch.ones(128, 128, dtype=torch.bool).triu(1)
        return (q @ k.mT / 8).masked_fill(is_future, -torch.inf).softmax(-1) @ v

    inputs = [
        (normal(1, 2, 128, 64, dtype=dtype, seed=n) + offset).requires_grad_() for n in range(3)
    ]
    flash = partial(functional.scaled_dot_product_attention, is_causal=True)
    assert match(flash, reference, *inputs).passed


@pytest.mark.parametrize(
    ("kernel", "reference"),
    [
        (lambda a, b: a * (1 / 3), lambda a, b: a / 3),
        (lambda a, b: torch.add(a * 0.99, b, alpha=0.01), lambda a, b: a * 0.99 + b * 0.01),
    ],
    ids=["reciprocal", "multiply-add"],
)
def test_a_few_steps_in_f32_may_be_one_ulp_off(kernel, reference):
    a, b = (normal(20_000, dtype=torch.float32, seed=n) for n in (0, 1))
    assert match(kernel, reference, a, b).verdict == "close"


def test_a_copy_in_f32_may_not_be_one_ulp_off():
    x = normal(64, dtype=torch.float32)
    assert not match(lambda x: x.nextafter(x * 2), torch.clone, x, strict=True).passed


def test_a_constant_in_f32_is_no_pattern_but_one_with_six_digits_fails():
    a, b = (normal(100_000, dtype=torch.float32, seed=n) for n in (0, 1))
    assert match(lambda a, b: b + (a - b) * 0.9, lambda a, b: a * 0.9 + b * 0.1, a, b).passed
    assert not match(lambda a: a * 0.333333, lambda a: a / 3, a[:2000]).passed


def test_a_rounded_constant_passes_with_a_finding():
    report = match(fused(lambda x: x.sin()), lambda x: x.sin() * 1.003, normal(512))
    assert (report.verdict, ids(report)) == ("usual", ["rounded-constant"])
