"""Holds a GGUF file's settings to its original's, since the same weights under others are wrong."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from bf16cli.commands.compare import thresholds
from bf16cli.commands.compare.comparison import Comparison
from bf16cli.commands.compare.quantised.architecture import config_of
from bf16cli.files.extras import library
from bf16cli.files.gguf_names import ROTARY_TABLE
from bf16cli.formats.arrays import Array
from bf16cli.report.ids import Id
from bf16cli.report.records import Finding
from bf16cli.tensors.tensor import Source
from bf16cli.text import quoted

Settings = dict[str, Any]
_HEADS, _KV_HEADS = "attention.head_count", "attention.head_count_kv"
# GGUF's keys, each with the key of config.json from which llama.cpp's converter copies it.
_COPIED = {
    "block_count": "num_hidden_layers",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    _HEADS: "num_attention_heads",
    _KV_HEADS: "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
# What llama.cpp takes where a file has no such key.
_DEFAULTS = {"rope.freq_base": 10000.0, "rope.scaling.type": "none", "rope.scaling.factor": 1.0}
_COMPARED = ("architecture", *_COPIED, *_DEFAULTS, "rope.dimension_count")
# By `model_type`, where that is not the architecture's own name.
_CONVERTED_AS = {"mistral": "llama", "mixtral": "llama", "olmo3": "olmo2"}
_FREQUENCIES = "rope_freqs.weight"
# What a config that is damaged, or of another kind, may raise.
_ODD_CONFIG = (KeyError, TypeError, ValueError, AttributeError, ZeroDivisionError)


def _of_file(source: Source) -> Settings:
    stored = source.gguf_settings or {}
    name = stored.get("general.architecture")
    own = {key.removeprefix(f"{name}."): value for key, value in stored.items()}
    settings = {"architecture": name, _KV_HEADS: own.get(_HEADS), **_DEFAULTS, **own}
    # llama.cpp reads linear scaling by 1 as none, and takes LongRoPE from its tables.
    if settings["rope.scaling.type"] == "longrope" or settings["rope.scaling.factor"] in (0, 1):
        settings |= {"rope.scaling.type": "none", "rope.scaling.factor": 1.0}
    tables = (t for t in source.tensors if ROTARY_TABLE.search(t.name))
    return settings | {table.name: table.values(0, table.count) for table in tables}


def _llama3_divisors(rope: Mapping[str, Any], size: int) -> Array:
    """Slow rotations are slowed by the whole factor, fast ones not at all, and others between."""
    frequencies = float(rope["rope_theta"]) ** -(np.arange(0, size, 2) / size)
    turns = frequencies * rope.get("original_max_position_embeddings", 8192) / (2 * math.pi)
    ends = rope.get("low_freq_factor", 1), rope.get("high_freq_factor", 4)
    divisors: Array = 1 / np.interp(turns, ends, (1 / rope.get("factor", 8), 1))
    return divisors


def _of_rotation(config: Mapping[str, Any]) -> Settings:
    rope = {**config, **(config.get("rope_parameters") or config.get("rope_scaling") or {})}
    rope |= rope.get("full_attention", {})
    kind = rope.get("rope_type") or rope.get("type")
    size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    size = int(size * (rope.get("partial_rotary_factor") or 1))
    is_scaled = kind in ("linear", "yarn") and rope.get("factor", 1) != 1
    settings = {
        "rope.freq_base": rope.get("rope_theta"),
        "rope.dimension_count": size,
        "rope.scaling.type": kind if is_scaled else "none",
        "rope.scaling.factor": rope["factor"] if is_scaled else 1.0,
    }
    if kind == "llama3":
        settings[_FREQUENCIES] = _llama3_divisors(rope, size)
    for length in ("long", "short"):
        if factors := rope.get(f"{length}_factor"):
            settings[f"rope_factors_{length}.weight"] = np.array(factors, float)
    return settings


def _of_config(config: Mapping[str, Any]) -> Settings:
    """A setting that the config does not give is None, or is left out."""
    config = text if isinstance(text := config.get("text_config"), dict) else config
    settings = {key: config.get(theirs) for key, theirs in _COPIED.items()}
    kind = str(config.get("model_type"))
    known = library("gguf", "The comparison", "a GGUF file").MODEL_ARCH_NAMES.values()
    settings["architecture"] = _CONVERTED_AS.get(kind, kind if kind in known else None)
    with suppress(*_ODD_CONFIG):
        settings |= _of_rotation(config)
    return settings


def _agree(mine: Any, theirs: Any) -> bool:
    if isinstance(mine, str) or isinstance(theirs, str):
        return bool(str(mine) == str(theirs))
    with suppress(TypeError, ValueError):
        return bool(np.allclose(mine, theirs, rtol=thresholds.SETTING_TOLERANCE, atol=0))
    return False


def _text(value: Any) -> str:
    return (
        f"{value:g}"
        if isinstance(value, float)
        else quoted(value)
        if isinstance(value, str)
        else str(value)
    )


def _differences(mine: Settings, theirs: Settings) -> Iterator[str]:
    for key in _COMPARED:
        own, wanted = mine.get(key), theirs.get(key)
        if own is not None and wanted is not None and not _agree(own, wanted):
            yield f"{key} is {_text(own)}, not {_text(wanted)}"
    for name in filter(ROTARY_TABLE.search, mine | theirs):
        # Each frequency is divided by its entry, so a missing table is one of ones.
        own, wanted = mine.get(name, 1.0), theirs.get(name, 1.0)
        if not np.all(np.isfinite(own) & (own > 0)):
            yield f"{name} has values that are not positive numbers"
        elif "rope.scaling.type" in theirs and not _agree(own, wanted):
            yield f"{name} {'has other values' if name in mine else 'is missing'}"


def differing_settings(comparison: Comparison) -> list[Finding]:
    """A note says what could not be checked."""
    gguf, other = comparison.got, comparison.reference
    gguf, other = (other, gguf) if gguf.gguf_settings is None else (gguf, other)
    if gguf.gguf_settings is None or not other.is_checkpoint:
        return []
    config = {} if other.gguf_settings is not None else config_of(other, "")
    theirs = _of_config(config) if other.gguf_settings is None else _of_file(other)
    if other.gguf_settings is None and not config:
        comparison.session.reporter.note(
            "the GGUF file's settings, such as its heads and its rotary base, are not checked. For"
            " that, give the original with its config.json beside it."
        )
    elif unknown := [k for k in ("architecture", _HEADS, "rope.freq_base") if not theirs.get(k)]:
        comparison.session.reporter.note(
            f"the original does not tell these, so they are not checked: {', '.join(unknown)}."
        )
    found = list(_differences(_of_file(gguf), theirs))
    message = f"The GGUF file's settings are not the original's: {'; '.join(found)}."
    return [Finding(Id.SETTINGS_DIFFER, len(found), message)] if found else []
