"""Finds the tensors of a checkpoint that are no weights until a scale is applied."""

import re
from collections.abc import Sequence

from bf16cli.errors import InputError
from bf16cli.tensors.tensor import Tensor
from bf16cli.text import typed

_SCALE = re.compile(r"scale|absmax|quant_state|^scb$", re.I)
# These belong to activations, whatever weight stands beside them.
_OF_ACTIVATIONS = re.compile(r"input|output|^(kv?|v|q|prob)_scale", re.I)


def _is_quantised(tensor: Tensor) -> bool:
    is_packed = tensor.element.is_integer and re.search(r"weight|blocks", tensor.name)
    return (tensor.element.storage.itemsize == 1 and tensor.element.name != "bool") or bool(
        is_packed
    )


def refuse_scaled(wanted: Sequence[Tensor], everything: Sequence[Tensor]) -> None:
    scales = {}
    for tensor in everything:
        module, _, leaf = tensor.name.rpartition(".")
        if _SCALE.search(leaf) and not _OF_ACTIVATIONS.search(leaf):
            scales[module] = tensor.name
    for tensor in filter(_is_quantised, wanted):
        if scale := scales.get(tensor.name) or scales.get(tensor.name.rpartition(".")[0]):
            raise InputError(
                f"{tensor.label} is quantised: its stored values are no weights until {scale} is"
                " applied, which bf16 cannot do. Dequantise the checkpoint first. For the stored"
                f" values alone, add their type: {typed(tensor.label + '@e4m3')}"
            )
