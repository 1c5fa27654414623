"""A model's config.json, as it is, and made true of the weights that `convert` writes."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bf16cli.errors import InputError
from bf16cli.formats.elements import BF16, F16, F32, Format

# Configs that list every module reach a few megabytes.
MAX_CONFIG = 32 << 20
_DTYPES = {fmt: fmt.aliases[0] for fmt in (BF16, F16, F32)}
_DTYPE_KEYS = ("dtype", "torch_dtype")
_QUANTISATION_KEYS = ("quantization_config", "compression_config", "quantization")


def load_config(path: Path) -> Mapping[str, Any]:
    """Empty if there is none."""
    if not path.is_file():
        return {}
    if path.stat().st_size > MAX_CONFIG:
        raise InputError(f"{path} has over {MAX_CONFIG:,} bytes, which is the limit.")
    entries = json.loads(path.read_bytes())
    return entries if isinstance(entries, dict) else {}


def config_beside(checkpoint: Path) -> Mapping[str, Any]:
    """A damaged one tells nothing."""
    try:
        return load_config(checkpoint.with_name("config.json"))
    except (ValueError, RecursionError):
        return {}


def has_head(config: Mapping[str, Any]) -> bool:
    """Whether its class gives a score for each token. An encoder's does not."""
    return bool(
        re.search("CausalLM|LMHead|ConditionalGeneration", str(config.get("architectures")))
    )


def updated_config(path: Path, stored: Format, was_quantised: bool) -> bytes:
    """`stored` is the type of the new weights. No model is built in fp8, so it keeps its dtype."""

    def updated(entries: dict[str, Any]) -> dict[str, Any]:
        for key in _DTYPE_KEYS:
            if stored in _DTYPES and entries.get(key) in (*_DTYPES.values(), "float64"):
                entries[key] = _DTYPES[stored]
        return {
            k: v for k, v in entries.items() if not was_quantised or k not in _QUANTISATION_KEYS
        }

    text = path.read_bytes()
    try:
        # The hook reaches the configs of a model's parts too, such as text_config.
        before, after = json.loads(text), json.loads(text, object_hook=updated)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged ({error}), so its dtype cannot be set.") from None
    is_untyped = isinstance(after, dict) and not any(map(after.get, _DTYPE_KEYS))
    if stored not in _DTYPES and is_untyped and "model_type" in after:
        # Without a dtype, transformers tries that of the weights. bf16 holds every fp8 value.
        after["dtype"] = _DTYPES[BF16]
    return text if after == before else json.dumps(after, indent=2).encode() + b"\n"
