"""What the config beside a checkpoint says of its quantisation."""

from collections.abc import Mapping
from dataclasses import field, replace
from pathlib import Path
from typing import Any

from bf16cli.errors import InputError
from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.files.model_config import has_head, load_config
from bf16cli.files.quantisation_signs import (
    CONFIG_FILES,
    GPTQ_CONFIG,
    is_named_as_a_model,
    is_narrow,
)
from bf16cli.files.quantised.chosen_layers import ChosenLayers, chosen_layers
from bf16cli.files.quantised.integer_config import (
    INTEGER_CONFIGS,
    IntegerConfig,
    UnknownVariant,
    block_of,
)
from bf16cli.files.quantised.layer_patterns import mapping
from bf16cli.files.quantised.layouts import LAYOUTS
from bf16cli.formats.scaled import Block
from bf16cli.tensors.tensor import Source

# These leave it to the tensors to show their layout.
_NO_ONE_LAYOUT = ("format=dense", "format=mixed-precision", "quant_algo=MIXED_PRECISION")
_KNOWN = {*_NO_ONE_LAYOUT, *(entry for layout in LAYOUTS for entry in layout.announced_by)}

# The types of model whose layers of these names are Conv1D, with a row for each input.
_WITH_CONV1D, _CONV1D = ("gpt2", "openai-gpt", "imagegpt"), ("c_attn", "q_attn", "c_proj", "c_fc")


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
    integers: IntegerConfig = field(default_factory=IntegerConfig)
    model_type: object = None
    layers: ChosenLayers = field(default_factory=ChosenLayers)
    # Of compressed-tensors: its status, if by that transformers would expect wide weights.
    uncompressed_status: str | None = None
    # Whether transformers would load the checkpoint by the config.json beside it.
    is_a_models: bool = False
    # The model has a head, and the config says that it is the embedding.
    has_tied_head: bool = False

    def method_of(self, module: str) -> object:
        """As a layout `needs` it. Each layer of MLX has a mode."""
        if self.method != "mlx":
            return self.method
        return f"mlx {self.integers.grids_of(module)[0].mode}"

    def is_conv1d(self, module: str) -> bool:
        return self.model_type in _WITH_CONV1D and module.rpartition(".")[2] in _CONV1D


def _unknown_scheme(entries: Mapping[str, Any]) -> str | None:
    # Other libraries use the key "format" for other things.
    has_format = entries.get("quant_method") == "compressed-tensors"
    for key in ("quant_method", *(["format"] if has_format else []), "quant_algo"):
        if entries.get(key) is not None and f"{key}={entries[key]}" not in _KNOWN:
            return str(entries[key])[:40]
    if entries.get("transform_config"):
        return "a transform_config that rotates its weights"
    sparsity = mapping(entries.get("sparsity_config")).get("format")
    return None if sparsity in (None, "dense") else str(sparsity)[:40]


def _parsed(entries: Mapping[str, Any], place: str) -> Config:
    if scheme := _unknown_scheme(entries):
        return Config(place, unknown_scheme=scheme)
    groups = [mapping(group) for group in mapping(entries.get("config_groups")).values()]
    weights = [mapping(group.get("weights")) for group in groups]
    blocks = tuple(filter(None, map(block_of, [entries, *weights])))
    widths = tuple(group["num_bits"] for group in weights if "num_bits" in group)
    method, status = entries.get("quant_method"), entries.get("quantization_status", "initialized")
    is_uncompressed = method == "compressed-tensors" and status != "compressed"
    config = Config(
        place,
        method=method,
        blocks=blocks,
        widths=widths,
        is_dense=entries.get("format") == "dense" or status == "frozen",
        layers=chosen_layers(entries),
        uncompressed_status=str(status)[:40] if is_uncompressed else None,
    )
    if entries.get("format") == "dense" or not (integers_of := INTEGER_CONFIGS.get(str(method))):
        return config
    try:
        return replace(config, integers=integers_of(entries))
    except UnknownVariant as variant:
        return Config(place, unknown_scheme=f"{method} that has {variant}")


def _in_other_shards(shard: Path) -> tuple[str, ...]:
    for index in sorted(shard.parent.glob("*.index.json")):
        try:
            files = mapping(load_config(index).get("weight_map"))
        except InputError:
            raise
        except (ValueError, RecursionError):
            raise InputError(f"{index} is damaged, and may list scales of {shard.name}.") from None
        if shard.name in files.values():
            return tuple(name for name, file in files.items() if file != shard.name)
    return ()


def _loaded(path: Path) -> Mapping[str, Any]:
    try:
        return load_config(path)
    except InputError:
        raise
    except (ValueError, RecursionError) as error:
        raise _damaged(path, error) from None


def _damaged(path: Path, error: Exception) -> InputError:
    return InputError(f"{path} is damaged ({error}), and may say how the weights are stored.")


def _entries(path: Path, whole: Mapping[str, Any]) -> Mapping[str, Any]:
    """Those of one file that describe the quantisation."""
    if not (key := CONFIG_FILES[path.name]):
        return {"quant_method": "gptq", **whole} if whole else {}
    # A model of several modalities keeps it with its language model's.
    entries = mapping(whole.get(key) or mapping(whole.get("text_config")).get(key))
    if entries.get("load_in_4bit") or entries.get("load_in_8bit"):
        return {"quant_method": "bitsandbytes", **entries}
    if "bits" in (of_mlx := mapping(whole.get("quantization"))) and "quant_method" not in entries:
        return {"quant_method": "mlx", **of_mlx}
    if entries.get("quant_method") == "gptq":
        # Only AutoGPTQ's own file may tell which format it wrote.
        return {**_loaded(path.with_name(GPTQ_CONFIG)), **entries}
    return entries


def _config_in(folder: Path) -> Config:
    model_type = None
    for path in map(folder.joinpath, CONFIG_FILES):
        whole = _loaded(path)
        model_type = model_type or whole.get("model_type")
        if entries := _entries(path, whole):
            try:
                config = _parsed(entries, str(path))
            except ValueError as error:
                raise _damaged(path, error) from None
            is_tied = whole.get("tie_word_embeddings") is True and has_head(whole)
            return replace(config, model_type=model_type, has_tied_head=is_tied)
    return Config(model_type=model_type)


def config_for(stored: Source, path: Path) -> Config:
    """A folder's config describes only the files that look like a model, by content or by name."""
    if any(map(is_narrow, stored.tensors)):
        config = _config_in(path.parent)
        is_a_models = bool(config.model_type) and is_named_as_a_model(path)
        return replace(config, elsewhere=_in_other_shards(path), is_a_models=is_a_models)
    return _config_in(path.parent) if is_named_as_a_model(path) else Config()
