"""The config.json that lies beside a checkpoint."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from bf16cli.commands.compare import thresholds
from bf16cli.tensors.tensor import Source
from bf16cli.text import quoted

# Older names for kinds of rotary embedding.
_SAME_ROTATION = {"su": "longrope", "mrope": "default"}
_OF_ROTATION = ("rope_theta", "partial_rotary_factor", "original_max_position_embeddings")


def whole_config_of(source: Source, subfolder: str = "") -> Mapping[str, Any]:
    parts = {entry.parent: part for entry, part in source.parts.items()}
    return parts.get(PurePosixPath(subfolder), source).config()


def config_of(source: Source, subfolder: str = "") -> Mapping[str, Any]:
    """In a model of several modalities, the entries are those of its language model."""
    config = whole_config_of(source, subfolder)
    if not isinstance(text := config.get("text_config"), dict):
        return config
    # These are about the whole model, and may stand in either place.
    whole = {key: config[key] for key in ("tie_word_embeddings", "architectures") if key in config}
    return text | whole


def rotary_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """By the keys of `rope_parameters`, wherever a version of transformers keeps them.

    Where layers differ, they are those of full attention, and the sliding layers' have a prefix.
    """
    rope = {key: config.get(key) for key in _OF_ROTATION}
    own = config.get("rope_parameters") or config.get("rope_scaling")
    own = own if isinstance(own, dict) else {}
    full, sliding = own.get("full_attention", own), own.get("sliding_attention")
    rope |= full if isinstance(full, dict) else {}
    if not isinstance(sliding, dict):
        sliding = {"rope_theta": config.get("rope_local_base_freq")}
    rope |= {f"sliding_attention.{key}": value for key, value in sliding.items()}
    kind = rope.pop("type", None)
    if "rope_parameters" in config or "rope_scaling" in config:
        kind = str(rope.get("rope_type") or kind or "default")
        rope["rope_type"] = _SAME_ROTATION.get(kind, kind)
    return {key: value for key, value in rope.items() if value is not None}


def sliding_window(config: Mapping[str, Any]) -> Any:
    """None if it has none, or if no layer uses it."""
    kinds, first = config.get("layer_types"), config.get("max_window_layers")
    if isinstance(kinds, list):
        is_used = "sliding_attention" in kinds
    else:
        is_used = first is None or first != config.get("num_hidden_layers")
    is_on = is_used and config.get("use_sliding_window") is not False
    return config.get("sliding_window") if is_on else None


def settings_agree(mine: Any, theirs: Any) -> bool:
    if isinstance(mine, str) or isinstance(theirs, str):
        return bool(str(mine) == str(theirs))
    with suppress(TypeError, ValueError):
        return bool(np.allclose(mine, theirs, rtol=thresholds.SETTING_TOLERANCE, atol=0))
    return False


def setting_text(value: Any) -> str:
    if isinstance(value, str):
        return quoted(value)
    return f"{value:g}" if isinstance(value, float) else str(value)
