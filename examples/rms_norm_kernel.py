"""A kernel with a wrong eps, which torch.testing.assert_close lets pass."""

import torch

import bf16cli


def reference(x, weight):
    variance = x.float().square().mean(-1, keepdim=True)
    normed = x * torch.rsqrt(variance + 1e-6)
    return (normed * weight).to(x.dtype)


def kernel(x, weight):
    return torch.rms_norm(x.float(), weight.shape, weight.float(), eps=1e-5).to(x.dtype)


torch.manual_seed(0)
x = (0.04 * torch.randn(64, 256)).bfloat16().requires_grad_()
weight = torch.ones(256, dtype=torch.bfloat16, requires_grad=True)
torch.testing.assert_close(kernel(x, weight), reference(x, weight))
print(bf16cli.match(kernel, reference, x, weight))
