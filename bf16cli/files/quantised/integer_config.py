"""What each library's config says of its integers: their bits, their groups and their variant."""

from collections.abc import Callable, Mapping
from typing import Any

from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.files.quantised.layer_patterns import (
    Entries,
    Pattern,
    dynamic_overrides,
    groups_by_target,
    is_class,
    mapping,
    name_or_pattern,
    names_once_loaded,
)
from bf16cli.formats.scaled import GROUP_SIZES, PER_ROW, PER_TENSOR, Block
from bf16cli.tensors.tensor import CHUNK

_OF_INTEGERS = ("pack-quantized", "int-quantized")
# What MLX calls integers, and the bits and the group of each of its other modes.
_AFFINE, _MLX_FLOATS = "affine", {"mxfp4": (4, 32), "mxfp8": (8, 32), "nvfp4": (4, 16)}


class UnknownVariant(Exception):
    """Its text names the setting that makes the variant."""


@fast_dataclass
class Grid:
    """The integers of some layers."""

    width: int
    block: Block
    # The values lie evenly about 0. GPTQ stores a zero point even so.
    is_symmetric: bool = True
    # Its groups are scattered over the columns, so a weight needs the index of each column's group.
    is_scattered: bool = False
    # Its quantiser searches for how far to clip each block, or can be told to.
    may_clip: bool = False
    mode: str = _AFFINE


@fast_dataclass
class IntegerConfig:
    # A layer that no pattern names has the one of these that its shapes fit.
    grids: tuple[Grid, ...] = ()
    # The first of these that fits a layer's name gives its grid.
    named: tuple[tuple[Pattern, Grid], ...] = ()
    # The patterns are of the names that the layers have once transformers has loaded them.
    names_loaded_layers: bool = False
    # GPTQ's first format stores each zero point less 1. GPTQModel takes that from whole words.
    zero_points_are_less_one: bool = False
    zero_points_borrow: bool = False
    # The config's key that says that every layer has its groups in order, if one does.
    in_order_by: str | None = None

    def grids_of(self, module: str) -> tuple[Grid, ...]:
        names = names_once_loaded(module) if self.names_loaded_layers else [module]
        own = ((grid,) for name in names for pattern, grid in self.named if pattern.match(name))
        return next(own, self.grids)


def block_of(weights: Entries) -> Block | None:
    """From the keys of compressed-tensors, or that of transformers' fp8."""
    strategy = weights.get("strategy")
    extents = weights.get("weight_block_size") or weights.get("block_structure")
    if strategy == "group":
        extents = [1, weights.get("group_size")]
    match extents:
        case None if strategy == "tensor":
            return PER_TENSOR
        case None:
            return PER_ROW if strategy == "channel" else None
        case [int(rows), int(columns)] if 0 < rows <= CHUNK and 0 < columns <= CHUNK:
            return rows, columns
        case other:
            raise ValueError(f"{str(other)[:40]} is not the shape of a block")


def _setting(entries: Entries, key: str, *known: object) -> Any:
    """Its value, which must be a known one. None stands for a key that is left out."""
    value = entries.get(key)
    value = value.lower() if isinstance(value, str) else value
    if value not in known:
        raise UnknownVariant(f"no {key}" if value is None else f"{key} {str(value)[:40]}")
    return int(value) if isinstance(value, float) else value


def _group(entries: Entries, may_be_row: bool = False) -> Block:
    size = entries.get("group_size")
    if not (may_be_row and size == -1) and not (isinstance(size, int) and size in GROUP_SIZES):
        raise UnknownVariant("no group_size" if size is None else f"group_size {str(size)[:40]}")
    return PER_ROW if size == -1 else (1, size)


def _grid_of_group(group: Entries, file_format: object) -> Grid | None:
    """None if it has no integer weights."""
    weights = mapping(group.get("weights"))
    # The library takes integers where no type is given, but the tensors tell that better.
    if weights.get("type", "int" if weights and file_format in _OF_INTEGERS else None) != "int":
        return None
    _setting(group, "format", None, "dense", "naive-quantized", *_OF_INTEGERS)
    _setting(weights, "strategy", "tensor", "channel", "group", "block")
    width, block = _setting(weights, "num_bits", *range(2, 9)), block_of(weights)
    return block and Grid(
        width,
        block,
        is_symmetric=weights.get("symmetric") is not False,
        is_scattered=weights.get("actorder") in ("group", "dynamic", True),
        may_clip="mse" in str(weights.get("observer")),
    )


