"""Times bf16 beside the scripts that it replaces: whole processes, interleaved, on a warm cache.

Run it with a Python that has bf16cli and benchmarks/requirements.txt installed.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
BF16 = str(Path(sys.executable).with_name("bf16"))
# Settings that slow one side or the other, and that users seldom have.
_DISTORTING = ("PYTHONUNBUFFERED", "PYTHONDONTWRITEBYTECODE", "OPENBLAS_")
_ENVIRONMENT = {key: value for key, value in os.environ.items() if not key.startswith(_DISTORTING)}
_PRINT_VECTOR_INSTRUCTIONS = (
    "import numpy; print('NumPy uses', numpy.show_config('dicts')['SIMD Extensions'], end='\\n\\n')"
)


@dataclass(frozen=True)
class Case:
    name: str
    ours: str
    # Each peer's name, and its command.
    peers: dict[str, list[str]]
    stdin: str = os.devnull
    rounds_factor: int = 1


def script(name: str, arguments: str = "") -> dict[str, list[str]]:
    return {name: [sys.executable, str(HERE / "peers" / f"with_{name}.py"), *arguments.split()]}


def both(arguments: str) -> dict[str, list[str]]:
    return script("torch", arguments) | script("numpy", arguments)


def with_tenth(ours: str) -> dict[str, list[str]]:
    return {"a tenth of the input": [BF16, *ours.replace(".npy", "_tenth.npy").split()]}


_BCE, _GELU = "op bce preds.npy targets.npy", "op gelu_tanh x.npy"
_COMPARE = "compare got.npy@bf16 x.npy"
_SMALL = "bce preds_300.npy targets_300.npy"
CASES = [
    Case("op bce", _BCE, both("bce preds.npy targets.npy") | with_tenth(_BCE)),
    Case(
        "op bce, soft targets",
        "op bce preds.npy soft_targets.npy",
        both("bce preds.npy soft_targets.npy"),
    ),
    Case("op gelu_tanh", _GELU, both("gelu_tanh x.npy") | with_tenth(_GELU)),
    Case("op bce, 300 elements", f"op {_SMALL}", script("torch", _SMALL), rounds_factor=2),
    Case("compare", _COMPARE, both("compare got.npy x.npy") | with_tenth(_COMPARE)),
    Case("scan, f32", "scan f32.safetensors", both("scan f32.safetensors")),
    Case("scan, bf16", "scan bf16.safetensors", both("scan bf16.safetensors")),
    *(
        Case(
            f"check sum, {name}",
            f"check sum x.npy --got sum_{name}.npy@{name}",
            {"op bce": [BF16, *_BCE.split()]},
        )
        for name in ("bf16", "f32")
    ),
    *(
        Case(
            f"scan to {name}",
            f"scan bf16.safetensors --dtype {name}",
            script("torchao", f"{name} bf16.safetensors"),
        )
        for name in ("mxfp4", "nvfp4")
    ),
    Case("encode 3.14", "encode 3.14", script("typer"), rounds_factor=6),
    Case("encode 3.14 --table", "encode 3.14 --table", script("typer"), rounds_factor=6),
    Case("--help", "--help", script("typer"), rounds_factor=6),
    Case("limits", "limits", script("typer"), rounds_factor=6),
    Case("encode, piped", "encode", script("struct", "encode"), "values.txt", 3),
    Case("decode, piped", "decode", script("struct", "decode"), "words.txt", 3),
]


def measure(command: list[str], folder: Path, stdin: str) -> tuple[float, float]:
    """Seconds, and peak resident megabytes."""
    with open(folder / stdin, "rb") as source:
        started = time.perf_counter()
        process = subprocess.Popen(
            command, cwd=folder, stdin=source, stdout=subprocess.DEVNULL, env=_ENVIRONMENT
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"{' '.join(command)} ended with status {process.returncode}")
    return seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def run_case(case: Case, folder: Path, rounds: int, release: Path | None) -> None:
    commands = {"bf16": [BF16, *case.ours.split()], **case.peers}
    if release:
        commands["the earlier release"] = [str(release.absolute()), *case.ours.split()]
    # The first round only warms the cache.
    samples = [
        {name: measure(command, folder, case.stdin) for name, command in commands.items()}
        for _ in range(1 + rounds * case.rounds_factor)
    ][1:]
    medians = {name: statistics.median(sample[name][0] for sample in samples) for name in commands}
    for name, seconds in medians.items():
        peak = max(sample[name][1] for sample in samples)
        ratio = seconds / medians["bf16"]
        print(f"| {case.name} | {name} | {seconds:.3f} | {ratio:.2f} | {peak:.0f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the inputs are kept (about 5 GB)")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", default="", help="run the cases whose name holds this")
    parser.add_argument("--release", type=Path, help="the bf16 of an earlier release, as a peer")
    options = parser.parse_args()
    folder = options.folder.resolve()
    # In a process of its own, because a child's peak memory starts from its parent's.
    subprocess.run([sys.executable, HERE / "data.py", folder], check=True)
    subprocess.run([sys.executable, "-c", _PRINT_VECTOR_INSTRUCTIONS], check=True)
    print("| Work | Program | Median seconds | Time over bf16's | Peak MB |\n|---|---|--:|--:|--:|")
    for case in CASES:
        if options.only in case.name:
            run_case(case, folder, options.rounds, options.release)


if __name__ == "__main__":
    main()
