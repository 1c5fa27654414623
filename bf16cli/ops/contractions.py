"""The ops that sum products across their inputs. Their formulas are only shown, never compiled."""

from bf16cli.ops.op import A, B, Family, Forms, Input, Op

MATMUL = Op(
    "matmul",
    Family.REDUCTION,
    "a @ b + bias, with batch axes as in torch.matmul",
    Forms("a @ b + bias"),
    inputs=(A, B),
    system="PyTorch",
)
ATTENTION = Op(
    "attention",
    Family.REDUCTION,
    "scaled dot-product attention, with grouped heads too",
    Forms("softmax(scale*(q @ k.T) + mask) @ v"),
    inputs=(Input("q"), Input("k"), Input("v")),
    system="PyTorch",
)
CONTRACTIONS = {op.name: op for op in (MATMUL, ATTENTION)}
OPTIONS = {
    "matmul": ("bias", "transpose_b", "scale_a", "scale_b"),
    "attention": ("causal", "scale", "mask"),
}


def find_contraction(name: object) -> Op | None:
    return CONTRACTIONS.get(name.lower()) if isinstance(name, str) else None
