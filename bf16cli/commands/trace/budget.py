"""Refuses a trace that the memory would not hold."""

import math
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from bf16cli.commands.trace.runs import ReferenceRun
from bf16cli.commands.trace.traced_call import Subject
from bf16cli.commands.trace.values import NARROW
from bf16cli.errors import InputError
from bf16cli.text import shape_text

# A trace's peak memory in bytes: so many for each byte that the ops of an f32 run return, and so
# many for each op. Both are a little over the most that benchmarks/trace_models.py measures.
_PER_RESULT_BYTE = 4
_PER_OP = 20_000
# A container's limit, its use, and the details of that, in versions 2 and 1 of cgroups.
_CGROUPS = (
    ("memory.max", "memory.current", "memory.stat"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "memory/memory.stat"),
)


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


def _size(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.0f} MB"


def _largest_weight_bytes(subject: Subject) -> int:
    """An op widens its weight for a moment."""
    return 4 * max((int(tensor.numel()) for tensor in subject.stored.values()), default=0)


def check_weights(subject: Subject) -> None:
    """Before the model's second copy is made."""
    is_narrow = subject.own_dtype is not None
    copied = sum(t.numel() for t in subject.tensors if (t.dtype in NARROW) == is_narrow)
    itemsize = torch.float32.itemsize if is_narrow else torch.bfloat16.itemsize
    needed = copied * itemsize + _largest_weight_bytes(subject)
    if needed > (free := free_bytes(subject.device)):
        raise InputError(
            f"A second copy of the weights needs {_size(needed)}, and {_size(free)} is free."
            " Trace one block of the model, or a version with fewer layers."
        )


def tape_bytes(reference: ReferenceRun) -> int:
    return _PER_RESULT_BYTE * reference.result_bytes + _PER_OP * reference.op_count


def check_tape(subject: Subject, reference: ReferenceRun) -> None:
    needed = tape_bytes(reference)
    free = max(free_bytes(subject.device) - _largest_weight_bytes(subject), 1)
    if needed > free:
        largest = max(subject.loan.inputs, key=torch.numel, default=None)
        shape = "" if largest is None else f" Its largest input is {shape_text(largest.shape)}."
        raise InputError(
            f"Tracing this call needs about {_size(needed)}, and {_size(free)} is free.{shape}"
            f" Shorten the batch or the sequence to 1/{math.ceil(needed / free)} of that,"
            " or trace one block of the model."
        )
