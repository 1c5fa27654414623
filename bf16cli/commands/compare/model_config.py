"""The config.json that lies beside a checkpoint."""

from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any

from bf16cli.tensors.tensor import Source


def config_of(source: Source, subfolder: str = "") -> Mapping[str, Any]:
    """In a model of several modalities, the entries are those of its language model."""
    parts = {entry.parent: part for entry, part in source.parts.items()}
    config = parts.get(PurePosixPath(subfolder), source).config()
    if not isinstance(text := config.get("text_config"), dict):
        return config
    # These are about the whole model, and may stand in either place.
    whole = {key: config[key] for key in ("tie_word_embeddings", "architectures") if key in config}
    return text | whole
