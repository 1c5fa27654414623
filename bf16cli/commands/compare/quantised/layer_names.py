"""The names that common architectures give their layers, which tell what feeds what."""

import re

# For the layers that read a norm, the names that the norm may have, in order of preference.
NORMS_OF_READERS = {
    r"(to_|w)?[qkv](_proj)?|query|key|value|qkv(_proj)?|query_key_value|Wqkv|q_a_proj"
    r"|kv_a_proj_with_mqa": (
        *("input_layernorm", "attention_norm", "attn_norm", "self_attn_layer_norm", "ln_1"),
        "norm1",
    ),
    r"(gate|up|gate_up)(_proj)?|w[13]|fc1|router|shared_expert_gate|dense_h_to_4h": (
        *("pre_feedforward_layernorm", "post_attention_layernorm", "ffn_norm", "final_layer_norm"),
        # In a parallel block, one norm serves both attention and the MLP.
        *("ln_2", "norm3", "norm2", "input_layernorm"),
    ),
    "q_b_proj": ("q_a_layernorm",),
    "kv_b_proj": ("kv_a_layernorm",),
    "lm_head|embed_out": ("norm", "final_layernorm", "final_layer_norm"),
}
# These have the names of attention's layers, but not their input.
CROSS_ATTENTION = re.compile(r"cross|encoder_attn|attn2")
KEY_OR_VALUE = re.compile(r"(to_|w)?(k|v|kv)(_proj)?|key|value")
# These norms act on a layer's output, which goes on to the residual stream or to the scores.
OUTPUT_NORM = re.compile(
    r"output\.LayerNorm$|post_(feedforward|mlp|self_attn)_layernorm$|\b([qkv]_(layer)?norm|norm_[qk])$"
)
VALUE = r"(to_|w)?v(_proj)?|value|qkv(_proj)?|Wqkv"
# The layers whose outputs may reach another one linearly, with the names of that one.
FEEDS = {
    VALUE: ("o_proj", "out_proj", "wo", "dense", "proj", "o", "to_out.0", "output.dense"),
    r"(gate_)?up(_proj)?|w3|fc1": ("down_proj", "w2", "fc2", "down"),
}
# With one of these in its module, a layer is a factor of a product, and no activation follows it.
GATES = ("gate_proj", "gate", "w1", "gate_up_proj", "gate_up")
# A norm between two layers of a module undoes the first one's factors.
INNER_NORM = re.compile(r"(attn|ffn)_sub_norm|v_norm|inner_attn_ln|ffn_layernorm")
# A repeated block's name ends in its number.
_BLOCK = re.compile(r"(.*?\.)??\d+\.(?=.+\.)")


def block_of(name: str) -> str:
    """The prefix of a tensor's repeated block, such as `model.layers.3.`, or else its subfolder."""
    return block[0] if (block := _BLOCK.match(name)) else name[: name.rfind("/") + 1]
