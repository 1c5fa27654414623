"""Records real oneDNN. Usage: record_onednn.py ONEDNN_PREFIX OUTPUT_FOLDER

It needs g++, and a CPU with AVX-512, without which oneDNN has no bf16 primitives.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np

_PLAIN = ["0 0", "1 2"]
_SLOPED = ["1 0", "1 2", "0 0"]
_CLIPPED = ["0 6", "1 2", "0 0"]
_HARD = ["0.166666667 0.5", "0.25 0.5", "1 2"]
# Each algorithm's alpha and beta. oneDNN ignores those that an algorithm has no use for.
FLOAT_CASES = {
    **dict.fromkeys(
        ("relu", "tanh", "square", "abs", "sqrt", "mish", "logistic", "exp", "log"), _PLAIN
    ),
    "gelu_tanh": _PLAIN,
    "gelu_erf": _PLAIN,
    "elu": _SLOPED,
    "swish": _SLOPED,
    "linear": ["0.5 -1", *_PLAIN],
    "soft_relu": ["-1 0", *_SLOPED],
    "clip": _CLIPPED,
    "clip_v2": _CLIPPED,
    "pow": ["1 0.5", "1 -1", "1 3", "1 1", "1 1.5", *_PLAIN],
    "hardswish": _HARD,
    "hardsigmoid": _HARD,
}
for _name in ("relu", "tanh", "elu", "sqrt", "logistic", "exp", "clip_v2"):
    FLOAT_CASES[f"{_name}_use_dst_for_bwd"] = FLOAT_CASES[_name]
_SMALL = ["0.1 0.9", "0.1 0.2", "1e+10 0", "0.5 0", *_PLAIN]
INTEGER_CASES = {
    "relu": ["-2 0", *_SMALL],
    "linear": ["0.5 0.5", "3 -100", "-1 0", "0 0.9", "1 1", *_SMALL],
    "clip": ["0 6", "0.5 2.5", "1 2", "0.1 0.9"],
}
# Newer CPUs convert to bf16 with an instruction that flushes subnormal results to zero.
ENVIRONMENT = {**os.environ, "ONEDNN_MAX_CPU_ISA": "AVX512_CORE"}
PATTERNS = np.arange(1 << 16, dtype=np.uint16)


def each(cases):
    return ((name, *pair.split()) for name, pairs in cases.items() for pair in pairs)


def delta_coded(words):
    return np.diff(words.view(np.uint16), prepend=np.uint16(0))


def record(program, folder):
    def run(name, alpha, beta, dtype, implementation, direction, data):
        command = [program, name, alpha, beta, dtype, implementation, direction]
        done = subprocess.run(
            command, input=data.tobytes(), capture_output=True, check=True, env=ENVIRONMENT
        )
        return np.frombuffer(done.stdout, data.dtype)

    for implementation in ("ref", "jit"):
        tables = {}
        for name, alpha, beta in each(FLOAT_CASES):
            case = (name, alpha, beta, "bf16", implementation)
            tables[f"{name}|fwd|a={alpha}|b={beta}"] = delta_coded(run(*case, "fwd", PATTERNS))
            for gradient in ("1", "0.3"):
                incoming = np.full(PATTERNS.size, float(gradient), ml_dtypes.bfloat16)
                output = run(*case, "bwd", np.concatenate([PATTERNS, incoming.view(np.uint16)]))
                tables[f"{name}|bwd|a={alpha}|b={beta}|dd={gradient}"] = delta_coded(output)
        np.savez_compressed(folder / f"onednn_bf16_{implementation}.npz", **tables)

    with np.errstate(all="ignore"):
        wide = PATTERNS.view(np.float16).astype(np.float32)
        tables = {
            f"{name}|fwd|a={alpha}|b={beta}": delta_coded(
                run(name, alpha, beta, "f32", "ref", "fwd", wide).astype(np.float16)
            )
            for name, alpha, beta in each(FLOAT_CASES)
        }
    np.savez_compressed(folder / "onednn_f16_via_f32_ref.npz", **tables)

    every_byte = np.arange(256, dtype=np.uint8)
    tables = {
        f"{name}|fwd|a={alpha}|b={beta}|{dtype}": run(
            name, alpha, beta, dtype, "ref", "fwd", every_byte
        )
        for dtype in ("u8", "s8")
        for name, alpha, beta in each(INTEGER_CASES)
    }
    np.savez_compressed(folder / "onednn_int8.npz", **tables)


def main(prefix, folder):
    with tempfile.TemporaryDirectory() as scratch:
        program, source = Path(scratch, "run_onednn"), Path(__file__).with_name("run_onednn.cpp")
        linking = [f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-ldnnl"]
        subprocess.run(
            ["g++", "-O1", f"-I{prefix}/include", source, "-o", program, *linking], check=True
        )
        record(program, folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), Path(sys.argv[2]))
