"""The ways in which checkpoints store a weight with its scales."""

from collections.abc import Sequence
from typing import Any

from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.files.quantised.integer_config import Grid
from bf16cli.formats.elements import E2M1, E2M3, E4M3, Format
from bf16cli.formats.scaled import FP8_BLOCK, MXFP4, NVFP4, PER_ROW, PER_TENSOR, Block

_FP8 = ("e4m3", "e5m2", "e4m3fnuz", "e5m2fnuz")
_BYTES = ("uint8", "e2m1")
_FLOATS = ("f32", "bf16", "f16", "f64")
# A byte stands for 2^(byte - 127).
_POWERS = ("uint8", "e8m0")
_FP8_BLOCKS = (PER_TENSOR, PER_ROW, FP8_BLOCK.block)
_COMPRESSED, _MODELOPT = "quant_method=compressed-tensors", "quant_method=modelopt"
BITSANDBYTES = "quant_method=bitsandbytes"
# The tensor by which ComfyUI's older files announce their scales.
SCALED_FP8 = "scaled_fp8"


@fast_dataclass(eq=False, kw_only=True)
class Integers:
    """How a layout of integers stores them. Words hold them along the inputs, lowest bits first."""

    # The bits and the blocks, if no config is needed for them.
    grid: Grid | None = None
    # In words they are stored plus half of their range. Only such a layout may lack a zero point.
    is_signed: bool = False
    # Each matrix has a column for each output.
    is_transposed: bool = False
    # Words hold the elements along the outputs, in this order. Zero points always lie that way.
    order_down: Sequence[int] = ()
    # What a scale is multiplied by.
    unit: float = 1
    # The endings of its other tensors. The last three hold each column's group, the weight's
    # shape, and 0 if it lies row by row.
    zero_point: str | None = None
    bias: str | None = None
    groups: str | None = None
    shape: str | None = None
    row_major: str | None = None


@fast_dataclass(eq=False, kw_only=True)
class Layout:
    """The names of a weight's tensors share a stem, which `plain`, `stored` and others follow."""

    # What reports call it. "fp8" is completed by the kind of its blocks, and "int" by its grid.
    scheme: str
    # The config's method, or the marker, without which its names could mean something else.
    needs: str | None = None
    plain: str = ""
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
    # Of fused experts: there is a scale for each column, whichever way the scales' axes lie.
    scales_columns: bool = False
    integers: Integers | None = None
    # Of bitsandbytes' 4 bits: the tensor of JSON that describes the weight.
    state: str | None = None
    # Its library transposes the weight of a Conv1D before it quantises it.
    transposes_conv1d: bool = False

    @property
    def may_be_tiled(self) -> bool:
        """Whether it is plain, and a tiled layout has the same names and types."""
        has_twin = any(other.is_tiled and other.scheme == self.scheme for other in LAYOUTS)
        return has_twin and not self.stored and not self.is_tiled

    @property
    def parts(self) -> list[str]:
        """The endings of all that may be stored beside the weight."""
        endings = [self.scale, self.tensor_scale]
        if ints := self.integers:
            endings += [ints.zero_point, ints.bias, ints.groups, ints.shape, ints.row_major]
        if self.state:
            endings += [self.state, ".quant_map", ".nested_absmax", ".nested_quant_map"]
        return list(filter(None, endings))


def _renamed_fp8(scale: str, needs: str | None, blocks: Sequence[Block] = _FP8_BLOCKS) -> Layout:
    """With the scale named after the layer, and not after its weight."""
    return Layout(
        scheme="fp8",
        needs=needs,
        plain="weight",
        stored="weight",
        stored_types=_FP8,
        scale=scale,
        scale_types=_FLOATS + _POWERS * (needs != SCALED_FP8),
        blocks=blocks,
    )


def _in_words(method: str, stored: str, **more: Any) -> Layout:
    """With `scales` in the layer, as GPTQ, AWQ and MLX have them."""
    words = ("uint32",) if stored == "weight" else ("int32",)
    entries = [f"quant_method={method.split()[0]}"]
    names: dict[str, Any] = {"plain": "weight", "stored": stored, "scale": "scales"}
    return Layout(needs=method, announced_by=entries, stored_types=words, **names, **more)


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
    # DeepSeek-V4, Mistral, and ComfyUI before it had markers for each layer.
    _renamed_fp8("scale", needs="fp8"),
    _renamed_fp8("qscale_weight", needs=None),
    _renamed_fp8("scale_weight", needs=SCALED_FP8, blocks=[PER_TENSOR]),
    Layout(
        scheme="fp8_column",
        needs="fbgemm_fp8",
        stored_types=_FP8,
        scale_types=_FLOATS,
        scales_columns=True,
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
    Layout(
        scheme="int",
        needs="compressed-tensors",
        announced_by=["format=pack-quantized"],
        stored="_packed",
        stored_types=["int32"],
        scale_types=_FLOATS,
        integers=Integers(
            is_signed=True, zero_point="_zero_point", groups="_g_idx", shape="_shape"
        ),
    ),
    Layout(
        scheme="int",
        needs="compressed-tensors",
        announced_by=["format=int-quantized"],
        stored_types=["int8"],
        scale_types=_FLOATS,
        integers=Integers(is_signed=True, zero_point="_zero_point", groups="_g_idx"),
    ),
    _in_words(
        "gptq",
        "qweight",
        scheme="int",
        scale_types=_FLOATS,
        integers=Integers(is_transposed=True, zero_point="qzeros", groups="g_idx"),
        transposes_conv1d=True,
    ),
    _in_words(
        "awq",
        "qweight",
        scheme="int",
        scale_types=_FLOATS,
        integers=Integers(
            is_transposed=True, order_down=(0, 2, 4, 6, 1, 3, 5, 7), zero_point="qzeros"
        ),
    ),
    _in_words(
        "mlx affine", "weight", scheme="int", scale_types=_FLOATS, integers=Integers(bias="biases")
    ),
    _in_words("mlx mxfp4", "weight", scheme="mxfp4", packs=E2M1),
    _in_words("mlx mxfp8", "weight", scheme="mxfp8", packs=E4M3),
    _in_words(
        "mlx nvfp4", "weight", scheme="nvfp4", packs=E2M1, scale_bytes=E4M3, blocks=[NVFP4.block]
    ),
    # bitsandbytes.
    Layout(
        scheme="int",
        announced_by=[BITSANDBYTES],
        plain="weight",
        stored="weight",
        stored_types=["int8"],
        scale="SCB",
        scale_types=_FLOATS,
        integers=Integers(
            grid=Grid(8, PER_ROW), is_signed=True, unit=1 / 127, row_major="weight_format"
        ),
        transposes_conv1d=True,
    ),
    *(
        Layout(
            scheme=scheme,
            announced_by=[BITSANDBYTES],
            # For FSDP, the bytes are kept as if they were floats.
            stored_types=["uint8", "int8", "bf16", "f16", "f32"],
            scale=".absmax",
            state=f".quant_state.bitsandbytes__{scheme}",
            transposes_conv1d=True,
        )
        for scheme in ("nf4", "fp4")
    ),
)
