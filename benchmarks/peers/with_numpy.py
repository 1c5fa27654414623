"""What a user would write with NumPy and ml_dtypes in place of `bf16 op`, `compare` and `scan`."""

import sys

import numpy as np
from ml_dtypes import bfloat16


def report(result, reference):
    result = result.astype(np.float32)
    error = np.abs(result - reference)
    relative = np.divide(error, np.abs(reference), out=np.zeros_like(error), where=reference != 0)
    print("mean", reference.mean(), result.mean())
    print("max abs", error.max(), "max rel", relative.max())
    for index in np.argpartition(error, -5)[-5:]:
        print(index, reference[index], result[index])


def bce(preds, targets):
    def loss(p, t):
        one, floor = p.dtype.type(1), p.dtype.type(-100)
        return (t - one) * np.maximum(np.log1p(-p), floor) - t * np.maximum(np.log(p), floor)

    p, t = np.load(preds), np.load(targets)
    report(loss(p.astype(bfloat16), t.astype(bfloat16)), loss(p, t))


def gelu_tanh(path):
    def gelu(x):
        return 0.5 * x * (1 + np.tanh(0.7978845608028654 * x * (1 + 0.044715 * x * x)))

    x = np.load(path)
    report(gelu(x.astype(bfloat16).astype(np.float32)).astype(bfloat16), gelu(x))


def compare(got, reference):
    report(np.load(got).view(bfloat16), np.load(reference))


def scan(path):
    from safetensors import safe_open

    with safe_open(path, "np") as checkpoint:
        for name in checkpoint.keys():  # noqa: SIM118
            wide = checkpoint.get_tensor(name).astype(np.float32, copy=False)
            cast = wide.astype(bfloat16).astype(np.float32)
            overflow = np.count_nonzero(np.isinf(cast) & np.isfinite(wide))
            underflow = np.count_nonzero((cast == 0) & (wide != 0))
            print(name, np.linalg.norm(cast - wide) / np.linalg.norm(wide), overflow, underflow)


if __name__ == "__main__":
    with np.errstate(divide="ignore"):
        globals()[sys.argv[1]](*sys.argv[2:])
