"""Files of torch.save, through PyTorch's own loader for tensors. No other pickle is ever run."""

import pickle
import re
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from bf16cli.errors import InputError
from bf16cli.files.storage import Blob, DiskFile, deferred
from bf16cli.files.tensor import (
    ELEMENTS,
    MAX_TENSORS,
    Reader,
    Request,
    Source,
    Tensor,
    in_memory,
    opaque,
)
from bf16cli.floats.formats import find_format

LEGACY_MAGIC = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"
MAX_NESTING = 32
# Older ones have CVE-2025-32434 or CVE-2026-24747. PyTorch's version compares as a version.
_FIRST_SAFE_VERSION = "2.10"


def _load(blob: Blob, place: str, is_zip: bool) -> Any:
    try:
        import torch
    except ImportError:
        raise InputError(
            f"{place} is a PyTorch file, which needs the torch extra. Install it with:"
            " pip install torch"
        ) from None
    if torch.__version__ < _FIRST_SAFE_VERSION:
        raise InputError(
            f"PyTorch {torch.__version__} can be made to run code by a file such as {place},"
            f" even when it loads only tensors. Install torch>={_FIRST_SAFE_VERSION}."
        )
    try:
        with blob.opened() as file, warnings.catch_warnings(action="ignore"):
            path = blob.path if is_zip and isinstance(blob, DiskFile) else None
            return torch.load(path or file, "cpu", weights_only=True, mmap=path is not None)
    except pickle.UnpicklingError as error:
        culprit = re.search(r"GLOBAL ([\w.]+)", str(error))
        raise InputError(
            f"{place} holds a pickled object that is not a tensor"
            f"{f' ({culprit[1]})' if culprit else ''}, and loading it could run code."
            " Save tensors alone: torch.save(model.state_dict(), path)"
        ) from None
    except Exception as error:  # A damaged file can make the loader raise nearly anything.
        reason = str(error).partition("\n")[0][:120] or type(error).__name__
        raise InputError(f"PyTorch cannot load {place}: {reason}") from None


def _leaves(value: Any, path: tuple[str, ...], place: str) -> Iterator[tuple[tuple[str, ...], Any]]:
    if len(path) > MAX_NESTING:
        raise InputError(f"{place} is nested more than {MAX_NESTING} deep, which is the limit.")
    yield path, value
    if isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves(item, (*path, str(key)), place)


def _as_tensor(loaded: Any, name: str, label: str) -> Tensor:
    import torch

    if (
        loaded.layout is not torch.strided
        or loaded.is_quantized
        or loaded.is_meta
        or loaded.is_nested
    ):
        raise InputError(f"{label} is sparse, quantized or without data. Save a dense tensor.")
    dtype = str(loaded.dtype).removeprefix("torch.").replace("float64", "f64")
    fmt = find_format(dtype)
    element = ELEMENTS.get(dtype) or (fmt and ELEMENTS[fmt.name]) or opaque(dtype, loaded.itemsize)

    def flatten() -> Reader:
        flat = loaded.detach().resolve_neg().resolve_conj().reshape(-1)
        # A one-element view can keep a stride that a byte view rejects.
        flat = flat if flat.stride() == (1,) else flat.clone(memory_format=torch.contiguous_format)
        return in_memory(flat.view(torch.uint8).numpy().view(element.storage))

    return Tensor(name, label, tuple(loaded.shape), element, deferred(flatten))


def read(blob: Blob, request: Request, is_zip: bool) -> Source:
    loaded = _load(blob, request.place, is_zip)
    import torch

    if isinstance(loaded, torch.Tensor):
        return Source([_as_tensor(loaded, request.place, request.path)])
    tensors: dict[str, Tensor] = {}
    for visited, (path, value) in enumerate(_leaves(loaded, (), request.place)):
        if visited > 10 * MAX_TENSORS or len(tensors) > MAX_TENSORS:
            raise InputError(f"{request.place} has over {MAX_TENSORS:,} entries, the limit.")
        name = ".".join(path)
        if isinstance(value, torch.Tensor):
            if name in tensors:
                raise InputError(f"{request.place} has two tensors named {name}.")
            tensors[name] = _as_tensor(value, name, f"{request.path}:{name}")
    return Source(list(tensors.values()), is_checkpoint=True)
