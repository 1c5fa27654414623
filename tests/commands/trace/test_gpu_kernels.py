"""Ops that only a GPU has, with CPU kernels that keep to their limits."""

import ctypes

import pytest

import bf16cli

torch = pytest.importorskip("torch")
from commands.trace import loops  # noqa: E402
from torch import nn  # noqa: E402
from torch.nn import functional  # noqa: E402

from bf16cli.dispatch.attention_kernels import plain_attention  # noqa: E402

pytestmark = pytest.mark.usefixtures("torch")
aten = torch.ops.aten
ON_CPU = aten._scaled_dot_product_flash_attention_for_cpu.default
BACK_ON_CPU = aten._scaled_dot_product_flash_attention_for_cpu_backward.default


@pytest.fixture
def flash():
    """CUDA's flash attention takes no f32, and PyTorch picks another kernel for that."""

    def forward(q, k, v, dropout_p=0.0, is_causal=False, return_debug_mask=False, *, scale=None):
        assert q.dtype != torch.float32
        unused = torch.zeros(2, dtype=torch.int64)
        return (
            *ON_CPU(q, k, v, 0.0, is_causal),
            unused,
            unused.clone(),
            1,
            1,
            unused.clone(),
            unused.clone(),
            torch.empty(0),
        )

    def backward(g, q, k, v, out, logsumexp, *rest, scale=None):
        assert q.dtype != torch.float32
        return BACK_ON_CPU(g, q, k, v, out, logsumexp, 0.0, rest[5])

    def attend(q, k, v):
        if q.dtype == torch.float32:
            return causal(q, k, v)
        return aten._scaled_dot_product_flash_attention(q, k, v, 0.0, True)[0]

    library = torch.library.Library("aten", "IMPL")
    library.impl("_scaled_dot_product_flash_attention", forward, "CPU")
    library.impl("_scaled_dot_product_flash_attention_backward", backward, "CPU")
    yield attend
    library._destroy()


def causal(q, k, v):
    return functional.scaled_dot_product_attention(q, k, v, is_causal=True)


def through_a_pointer(target, source, function=functional.silu):
    with torch._C._DisableTorchDispatch():
        values = function(source.float()).to(target.dtype).contiguous()
        ctypes.memmove(target.data_ptr(), values.data_ptr(), values.nbytes)
    return target


class Positions(nn.Module):
    def __init__(self, is_faulty):
        super().__init__()
        self.is_faulty = is_faulty

    def forward(self, x):
        places = torch.arange(x.shape[-2]).to(x.dtype if self.is_faulty else torch.float32)
        return x * places.float().cos().to(x.dtype)[:, None]


class Block(nn.Module):
    def __init__(self, is_faulty, attend=causal, activate=functional.silu):
        super().__init__()
        self.positions, self.qkv, self.out = (
            Positions(is_faulty),
            nn.Linear(8, 48),
            nn.Linear(16, 8),
        )
        self.attend, self.activate = attend, activate

    def forward(self, x):
        q, k, v = self.qkv(self.positions(x)).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        mixed = self.attend(3 * q, 3 * k, v.contiguous()).transpose(1, 2).flatten(2)
        return self.out(self.activate(mixed * 1.5))


def trace(*args, **options):
    torch.manual_seed(0)
    with torch.no_grad():
        report = bf16cli.trace(Block(*args, **options), torch.randn(1, 600, 8))
    has_gap = "gap" in [finding.id for finding in report.findings]
    return report.culprit and report.culprit.module, has_gap, round(report.explained, 1)


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("heads", [4, 2])
def test_plain_attention_is_pytorchs(is_causal, heads):
    torch.manual_seed(0)
    q, (k, v), mask = torch.randn(2, 4, 5, 8), torch.randn(2, 2, heads, 7, 8), torch.randn(5, 7)
    mask[1] = -torch.inf
    options, gradient = {"attn_mask": mask, "scale": 0.3}, torch.randn_like(q)
    out, logsumexp = ON_CPU(q, k, v, 0.0, is_causal, **options)
    torch.testing.assert_close(plain_attention(ON_CPU)(q, k, v, 0.0, is_causal, **options), (out,))
    arguments = gradient, q, k, v, out, logsumexp, 0.0, is_causal
    got = plain_attention(BACK_ON_CPU)(*arguments, **options)
    torch.testing.assert_close(got, BACK_ON_CPU(*arguments, **options))


@pytest.mark.parametrize(("is_faulty", "culprit"), [(True, "positions"), (False, None)])
def test_flash_attention_is_no_gap(flash, is_faulty, culprit):
    assert trace(is_faulty, flash) == (culprit, False, 1)


def test_the_gradients_through_flash_attention_are_measured(flash):
    def error(attend):
        def train():
            Block(False, attend).bfloat16()(
                torch.randn(1, 40, 8).bfloat16()
            ).square().sum().backward()

        report, _ = loops.watched(train)
        assert report.findings == []
        return report.history[0].gradient_error

    assert error(flash) == pytest.approx(error(causal), rel=0.01)


@pytest.mark.parametrize(("is_faulty", "culprit"), [(True, "positions"), (False, None)])
@pytest.mark.parametrize("target", [torch.empty_like, lambda x: x])
def test_blame_survives_a_kernel_that_cannot_be_seen(target, is_faulty, culprit):
    assert trace(is_faulty, activate=lambda x: through_a_pointer(target(x), x)) == (
        culprit,
        True,
        1,
    )


def test_the_own_fault_of_an_unseen_kernel_is_not_blamed_on_what_comes_before():
    def activate(x):
        factor = 1 if x.dtype == torch.float32 else 1.5
        return through_a_pointer(torch.empty_like(x), x, lambda x: x * factor)

    assert trace(False, activate=activate)[:2] == (None, True)


def test_the_branch_of_a_cond_is_followed():
    def activate(x):
        return torch.ops.higher_order.cond(x.abs().sum() > 0, torch.sin, torch.cos, (x,))

    assert trace(True, activate=activate) == ("positions", False, 1)
