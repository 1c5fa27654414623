"""The ways in which checkpoints store a weight with its scales."""

from collections.abc import Sequence

from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.formats.elements import E2M1, E2M3, E4M3, Format
from bf16cli.formats.scaled import FP8_BLOCK, MXFP4, NVFP4, PER_ROW, PER_TENSOR, Block

_FP8 = ("e4m3", "e5m2", "e4m3fnuz", "e5m2fnuz")
_BYTES = ("uint8", "e2m1")
_FLOATS = ("f32", "bf16", "f16", "f64")
# A byte stands for 2^(byte - 127).
_POWERS = ("uint8", "e8m0")
_FP8_BLOCKS = (PER_TENSOR, PER_ROW, FP8_BLOCK.block)
_COMPRESSED, _MODELOPT = "quant_method=compressed-tensors", "quant_method=modelopt"


@fast_dataclass(eq=False, kw_only=True)
class Layout:
    """`stored`, `scale` and `tensor_scale` are what follows the weight's plain name."""

    # What reports call it. "fp8" is completed by the kind of its blocks.
    scheme: str
    # The entries of a config that announce it. A config with any other value there is refused.
    announced_by: Sequence[str] = ()
    # The formats by which ComfyUI's markers announce it.
    marked_as: Sequence[str] = ()
    stored: str = ""
    stored_types: Sequence[str] = _BYTES
    # The format of the elements, if they are packed into the stored bytes.
    packs: Format | None = None
    # The stored tensor has one axis for the blocks and another for their bytes.
    has_block_axis: bool = False
    is_high_nibble_first: bool = False
    # Weights whose names end so have the last two axes of the stored values the other way round.
    transposes: tuple[str, ...] = ()
    # The scales lie in cuBLAS's tiles, and both axes of the weight are padded to whole blocks.
    # Names and shapes do not show this, so only a marker selects such a layout.
    is_tiled: bool = False
    scale: str = "_scale"
    scale_types: Sequence[str] = _POWERS
    # The format of scales that are stored as uint8, if it is not e8m0.
    scale_bytes: Format | None = None
    # The blocks that may share a scale. The scale's shape chooses, or for fp8 a config.
    blocks: Sequence[Block] = (MXFP4.block,)
    tensor_scale: str | None = None
    divides_by_tensor_scale: bool = False


LAYOUTS = (
    # DeepSeek. Despite its name, the scale multiplies.
    Layout(
        scheme="fp8",
        announced_by=["quant_method=fp8"],
        stored_types=_FP8,
        scale="_scale_inv",
        scale_types=_FLOATS + _POWERS,
        blocks=_FP8_BLOCKS,
    ),
    Layout(
        scheme="fp8",
        announced_by=[
            *(_COMPRESSED, "format=float-quantized", "format=naive-quantized"),
            *(_MODELOPT, "quant_algo=FP8", "quant_algo=FP8_PER_CHANNEL_PER_TOKEN"),
            "quant_method=fbgemm_fp8",
        ],
        marked_as=["float8_e4m3fn", "float8_e5m2", "fp8"],
        stored_types=_FP8,
        scale_types=_FLOATS,
        blocks=_FP8_BLOCKS,
    ),
    Layout(
        scheme="mxfp8",
        announced_by=["quant_method=mxfp8", "format=mxfp8-quantized", "quant_algo=MXFP8"],
        stored_types=_FP8,
    ),
    Layout(
        scheme="mxfp4",
        announced_by=[_COMPRESSED, "format=mxfp4-pack-quantized"],
        stored="_packed",
        packs=E2M1,
    ),
    Layout(
        scheme="mxfp6",
        announced_by=[_COMPRESSED, "format=mxfp6-pack-quantized"],
        stored="_packed",
        packs=E2M3,
    ),
    Layout(
        scheme="nvfp4",
        announced_by=[_COMPRESSED, "format=nvfp4-pack-quantized"],
        stored="_packed",
        packs=E2M1,
        scale_types=["e4m3"],
        blocks=[NVFP4.block],
        tensor_scale="_global_scale",
        divides_by_tensor_scale=True,
    ),
    Layout(
        scheme="nvfp4",
        announced_by=[_MODELOPT, "quant_algo=NVFP4"],
        packs=E2M1,
        scale_types=["e4m3"],
        blocks=[NVFP4.block],
        tensor_scale="_scale_2",
    ),
    # ComfyUI. The names and the types are those of ModelOpt.
    Layout(scheme="mxfp8", marked_as=["mxfp8"], stored_types=_FP8, is_tiled=True),
    Layout(
        scheme="nvfp4",
        marked_as=["nvfp4"],
        packs=E2M1,
        is_high_nibble_first=True,
        is_tiled=True,
        scale_types=["e4m3", "uint8"],
        scale_bytes=E4M3,
        blocks=[NVFP4.block],
        tensor_scale="_scale_2",
    ),
    # gpt-oss stores (experts, outputs, inputs). Its own loader, whose names have a dot, keeps that
    # order. The plain weights of transformers are (experts, inputs, outputs).
    *(
        Layout(
            scheme="mxfp4",
            announced_by=["quant_method=mxfp4"],
            stored=f"{joint}blocks",
            packs=E2M1,
            has_block_axis=True,
            transposes=("gate_up_proj", "down_proj") if joint == "_" else (),
            scale=f"{joint}scales",
        )
        for joint in "_."
    ),
)
