"""Models of GPU kernels pass, and still fail with a fault inside."""

from functools import partial

import numpy as np
import pytest
from hardware import kernels, tensor_cores

from bf16cli import match

torch = pytest.importorskip("torch")
functional = torch.nn.functional
pytestmark = pytest.mark.usefixtures("torch")
BF16, F32, FP8 = torch.bfloat16, torch.float32, torch.float8_e4m3fn


def product(a, b):
    return (a.float() @ b.float()).to(BF16 if a.dtype is FP8 else a.dtype)


def attention(q, k, v):
    return ((q.float() @ k.float().T / 8).softmax(-1) @ v.float()).to(BF16)


def along_rows(function):
    return partial(function, dim=-1)


MATRICES, HEAD, ROWS = [(24, 512), (512, 24)], [(160, 64)] * 3, [(32, 128)]
# The model, its reference, the inputs' shapes and dtype, and what must be allowed.
MODELS = {
    "bf16 matmul": (tensor_cores.mma, product, MATRICES, BF16, None),
    "Hopper's fp8": (partial(tensor_cores.mma, fmt="e4m3"), product, MATRICES, FP8, None),
    "Ada's fp8": (partial(tensor_cores.mma, gpu="Ada", fmt="e4m3"), product, MATRICES, FP8, None),
    "promoted fp8": (kernels.promoted, product, MATRICES, FP8, None),
    "TF32": (partial(tensor_cores.mma, fmt="tf32"), product, MATRICES, F32, "tf32-inputs"),
    "flash attention": (kernels.flash_attention, attention, HEAD, BF16, None),
    "lazy rescaling": (partial(kernels.flash_attention, lag=8), attention, HEAD, BF16, None),
    "gelu": (kernels.gelu_by_tanh, partial(functional.gelu, approximate="tanh"), ROWS, BF16, None),
    "silu": (kernels.silu_by_tanh, functional.silu, ROWS, BF16, None),
    "sigmoid": (kernels.sigmoid_by_tanh, torch.sigmoid, ROWS, BF16, None),
    "softplus": (kernels.softplus, functional.softplus, ROWS, F32, None),
    "softmax": (kernels.softmax, along_rows(torch.softmax), ROWS, F32, None),
    "log_softmax": (kernels.log_softmax, along_rows(torch.log_softmax), ROWS, BF16, None),
    "cumsum": (kernels.cumsum, along_rows(torch.cumsum), [(16, 1024)], BF16, "bf16-accumulator"),
}


def judged(name, factor=1, is_allowed=True):
    model, reference, shapes, dtype, allowed = MODELS[name]
    generator = torch.Generator().manual_seed(0)
    scale = 3 if shapes is ROWS else 1
    inputs = [(scale * torch.randn(shape, generator=generator)).to(dtype) for shape in shapes]

    def kernel(*inputs):
        result = np.asarray(model(*(x.float().numpy() for x in inputs)), np.float32)
        return torch.from_numpy(result * factor).to(F32 if dtype is F32 else BF16)

    return match(kernel, reference, *inputs, allow=allowed if is_allowed else None)


@pytest.mark.parametrize("name", MODELS)
def test_it_passes_but_not_with_a_wrong_factor(name):
    assert judged(name).passed
    assert not judged(name, 1.2 if name == "cumsum" else 1.02).passed


@pytest.mark.parametrize("name", [name for name, model in MODELS.items() if model[-1]])
def test_a_loss_of_precision_must_be_allowed(name):
    assert not judged(name, is_allowed=False).passed
