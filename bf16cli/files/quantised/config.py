"""What the config beside a checkpoint says of its quantisation."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from bf16cli.errors import InputError
from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.files.model_config import load_config
from bf16cli.files.quantisation_signs import CONFIG_FILES, is_named_as_a_model, is_narrow
from bf16cli.files.quantised.layouts import LAYOUTS
from bf16cli.formats.scaled import PER_ROW, PER_TENSOR, Block
from bf16cli.tensors.tensor import CHUNK, Source

# These leave it to the tensors to show their layout.
_NO_ONE_LAYOUT = ("format=dense", "format=mixed-precision", "quant_algo=MIXED_PRECISION")
_KNOWN = {*_NO_ONE_LAYOUT, *(entry for layout in LAYOUTS for entry in layout.announced_by)}


@fast_dataclass
class Config:
    # The file that says that the weights are quantised, if one does.
    place: str | None = None
    unknown_scheme: str | None = None
    method: object = None
    blocks: tuple[Block, ...] = ()
    # The bits of an element, for each group of weights that states them.
    widths: tuple[object, ...] = ()
    # The weights are not yet quantised, though their scales are stored beside them.
    is_dense: bool = False
    # The tensors that an index puts in the other shards, where one shard is read alone.
    elsewhere: tuple[str, ...] = ()


def _mapping(value: object) -> Mapping[str, Any]:
    return value if isinstance(value, dict) else {}


def _block(weights: Mapping[str, Any]) -> Block | None:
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


def _unknown_scheme(entries: Mapping[str, Any]) -> str | None:
    # Other libraries use the key "format" for other things.
    has_format = entries.get("quant_method") == "compressed-tensors"
    for key in ("quant_method", *(["format"] if has_format else []), "quant_algo"):
        if entries.get(key) is not None and f"{key}={entries[key]}" not in _KNOWN:
            return str(entries[key])[:40]
    if entries.get("transform_config"):
        return "a transform_config that rotates its weights"
    sparsity = _mapping(entries.get("sparsity_config")).get("format")
    return None if sparsity in (None, "dense") else str(sparsity)[:40]


def _parsed(entries: Mapping[str, Any], place: str) -> Config:
    if scheme := _unknown_scheme(entries):
        return Config(place, unknown_scheme=scheme)
    groups = [_mapping(group) for group in _mapping(entries.get("config_groups")).values()]
    weights = [_mapping(group.get("weights")) for group in groups]
    blocks = tuple(filter(None, map(_block, [entries, *weights])))
    widths = tuple(group["num_bits"] for group in weights if "num_bits" in group)
    is_dense = entries.get("format") == "dense" or entries.get("quantization_status") == "frozen"
    method = entries.get("quant_method")
    return Config(place, method=method, blocks=blocks, widths=widths, is_dense=is_dense)


def _in_other_shards(shard: Path) -> tuple[str, ...]:
    for index in sorted(shard.parent.glob("*.index.json")):
        try:
            files = _mapping(load_config(index).get("weight_map"))
        except InputError:
            raise
        except (ValueError, RecursionError):
            raise InputError(f"{index} is damaged, and may list scales of {shard.name}.") from None
        if shard.name in files.values():
            return tuple(name for name, file in files.items() if file != shard.name)
    return ()


def _config_in(folder: Path) -> Config:
    for name, key in CONFIG_FILES.items():
        try:
            whole = load_config(folder / name)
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


def config_for(stored: Source, path: Path) -> Config:
    """A folder's config describes only the files that look like a model, by content or by name."""
    if any(map(is_narrow, stored.tensors)):
        return replace(_config_in(path.parent), elsewhere=_in_other_shards(path))
    return _config_in(path.parent) if is_named_as_a_model(path) else Config()
