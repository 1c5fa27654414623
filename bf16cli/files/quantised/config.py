"""What the config beside a checkpoint says of its quantisation."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bf16cli.errors import InputError
from bf16cli.formats.scaled import PER_ROW, PER_TENSOR, Block
from bf16cli.tensors.tensor import CHUNK

# Those that list every module reach a few megabytes.
MAX_CONFIG = 32 << 20
_METHODS = ("fp8", "fbgemm_fp8", "mxfp4", "mxfp8", "compressed-tensors", "modelopt")
_FORMATS = (
    "float-quantized",
    "naive-quantized",
    "mixed-precision",
    "dense",
    "mxfp8-quantized",
    *(f"{name}-pack-quantized" for name in ("mxfp4", "mxfp6", "nvfp4")),
)
_ALGORITHMS = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "MXFP8", "NVFP4", "MIXED_PRECISION")


@dataclass(frozen=True)
class Config:
    # The file that says that the weights are quantised, if one does.
    place: str | None = None
    unknown_scheme: str | None = None
    blocks: tuple[Block, ...] = ()
    widths: tuple[object, ...] = ()
    # The weights are real, and their scales wait for a later step.
    is_dense: bool = False
    # The tensors that an index puts in the other shards, where one shard is read alone.
    elsewhere: tuple[str, ...] = ()


def _load(path: Path) -> Mapping[str, Any]:
    if not path.is_file():
        return {}
    if path.stat().st_size > MAX_CONFIG:
        raise InputError(f"{path} has over {MAX_CONFIG:,} bytes, which is the limit.")
    return _mapping(json.loads(path.read_bytes()))


def _mapping(value: object) -> Mapping[str, Any]:
    return value if isinstance(value, dict) else {}


def _block(weights: Mapping[str, Any]) -> Block | None:
    strategy = weights.get("strategy")
    extents = weights.get("weight_block_size") or weights.get("block_structure")
    match [1, weights.get("group_size")] if strategy == "group" else extents:
        case None:
            return (
                PER_TENSOR if strategy == "tensor" else PER_ROW if strategy == "channel" else None
            )
        case [int(rows), int(columns)] if 0 < rows <= CHUNK and 0 < columns <= CHUNK:
            return rows, columns
        case other:
            raise ValueError(f"{str(other)[:40]} is not the shape of a block")


def _parsed(entries: Mapping[str, Any], place: str) -> Config:
    groups = [_mapping(group) for group in _mapping(entries.get("config_groups")).values()]
    weights = [_mapping(group.get("weights")) for group in groups]
    stated = {
        "quant_method": _METHODS,
        "format": _FORMATS if entries.get("quant_method") == "compressed-tensors" else None,
        "quant_algo": _ALGORITHMS,
    }
    for key, known in stated.items():
        if known and entries.get(key) not in (None, *known):
            return Config(place, str(entries[key])[:40])
    if entries.get("transform_config"):
        return Config(place, "a transform_config that rotates its weights")
    if (sparsity := _mapping(entries.get("sparsity_config")).get("format")) not in (None, "dense"):
        return Config(place, str(sparsity)[:40])
    blocks = tuple(filter(None, map(_block, [entries, *weights])))
    widths = tuple(group["num_bits"] for group in weights if "num_bits" in group)
    is_dense = entries.get("format") == "dense" or entries.get("quantization_status") == "frozen"
    return Config(place, None, blocks, widths, is_dense)


def in_other_shards(shard: Path) -> tuple[str, ...]:
    for index in sorted(shard.parent.glob("*.index.json")):
        try:
            files = _mapping(_load(index).get("weight_map"))
        except InputError:
            raise
        except (ValueError, RecursionError):
            raise InputError(f"{index} is damaged, and may list scales of {shard.name}.") from None
        if shard.name in files.values():
            return tuple(name for name, file in files.items() if file != shard.name)
    return ()


def config_in(folder: Path) -> Config:
    for name, key in (
        ("config.json", "quantization_config"),
        ("hf_quant_config.json", "quantization"),
    ):
        try:
            whole = _load(folder / name)
            # A model of several modalities keeps it with its language model's.
            entries = _mapping(whole.get(key) or _mapping(whole.get("text_config")).get(key))
            if entries:
                return _parsed(entries, str(folder / name))
        except InputError:
            raise
        except (ValueError, RecursionError) as error:
            raise InputError(
                f"{folder / name} is damaged ({error}), and may say how the weights are stored."
            ) from None
    return Config()
