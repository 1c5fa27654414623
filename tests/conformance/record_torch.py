"""Records real PyTorch's CPU losses. Usage: record_torch.py OUTPUT_FOLDER"""

import sys
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional


def tables():
    torch.set_num_threads(1)
    recorded = {}

    def record(key, loss, words, dtype, target, **options):
        x = torch.from_numpy(words.astype(np.uint16).view(np.int16)).view(dtype).requires_grad_()
        losses = loss(x, torch.full_like(x, target), reduction="none", **options)
        losses.backward(torch.ones_like(losses))
        for direction, values in (("fwd", losses.detach()), ("bwd", x.grad)):
            bits = values.view(torch.int16).numpy().view(np.uint16)
            recorded[key.format(direction)] = np.diff(bits, prepend=np.uint16(0))

    for name, dtype, one in (("bf16", torch.bfloat16, 0x3F80), ("f16", torch.float16, 0x3C00)):
        probabilities = np.append(np.arange(one + 1), 0x8000)
        for target in (0, 1, 0.5, 0.1, 0.9):
            key = f"bce|{{}}|{name}|t={target}"
            record(key, functional.binary_cross_entropy, probabilities, dtype, target)
        for target in (0, 1, 0.5):
            for factor in (None, 2.5):
                key = f"logits|{{}}|{name}|t={target}|pw={factor}"
                pos_weight = factor and torch.tensor(factor, dtype=dtype)
                loss = functional.binary_cross_entropy_with_logits
                record(key, loss, np.arange(1 << 16), dtype, target, pos_weight=pos_weight)
    return recorded


if __name__ == "__main__":
    np.savez_compressed(Path(sys.argv[1], "torch_bce.npz"), **tables())
