"""Where a checkpoint's config contradicts its tensors, so that its library would not load them.

The weights can be read all the same. What leaves their values in doubt is refused where it is read.
"""

import re
from collections.abc import Collection, Iterator, Mapping

from bf16cli.files.quantisation_signs import is_narrow
from bf16cli.files.quantised.config import Config
from bf16cli.files.quantised.layouts import BITSANDBYTES
from bf16cli.files.quantised.neighbours import module_of
from bf16cli.files.quantised.weights import Weight
from bf16cli.tensors.tensor import Tensor
from bf16cli.text import listed


def _kind_of(module: str) -> str:
    """Its name without its numbers, which is the same in every block."""
    return re.sub(r"\b\d+\b", "0", module)


def _of_weight(config: Config, name: str, weight: Weight, names: Collection[str]) -> Iterator[str]:
    module, width = module_of(name), weight.fmt.element.width
    if config.is_a_models and weight.layout.announced_by and not config.place:
        yield "has no quantization_config for"
    elif config.method not in (None, "bitsandbytes") and BITSANDBYTES in weight.layout.announced_by:
        yield f"has the quant_method {config.method}, but bitsandbytes quantised"
    elif config.uncompressed_status:
        yield f'has the quantization_status "{config.uncompressed_status}", not "compressed", for'
    elif key := config.layers.why_wide(module):
        yield f"by its {key} leaves wide the quantised"
    elif (scheme := config.layers.scheme_of(module)) and name.endswith(".weight"):
        if scheme.width not in (None, width):
            yield f"gives {scheme.width} bits, not {width}, to"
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


def contradictions(
    config: Config, weights: Mapping[str, Weight], tensors: Mapping[str, Tensor]
) -> tuple[str, ...]:
    """Sentences. `weights` are the quantised ones, and `tensors` are all that are stored."""
    names, found = {*tensors, *config.elsewhere}, dict[str, list[str]]()
    for name, weight in weights.items():
        for fault in _of_weight(config, name, weight, names):
            found.setdefault(fault, []).append(name)
    if weights and not config.is_dense:
        found["quantises the wide"] = list(_meant_to_be_quantised(config, weights, tensors))
    return tuple(f"The config {fault} {listed(of, 2)}." for fault, of in found.items() if of)
