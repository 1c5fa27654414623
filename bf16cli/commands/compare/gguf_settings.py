"""Holds a GGUF file's settings to its original's, since the same weights under others are wrong."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from bf16cli.commands.compare.comparison import Comparison
from bf16cli.commands.compare.model_config import (
    config_of,
    rotary_settings,
    setting_text,
    settings_agree,
    sliding_window,
)
from bf16cli.files.extras import library
from bf16cli.files.gguf_names import ARCHITECTURES, ROTARY_TABLE
from bf16cli.formats.arrays import Array
from bf16cli.tensors.tensor import Source

Settings = dict[str, Any]
_HEADS, _KV_HEADS = "attention.head_count", "attention.head_count_kv"
_HEAD_SIZES = ("attention.key_length", "attention.value_length")
_EPSILON, _ROTARY_SIZE = "attention.layer_norm_rms_epsilon", "rope.dimension_count"
_SCALING, _FACTOR = "rope.scaling.type", "rope.scaling.factor"
_TRAINED_LENGTH, _ATTENTION_FACTOR = (
    "rope.scaling.original_context_length",
    "rope.scaling.attn_factor",
)
_ROTATED_BLOCKS = "attention.rope_pattern"
_UNSCALED = {_SCALING: "none", _FACTOR: 1.0}
# GGUF's keys, each with the key of config.json from which llama.cpp's converter copies it.
_COPIED = {
    "block_count": "num_hidden_layers",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    _HEADS: "num_attention_heads",
    _KV_HEADS: "num_key_value_heads",
    _EPSILON: "rms_norm_eps",
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
_COMPARED = (
    *("architecture", "activation", *_COPIED, *_HEAD_SIZES),
    *("rope.freq_base", _ROTARY_SIZE, _SCALING, _FACTOR),
    *(_TRAINED_LENGTH, _ATTENTION_FACTOR, _ROTATED_BLOCKS),
)
# By `model_type`, where that is not the architecture's own name.
_CONVERTED_AS = {"mistral": "llama", "mixtral": "llama", "olmo3": "olmo2"}
# The keys of a config's rotary settings from which those are made.
_OF_ROTATION = (
    *("rope_type", "rope_theta", "factor", "partial_rotary_factor"),
    *("original_max_position_embeddings", "low_freq_factor", "high_freq_factor"),
    *("long_factor", "short_factor"),
)
# By `model_type`, where transformers does not default to the width over the number of heads.
_DEFAULT_HEAD_SIZE = {"qwen3": 128}
_FREQUENCIES = "rope_freqs.weight"
# What a config that is damaged, or of another kind, may raise.
_ODD_CONFIG = (KeyError, TypeError, ValueError, AttributeError, ZeroDivisionError)


def _rotated_blocks(count: int, interval: int = 4) -> list[bool]:
    """SmolLM3 leaves out the rotary embedding in some blocks."""
    return [(block + 1) % interval != 0 for block in range(count)]


def _of_file(source: Source) -> Settings:
    """With llama.cpp's defaults. A number that has a value for each block is None."""
    stored = source.gguf_settings or {}
    name = stored.get("general.architecture")
    own = {key.removeprefix(f"{name}."): value for key, value in stored.items()}
    head_size = None
    with suppress(*_ODD_CONFIG):
        head_size = own["embedding_length"] // own[_HEADS]
    settings = {
        "architecture": name,
        # No key tells it: it is part of llama.cpp's code for the architecture.
        "activation": "silu" if name in ARCHITECTURES else None,
        _KV_HEADS: own.get(_HEADS),
        **dict.fromkeys(_HEAD_SIZES, head_size),
        _ROTARY_SIZE: own.get(_HEAD_SIZES[0], head_size),
        "rope.freq_base": 10000.0,
        _SCALING: "linear",
        _FACTOR: own.get("rope.scale_linear", 1.0),
        _TRAINED_LENGTH: own.get("context_length"),
        _ATTENTION_FACTOR: 1.0,
        **own,
    }
    if name == "smollm3" and _ROTATED_BLOCKS not in own:
        with suppress(*_ODD_CONFIG):
            settings[_ROTATED_BLOCKS] = _rotated_blocks(
                min(own["block_count"], len(source.tensors))
            )
    # LongRoPE is all in the tables.
    if settings[_SCALING] in ("none", "longrope") or settings[_FACTOR] in (0, 1):
        settings |= _UNSCALED
    tables = [t for t in source.tensors if ROTARY_TABLE.search(t.name)]
    if settings[_SCALING] != "yarn" and not any("_factors_" in table.name for table in tables):
        settings[_TRAINED_LENGTH] = None
    return settings | {table.name: table.values(0, table.count) for table in tables}


def _llama3_divisors(rope: Mapping[str, Any], size: int) -> Array:
    """Slow rotations are slowed by the whole factor, fast ones not at all, and others between."""
    frequencies = float(rope["rope_theta"]) ** -(np.arange(0, size, 2) / size)
    turns = frequencies * rope.get("original_max_position_embeddings", 8192) / (2 * math.pi)
    ends = rope.get("low_freq_factor", 1), rope.get("high_freq_factor", 4)
    divisors: Array = 1 / np.interp(turns, ends, (1 / rope.get("factor", 8), 1))
    return divisors


