"""What a model's config tells of the ways in which scales can move between its layers."""

import re
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from bf16cli.commands.compare.model_config import config_of
from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.files.quantisation_signs import OTHER_MODALITY
from bf16cli.tensors.tensor import Source

# By `model_type`, as transformers defines them. In the first two kinds, a norm feeds only the
# layers after it, and multiplies by its weight w or by 1 + w.
_BY_WEIGHT = re.compile(
    r"llama4?|mistral|mixtral|qwen[23](_moe)?|phi3?|opt|cohere|gpt_neox|gpt_oss|deepseek_v[23]"
    r"|granite|smollm3|starcoder2|glm4(_moe)?|olmo[23]|exaone4|whisper|gemma3n"
)
_BY_ONE_PLUS_WEIGHT = re.compile(
    r"gemma[23]?|(recurrent_|vault)gemma|nemotron|qwen3_(next|5|5_moe)"
)
# In these, a norm's output is also the residual stream, which no layer's columns can offset.
_POST_NORM = re.compile(r"(distil|camem|al)?bert|(xlm-)?roberta|deberta(-v2)?|electra|bart|marian")
_ACTIVATION_KEYS = ("hidden_activation", "hidden_act", "activation_function", "activation")


@fast_dataclass
class Architecture:
    """None stands for what the config does not tell."""

    # What a norm adds to its weight before it multiplies. Known only where the layout is too.
    norm_offset: int | None = None
    is_post_norm: bool = False
    heads: int | None = None
    activation: str | None = None

    @classmethod
    def of(cls, config: Mapping[str, Any], block: str) -> "Architecture":
        """`block` is the name that the tensors of one of the model's blocks begin with."""
        if OTHER_MODALITY.search(block):
            return cls()
        kind = str(config.get("model_type")).removesuffix("_text")
        offsets = enumerate((_BY_WEIGHT, _BY_ONE_PLUS_WEIGHT))
        heads = config.get("num_attention_heads")
        return cls(
            norm_offset=next((offset for offset, kinds in offsets if kinds.fullmatch(kind)), None),
            is_post_norm=bool(
                _POST_NORM.fullmatch(kind)
                or config.get("do_layer_norm_before") is False
                or config.get("apply_residual_connection_post_layernorm")
            ),
            heads=heads if isinstance(heads, int) and heads > 0 else None,
            activation=next((str(config[k]) for k in _ACTIVATION_KEYS if config.get(k)), None),
        )


def architectures_of(got: Source, original: Source) -> Callable[[str], Architecture]:
    """Gives the architecture of a block, by its name. A config is read only when it is needed."""
    config = cache(lambda prefix: config_of(original, prefix) or config_of(got, prefix))

    def architecture_of(block: str) -> Architecture:
        prefix = block[: block.rfind("/") + 1]
        return Architecture.of(config(prefix), block.removeprefix(prefix))

    return architecture_of
