"""Times integer casts and readers beside the plain lines that a user would write, and `trace`
in a scaled format beside a forward pass. All in one process, as CPU time on one thread.
"""

import json
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from safetensors.numpy import load_file, save_file

import bf16cli
from bf16cli.formats.elements import NF4_LEVELS

SIZE, GROUP = 4096, 128
LEVELS = np.float32(NF4_LEVELS.levels)
SHIFTS = np.arange(0, 32, 4, dtype=np.uint32)
RANDOM = np.random.default_rng(0)


def seconds(work, rounds=3):
    times = []
    for _ in range(rounds):
        started = time.process_time()
        work()
        times.append(time.process_time() - started)
    return min(times)


def symmetric(x, bits, size):
    groups, top = x.reshape(-1, size), 2 ** (bits - 1)
    scales = np.abs(groups).max(1, keepdims=True) / (top - 0.5)
    return np.rint(groups / scales).clip(-top, top - 1) * scales


def asymmetric(x):
    groups = x.reshape(-1, GROUP)
    low, high = groups.min(1, keepdims=True), groups.max(1, keepdims=True)
    scales = (high - low) / 15
    zeros = np.rint(-low / scales)
    return (np.rint(groups / scales + zeros).clip(0, 15) - zeros) * scales


def nf4(x):
    groups = x.reshape(-1, 64)
    scales = np.abs(groups).max(1, keepdims=True)
    return LEVELS[np.searchsorted((LEVELS[1:] + LEVELS[:-1]) / 2, groups / scales)] * scales


def q4_0(x):
    groups = x.reshape(-1, 32)
    scales = np.take_along_axis(groups, np.abs(groups).argmax(1, keepdims=True), 1) / -8
    return (np.trunc(groups / scales + 8.5).clip(0, 15) - 8) * scales.astype(np.float16)


CASTS = {
    "int8_row": partial(symmetric, bits=8, size=SIZE),
    "int4_g32": partial(symmetric, bits=4, size=32),
    "uint4_g128": asymmetric,
    "nf4": nf4,
    "q8_0": partial(symmetric, bits=8, size=32),
    "q4_0": q4_0,
}


def words(*shape):
    return RANDOM.integers(0, 2**31, shape, np.int32)


def floats(*shape):
    return RANDOM.uniform(0.001, 0.002, shape).astype(np.float16)


def nibbles(packed, shifts=SHIFTS):
    return (packed.view(np.uint32)[..., None] >> shifts & 15).reshape(len(packed), -1).astype("f4")


def layouts():
    """Each one's name, tensors and config, and the lines that read it."""
    groups, short, in_groups = SIZE // GROUP, SIZE // 8, {"bits": 4, "group_size": GROUP}
    weights = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": GROUP}
    yield (
        "compressed-tensors",
        {
            "weight_packed": words(SIZE, short),
            "weight_scale": floats(SIZE, groups),
            "weight_shape": np.array([SIZE, SIZE]),
        },
        {"quant_method": "compressed-tensors", "config_groups": {"g": {"weights": weights}}},
        lambda t: (
            (nibbles(t["weight_packed"]) - 8) * t["weight_scale"].astype("f4").repeat(GROUP, 1)
        ),
    )
    zeros_and_scales = {"qzeros": words(groups, short) & 0x77777777, "scales": floats(groups, SIZE)}
    scattered = (RANDOM.permutation(SIZE) // GROUP).astype(np.int32)
    yield (
        "GPTQ with desc_act",
        {"qweight": words(short, SIZE), "g_idx": scattered, **zeros_and_scales},
        {"quant_method": "gptq", "desc_act": True, **in_groups},
        lambda t: (
            (nibbles(t["qweight"].T) - (nibbles(t["qzeros"]) + 1)[t["g_idx"]].T)
            * t["scales"].astype("f4")[t["g_idx"]].T
        ),
    )
    interleaved = partial(nibbles, shifts=SHIFTS[[0, 4, 1, 5, 2, 6, 3, 7]])
    yield (
        "AWQ",
        {"qweight": words(SIZE, short), **zeros_and_scales},
        {"quant_method": "awq", **in_groups},
        lambda t: (
            (
                (interleaved(t["qweight"]) - interleaved(t["qzeros"]).repeat(GROUP, 0))
                * t["scales"].astype("f4").repeat(GROUP, 0)
            ).T
        ),
    )
    yield (
        "MLX",
        {
            "weight": words(SIZE, short).view("u4"),
            "scales": floats(SIZE, groups),
            "biases": floats(SIZE, groups),
        },
        {"quant_method": "mlx", **in_groups},
        lambda t: (
            nibbles(t["weight"]) * t["scales"].astype("f4").repeat(GROUP, 1)
            + t["biases"].astype("f4").repeat(GROUP, 1)
        ),
    )
    state = json.dumps({"shape": [SIZE, SIZE], "blocksize": 64}).encode()
    yield (
        "bitsandbytes' NF4",
        {
            "weight": words(SIZE * short, 1).view("u1").reshape(-1, 1),
            "weight.absmax": floats(SIZE * SIZE // 64).astype("f4"),
            "weight.quant_map": LEVELS,
            "weight.quant_state.bitsandbytes__nf4": np.frombuffer(state, np.uint8),
        },
        {"quant_method": "bitsandbytes"},
        lambda t: (
            LEVELS[np.hstack([t["weight"] >> 4, t["weight"] & 15])].reshape(-1, 64)
            * t["weight.absmax"][:, None]
        ),
    )


def row(name, ours, theirs):
    mine, peer = seconds(ours), seconds(theirs)
    print(f"| {name} | {mine:.3f} | {peer:.3f} | {peer / mine:.1f} |", flush=True)


def time_casts_and_readers():
    print("| Work | Seconds | NumPy's seconds | Ratio |\n|---|--:|--:|--:|")
    x = RANDOM.standard_normal((SIZE, SIZE), np.float32)
    for name, peer in CASTS.items():
        row(f"Cast to `{name}`", partial(bf16cli.cast, x, name), partial(peer, x))
    for name, tensors, config, lines in layouts():
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "model.safetensors")
            save_file(tensors, file)
            Path(folder, "config.json").write_text(json.dumps({"quantization_config": config}))
            ours = partial(bf16cli.cast, f"{file}:weight", "f32")

            def theirs(lines=lines, file=file):
                return lines(load_file(file))

            assert np.array_equal(ours(), theirs().reshape(SIZE, SIZE))
            row(f"Read {name}", ours, theirs)


@torch.no_grad()
def time_trace(name):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    ids = torch.randint(model.config.vocab_size, (1, 256))
    layers = [m for n, m in model.named_modules() if n.endswith("_proj")]
    one_pass, formats = seconds(lambda: model(ids)), ["fp8_row", "nvfp4", "int4_g32"]
    for chosen in (formats[:1], formats):
        casts = seconds(
            lambda c=chosen: [bf16cli.cast(x.weight, f).size for f in c for x in layers], 2
        )
        whole = seconds(partial(bf16cli.trace, model, ids, dtype=chosen), 2)
        passes = (whole - casts) / one_pass / len(chosen)
        print(
            f"{','.join(chosen)}: {passes:.1f} passes a format, and {casts / one_pass:.1f} to cast"
        )


if __name__ == "__main__":
    torch.set_num_threads(1)
    if sys.argv[1:]:
        time_trace(sys.argv[1])
    else:
        time_casts_and_readers()