def _longrope_attention_factor(rope: Mapping[str, Any], length: int) -> float:
    trained = rope["original_max_position_embeddings"]
    stretch = max(rope.get("factor", length / trained), 1)
    return float(rope.get("attention_factor", math.sqrt(1 + math.log(stretch, trained))))


def _of_rotation(config: Mapping[str, Any], head_size: int) -> Settings:
    rope = rotary_settings(config)
    kind = rope.get("rope_type")
    size = int(head_size * (rope.get("partial_rotary_factor") or 1))
    settings = {"rope.freq_base": rope.get("rope_theta"), _ROTARY_SIZE: size, **_UNSCALED}
    if kind in ("linear", "yarn") and rope.get("factor", 1) != 1:
        settings |= {_SCALING: kind, _FACTOR: rope["factor"]}
    if kind in ("yarn", "longrope"):
        settings[_TRAINED_LENGTH] = rope.get("original_max_position_embeddings")
    if kind == "longrope":
        with suppress(*_ODD_CONFIG):
            length = config["max_position_embeddings"]
            settings[_ATTENTION_FACTOR] = _longrope_attention_factor(rope, length)
    if kind == "llama3":
        settings[_FREQUENCIES] = _llama3_divisors(rope, size)
    for length in ("long", "short"):
        if factors := rope.get(f"{length}_factor"):
            settings[f"rope_factors_{length}.weight"] = np.array(factors, float)
    return settings


def _of_config(config: Mapping[str, Any]) -> Settings:
    """A setting that the config does not give is None, or is left out."""
    settings = {key: config.get(theirs) for key, theirs in _COPIED.items()}
    kind = str(config.get("model_type"))
    known = library("gguf", "The comparison", "a GGUF file").MODEL_ARCH_NAMES.values()
    settings["architecture"] = _CONVERTED_AS.get(kind, kind if kind in known else None)
    activation = config.get("hidden_act")
    settings["activation"] = "silu" if activation == "swish" else activation
    with suppress(*_ODD_CONFIG):
        size = config.get("head_dim") or _DEFAULT_HEAD_SIZE.get(kind)
        size = size or config["hidden_size"] // config["num_attention_heads"]
        settings |= dict.fromkeys(_HEAD_SIZES, size)
        settings |= _of_rotation(config, size)
    if kind == "smollm3":
        with suppress(*_ODD_CONFIG):
            blocks, interval = config["num_hidden_layers"], config.get("no_rope_layer_interval", 4)
            rotated = config.get("no_rope_layers") or _rotated_blocks(blocks, interval)
            settings[_ROTATED_BLOCKS] = list(map(bool, rotated[:blocks]))
    return settings


def _unchecked(config: Mapping[str, Any], settings: Settings) -> list[str]:
    """The config's keys that change what the model computes, and are held to no key of the file."""
    used = [*_OF_ROTATION, *["attention_factor"] * (_ATTENTION_FACTOR in settings)]
    keys = [key for key in rotary_settings(config) if key not in used]
    return keys + ["sliding_window"] * bool(sliding_window(config))


def _differences(mine: Settings, theirs: Settings) -> Iterator[str]:
    # llama.cpp loads no model of these architectures without it, whatever the original has.
    needs_epsilon = mine["architecture"] in ARCHITECTURES and "block_count" in mine
    for key in _COMPARED:
        own, wanted = mine.get(key), theirs.get(key)
        if key not in mine and (wanted is not None or (key == _EPSILON and needs_epsilon)):
            yield f"{key} is missing"
        elif own is not None and wanted is not None and not settings_agree(own, wanted):
            yield f"{key} is {setting_text(own)}, not {setting_text(wanted)}"
    for name in filter(ROTARY_TABLE.search, mine | theirs):
        # Each frequency is divided by its entry, so a missing table is one of ones.
        own, wanted = mine.get(name, 1.0), theirs.get(name, 1.0)
        if not np.all(np.isfinite(own) & (own > 0)):
            yield f"{name} has values that are not positive numbers"
        elif _SCALING in theirs and not settings_agree(own, wanted):
            yield f"{name} {'has other values' if name in mine else 'is missing'}"


def differing_settings(comparison: Comparison) -> list[str]:
    """A sentence, if any differ. A note says what could not be checked."""
    gguf, other = comparison.got, comparison.reference
    gguf, other = (other, gguf) if gguf.gguf_settings is None else (gguf, other)
    if gguf.gguf_settings is None or not other.is_checkpoint:
        return []
    config = {} if other.gguf_settings is not None else config_of(other)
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
    if unchecked := _unchecked(config, theirs):
        comparison.session.reporter.note(
            f"these settings of the original are not checked: {', '.join(unchecked)}."
        )
    found = "; ".join(_differences(_of_file(gguf), theirs))
    return [f"The GGUF file's settings are not the original's: {found}."] if found else []
