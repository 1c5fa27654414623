"""Where a checkpoint's config contradicts its tensors, so that its library would not load them.

The weights can be read all the same. What leaves their values in doubt is refused where it is read.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from bf16cli.files.quantisation_signs import EMBEDDING, OTHER_MODALITY, is_narrow
from bf16cli.files.quantised.config import Config
from bf16cli.files.quantised.layer_patterns import keeps_its_name
from bf16cli.files.quantised.layouts import BITSANDBYTES
from bf16cli.files.quantised.neighbours import module_of
from bf16cli.files.quantised.weights import Weight
from bf16cli.tensors.tensor import Tensor
from bf16cli.text import listed

# The files that transformers takes for all of a model's weights.
_WHOLE_MODEL = re.compile(r"(model\.safetensors|pytorch_model\.bin)(\.index\.json)?")
_EMBEDDING = re.compile(rf"{EMBEDDING}\.weight")


def _kind_of(module: str) -> str:
    """Its name without its numbers, which is the same in every block."""
    return re.sub(r"\b\d+\b", "0", module)


def _in_doubt(config: Config, names: Collection[str]) -> set[str]:
    """The modules that the config's list may speak of by another name."""
    if not config.layers.by_loaded_names:
        return set()
    is_multimodal = any(map(OTHER_MODALITY.search, names))
    return {m for m in map(module_of, names) if not keeps_its_name(m, is_multimodal)}


def _of_weight(
    config: Config, name: str, weight: Weight, names: Collection[str], in_doubt: Collection[str]
) -> Iterator[str]:
    module, width = module_of(name), weight.fmt.element.width
    if config.is_a_models and weight.layout.announced_by and not config.place:
        yield "has no quantization_config for"
    elif config.method not in (None, "bitsandbytes") and BITSANDBYTES in weight.layout.announced_by:
        yield f"has the quant_method {config.method}, but bitsandbytes quantised"
    elif config.uncompressed_status:
        yield f'has the quantization_status "{config.uncompressed_status}", not "compressed", for'
    elif module not in in_doubt and (key := config.layers.why_wide(module)):
        yield f"by its {key} leaves wide the quantised"
    elif (scheme := config.layers.scheme_of(module)) and name.endswith(".weight"):
        if scheme.width not in (None, width):
            yield f"gives {scheme.width} bits, not {width}, to"
        if scheme.is_unpacked and weight.layout.stored.endswith("_packed"):
            yield "has a format that is not packed for the packed"
        if scheme.is_dynamic:
            yield "has dynamic weights, and so would load no scale for"
        for choices in scheme.scales:
            if not any(f"{module}.{leaf}" in names for leaf in choices):
                yield f"quantises activations with a stored {choices[0]}, which is missing for"


def _meant_to_be_quantised(
    config: Config, weights: Collection[str], tensors: Mapping[str, Tensor]
) -> Iterator[str]:
    # A layer is linear if the same one of another block is quantised.
    linear = {_kind_of(module_of(name)) for name in weights}
    for name, tensor in tensors.items():
        module = module_of(name)
        is_wide = tensor.element.is_float and not is_narrow(tensor) and name not in weights
        is_matrix = name == f"{module}.weight" and len(tensor.shape) == 2
        if is_wide and is_matrix and config.layers.is_quantised(module, _kind_of(module) in linear):
            yield name


def _quantises_tied_head(
    config: Config, weights: Collection[str], tensors: Collection[str]
) -> bool:
    """transformers would give the quantised head the wide embedding as its weight."""
    if not config.has_tied_head or config.method not in ("bitsandbytes", "compressed-tensors"):
        return False
    wide = [name for name in tensors if _EMBEDDING.fullmatch(name) and name not in weights]
    # Other models may have another name for the head, which matters only if some are spared.
    is_named = "model.embed_tokens.weight" in wide or not config.layers.perhaps_wide
    return bool(wide) and is_named and config.layers.is_quantised("lm_head", is_linear=False)


def without_quantised_weights(config: Config, path: Path | None) -> tuple[str, ...]:
    """A sentence, if a checkpoint in which all is wide should not be so."""
    is_whole = path is not None and _WHOLE_MODEL.fullmatch(path.name)
    if is_whole and config.layers.expects_any and not config.is_dense:
        return (f"The config has the quant_method {config.method}, but no weight is quantised.",)
    return ()


def unchecked_list(
    config: Config, weights: Collection[str], tensors: Collection[str]
) -> Iterator[str]:
    """A note, if there is a list of layers whose effect cannot be known."""
    in_doubt = _in_doubt(config, {*tensors, *config.elsewhere})
    if names := [module for module in map(module_of, weights) if module in in_doubt]:
        yield (
            f"bf16 cannot tell whether the config's {config.layers.by_loaded_names} fits the"
            f" quantised layers, as transformers may rename {listed(names, 1)}. Loading it tells."
        )


def contradictions(
    config: Config, weights: Mapping[str, Weight], tensors: Mapping[str, Tensor]
) -> tuple[str, ...]:
    """Sentences. `weights` are the quantised ones, and `tensors` are all that are stored."""
    names, found = {*tensors, *config.elsewhere}, dict[str, list[str]]()
    in_doubt = _in_doubt(config, names)
    for name, weight in weights.items():
        for fault in _of_weight(config, name, weight, names, in_doubt):
            found.setdefault(fault, []).append(name)
    if weights and not config.is_dense:
        wide = _meant_to_be_quantised(config, weights, tensors)
        found["quantises the wide"] = [name for name in wide if module_of(name) not in in_doubt]
        if _quantises_tied_head(config, weights, tensors):
            found["quantises the head, but ties it to"] = ["the wide embedding"]
    return tuple(f"The config {fault} {listed(of, 2)}." for fault, of in found.items() if of)
