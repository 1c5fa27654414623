"""Refuses a trace that would not fit in memory."""

import math
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from bf16cli.commands.trace import thresholds
from bf16cli.commands.trace.measurement.traced_call import TracedCall
from bf16cli.dispatch.values import NARROW
from bf16cli.errors import InputError
from bf16cli.text import shape_text

# The files that hold a container's limit, usage and statistics, in versions 2 and 1 of cgroups.
_CGROUPS = (
    ("memory.max", "memory.current", "memory.stat"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "memory/memory.stat"),
)
# Reading the free memory takes as long as a few ops on this much.
_BYTES_BETWEEN_CHECKS = 1 << 26


def _field(path: Path, name: str) -> int:
    words = path.read_text().split()
    return int(words[words.index(name) + 1])


def free_bytes(device: Any) -> float:
    """The least that the machine, a container and ulimit allow. Infinite if none of them says."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return float(torch.cuda.mem_get_info(device)[0] + cached)
    limits = [math.inf]
    with suppress(OSError, ValueError, AttributeError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with suppress(OSError, ValueError):
        limits.append(1024 * _field(Path("/proc/meminfo"), "MemAvailable:"))
    with suppress(OSError, ValueError):
        used = 1024 * _field(Path("/proc/self/status"), "VmSize:")
        limits.append(_field(Path("/proc/self/limits"), "space") - used)
    for names in _CGROUPS:
        limit, usage, details = (Path("/sys/fs/cgroup", name) for name in names)
        with suppress(OSError, ValueError):
            cached = _field(details, "inactive_file")
            limits.append(int(limit.read_text()) - int(usage.read_text()) + cached)
    return min(limits)


def size_text(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.0f} MB"


def _largest_weight_bytes(traced: TracedCall) -> int:
    """The f32 size of the largest weight, since an op widens its weight while it runs."""
    return 4 * max((int(tensor.numel()) for tensor in traced.stored.values()), default=0)


def check_weights(traced: TracedCall) -> None:
    """Call this before the second copy of the weights is made."""
    is_narrow = traced.own_dtype is not None
    copied = sum(t.numel() for t in traced.tensors if (t.dtype in NARROW) == is_narrow)
    itemsize = torch.float32.itemsize if is_narrow else torch.bfloat16.itemsize
    needed = copied * itemsize + _largest_weight_bytes(traced)
    if needed > (free := free_bytes(traced.device)):
        raise InputError(
            f"A second copy of the weights needs {size_text(needed)}, and {size_text(free)} is"
            " free. Trace one block of the model, or a version with fewer layers."
        )


class MemoryGauge:
    """Stops a run whose need is not known beforehand, while there is still room for the script."""

    def __init__(self, device: Any) -> None:
        self._device, self._unchecked = device, 0

    def add(self, result_bytes: int) -> None:
        """Call it with the f32 size of each op's results."""
        self._unchecked += result_bytes
        if self._unchecked < _BYTES_BETWEEN_CHECKS:
            return
        needed, self._unchecked = thresholds.BYTES_PER_RESULT_BYTE * self._unchecked, 0
        if needed > (free := free_bytes(self._device)):
            raise InputError(
                f"Its f32 shadows left only {size_text(free)} free. Use a shorter batch."
            )


def tape_bytes(op_count: int, result_bytes: int) -> int:
    return thresholds.BYTES_PER_RESULT_BYTE * result_bytes + thresholds.BYTES_PER_OP * op_count


def check_tape(traced: TracedCall, op_count: int, result_bytes: int) -> None:
    """The counts are those of the f32 run."""
    needed = tape_bytes(op_count, result_bytes)
    free = max(free_bytes(traced.device) - _largest_weight_bytes(traced), 1)
    if needed > free:
        largest = max(traced.snapshot.inputs, key=torch.numel, default=None)
        shape = "" if largest is None else f" Its largest input is {shape_text(largest.shape)}."
        raise InputError(
            f"Tracing this call needs about {size_text(needed)}, and {size_text(free)} is free."
            f"{shape} Shorten the batch or the sequence to 1/{math.ceil(needed / free)} of that,"
            " or trace one block of the model."
        )
