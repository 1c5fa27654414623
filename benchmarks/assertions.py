"""Times `assert_correct` in a warm process, beside the command and beside PyTorch's own test."""

import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch.nn import functional

from bf16cli.testing import assert_correct

BF16 = str(Path(sys.executable).with_name("bf16"))
KERNELS = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "softmax": partial(functional.softmax, dim=-1),
    "layer_norm": lambda x: functional.layer_norm(x, x.shape[-1:]),
}


def medians(calls, rounds):
    """Seconds. The calls take turns, and the first round only warms up."""

    def seconds(call):
        started = time.perf_counter()
        call()
        return time.perf_counter() - started

    samples = [[seconds(call) for call in calls] for _ in range(1 + rounds)][1:]
    return map(statistics.median, zip(*samples, strict=True))


def in_pytorch(kernel, x, got):
    torch.testing.assert_close(got, kernel(x.double()).to(got.dtype))


def as_a_command(name, x, got, folder):
    path = f"{folder}/{name}.safetensors"
    save_file({"x": x, "got": got}, path)
    command = [BF16, "check", name, f"{path}:x", "--got", f"{path}:got"]
    return partial(subprocess.run, command, stdout=subprocess.DEVNULL, check=True)


def main():
    torch.manual_seed(0)
    print("| Op | Elements | Verdict | Seconds | Peer | Its time over that |")
    print("|---|--:|---|--:|---|--:|")
    with tempfile.TemporaryDirectory() as folder:
        for shape in ((64, 64), (10_000, 1000)):
            x = torch.randn(shape).bfloat16()
            for name, kernel in KERNELS.items():
                got = kernel(x)
                ours = partial(assert_correct, name, x, got=got)
                if x.numel() == 4096:
                    peer, theirs = "the command", as_a_command(name, x, got, folder)
                else:
                    peer, theirs = "f64 and assert_close", partial(in_pytorch, kernel, x, got)
                own, other = medians([ours, theirs], 9)
                cells = name, f"{x.numel():,}", ours().verdict, f"{own:.4f}", peer
                print("|", " | ".join(cells), f"| {other / own:.1f} |", flush=True)


if __name__ == "__main__":
    main()
