"""Gives a GGUF file the names of the checkpoint that it is compared with."""

from dataclasses import replace

from bf16cli.commands.compare.comparison import Comparison
from bf16cli.files.gguf_names import ROTARY_TABLE, as_in_the_original
from bf16cli.tensors.tensor import Source
from bf16cli.text import listed


def with_original_names(comparison: Comparison) -> Comparison:
    """Two GGUF files pair as they are, and so does a checkpoint that has llama.cpp's names."""
    sources = [comparison.reference, comparison.got, *filter(None, [comparison.baseline])]
    original = next((s for s in sources if s.is_checkpoint and s.gguf_settings is None), None)
    names = [tensor.name for tensor in original.tensors] if original else []
    converted = (t.name for s in sources if s.gguf_settings is not None for t in s.tensors)
    if not names or not set(converted).isdisjoint(names):
        return comparison

    def renamed(source: Source) -> Source:
        source = source if source.gguf_settings is None else as_in_the_original(source, names)
        kept = [tensor for tensor in source.tensors if not ROTARY_TABLE.search(tensor.name)]
        return replace(source, tensors=kept or source.tensors)

    reference, got, *baseline = map(renamed, sources)
    # Those of a GGUF file are judged with its settings.
    plain = (t.name for s in sources if s.gguf_settings is None for t in s.tensors)
    if tables := list(filter(ROTARY_TABLE.search, plain)):
        comparison.session.reporter.note(
            f"these follow from the config, and are not judged: {listed(tables)}."
        )
    return replace(comparison, got=got, reference=reference, baseline=next(iter(baseline), None))
