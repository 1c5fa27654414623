"""The seeded inputs of the benchmarks."""

import sys
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

LARGE = 100_000_000
CHECKPOINT_BYTES = 1 << 30
_TENSOR_SHAPE = (2048, 4096)


def _bits(values: np.ndarray) -> np.ndarray:
    return values.astype(ml_dtypes.bfloat16).view(np.uint16)


def make(folder: Path) -> None:
    """Writes about 5 GB into `folder`, unless an earlier run has."""
    if (folder / "complete").exists():
        return
    folder.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    x = 2 * rng.standard_normal(LARGE, np.float32)
    preds = 1 / (1 + np.exp(-x))
    targets = (rng.random(LARGE, np.float32) < preds).astype(np.float32)
    # A correct kernel's output: its f32 noise puts a few elements one step off.
    got = _bits(x * (1 + 1e-6 * rng.standard_normal(LARGE, np.float32)))
    for name, values in {"x": x, "preds": preds, "targets": targets, "got": got}.items():
        np.save(folder / f"{name}.npy", values)
        np.save(folder / f"{name}_tenth.npy", values[: LARGE // 10])
        np.save(folder / f"{name}_300.npy", values[:300])
    # Two correct kernels' sums.
    cast = x.astype(ml_dtypes.bfloat16).astype(np.float32)
    np.save(folder / "sum_bf16.npy", _bits(cast.sum(keepdims=True)))
    np.save(folder / "sum_f32.npy", x.sum(keepdims=True))
    np.save(folder / "soft_targets.npy", rng.random(LARGE, np.float32))
    for name, dtype in (("f32", np.dtype(np.float32)), ("bf16", np.dtype(ml_dtypes.bfloat16))):
        count = CHECKPOINT_BYTES // (np.prod(_TENSOR_SHAPE) * dtype.itemsize)
        tensors = {
            f"layers.{n}.weight": (0.02 * rng.standard_normal(_TENSOR_SHAPE, np.float32)).astype(
                dtype
            )
            for n in range(count)
        }
        save_file(tensors, folder / f"{name}.safetensors")
    million = 1_000_000
    (folder / "values.txt").write_text(
        "".join(f"{v!r}\n" for v in rng.normal(size=million).tolist())
    )
    words = rng.integers(1 << 16, size=million).tolist()
    (folder / "words.txt").write_text("".join(f"0x{word:04X}\n" for word in words))
    (folder / "complete").touch()


if __name__ == "__main__":
    make(Path(sys.argv[1]))
