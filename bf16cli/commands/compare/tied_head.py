"""A head that is tied to the embedding may be saved under its own name, or left out."""

import re
from dataclasses import replace

import numpy as np

from bf16cli.commands.compare.comparison import Comparison
from bf16cli.commands.compare.model_config import config_of, whole_config_of
from bf16cli.files.model_config import has_head
from bf16cli.files.quantisation_signs import EMBEDDING
from bf16cli.tensors.tensor import Source, Tensor

_HEAD = re.compile(r"((.*\.)?(lm_head|embed_out|predictions\.decoder)|output|proj_out)\.weight")
# The types of model whose default is known, for a config that leaves out `tie_word_embeddings`.
_UNTIED_IN_TRANSFORMERS = ("llama", "mistral", "mixtral", "qwen2", "qwen3", "phi3", "olmo2")
_TIED_IN_MLX = ("llama", "mistral", "qwen2")
_EMBEDDING = re.compile(rf"{EMBEDDING}\.weight")


def _named(source: Source, pattern: re.Pattern[str]) -> list[Tensor]:
    return [t for t in source.tensors if source.is_checkpoint and pattern.fullmatch(t.name)]


def _is_tied(source: Source) -> bool | None:
    """None if no config tells."""
    stated = config_of(source).get("tie_word_embeddings")
    return stated if isinstance(stated, bool) else None


def _is_tied_by_default(source: Source) -> bool | None:
    """None if that is not known."""
    config = whole_config_of(source)
    kind = config.get("model_type")
    if "quantization" in config:
        return True if kind in _TIED_IN_MLX else None
    return False if kind in _UNTIED_IN_TRANSFORMERS else None


def _may_store_head(got: Source, reference: Source) -> bool:
    """Whatever its name, a matrix that it adds in its embedding's shape may be one."""
    shapes, theirs = {t.shape for t in _named(got, _EMBEDDING)}, {t.name for t in reference.tensors}
    added = (t for t in got.tensors if t.name not in theirs and not _EMBEDDING.fullmatch(t.name))
    return bool(_named(got, _HEAD)) or any(tensor.shape in shapes for tensor in added)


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
    says = f"The config has tie_word_embeddings {str(mine).lower()}"
    if mine is None and theirs is not None:
        mine = _is_tied_by_default(got)
        says = f"The config lacks tie_word_embeddings, whose default is {str(mine).lower()}"
        if mine is None and config_of(got) and comparison.judges_quantisation:
            comparison.session.reporter.note(
                "only the original's config has tie_word_embeddings, so bf16 cannot tell whether"
                " the head is tied as it is there."
            )
    # An encoder has no head, and a shard that is given alone may have none.
    needs_head = theirs or (theirs is None and got.parts and has_head(config_of(got)))
    if mine is False and needs_head and not _may_store_head(got, reference):
        return [f"{says}, but no head is stored."]
    if mine and theirs is False and _named(_without_copied_heads(reference), _HEAD):
        return [f"{says}, but the original has a head of its own."]
    return []
