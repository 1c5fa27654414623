"""JAX 0.10's kernels on the CPU, as record_jax.py recorded them. The seed has no effect."""

from pathlib import Path

import numpy as np
import torch

from corpus.data import DTYPES, OPS, gradient, trial_of
from corpus.trial import Trial


def trials(seed):
    with np.load(Path(__file__).with_name("jax.npz")) as file:
        arrays = {
            tuple(name.split()): torch.from_numpy(bits).view(DTYPES[name.split()[0]])
            for name, bits in file.items()
        }
    for (label, op, way), got in ((key, got) for key, got in arrays.items() if len(key) == 3):
        name, x, g = f"JAX {op} {way} {label}", arrays[label, "x"], arrays[label, "g"]
        if way == "gradient":
            exact = gradient(OPS[op], x.double(), g)
            yield Trial(name, (op, x), got, exact, True, (), {"backward": True, "grad": g})
        else:
            yield trial_of(name, op, x, got, True)
            if meant := {"gelu_tanh": "gelu", "silu": "mish"}.get(op):
                yield trial_of(f"{name}, as {meant}", meant, x, got, False, ("other-op",))
