"""A GGUF file's tensors as they were before llama.cpp's converter renamed and reordered them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from bf16cli.errors import InputError
from bf16cli.files.extras import library
from bf16cli.formats.arrays import Array
from bf16cli.tensors.tensor import Source, Tensor
from bf16cli.text import joined, quoted

# The converter interleaves the two halves of each head of these architectures' queries and keys.
_INTERLEAVED = ("llama", "granite", "smollm3")
ARCHITECTURES = (*_INTERLEAVED, "olmo2", "phi3", "qwen2", "qwen3")
# By transformers' names. Meta's and Mistral's own checkpoints are interleaved already.
_QUERY_OR_KEY = re.compile(r"\.([qk])_proj\.(weight|bias)$")
_BLOCK = re.compile(r"blk\.\d+\.")
# One side or the other keeps these, which follow from the config and are no weights.
ROTARY_TABLE = re.compile(r"^rope_(freqs|factors_(long|short))\.weight$|\.rotary_emb\.inv_freq$")


def _in_halves(tensor: Tensor, heads: Any) -> Tensor:
    """Each head's even rows, and then its odd ones."""
    rows = tensor.shape[0] if tensor.count and tensor.shape else 0
    if not isinstance(heads, int) or heads < 1 or not rows or rows % (2 * heads):
        count = "no number of heads" if heads is None else f"{heads} heads"
        raise InputError(
            f"{tensor.label} has {rows:,} rows, and its file gives {count}, so the original's order"
            " of the rows is unknown."
        )
    half, length = rows // heads // 2, tensor.count // rows

    def read(start: int, stop: int) -> Array:
        parts = [np.empty(0, tensor.element.storage)]
        while start < stop:
            (number, place), skipped = divmod(start // length, half), start % length
            count = min(half - place, -(-(stop - start + skipped) // length))
            first = 2 * (number // 2 * half + place) + number % 2
            both = tensor.read(first * length, (first + 2 * count - 1) * length)
            parts.append(both.reshape(-1, length)[::2].ravel()[skipped:][: stop - start])
            start += parts[-1].size
        return np.concatenate(parts)

    return replace(tensor, read=read)


def _architecture(settings: Mapping[str, Any], place: str) -> str:
    name = str(settings.get("general.architecture"))
    has_experts = bool(settings.get(f"{name}.expert_count"))
    if name not in ARCHITECTURES or has_experts:
        raise InputError(
            f"{place} has the architecture {quoted(name)}{' with experts' * has_experts}, and bf16"
            " does not know what llama.cpp's converter does to its tensors. It knows"
            f" {joined(sorted(ARCHITECTURES))}, without experts. Compare it with a GGUF file of"
            " the original, in bf16 or f16."
        )
    return name


def as_in_the_original(source: Source, names: Sequence[str]) -> Source:
    """Each tensor that one of the original's names stands for gets that name, and its row order."""
    settings, first = source.gguf_settings or {}, source.tensors[0]
    place = first.label.removesuffix(f":{first.name}")
    architecture, gguf = _architecture(settings, place), library("gguf", place, "a GGUF file")
    stored = {tensor.name: tensor for tensor in source.tensors}
    blocks = len({block[0] for name in stored if (block := _BLOCK.match(name))})
    kinds = {name: kind for kind, name in gguf.MODEL_ARCH_NAMES.items()}
    table = gguf.get_tensor_name_map(kinds[architecture], blocks)
    queries = settings.get(f"{architecture}.attention.head_count")
    heads = {"q": queries, "k": settings.get(f"{architecture}.attention.head_count_kv", queries)}
    found, used = [], set()
    for name in names:
        # A model without its head has no prefix.
        own = (table.get_name(start + name, (".weight", ".bias")) for start in ("", "model."))
        if tensor := stored.get(next(filter(None, own), "")):
            used.add(tensor.name)
            if architecture in _INTERLEAVED and (which := _QUERY_OR_KEY.search(name)):
                tensor = _in_halves(tensor, heads[which[1]])
            found.append(replace(tensor, name=name))
    return replace(source, tensors=[*found, *(t for t in source.tensors if t.name not in used)])
