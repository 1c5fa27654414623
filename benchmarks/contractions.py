"""Times `check` of a large matmul and attention, beside scripts that only compute them in f64.

python benchmarks/contractions.py FOLDER [SIZE]

The memory is that of all of a command's processes together (their PSS), so it needs Linux.
"""

import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

_MAKE = """
import sys, torch
from safetensors.torch import save_file
torch.manual_seed(0)
size = int(sys.argv[1])
a, b = torch.randn(2, size, size).bfloat16().float()
q, k, v = torch.randn(3, 1, 2, 2 * size, 64).bfloat16().float()
o = torch.nn.functional.scaled_dot_product_attention(q, k, v)
narrow = dict(a=a, b=b, c=a @ b, faulty=a[:, :-3] @ b[:-3], q=q, k=k, v=v, o=o)
save_file({name: x.bfloat16() for name, x in narrow.items()} | {"wide": a @ b}, "t.safetensors")
"""
_LOAD = """
import ml_dtypes, numpy as np, safetensors
def load(*names):
    with safetensors.safe_open("t.safetensors", "np") as file:
        return [file.get_tensor(name).astype(np.float64) for name in names]
"""
_PRODUCT = _LOAD + "np.matmul(*load('a', 'b'))"
_ATTENTION = _LOAD + (
    "for q, k, v in zip(*(x[0] for x in load('q', 'k', 'v'))):"
    " p = np.exp(q @ k.T / 8); p @ v / p.sum(1, keepdims=True)"
)
# Each script, and the checks beside it with the status that they must end in.
CASES = {
    _PRODUCT: [
        ("matmul", "ab", "c", 0),
        ("matmul", "ab", "wide", 0),
        ("matmul", "ab", "faulty", 1),
    ],
    _ATTENTION: [("attention", "qkv", "o", 0)],
}


def megabytes(process: int) -> float:
    with suppress(OSError, IndexError):
        folder = Path(f"/proc/{process}")
        own = int((folder / "smaps_rollup").read_text().split("Pss:")[1].split()[0]) * 1024 / 1e6
        children = (folder / f"task/{process}/children").read_text().split()
        return own + sum(megabytes(int(child)) for child in children)
    return 0


def measure(arguments: list[str], status: int = 0) -> tuple[float, float, float]:
    """Seconds, CPU seconds and peak megabytes."""
    started, spent, peak = time.perf_counter(), sum(os.times()[2:4]), 0.0
    process = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL)
    while process.poll() is None:
        peak = max(peak, megabytes(process.pid))
        time.sleep(0.02)
    if process.returncode != status:
        sys.exit(f"{' '.join(arguments)} ended with status {process.returncode}")
    return time.perf_counter() - started, sum(os.times()[2:4]) - spent, peak


def main(folder: str, size: str = "4096") -> None:
    os.makedirs(folder, exist_ok=True)
    os.chdir(folder)
    measure(["-c", _MAKE, size])
    print("| Check | Time over the script's | CPU time over it | Peak MB | The script's MB |")
    print("|---|--:|--:|--:|--:|")
    for script, checks in CASES.items():
        peer = measure(["-c", script])
        for op, inputs, got, status in checks:
            *operands, output = (f"t.safetensors:{name}" for name in (*inputs, got))
            ours = measure(["-m", "bf16cli", "check", op, *operands, "--got", output], status)
            ratios = f"{ours[0] / peer[0]:.1f} | {ours[1] / peer[1]:.1f}"
            print(f"| {op}, {got} | {ratios} | {ours[2]:.0f} | {peer[2]:.0f} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
