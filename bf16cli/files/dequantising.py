"""Applies a checkpoint's scales. The code in quantised/ is loaded only if it may have any."""

from pathlib import Path

from bf16cli.errors import InputError
from bf16cli.files.quantisation_signs import (
    CONFIG_FILES,
    MARKERS_KEY,
    SCALE_OF_WEIGHT,
    is_named_as_a_model,
    is_narrow,
)
from bf16cli.files.request import ReadRequest
from bf16cli.tensors.tensor import UNSCALED, Source

_NEVER_CONFIGURED = (".gguf", ".onnx", ".npz")


def _may_have_config(stored: Source, path: Path) -> bool:
    is_text = all(tensor.element.name == "text" for tensor in stored.tensors)
    return stored.is_checkpoint and not is_text and path.suffix.lower() not in _NEVER_CONFIGURED


def weights_of(stored: Source, path: Path | None, request: ReadRequest) -> Source:
    """The tensors with their scales applied. `path` is their file, if they came from one."""
    if path and not _may_have_config(stored, path):
        path = None
    has_signs = any(is_narrow(t) or SCALE_OF_WEIGHT.fullmatch(t.name) for t in stored.tensors)
    # Only a config can tell that weights of a wide type are rotated.
    has_config = (
        path
        and is_named_as_a_model(path)
        and any(path.with_name(name).is_file() for name in CONFIG_FILES)
    )
    if not has_signs and not has_config and MARKERS_KEY not in stored.metadata:
        return stored
    from bf16cli.files.quantised.checkpoint import dequantised

    return dequantised(stored, path, request)


def refuse_unscaled(source: Source) -> None:
    for tensor in source.tensors:
        if tensor.element.name == UNSCALED and tensor.refusal:
            raise InputError(tensor.refusal)
