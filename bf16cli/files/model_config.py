"""A model's config.json, made true of the weights that `convert` writes beside it."""

import json
from pathlib import Path
from typing import Any

from bf16cli.errors import InputError
from bf16cli.formats.elements import BF16, F16, F32, Format

_DTYPES = {fmt: fmt.aliases[0] for fmt in (BF16, F16, F32)}
_DTYPE_KEYS = ("dtype", "torch_dtype")
_QUANTISATION_KEYS = ("quantization_config", "compression_config", "quantization")


def updated_config(path: Path, stored: Format, was_quantised: bool) -> bytes:
    """`stored` is the type of the new weights. No model is built in fp8, so that sets no dtype."""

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
    return text if after == before else json.dumps(after, indent=2).encode() + b"\n"
