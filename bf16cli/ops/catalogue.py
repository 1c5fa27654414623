"""Every op, found by any of its names."""

import re
from collections.abc import Container
from dataclasses import replace

from bf16cli.errors import InputError, suggestion
from bf16cli.ops.activations import ACTIVATIONS
from bf16cli.ops.arithmetic import ARITHMETIC, POWER
from bf16cli.ops.class_losses import CLASS_LOSSES
from bf16cli.ops.contractions import CONTRACTIONS
from bf16cli.ops.losses import LOSSES
from bf16cli.ops.op import GRADIENT, Op
from bf16cli.ops.reductions import REDUCTIONS
from bf16cli.text import quoted

OPS = {op.name: op for op in (*LOSSES, *CLASS_LOSSES, *ACTIVATIONS, *ARITHMETIC, *REDUCTIONS)}

# The options that some op takes as a number, and as an input.
PARAMETERS = frozenset(name for op in OPS.values() for name in op.parameters)
INPUT_KEYWORDS = frozenset(
    str(i.keyword) for op in OPS.values() for i in (GRADIENT, *op.optional_inputs)
)

# Each alias, with its op and the defaults that it changes.
ALIASES: dict[str, tuple[str, dict[str, float]]] = {
    "sigmoid": ("logistic", {}),
    "silu": ("swish", {}),
    "quick_gelu": ("swish", {"alpha": 1.702}),
    "softplus": ("soft_relu", {}),
    "gelu": ("gelu_erf", {}),
    "leaky_relu": ("relu", {"alpha": 0.01}),
    "relu6": ("clip_v2", {}),
    "logsigmoid": ("log_sigmoid", {}),
    "binary_cross_entropy": ("bce", {}),
    "binary_cross_entropy_with_logits": ("bce_with_logits", {}),
}

# Ops that a kernel's author may take for one another.
LOOKALIKES = (
    ("gelu_erf", "gelu_tanh", "quick_gelu", "swish", "mish", "hardswish", "relu"),
    ("logistic", "hardsigmoid", "tanh"),
    ("soft_relu", "log_sigmoid", "relu"),
    ("relu", "leaky_relu", "clip", "clip_v2", "elu"),
    ("log", "log10", "log1p"),
    ("exp", "expm1"),
    ("round", "floor", "ceil"),
    ("sqrt", "rsqrt"),
    ("sin", "cos"),
    ("add", "sub"),
    ("min", "max"),
    ("sum", "mean"),
    ("softmax", "log_softmax"),
    ("rms_norm", "layer_norm"),
)

FROM_OUTPUT_SUFFIX = "_use_dst_for_bwd"


def names() -> list[str]:
    return [*OPS, *ALIASES, *CONTRACTIONS]


def aliases_of(op: Op) -> list[str]:
    return [alias for alias, (target, _) in ALIASES.items() if target == op.name]


def onednn_names(op: Op) -> list[str]:
    if op.system != "oneDNN":
        return []
    suffixes = ["", FROM_OUTPUT_SUFFIX] if op.from_output else [""]
    return [f"eltwise_{op.name}{suffix}" for suffix in suffixes]


_BY_ONEDNN_NAME = {name: op for op in OPS.values() for name in onednn_names(op)}


def normal_name(name: str) -> str:
    return name.lower().replace("-", "_").removeprefix("dnnl_")


def find(name: str, input_count: int = 1) -> Op | None:
    name = normal_name(name)
    if name == POWER.name and input_count == len(POWER.inputs):
        return POWER
    if name in ALIASES:
        target, defaults = ALIASES[name]
        return replace(OPS[target], parameters={**OPS[target].parameters, **defaults})
    return OPS.get(name) or _BY_ONEDNN_NAME.get("eltwise_" + name.removeprefix("eltwise_"))


def is_formula(text: str, given_names: Container[object]) -> bool:
    """Mere words are an op's name, perhaps mistyped, unless each is an input, as in a-b."""
    if not re.fullmatch(r"[\w.]+(-[\w.]+)*|", text):
        return True
    return not find(text) and all(w in given_names or w[:1].isdigit() for w in text.split("-"))


def lookup(name: str, input_count: int = 1) -> Op:
    op = find(name, input_count)
    if op is None:
        advice = suggestion(normal_name(name).removeprefix("eltwise_"), names())
        raise InputError(
            f"Unknown op {quoted(name)}.{advice} A formula can say what no op does."
            " The catalogue lists them all: bf16 ops"
        )
    return op