def _compressed_tensors(entries: Entries) -> IntegerConfig:
    file_format, groups = entries.get("format"), mapping(entries.get("config_groups")).values()
    grids = list(filter(None, (_grid_of_group(mapping(group), file_format) for group in groups)))
    if not grids and file_format in _OF_INTEGERS:
        raise UnknownVariant(f"format {file_format}, but no integer weights in config_groups")
    by_target = {
        target: grid
        for target, group in groups_by_target(entries).items()
        if (grid := _grid_of_group(group, file_format))
    }
    of_classes = [grid for target, grid in by_target.items() if is_class(target)]
    return IntegerConfig(
        tuple(dict.fromkeys(of_classes or grids)),
        tuple((name_or_pattern(t), grid) for t, grid in by_target.items() if not is_class(t)),
        names_loaded_layers=True,
        in_order_by=None if any(grid.is_scattered for grid in grids) else "actorder",
    )


def _gptq_grid(settings: Entries) -> Grid:
    width, block = _setting(settings, "bits", 2, 3, 4, 8), _group(settings, may_be_row=True)
    is_scattered = bool(settings.get("desc_act")) and block != PER_ROW
    return Grid(width, block, settings.get("sym") is not False, is_scattered, may_clip=True)


def _gptq(entries: Entries) -> IntegerConfig:
    keys = ("checkpoint_format", "format")
    formats = {_setting(entries, key, None, "gptq", "gptq_v2") for key in keys} - {None}
    if len(formats) > 1:
        raise UnknownVariant("a format that is not its checkpoint_format")
    _setting(entries, "is_marlin_format", None, False)
    _setting(entries, "pack_dtype", None, "int32")
    meta = mapping(entries.get("meta"))
    for settings in (entries, meta):
        _setting(settings, "rotation", None)
    named = [(pattern, {**entries, **(own or {})}) for pattern, own in dynamic_overrides(entries)]
    layers = [entries, *(settings for _, settings in named)]
    return IntegerConfig(
        (_gptq_grid(entries),),
        tuple((pattern, _gptq_grid(settings)) for pattern, settings in named),
        zero_points_are_less_one="gptq_v2" not in formats,
        zero_points_borrow="gptqmodel" in str(meta.get("quantizer")),
        in_order_by="desc_act" if all(x.get("desc_act") is False for x in layers) else None,
    )


def _awq(entries: Entries) -> IntegerConfig:
    for key in ("version", "format", "checkpoint_format"):
        _setting(entries, key, None, "gemm")
    if entries.get("backend") == "llm-awq":
        raise UnknownVariant("backend llm-awq")
    _setting(entries, "zero_point", None, True)
    width, block = _setting(entries, "bits", 4), _group(entries)
    return IntegerConfig((Grid(width, block, is_symmetric=False, may_clip=True),))


def _mlx_grid(entries: Entries) -> Grid:
    mode = _setting(entries, "mode", None, _AFFINE, *_MLX_FLOATS) or _AFFINE
    _setting(entries, "global_scale", None, False)
    if mode == _AFFINE:
        width, block = _setting(entries, "bits", 2, 3, 4, 5, 6, 8), _group(entries)
        return Grid(width, block, is_symmetric=False)
    width, size = _MLX_FLOATS[mode]
    _setting(entries, "bits", None, width)
    _setting(entries, "group_size", None, size)
    return Grid(width, (1, size), mode=mode)


def _mlx(entries: Entries) -> IntegerConfig:
    own = ((name, value) for name, value in entries.items() if isinstance(value, dict))
    named = tuple((name_or_pattern(name), _mlx_grid(value)) for name, value in own)
    return IntegerConfig((_mlx_grid(entries),), named)


# By `quant_method`. Each raises UnknownVariant for what was never checked against its library.
INTEGER_CONFIGS: Mapping[str, Callable[[Entries], IntegerConfig]] = {
    "compressed-tensors": _compressed_tensors,
    "gptq": _gptq,
    "awq": _awq,
    "mlx": _mlx,
}
