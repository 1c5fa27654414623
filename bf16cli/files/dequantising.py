"""Tells whether a checkpoint may be quantised. Only then is the code in quantised/ loaded."""

import re
from pathlib import Path

from bf16cli.errors import InputError
from bf16cli.files.request import Request
from bf16cli.tensors.tensor import UNSCALED, Source, Tensor

# Each file that may describe the checkpoint in its folder, and the key under which it does.
CONFIG_FILES = {"config.json": "quantization_config", "hf_quant_config.json": "quantization"}
# ComfyUI marks a quantised layer by a tensor of this name, or in the metadata under this key.
MARKER, MARKERS_KEY = "comfy_quant", "_quantization_metadata"
WEIGHT_NAME = re.compile(r"weight|proj|\.kernel$|[._](blocks|codes)$|\.[wW](\d*|_q)$")
SCALE_OF_WEIGHT = re.compile(r"(.*weight)(_scale(_inv|_2)?|_global_scale|\.absmax)")
_NEVER_CONFIGURED = (".gguf", ".onnx", ".npz")


def is_narrow(tensor: Tensor) -> bool:
    """Whether it is stored as quantised values are: in bytes, or packed into wider integers."""
    element, name = tensor.element, tensor.name
    if element.storage.itemsize == 1 and element.name != "bool":
        return True
    return element.is_integer and bool(WEIGHT_NAME.search(name)) and not name.endswith("_shape")


def is_named_as_a_model(path: Path) -> bool:
    return "model" in path.name or path.name.endswith(".index.json")


def _may_have_config(stored: Source, path: Path) -> bool:
    is_text = all(tensor.element.name == "text" for tensor in stored.tensors)
    return stored.is_checkpoint and not is_text and path.suffix.lower() not in _NEVER_CONFIGURED


def weights_of(stored: Source, path: Path | None, request: Request) -> Source:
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
