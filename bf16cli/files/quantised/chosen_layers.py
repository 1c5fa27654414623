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
# Those that are surely no experts, which transformers may fuse into a layer of another class.
_PLAIN_LINEAR = re.compile(rf"(?=model\.layers\.\d+\.(self_attn|mlp)\.\w+$){_USUAL_LINEAR.pattern}")
_OTHER_LAYER = re.compile(f"(?!{_PLAIN_LINEAR.pattern})")
_UNPACKED = ("int-quantized", "float-quantized", "naive-quantized")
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
    # Its library expects a byte for each value, and so no `weight_packed`.
    is_unpacked: bool = False
    # Its library makes the weights' scales as it runs, and loads none.
    is_dynamic: bool = False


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
    # The layers that the config says one by one are quantised.
    listed: Sequence[Pattern] = ()
    # The key of a list that transformers fits to its own names for the layers, not to the file's.
    by_loaded_names: str | None = None
    # Whether the library surely expects some weight to be stored quantised.
    expects_any: bool = False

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
        if fits(self.listed, module):
            return True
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


def _scheme(group: Entries, file_format: object) -> Scheme:
    weights = mapping(group["weights"])
    return Scheme(
        weights.get("num_bits"),
        _activation_scales(group),
        is_unpacked=file_format in _UNPACKED and group.get("format") in (None, *_UNPACKED),
        is_dynamic=weights.get("dynamic") is True,
    )


def _compressed_tensors(entries: Entries) -> ChosenLayers:
    groups, ignored = groups_by_target(entries), texts(entries.get("ignore"))
    schemes = {
        target: _scheme(group, entries.get("format"))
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
    if takes_any:
        may_be_linear = not schemes or any("Linear" in target for target in schemes)
        of_classes = [(_ANY if may_be_linear else _OTHER_LAYER, Scheme())]
    return ChosenLayers(
        wide={"ignore": wide},
        perhaps_wide=[_ANY] if takes_any or ignores_other else wide,
        named=[(name_or_pattern(t), scheme) for t, scheme in schemes.items() if not is_class(t)],
        of_classes=of_classes,
        known=[_HEAD, _USUAL_LINEAR, _CLASSES["Embedding"]],
        expects_any=bool(schemes) and entries.get("quantization_status") == "compressed",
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
    steps = entries.get("modules_in_block_to_quantize")
    if names := [n for step in (steps if isinstance(steps, list) else ()) for n in texts(step)]:
        others = f"(?!.*({'|'.join(map(re.escape, names))})$){_PLAIN_LINEAR.pattern}"
        wide["modules_in_block_to_quantize"] = [re.compile(others)]
    known = [_HEAD] * (head is True)
    return ChosenLayers(wide, perhaps_wide=spared, known=known, expects_any=True)


def _mlx(entries: Entries) -> ChosenLayers:
    """MLX takes a layer as quantised if it has scales, unless the config names it."""
    spared = [name_or_pattern(name) for name, own in entries.items() if own is False]
    listed = [name_or_pattern(n) for n, own in entries.items() if own is True or mapping(own)]
    return ChosenLayers({"entry for it": spared}, listed=listed)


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
    return ChosenLayers(
        {key: wide},
        anywhere,
        of_classes=[(_ANY, scheme)],
        by_loaded_names=key if set(listed) - {"lm_head"} else None,
        expects_any=True,
    )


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
            layers = _with_skip_list(entries, "llm_int8_skip_modules", Scheme(width))
            return replace(layers, known=[_HEAD, _PLAIN_LINEAR])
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
