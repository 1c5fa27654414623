"""The names and types by which a quantised checkpoint shows itself."""

import re
from pathlib import Path

from bf16cli.tensors.tensor import Tensor

GPTQ_CONFIG = "quantize_config.json"
# Each file that may describe the checkpoint in its folder, and the key under which it does, if any.
CONFIG_FILES = {
    "config.json": "quantization_config",
    "hf_quant_config.json": "quantization",
    GPTQ_CONFIG: None,
}
# ComfyUI marks a quantised layer by a tensor of this name, or in the metadata under this key.
MARKER, MARKERS_KEY = "comfy_quant", "_quantization_metadata"
WEIGHT_NAME = re.compile(r"weight|proj|\.kernel$|[._](blocks|codes)$|\.[wW](\d*|_q)$")
# The names of a language model's embedding.
EMBEDDING = r"(.*\.)?(embed_tokens|embed_in|wte|word_embeddings|tok_embeddings|token_embd|shared)"
# The parts of a model that its language model's config, and its quantiser, do not speak of.
OTHER_MODALITY = re.compile(r"vision|visual|image|audio|projector|\bmtp\b")
SCALE_OF_WEIGHT = re.compile(r"(.*weight)(_scale(_inv|_2)?|_global_scale|\.absmax)")


def is_narrow(tensor: Tensor) -> bool:
    """Whether it is stored as quantised values are: in bytes, or packed into wider integers."""
    element, name = tensor.element, tensor.name
    if element.storage.itemsize == 1 and element.name != "bool":
        return True
    return element.is_integer and bool(WEIGHT_NAME.search(name)) and not name.endswith("_shape")


def is_named_as_a_model(path: Path) -> bool:
    return "model" in path.name or path.name.endswith(".index.json")
