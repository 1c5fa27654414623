"""The other inputs that `match` tries with `sweep`."""

import pytest

from bf16cli import match

torch = pytest.importorskip("torch")
from commands.match.helpers import failing, fused, ids, normal, swish  # noqa: E402

pytestmark = pytest.mark.usefixtures("torch")


def test_strict_holds_in_the_sweep_and_beside_allow():
    def kernel(x):
        return fused(swish)(x) if x.is_contiguous() else swish(x)

    x = normal(16, 32)
    assert match(kernel, swish, x, sweep=True).passed
    assert match(kernel, swish, x, sweep=True, strict=True).variation
    assert not match(swish, swish, x, strict=True, allow="tf32-inputs").passed

    def in_tf32(a):
        return a.half().float() @ a.half().float().T

    a = normal(16, 32, dtype=torch.float32)
    assert match(in_tf32, lambda a: a @ a.T, a, strict=True, allow="tf32-inputs").verdict == "usual"


def test_the_sweep_gives_the_smallest_size_that_fails():
    def whole_tiles(x):
        return x[:, : x.shape[1] // 4 * 4].float().sum(-1).to(x.dtype)

    arguments = whole_tiles, lambda x: x.sum(-1), normal(12, 32)
    assert match(*arguments, sweep=True).passed
    report = match(*arguments, sweep=True, vary_sizes=(12, 32))
    assert report.verdict == "fail"
    assert report.variation.count(" to 1") == 2


@pytest.mark.filterwarnings("ignore:var")
def test_shrinking_does_not_lead_to_another_failure():
    def kernel(x):
        return x.float().var(-1).to(x.dtype)

    arguments = kernel, lambda x: x.var(-1, correction=0), normal(12, 32)
    report = match(*arguments, sweep=True, vary_sizes=(32,))
    assert report.verdict == "fail"
    assert report.outputs[0].rel_l2 == pytest.approx(1, rel=0.02)


def test_the_sweep_finds_state_that_outlives_a_call():
    calls = []

    def kernel(x):
        calls.append(x)
        return x * len(calls)

    report = match(kernel, torch.clone, normal(8, 8), sweep=True)
    assert (report.verdict, ids(report)) == ("fail", ["varying-output"])


def test_the_sweep_varies_the_strides_of_the_incoming_gradient():
    class Doubling(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x * 2

        @staticmethod
        def backward(context, gradient):
            return gradient.as_strided((8, 8), (8, 1)) * 2

    arguments = Doubling.apply, lambda x: x * 2, normal(8, 8, grad=True)
    assert match(*arguments).passed
    assert list(failing(match(*arguments, sweep=True))) == ["gradient of x"]


def test_the_sweep_lists_strides_that_the_kernel_refuses():
    def kernel(x):
        assert x.is_contiguous()
        return -x

    report = match(kernel, torch.neg, normal(8, 8), sweep=True)
    assert report.passed
    assert len(report.sweep.skipped) == 2
