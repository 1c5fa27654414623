"""Holds a GGUF file's settings to its original's, since the same weights under others are wrong."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from bf16cli.commands.compare import thresholds
from bf16cli.commands.compare.comparison import Comparison
from bf16cli.commands.compare.model_config import config_of
from bf16cli.files.extras import library
from bf16cli.files.gguf_names import ARCHITECTURES, ROTARY_TABLE
from bf16cli.formats.arrays import Array
from bf16cli.tensors.tensor import Source
from bf16cli.text import quoted

Settings = dict[str, Any]
_HEADS, _KV_HEADS = "attention.head_count", "attention.head_count_kv"
_HEAD_SIZES = ("attention.key_length", "attention.value_length")
_EPSILON, _ROTARY_SIZE = "attention.layer_norm_rms_epsilon", "rope.dimension_count"
_SCALING, _FACTOR = "rope.scaling.type", "rope.scaling.factor"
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
)
# By `model_type`, where that is not the architecture's own name.
_CONVERTED_AS = {"mistral": "llama", "mixtral": "llama", "olmo3": "olmo2"}
_FREQUENCIES = "rope_freqs.weight"
# What a config that is damaged, or of another kind, may raise.
_ODD_CONFIG = (KeyError, TypeError, ValueError, AttributeError, ZeroDivisionError)


def _of_file(source: Source) -> Settings:
    """With llama.cpp's defaults. A setting that has a value for each block is None."""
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
        **own,
    }
    # LongRoPE is all in the tables.
    if settings[_SCALING] in ("none", "longrope") or settings[_FACTOR] in (0, 1):
        settings |= _UNSCALED
    tables = (t for t in source.tensors if ROTARY_TABLE.search(t.name))
    return settings | {table.name: table.values(0, table.count) for table in tables}


def _llama3_divisors(rope: Mapping[str, Any], size: int) -> Array:
    """Slow rotations are slowed by the whole factor, fast ones not at all, and others between."""
    frequencies = float(rope["rope_theta"]) ** -(np.arange(0, size, 2) / size)
    turns = frequencies * rope.get("original_max_position_embeddings", 8192) / (2 * math.pi)
    ends = rope.get("low_freq_factor", 1), rope.get("high_freq_factor", 4)
    divisors: Array = 1 / np.interp(turns, ends, (1 / rope.get("factor", 8), 1))
    return divisors


def _of_rotation(config: Mapping[str, Any], head_size: int) -> Settings:
    rope = {**config, **(config.get("rope_parameters") or config.get("rope_scaling") or {})}
    rope |= rope.get("full_attention", {})
    kind = rope.get("rope_type") or rope.get("type")
    size = int(head_size * (rope.get("partial_rotary_factor") or 1))
    settings = {"rope.freq_base": rope.get("rope_theta"), _ROTARY_SIZE: size, **_UNSCALED}
    if kind in ("linear", "yarn") and rope.get("factor", 1) != 1:
        settings |= {_SCALING: kind, _FACTOR: rope["factor"]}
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
        size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
        settings |= dict.fromkeys(_HEAD_SIZES, size)
        settings |= _of_rotation(config, size)
    return settings


def _agree(mine: Any, theirs: Any) -> bool:
    if isinstance(mine, str) or isinstance(theirs, str):
        return bool(str(mine) == str(theirs))
    with suppress(TypeError, ValueError):
        return bool(np.allclose(mine, theirs, rtol=thresholds.SETTING_TOLERANCE, atol=0))
    return False


def _text(value: Any) -> str:
    if isinstance(value, str):
        return quoted(value)
    return f"{value:g}" if isinstance(value, float) else str(value)


def _differences(mine: Settings, theirs: Settings) -> Iterator[str]:
    # llama.cpp loads no model of these architectures without it, whatever the original has.
    needs_epsilon = mine["architecture"] in ARCHITECTURES and "block_count" in mine
    for key in _COMPARED:
        own, wanted = mine.get(key), theirs.get(key)
        if key not in mine and (wanted is not None or (key == _EPSILON and needs_epsilon)):
            yield f"{key} is missing"
        elif own is not None and wanted is not None and not _agree(own, wanted):
            yield f"{key} is {_text(own)}, not {_text(wanted)}"
    for name in filter(ROTARY_TABLE.search, mine | theirs):
        # Each frequency is divided by its entry, so a missing table is one of ones.
        own, wanted = mine.get(name, 1.0), theirs.get(name, 1.0)
        if not np.all(np.isfinite(own) & (own > 0)):
            yield f"{name} has values that are not positive numbers"
        elif _SCALING in theirs and not _agree(own, wanted):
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
    found = "; ".join(_differences(_of_file(gguf), theirs))
    return [f"The GGUF file's settings are not the original's: {found}."] if found else []
