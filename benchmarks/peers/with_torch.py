"""What a user would write in PyTorch in place of `bf16 op`, `compare` and `scan`."""

import sys

import numpy as np
import torch
from torch.nn import functional


def load(path):
    array = np.load(path)
    if array.dtype == np.uint16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def report(result, reference):
    result = result.float()
    error = (result - reference).abs()
    relative = (error / reference.abs()).nan_to_num(0, 0)
    print("mean", reference.mean().item(), result.mean().item())
    print("max abs", error.max().item(), "max rel", relative.max().item())
    for index in error.topk(5).indices.tolist():
        print(index, reference[index].item(), result[index].item())


def bce(preds, targets):
    p, t = load(preds), load(targets)
    narrow = functional.binary_cross_entropy(p.bfloat16(), t.bfloat16(), reduction="none")
    report(narrow, functional.binary_cross_entropy(p, t, reduction="none"))


def gelu_tanh(path):
    x = load(path)
    narrow = functional.gelu(x.bfloat16(), approximate="tanh")
    report(narrow, functional.gelu(x, approximate="tanh"))


def compare(got, reference):
    report(load(got), load(reference))


def scan(path):
    from safetensors import safe_open

    with safe_open(path, "pt") as checkpoint:
        for name in checkpoint.keys():  # noqa: SIM118
            wide = checkpoint.get_tensor(name).float()
            cast = wide.bfloat16().float()
            overflow = torch.count_nonzero(cast.isinf() & wide.isfinite()).item()
            underflow = torch.count_nonzero((cast == 0) & (wide != 0)).item()
            print(name, ((cast - wide).norm() / wide.norm()).item(), overflow, underflow)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
