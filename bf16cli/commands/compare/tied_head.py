"""A converter may save a tied head under its own name, which the original does not have."""

import re
from dataclasses import replace

from bf16cli.commands.compare.comparison import Comparison
from bf16cli.commands.compare.quantised.architecture import config_of
from bf16cli.tensors.tensor import Source

_HEAD = re.compile(r"((.*\.)?(lm_head|embed_out)|output)\.weight")
_EMBEDDING = re.compile(
    r"(.*\.)?(embed_tokens|embed_in|wte|word_embeddings|tok_embeddings|token_embd|shared)\.weight"
)


def with_tied_head(comparison: Comparison) -> Comparison:
    """Gives the reference its embedding a second time, as the head that only GOT has."""
    got, reference = comparison.got, comparison.reference
    names = {tensor.name for tensor in reference.tensors}
    heads = [t for t in got.tensors if _HEAD.fullmatch(t.name) and t.name not in names]
    if not heads or any(map(_HEAD.fullmatch, names)) or not reference.is_checkpoint:
        return comparison
    # A quantiser or a converter adds no weights, so its head is tied unless the config denies it.
    is_converted = comparison.judges_quantisation or got.gguf_settings is not None
    if not config_of(reference, "").get("tie_word_embeddings", is_converted):
        return comparison

    def with_heads(source: Source) -> Source:
        tied = [t for t in source.tensors if _EMBEDDING.fullmatch(t.name)]
        if not tied or any(_HEAD.fullmatch(t.name) for t in source.tensors):
            return source
        added = (
            replace(next((t for t in tied if t.shape == head.shape), tied[0]), name=head.name)
            for head in heads
        )
        return replace(source, tensors=[*source.tensors, *added])

    baseline = comparison.baseline and with_heads(comparison.baseline)
    return replace(comparison, reference=with_heads(reference), baseline=baseline)
