"""Weights of 4 bits in each layout. A function gives one's tensors, config and lines to read it."""

import json

import numpy as np

from bf16cli.formats.elements import NF4_LEVELS

WIDTH, GROUP = 4096, 128
GROUPS, WORDS = WIDTH // GROUP, WIDTH // 8
IN_GROUPS = {"bits": 4, "group_size": GROUP}
SHIFTS = np.arange(0, 32, 4, dtype=np.uint32)
RANDOM = np.random.default_rng(0)


def words(*shape):
    return RANDOM.integers(0, 2**31, shape, np.int32)


def floats(*shape):
    return RANDOM.uniform(0.001, 0.002, shape).astype(np.float16)


def nibbles(packed, shifts=SHIFTS):
    return (packed.view(np.uint32)[..., None] >> shifts & 15).reshape(len(packed), -1).astype("f4")


def zeros_and_scales(rows):
    return {"qzeros": words(GROUPS, rows // 8) & 0x77777777, "scales": floats(GROUPS, rows)}


def compressed_tensors(rows):
    def read(t):
        return (nibbles(t["weight_packed"]) - 8) * t["weight_scale"].astype("f4").repeat(GROUP, 1)

    tensors = {
        "weight_packed": words(rows, WORDS),
        "weight_scale": floats(rows, GROUPS),
        "weight_shape": np.array([rows, WIDTH]),
    }
    group = {"weights": {"type": "int", "num_bits": 4, "strategy": "group", "group_size": GROUP}}
    return tensors, {"quant_method": "compressed-tensors", "config_groups": {"g": group}}, read


def gptq_with_desc_act(rows):
    def read(t):
        zeros, scales = nibbles(t["qzeros"]) + 1, t["scales"].astype("f4")
        return (nibbles(t["qweight"].T) - zeros[t["g_idx"]].T) * scales[t["g_idx"]].T

    scattered = (RANDOM.permutation(WIDTH) // GROUP).astype(np.int32)
    tensors = {"qweight": words(WORDS, rows), "g_idx": scattered, **zeros_and_scales(rows)}
    return tensors, {"quant_method": "gptq", "desc_act": True, "sym": False, **IN_GROUPS}, read


def awq(rows):
    def read(t):
        shifts = SHIFTS[[0, 4, 1, 5, 2, 6, 3, 7]]
        steps = nibbles(t["qweight"], shifts) - nibbles(t["qzeros"], shifts).repeat(GROUP, 0)
        return (steps * t["scales"].astype("f4").repeat(GROUP, 0)).T

    tensors = {"qweight": words(WIDTH, rows // 8), **zeros_and_scales(rows)}
    return tensors, {"quant_method": "awq", **IN_GROUPS}, read


def mlx(rows):
    def read(t):
        scales, biases = (t[name].astype("f4").repeat(GROUP, 1) for name in ("scales", "biases"))
        return nibbles(t["weight"]) * scales + biases

    tensors = {
        "weight": words(rows, WORDS).view("u4"),
        "scales": floats(rows, GROUPS),
        "biases": floats(rows, GROUPS),
    }
    return tensors, {"quant_method": "mlx", **IN_GROUPS}, read


def bitsandbytes_nf4(rows):
    def read(t):
        codes = np.hstack([t["weight"] >> 4, t["weight"] & 15]).reshape(-1, 64)
        return (t["weight.quant_map"][codes] * t["weight.absmax"][:, None]).reshape(rows, WIDTH)

    state = json.dumps({"shape": [rows, WIDTH], "blocksize": 64}).encode()
    tensors = {
        "weight": words(rows * WORDS).view("u1").reshape(-1, 1),
        "weight.absmax": floats(rows * WIDTH // 64).astype("f4"),
        "weight.quant_map": np.float32(NF4_LEVELS.levels),
        "weight.quant_state.bitsandbytes__nf4": np.frombuffer(state, np.uint8),
    }
    return tensors, {"quant_method": "bitsandbytes"}, read


LAYOUTS = {
    "compressed-tensors": compressed_tensors,
    "GPTQ with desc_act": gptq_with_desc_act,
    "AWQ": awq,
    "MLX": mlx,
    "bitsandbytes' NF4": bitsandbytes_nf4,
}
