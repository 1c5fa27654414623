"""Which layers a config says are quantised. A library builds its model by that, not by the file."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.files.quantised.integer_config import mapping

Patterns = tuple[re.Pattern[str], ...]
# Their libraries leave these wide unasked, or know their layers by other names than the file does.
_OTHER_MODALITY = re.compile(r"vision|visual|image|audio|projector|\bmtp\b")
_CLASS = re.compile(r"[A-Z]\w*")
_LISTS = {"awq": "modules_to_not_convert", "bitsandbytes": "llm_int8_skip_modules"}


def kind_of(module: str) -> str:
    """Its name without its numbers, which is the same in every block."""
    return re.sub(r"\b\d+\b", "0", module)


def _any_fits(patterns: Patterns, module: str) -> bool:
    return any(pattern.match(module) for pattern in patterns)


def _may_fit(patterns: Patterns, module: str) -> bool:
    """transformers renames the layers of some models as it loads them."""
    bare = re.sub(r"^((model|language_model)\.)*", "", module)
    starts = ("", "model.", "language_model.", "model.language_model.", "language_model.model.")
    return any(_any_fits(patterns, name) for name in (module, *(s + bare for s in starts)))


@fast_dataclass
class ChosenLayers:
    # The config's key that leaves layers wide.
    key: str = ""
    wide: Patterns = ()
    # Those that some library would leave wide. None if that cannot be told from names.
    perhaps_wide: Patterns | None = None
    # The only layers that are quantised, if the config names them.
    targets: Patterns | None = None
    # Whether the head is quantised unless it is named as wide.
    has_head: bool = False

    def why_wide(self, module: str) -> str | None:
        """The key by which the layer is surely not quantised."""
        if _any_fits(self.wide, module):
            return self.key
        is_missed = self.targets is not None and not _may_fit(self.targets, module)
        return "targets" if is_missed and not _OTHER_MODALITY.search(module) else None

    def is_quantised(self, module: str, is_linear: bool) -> bool:
        """Whether it surely is. A name alone does not tell a linear layer from an embedding."""
        if self.perhaps_wide is None or _OTHER_MODALITY.search(module):
            return False
        is_chosen = is_linear or (self.has_head and module == "lm_head")
        if self.targets is not None:
            is_chosen = is_chosen and _any_fits(self.targets, module)
        return is_chosen and not _may_fit(self.perhaps_wide, module)


def _texts(value: object) -> list[str]:
    items = value if isinstance(value, list) else [value]
    return [item for item in items if isinstance(item, str) and item]


def _compiled(patterns: Iterable[str]) -> Patterns:
    try:
        return tuple(map(re.compile, patterns))
    except re.error as error:
        raise ValueError(f"{str(error.pattern)[:40]} is no pattern of names") from None


def _names_or_patterns(names: Iterable[str]) -> Patterns:
    return _compiled(n[3:] if n.startswith("re:") else re.escape(n) + "$" for n in names)


def _compressed_tensors(entries: Mapping[str, Any]) -> ChosenLayers:
    groups = [mapping(group) for group in mapping(entries.get("config_groups")).values()]
    targets = [name for g in groups if g.get("weights") for name in _texts(g.get("targets"))]
    ignored = _texts(entries.get("ignore"))
    wide, classes = _names_or_patterns(ignored), set(filter(_CLASS.fullmatch, targets))
    # With a class among the targets, only Linear alone is sure to take every linear layer.
    is_told = (
        targets and not any(map(_CLASS.fullmatch, ignored)) and (not classes or "Linear" in classes)
    )
    named = _names_or_patterns(targets) if targets and not classes else None
    return ChosenLayers("ignore", wide, wide if is_told else None, named, has_head=True)


def chosen_layers(entries: Mapping[str, Any]) -> ChosenLayers:
    method = str(entries.get("quant_method"))
    if method == "compressed-tensors":
        return _compressed_tensors(entries)
    if method == "gptq":
        spared = (key[2:] for key in mapping(entries.get("dynamic")) if key.startswith("-:"))
        wide = _compiled([*spared, *["lm_head$"] * (entries.get("lm_head") is False)])
        key = "dynamic or lm_head"
        return ChosenLayers(key, wide, wide, has_head=entries.get("lm_head") is True)
    if method == "mlx":
        # MLX takes a layer as quantised if it has scales, unless the config names it.
        names = (name for name, own in entries.items() if own is False)
        return ChosenLayers("entry for it", _names_or_patterns(names))
    if method not in _LISTS:
        return ChosenLayers()
    names_given = _texts(entries.get(_LISTS[method]))
    # transformers fits a start or an end of the name, and other libraries any part of it.
    ends = _compiled(rf"{n}(\.|$)|(.*\.)?{n}$" for n in map(re.escape, names_given))
    anywhere = _compiled(f".*(?:{name.lstrip('*')})" for name in names_given)
    return ChosenLayers(_LISTS[method], ends, anywhere)
