"""How configs name layers, and what a layer's name tells of it."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

Pattern = re.Pattern[str]
Entries = Mapping[str, Any]
_CLASS = re.compile(r"[A-Z]\w*")
_NEVER_RENAMED = re.compile(r"model\.(embed_tokens|layers\.\d+\.(self_attn\.|mlp\.)?\w+)")


def mapping(value: object) -> Entries:
    return value if isinstance(value, dict) else {}


def texts(value: object) -> list[str]:
    items = value if isinstance(value, list) else [value]
    return [item for item in items if isinstance(item, str) and item]


def compiled(pattern: str) -> Pattern:
    try:
        return re.compile(pattern)
    except re.error:
        raise ValueError(f"{pattern[:40]} is no pattern of names") from None


def name_or_pattern(entry: str) -> Pattern:
    """In compressed-tensors, an entry is a whole name unless it starts with `re:`."""
    return compiled(entry[3:] if entry.startswith("re:") else re.escape(entry) + "$")


def is_class(entry: str) -> bool:
    return bool(_CLASS.fullmatch(entry))


def fits(patterns: Iterable[Pattern], module: str) -> bool:
    return any(pattern.match(module) for pattern in patterns)


def names_once_loaded(module: str) -> Iterator[str]:
    """Its own name, and then those that transformers may give it in a multimodal model."""
    yield module
    bare = re.sub(r"^((model|language_model)\.)*", "", module)
    starts = ("", "model.", "language_model.", "model.language_model.", "language_model.model.")
    yield from (start + bare for start in starts)


def keeps_its_name(module: str, is_multimodal: bool) -> bool:
    """Whether transformers surely calls the layer as its file does. It renames many on loading."""
    return module == "lm_head" or (not is_multimodal and bool(_NEVER_RENAMED.fullmatch(module)))


def groups_by_target(entries: Entries) -> dict[str, Entries]:
    """compressed-tensors' groups, in the order in which it tries their targets on a layer."""
    groups = map(mapping, mapping(entries.get("config_groups")).values())
    found = {target: group for group in groups for target in texts(group.get("targets"))}
    order = sorted(found, key=lambda target: (is_class(target), "re:" in target, target))
    return {target: found[target] for target in order}


def dynamic_overrides(entries: Entries) -> Iterator[tuple[Pattern, Entries | None]]:
    """GPTQModel's settings for single layers. The first to fit counts, and None leaves it wide."""
    for key, own in mapping(entries.get("dynamic")).items():
        is_wide = key.startswith("-:")
        yield (
            compiled(key[2:] if is_wide else key.removeprefix("+:")),
            (None if is_wide else mapping(own)),
        )
