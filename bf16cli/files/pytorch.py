"""Files of torch.save, through PyTorch's own loader for tensors. No other pickle is ever run."""

import json
import pickle
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from bf16cli.errors import InputError
from bf16cli.files.disk import DiskFile
from bf16cli.files.extras import library, reason_for
from bf16cli.files.request import ReadRequest
from bf16cli.files.trees import Children, leaves
from bf16cli.tensors.adapters import from_torch, is_torch_tensor
from bf16cli.tensors.storage import Blob
from bf16cli.tensors.tensor import MAX_TENSORS, Source, Tensor

# Older ones have CVE-2025-32434 or CVE-2026-24747. `torch.__version__` compares by its numbers.
_FIRST_SAFE_VERSION = "2.10"
# By the member that marks its archive: what a saved program is, and how to get its tensors.
_PROGRAMS = {
    "constants.pkl": ("a TorchScript program", "torch.jit.load(path).state_dict()"),
    **dict.fromkeys(
        ("archive_format", "serialized_exported_program.json"),
        ("a program of torch.export", "torch.export.load(path).state_dict"),
    ),
}


def refuse_program(members: Iterable[str], place: str) -> None:
    """Refuses a zip archive whose members show that it is a saved program."""
    names = {member.split("/", 1)[-1] for member in members}
    for mark, (kind, loader) in _PROGRAMS.items():
        if mark in names:
            raise InputError(
                f"{place} is {kind}, and loading it could run code. If you trust it, save its"
                f" tensors alone: torch.save({loader}, 'weights.pt')"
            )


def _load(blob: Blob, place: str) -> Any:
    torch = library("torch", place, "a PyTorch file")
    if torch.__version__ < _FIRST_SAFE_VERSION:
        raise InputError(
            f"PyTorch {torch.__version__} can be made to run code by a file such as {place},"
            f" even when it loads only tensors. Install torch>={_FIRST_SAFE_VERSION}."
        )
    # Only the zip form can be mapped into memory.
    path = blob.path if isinstance(blob, DiskFile) and blob.bytes_at(0, 2) == b"PK" else None
    try:
        with blob.opened() as file:
            return torch.load(path or file, "cpu", weights_only=True, mmap=path is not None)
    except pickle.UnpicklingError as error:
        # The file is refused either way. PyTorch gives the details only in its message.
        if operand := re.search(r"Unsupported operand (\d+)", str(error)):
            raise InputError(
                f"PyTorch's safe loader cannot read the pickle protocol of {place} (opcode"
                f" {operand[1]}). Save it again without pickle_protocol, or as safetensors."
            ) from None
        culprit = re.search(r"GLOBAL ([\w.]+)", str(error))
        raise InputError(
            f"{place} holds a pickled object that is not a tensor"
            f"{f' ({culprit[1]})' if culprit else ''}, and loading it could run code."
            " Save tensors alone: torch.save(model.state_dict(), path)"
        ) from None
    except Exception as error:  # A damaged file can make the loader raise nearly anything.
        raise InputError(
            f"PyTorch cannot load {place}, which may be truncated or damaged: {reason_for(error)}"
        ) from None


def _children(value: Any) -> Children:
    """An empty mapping and a list of plain values are leaves, and so go into the metadata whole."""
    if isinstance(value, Mapping) and value:
        return value.items()
    is_list = isinstance(value, list | tuple)
    if is_list and not all(isinstance(item, int | float | str) for item in value):
        return enumerate(value)
    return None


def read(blob: Blob, request: ReadRequest) -> Source:
    loaded = _load(blob, request.place)
    if is_torch_tensor(loaded):
        return Source([replace(from_torch(request.path, loaded), name=request.place)])
    tensors: dict[str, Tensor] = {}
    metadata: dict[str, str] = {}
    for name, value in leaves(loaded, _children, request.place):
        if len(tensors) > MAX_TENSORS or len(metadata) > MAX_TENSORS:
            raise InputError(f"{request.place} has over {MAX_TENSORS:,} entries, the limit.")
        if name in tensors or name in metadata:
            raise InputError(f"{request.place} has two entries named {name}.")
        if is_torch_tensor(value):
            tensors[name] = replace(from_torch(f"{request.path}:{name}", value), name=name)
        else:
            metadata[name] = value if isinstance(value, str) else json.dumps(value, default=repr)
    if metadata:
        # Loaders refuse safetensors whose metadata does not name its framework.
        metadata = {"format": "pt"} | metadata
    return Source(list(tensors.values()), is_checkpoint=True, metadata=metadata)
