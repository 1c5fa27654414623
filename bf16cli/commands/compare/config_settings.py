"""Holds a quantised model's config to its original's: quantising changes none of these settings."""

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
    *("query_pre_attn_scalar", "attn_logit_softcapping", "final_logit_softcapping"),
    "no_rope_layers",
)


def _settings(config: Mapping[str, Any]) -> dict[str, Any]:
    found = {key: config.get(key) for key in _COMPARED} | rotary_settings(config)
    found["sliding_window"] = sliding_window(config)
    return {key: value for key, value in found.items() if value is not None}


def changed_settings(comparison: Comparison) -> list[str]:
    """A sentence, if any differ. A note names those that only the original gives."""
    config = config_of(comparison.got) if comparison.got.gguf_settings is None else {}
    if not config or not comparison.judges_quantisation:
        return []
    mine, theirs = _settings(config), _settings(config_of(comparison.reference))
    if left_out := [key for key in theirs if key not in mine]:
        comparison.session.reporter.note(
            f"only the original's config has {listed(left_out)}, so bf16 cannot tell whether the"
            " defaults are the same."
        )
    found = "; ".join(
        f"{key} is {setting_text(mine[key])}, not {setting_text(wanted)}"
        for key, wanted in theirs.items()
        if key in mine and mine[key] != wanted and not settings_agree(mine[key], wanted)
    )
    return [f"The config's settings are not the original's: {found}."] if found else []
