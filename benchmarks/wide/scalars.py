"""`encode`, `decode`, `round`, `limits` and `ops`."""

import struct
from pathlib import Path

import ml_dtypes
import numpy as np
import torch
from timing import Case, command, script

import bf16cli

ENCODE_LINES = """
import struct, sys
for line in sys.stdin:
    [word] = struct.unpack("I", struct.pack("f", float(line)))
    print(hex((word + 0x7FFF + (word >> 16 & 1)) >> 16))
"""
DECODE_LINES = """
import struct, sys
for line in sys.stdin:
    print(*struct.unpack("f", struct.pack("I", int(line, 16) << 16)))
"""


def values(n):
    return torch.randn(n).tolist()


def encoded(numbers):
    return [f"0x{word:04X}" for word in np.array(numbers, ml_dtypes.bfloat16).view("u2").tolist()]


def words(n):
    return [f"0x{word:04X}" for word in torch.randint(0x7F80, (n,)).tolist()]


def decoded(texts):
    return [struct.unpack("f", struct.pack("I", int(text, 16) << 16)) for text in texts]


def call(function, size, make, peer):
    def prepare(n):
        items = make(n)
        return lambda: function(*items), lambda: peer(items)

    return Case(f"{function.__name__}, API, n values", size, prepare)


def pipe(line, size, make, peer):
    def prepare(n):
        Path("lines.txt").write_text("\n".join(map(str, make(n))))
        return command(line, "lines.txt"), script(peer, "lines.txt")

    return Case(f"bf16 {line}, n lines", size, prepare)


def tables(n):
    types = ["bfloat16", "float16", "float8_e5m2", "float8_e4m3fn"] * 3
    return (
        lambda: [(bf16cli.limits("all"), bf16cli.list_ops()) for _ in range(n)],
        lambda: [str(ml_dtypes.finfo(name)) for name in types * n],
    )


CASES = [
    call(bf16cli.encode, 10_000, values, encoded),
    call(bf16cli.decode, 10_000, words, decoded),
    call(bf16cli.round, 3000, values, encoded),
    pipe("encode", 200_000, values, ENCODE_LINES),
    pipe("encode --json", 30_000, values, ENCODE_LINES),
    pipe("encode --rounding stochastic --seed 1", 200_000, values, ENCODE_LINES),
    pipe("decode", 200_000, words, DECODE_LINES),
    pipe("decode --json", 30_000, words, DECODE_LINES),
    Case("limits and list_ops, n calls", 10, tables),
]
