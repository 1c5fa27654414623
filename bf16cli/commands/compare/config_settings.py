"""Holds a quantised model's config to its original's: quantising changes none of these settings."""

import re
from collections.abc import Mapping
from typing import Any

from bf16cli.commands.compare.comparison import Comparison
from bf16cli.commands.compare.model_config import (
    config_of,
    rotary_settings,
    setting_text,
    settings_agree,
    sliding_window,
)
from bf16cli.text import listed

# Each changes what the same weights compute.
_COMPARED = (
    *("num_hidden_layers", "num_attention_heads", "num_key_value_heads", "head_dim"),
    *("n_layer", "n_head", "num_layers", "num_heads", "num_experts_per_tok", "norm_topk_prob"),
    *("rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon", "norm_eps"),
    *("hidden_act", "hidden_activation", "activation_function", "attention_bias", "mlp_bias"),
    *("attention_multiplier", "embedding_multiplier", "residual_multiplier", "logits_scaling"),
    *("query_pre_attn_scalar", "logit_scale", "routed_scaling_factor", "scale_attn_weights"),
    *("no_rope_layers", "layer_types", "sliding_window_pattern"),
    *("use_parallel_residual", "do_layer_norm_before"),
)
# For these, null turns something off. For the others it asks for a default.
_OFF_IF_NULL = ("attn_logit_softcapping", "final_logit_softcapping", "clip_qkv")
# These may differ: they tell how a model is stored, loaded or sampled from, or are compared apart.
_OTHER_MATTERS = re.compile(
    r"_.*|.*(dtype|_version|_token_id|_config|dropout|pdrop)|quantization|use_cache|rope_.*"
    r"|tie_word_embeddings|use_sliding_window|architectures|auto_map|name_or_path"
)


def _settings(config: Mapping[str, Any]) -> dict[str, Any]:
    found = {key: config.get(key) for key in _COMPARED} | rotary_settings(config)
    if "model_type" in config:
        kind = str(config["model_type"]).removesuffix("_text")
        # transformers renames these two as it loads a config.
        found["model_type"] = "mistral" if kind == "ministral" else kind
        if kind == "gemma" and found["hidden_act"] == "gelu":
            found["hidden_act"] = "gelu_pytorch_tanh"
    found |= {key: config[key] or "off" for key in _OFF_IF_NULL if key in config}
    if "sliding_window" in config:
        found["sliding_window"] = sliding_window(config) or "off"
    return {key: value for key, value in found.items() if value is not None}


def _differences(mine: Mapping[str, Any], theirs: Mapping[str, Any]) -> list[str]:
    return [
        key
        for key, wanted in theirs.items()
        if None not in (mine.get(key), wanted)
        and mine[key] != wanted
        and not settings_agree(mine[key], wanted)
    ]


def _difference_text(key: str, mine: Any, theirs: Any) -> str:
    if isinstance(mine, list) or isinstance(theirs, list):
        return f"{key} has other entries"
    return f"{key} is {setting_text(mine)}, not {setting_text(theirs)}"


def changed_settings(comparison: Comparison) -> list[str]:
    """A sentence, if any differ. Notes name those that cannot be judged."""
    config = config_of(comparison.got) if comparison.got.gguf_settings is None else {}
    if not config or not comparison.judges_quantisation:
        return []
    original = config_of(comparison.reference)
    mine, theirs = _settings(config), _settings(original)
    changed = _differences(config, original)
    if others := [key for key in changed if not (key in theirs or _OTHER_MATTERS.fullmatch(key))]:
        comparison.session.reporter.note(
            f"the configs differ in {listed(others)}. bf16 cannot tell whether that changes what"
            " the model computes."
        )
    if left_out := [key for key in theirs if key not in mine]:
        comparison.session.reporter.note(
            f"only the original's config has {listed(left_out)}, so bf16 cannot tell whether the"
            " defaults are the same."
        )
    found = "; ".join(
        _difference_text(key, mine[key], theirs[key]) for key in _differences(mine, theirs)
    )
    return [f"The config's settings are not the original's: {found}."] if found else []
