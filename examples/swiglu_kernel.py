"""A fused SwiGLU whose output is right, and whose backward pass has a mistake."""

import torch

import bf16cli


def reference(gate, up):
    activated = torch.nn.functional.silu(gate)
    return activated * up


class SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx, gate, up):
        ctx.save_for_backward(gate, up)
        return reference(gate.float(), up.float()).to(gate.dtype)

    @staticmethod
    def backward(ctx, grad):
        gate, up = (tensor.float() for tensor in ctx.saved_tensors)
        sigmoid = gate.sigmoid()
        slope = sigmoid  # It should be sigmoid * (1 + gate * (1 - sigmoid)).
        return grad * up * slope, grad * gate * sigmoid


torch.manual_seed(0)
gate, up = (torch.randn(32, 96, dtype=torch.bfloat16, requires_grad=True) for _ in range(2))
print(bf16cli.match(SwiGLU.apply, reference, gate, up))
