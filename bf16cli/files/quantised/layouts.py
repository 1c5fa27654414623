"""The ways in which checkpoints store a weight with its scales."""

from collections.abc import Sequence
from dataclasses import dataclass

from bf16cli.formats.elements import E2M1, E2M3, Format
from bf16cli.formats.scaled import FP8_BLOCK, MXFP4, NVFP4, PER_ROW, PER_TENSOR, Block

_FP8 = ("e4m3", "e5m2", "e4m3fnuz", "e5m2fnuz")
_BYTES = ("uint8", "e2m1")
_FLOATS = ("f32", "bf16", "f16", "f64")
# A byte stands for 2^(byte - 127).
_POWERS = ("uint8", "e8m0")
_FP8_BLOCKS = (PER_TENSOR, PER_ROW, FP8_BLOCK.block)


@dataclass(frozen=True, eq=False)
class Layout:
    """Each name is what follows the weight's plain name."""

    scheme: str
    stored: str
    stored_types: Sequence[str]
    scale: str
    scale_types: Sequence[str]
    # Those that the scale's shape may stand for. For fp8, a config may name others.
    blocks: Sequence[Block]
    # The format of the elements that share the stored bytes.
    packs: Format | None = None
    tensor_scale: str | None = None
    divides_by_tensor_scale: bool = False
    # The stored tensor has one axis for the blocks and another for their bytes.
    has_block_axis: bool = False


LAYOUTS = (
    # DeepSeek. For all its name, the scale multiplies.
    Layout("fp8", "", _FP8, "_scale_inv", _FLOATS + _POWERS, _FP8_BLOCKS),
    # compressed-tensors, and ModelOpt's FP8.
    Layout("fp8", "", _FP8, "_scale", _FLOATS, _FP8_BLOCKS),
    Layout("mxfp8", "", _FP8, "_scale", _POWERS, [MXFP4.block]),
    Layout("mxfp4", "_packed", _BYTES, "_scale", _POWERS, [MXFP4.block], E2M1),
    Layout("mxfp6", "_packed", _BYTES, "_scale", _POWERS, [MXFP4.block], E2M3),
    Layout(
        "nvfp4", "_packed", _BYTES, "_scale", ["e4m3"], [NVFP4.block], E2M1, "_global_scale", True
    ),
    # ModelOpt.
    Layout("nvfp4", "", _BYTES, "_scale", ["e4m3"], [NVFP4.block], E2M1, "_scale_2"),
    # gpt-oss, for transformers and for its own loader.
    Layout(
        "mxfp4", "_blocks", _BYTES, "_scales", _POWERS, [MXFP4.block], E2M1, has_block_axis=True
    ),
    Layout(
        "mxfp4", ".blocks", _BYTES, ".scales", _POWERS, [MXFP4.block], E2M1, has_block_axis=True
    ),
)
