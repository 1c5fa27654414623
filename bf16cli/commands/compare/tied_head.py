"""A head that is tied to the embedding may be saved under its own name, or left out."""

import re
from dataclasses import replace

import numpy as np

from bf16cli.commands.compare.comparison import Comparison
from bf16cli.commands.compare.model_config import config_of
from bf16cli.files.quantisation_signs import EMBEDDING
from bf16cli.tensors.tensor import Source, Tensor

_HEAD = re.compile(r"((.*\.)?(lm_head|embed_out)|output)\.weight")
_EMBEDDING = re.compile(rf"{EMBEDDING}\.weight")


def _named(source: Source, pattern: re.Pattern[str]) -> list[Tensor]:
    return [t for t in source.tensors if source.is_checkpoint and pattern.fullmatch(t.name)]


def _is_tied(source: Source) -> bool | None:
    """None if no config tells."""
    stated = config_of(source).get("tie_word_embeddings")
    return stated if isinstance(stated, bool) else None


def _is_copy(head: Tensor, embedding: Tensor) -> bool:
    if head.shape != embedding.shape or head.refusal or embedding.refusal:
        return False
    return all(np.array_equal(head.values(*at), embedding.values(*at)) for at in head.spans())


def _with_heads(source: Source, heads: list[Tensor]) -> Source:
    """It gets its embedding a second time, under the name of each head."""
    tied = _named(source, _EMBEDDING)
    if not tied or _named(source, _HEAD):
        return source
    added = (
        replace(next((t for t in tied if t.shape == head.shape), tied[0]), name=head.name)
        for head in heads
    )
    return replace(source, tensors=[*source.tensors, *added])


def _without_copied_heads(source: Source) -> Source:
    tied = _named(source, _EMBEDDING)
    copies = {h.name for h in _named(source, _HEAD) if any(_is_copy(h, each) for each in tied)}
    return replace(source, tensors=[t for t in source.tensors if t.name not in copies])


def with_tied_head(comparison: Comparison) -> Comparison:
    """Where only one side stores a tied head, the reference is made to store it as GOT does."""
    got, reference = comparison.got, comparison.reference
    heads, is_gguf = _named(got, _HEAD), got.gguf_settings is not None
    if bool(heads) == bool(_named(reference, _HEAD)) or not got.is_checkpoint:
        return comparison
    # The config of the side without a head tells first. llama.cpp ties a head that is left out.
    stated = [_is_tied(reference)] if heads else [is_gguf or _is_tied(got), _is_tied(reference)]
    # If no config tells: a quantiser or a converter neither adds weights nor drops them.
    is_converted = comparison.judges_quantisation or is_gguf
    if not next((each for each in stated if each is not None), is_converted):
        return comparison

    def alike(source: Source) -> Source:
        return _with_heads(source, heads) if heads else _without_copied_heads(source)

    baseline = comparison.baseline and alike(comparison.baseline)
    return replace(comparison, reference=alike(reference), baseline=baseline)


def wrongly_tied(comparison: Comparison) -> list[str]:
    """A sentence, if by GOT's config a library would not load the original's head."""
    got, reference = comparison.got, comparison.reference
    if got.gguf_settings is not None or not _named(got, _EMBEDDING) or len(got.tensors) == 1:
        return []
    mine, theirs = _is_tied(got), _is_tied(reference)
    if mine is False and theirs is not False and not _named(got, _HEAD):
        # An encoder has no head, and a shard that is given alone may have none.
        classes = str(config_of(got).get("architectures"))
        if theirs or (got.parts and re.search("CausalLM|LMHead|ConditionalGeneration", classes)):
            return ["The config has tie_word_embeddings false, but no head is stored."]
    if mine and theirs is False and _named(_without_copied_heads(reference), _HEAD):
        return ["The config has tie_word_embeddings true, but the original has a head of its own."]
    return []
