"""Records JAX's kernels: python tests/corpus/record_jax.py"""

from pathlib import Path

import jax
import numpy as np
from jax import nn
from jax import numpy as jnp


def layer_norm(x):
    return nn.standardize(x, epsilon=1e-5, algorithm="stable")


ELEMENTWISE = {
    "gelu": lambda x: nn.gelu(x, approximate=False),
    "gelu_tanh": nn.gelu,
    "silu": nn.silu,
    "mish": nn.mish,
    "softplus": nn.softplus,
    "elu": nn.elu,
    "hardswish": nn.hard_swish,
    "leaky_relu": nn.leaky_relu,
    "logsigmoid": nn.log_sigmoid,
    "sigmoid": nn.sigmoid,
    "tanh": jnp.tanh,
}
OF_ROWS = {
    "softmax": nn.softmax,
    "log_softmax": nn.log_softmax,
    "logsumexp": lambda x: nn.logsumexp(x, -1),
    "layer_norm": layer_norm,
    "sum": lambda x: x.sum(-1),
    "mean": lambda x: x.mean(-1),
}

if __name__ == "__main__":
    rng, arrays = np.random.default_rng(0), {}
    for label, dtype in {"bf16": jnp.bfloat16, "f16": jnp.float16}.items():
        x, g = (jnp.asarray(rng.normal(0, scale, (8, 96)), dtype) for scale in (2.5, 1))
        arrays |= {f"{label} x": x, f"{label} g": g}
        for name, op in (ELEMENTWISE | OF_ROWS).items():
            arrays |= {f"{label} {name} eager": op(x), f"{label} {name} jit": jax.jit(op)(x)}
        for name, op in ELEMENTWISE.items():
            arrays[f"{label} {name} gradient"] = jax.vjp(op, x)[1](g)[0]
    bits = {name: np.asarray(array).view(np.int16) for name, array in arrays.items()}
    np.savez_compressed(Path(__file__).with_name("jax.npz"), **bits)
