"""What a config asks of each layer. A library builds its model by that, and not by the file."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import field, replace

from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.files.quantisation_signs import EMBEDDING, OTHER_MODALITY
from bf16cli.files.quantised.layer_patterns import (
    Entries,
    Pattern,
    compiled,
    dynamic_overrides,
    fits,
    groups_by_target,
    is_class,
    mapping,
    name_or_pattern,
    names_once_loaded,
    texts,
)

_ANY, _HEAD = re.compile(""), re.compile("lm_head$")
_USUAL_LINEAR = re.compile(r"(.*\.)?([qkvo]|qkv|gate|up|gate_up|down)_proj$")
# The classes that a layer's name is enough to tell apart.
_CLASSES = {
    "Embedding": re.compile(rf"{EMBEDDING}$"),
    "Linear": re.compile(rf"(?!{EMBEDDING}$)"),
}


@fast_dataclass
class Scheme:
    """How some layers are quantised."""

    width: object = None
    # What each must store for its activations. Each entry has the names of which one will do.
    scales: tuple[tuple[str, ...], ...] = ()


@fast_dataclass
class ChosenLayers:
    # The layers that are surely left wide, by the config's key that says so.
    wide: Mapping[str, Sequence[Pattern]] = field(default_factory=dict)
    # Those that some version of some library would leave wide too.
    perhaps_wide: Sequence[Pattern] = (_ANY,)
    # A layer has the scheme of the first pattern that fits it, and is wide if none does.
    named: Sequence[tuple[Pattern, Scheme]] = ()
    of_classes: Sequence[tuple[Pattern, Scheme]] = ((_ANY, Scheme()),)
    # The names that alone show a layer to be of a class that the library can quantise.
    known: Sequence[Pattern] = ()

    def scheme_of(self, module: str) -> Scheme | None:
        names = names_once_loaded(module)
        named = (scheme for name in names for pattern, scheme in self.named if pattern.match(name))
        of_class = (scheme for pattern, scheme in self.of_classes if pattern.match(module))
        return next(named, None) or next(of_class, None)

    def why_wide(self, module: str) -> str | None:
        """The key by which the layer is surely not quantised."""
        for key, patterns in self.wide.items():
            if fits(patterns, module):
                return key
        return None if self.scheme_of(module) or OTHER_MODALITY.search(module) else "targets"

    def is_quantised(self, module: str, is_linear: bool) -> bool:
        """Whether it surely is. `is_linear` is false where the caller cannot tell."""
        if OTHER_MODALITY.search(module) or not (is_linear or fits(self.known, module)):
            return False
        is_spared = any(fits(self.perhaps_wide, name) for name in names_once_loaded(module))
        return not is_spared and not self.why_wide(module)


def _activation_scales(group: Entries) -> tuple[tuple[str, ...], ...]:
    """Those that compressed-tensors would leave uninitialised if the checkpoint had none."""
    names = []
    for side in ("input", "output"):
        settings = mapping(group.get(f"{side}_activations"))
        dynamic = settings.get("dynamic", False)
        if settings and dynamic is not True and settings.get("strategy") == "tensor_group":
            names.append(f"{side}_global_scale")
        if settings and not dynamic:
            names.append(f"{side}_scale")
            names += [f"{side}_zero_point"] * (settings.get("symmetric") is False)
    return tuple((name,) for name in names)


def _compressed_tensors(entries: Entries) -> ChosenLayers:
    groups, ignored = groups_by_target(entries), texts(entries.get("ignore"))
    schemes = {
        target: Scheme(mapping(group["weights"]).get("num_bits"), _activation_scales(group))
        for target, group in groups.items()
        if group.get("weights")
    }
    wide = [_CLASSES.get(entry) or name_or_pattern(entry) for entry in ignored]
    of_classes = [(_CLASSES[target], schemes[target]) for target in schemes if target in _CLASSES]
    # Any layer may be of another class.
    has_other_target, ignores_other = (
        any(is_class(entry) and entry not in _CLASSES for entry in given)
        for given in (schemes, ignored)
    )
    takes_any = has_other_target or not schemes
    return ChosenLayers(
        wide={"ignore": wide},
        perhaps_wide=[_ANY] if takes_any or ignores_other else wide,
        named=[(name_or_pattern(t), scheme) for t, scheme in schemes.items() if not is_class(t)],
        of_classes=[(_ANY, Scheme())] if takes_any else of_classes,
        known=[_HEAD, _USUAL_LINEAR, _CLASSES["Embedding"]],
    )


def _gptq(entries: Entries) -> ChosenLayers:
    spared, earlier = [], ""
    for pattern, settings in dynamic_overrides(entries):
        if settings is None:
            spared.append(compiled(f"{earlier}(?:{pattern.pattern})"))
        else:
            earlier += f"(?!{pattern.pattern})"
    head = entries.get("lm_head")
    wide = {"dynamic": spared, "lm_head": [_HEAD] * (head is False)}
    return ChosenLayers(wide, perhaps_wide=spared, known=[_HEAD] * (head is True))


def _mlx(entries: Entries) -> ChosenLayers:
    """MLX takes a layer as quantised if it has scales, unless the config names it."""
    spared = [name_or_pattern(name) for name, own in entries.items() if own is False]
    return ChosenLayers({"entry for it": spared})


def _with_skip_list(entries: Entries, key: str, scheme: Scheme) -> ChosenLayers:
    """transformers fits an entry to the start of a name, as a regular expression, or to its end.

    Its earlier versions, and other libraries, fit it to any part.
    """
    listed = texts(entries.get(key))
    wide = [re.compile(rf"{n}(\.|$)|.*{n}$") for n in map(re.escape, listed)]
    anywhere = [re.compile(f".*{n}") for n in map(re.escape, listed)]
    for entry in listed:
        with suppress(re.error):
            wide.append(re.compile(rf"(?:{entry})(?:(?<=\.)|\.|$)"))
        with suppress(re.error):
            anywhere.append(re.compile(f".*(?:{entry.lstrip('*')})"))
    # With no list, transformers spares the head.
    wide += [_HEAD] * (entries.get(key) is None and key == "llm_int8_skip_modules")
    return ChosenLayers({key: wide}, anywhere, of_classes=[(_ANY, scheme)])


def chosen_layers(entries: Entries) -> ChosenLayers:
    match entries.get("quant_method"):
        case "compressed-tensors":
            return _compressed_tensors(entries)
        case "gptq":
            return _gptq(entries)
        case "mlx":
            return _mlx(entries)
        case "awq":
            return _with_skip_list(entries, "modules_to_not_convert", Scheme())
        case "bitsandbytes":
            width = next((n for n in (4, 8) if entries.get(f"load_in_{n}bit")), None)
            return _with_skip_list(entries, "llm_int8_skip_modules", Scheme(width))
        case "modelopt":
            groups = groups_by_target(entries).values()
            inputs = (mapping(group.get("input_activations")) for group in groups)
            is_static = {settings.get("dynamic") is False for settings in inputs} == {True}
            # Its other algorithms may have no such scale.
            has_scale = is_static and entries.get("quant_algo") in ("FP8", "NVFP4")
            return ChosenLayers(of_classes=[(_ANY, Scheme(scales=(("input_scale",),) * has_scale))])
        case "fp8" | "fbgemm_fp8" | "mxfp4":
            # The first name is vLLM's, the second that of transformers, and the third Mistral's.
            scale = ("input_scale", "activation_scale", "qscale_act")
            scheme = Scheme(scales=(scale,) * (entries.get("activation_scheme") == "static"))
            # Their libraries have other ways to leave a layer wide.
            layers = _with_skip_list(entries, "modules_to_not_convert", scheme)
            return replace(layers, perhaps_wide=[_ANY])
    return ChosenLayers()
