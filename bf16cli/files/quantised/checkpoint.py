"""Finds each quantised weight of a checkpoint, and applies its scales or says why it cannot."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace

from bf16cli.errors import InputError
from bf16cli.files.quantised.config import Config
from bf16cli.files.quantised.layouts import LAYOUTS, Layout
from bf16cli.files.quantised.weights import Weight, scale_shapes
from bf16cli.formats.elements import E8M0
from bf16cli.formats.scaled import PER_ROW, PER_TENSOR
from bf16cli.tensors.packing import unpacked
from bf16cli.tensors.tensor import UNSCALED, Source, Tensor, element_of, unscaled
from bf16cli.tensors.tiling import Tiling
from bf16cli.text import counted, joined, shape_text, typed

# What may stand beside a weight and change its meaning.
_COMPANION = re.compile(r"scale|absmax|quant_state|zero_point|qzeros|g_idx|^scb$", re.I)
# These belong to activations, whatever weight stands beside them.
_OF_ACTIVATIONS = re.compile(
    r"input|output|activation|(^|_)act(_|$)|^(kv?|v|q|prob)_(scale(_inv)?|zero(_point)?)$", re.I
)
_WEIGHT = re.compile(r"weight|proj|[._](blocks|codes)$")
_SCALE_OF_WEIGHT = re.compile(r"(.*weight)(_scale(_inv|_2)?|_global_scale|\.absmax)")
_KNOWN_BY_NAME = {"qzeros": "GPTQ or AWQ", "absmax": "bitsandbytes", "SCB": "bitsandbytes"}
_ONE_SHARD = "If this is one shard, give its folder."
_READABLE = "It reads scaled fp8, MX and NVFP4; dequantise this one with its own library"


def unknown_scheme(config: Config) -> str:
    scheme = f"{config.unknown_scheme} (says {config.place})"
    return f"is quantised with {scheme}, a scheme that bf16 does not know. {_READABLE}."


def is_narrow(tensor: Tensor) -> bool:
    """Whether it is stored as quantised values are."""
    element = tensor.element
    is_packed = (
        element.is_integer and _WEIGHT.search(tensor.name) and not tensor.name.endswith("_shape")
    )
    return (element.storage.itemsize == 1 and element.name != "bool") or bool(is_packed)


def _layouts_of(stored: Tensor) -> Iterator[tuple[str, Layout]]:
    for layout in LAYOUTS:
        if stored.name.endswith(layout.stored) and stored.element.name in layout.stored_types:
            yield stored.name.removesuffix(layout.stored), layout


def _elements(stored: Tensor, layout: Layout) -> Tensor | None:
    if layout.has_block_axis and len(stored.shape) > 1:
        stored = replace(stored, shape=(*stored.shape[:-2], stored.shape[-2] * stored.shape[-1]))
    if layout.packs in (None, stored.element.fmt):
        return stored
    assert layout.packs
    is_whole = stored.shape and not stored.shape[-1] * 8 % layout.packs.width
    return unpacked(stored, layout.packs) if is_whole and stored.element.is_integer else None


def _weight(
    stored: Tensor, name: str, layout: Layout, tensors: Mapping[str, Tensor], config: Config
) -> Weight | str | None:
    """None if the layout is another one, and the reason if it is this one but broken."""
    scale, elements = tensors.get(name + layout.scale), _elements(stored, layout)
    factor = tensors.get(name + layout.tensor_scale) if layout.tensor_scale else None
    if factor and not scale:
        return f"is {layout.scheme}, but its scale {name}{layout.scale} is missing."
    if not scale or not elements or scale.element.name not in layout.scale_types:
        return None
    fmt = elements.element.fmt
    assert fmt
    if config.widths and fmt.width not in config.widths:
        return None
    if scale.element.is_integer:
        scale = replace(scale, element=element_of(E8M0))
    if layout.tensor_scale and not factor:
        return f"is {layout.scheme}, but its scale {name}{layout.tensor_scale} is missing."
    if factor and (factor.count != 1 or not factor.element.is_float):
        held = f"{factor.element.name} of shape {shape_text(factor.shape)}"
        return f"needs one float in {factor.name}, which is {held}."
    blocks = (layout.scheme == "fp8" and config.blocks) or layout.blocks
    shapes = {block: scale_shapes(elements.shape, block) for block in blocks}
    for block in (block for block in blocks if scale.shape in shapes[block]):
        tiling = Tiling.of(elements.shape, block)
        return Weight(elements, fmt, tiling, scale, factor, layout.divides_by_tensor_scale)
    wanted = " or ".join(dict.fromkeys(shape_text(usual) for usual, *_ in shapes.values()))
    is_guess = layout.scheme == "fp8" and not config.blocks
    return (
        f"has a scale of the wrong shape: {scale.name} is {shape_text(scale.shape)}, and"
        f" {layout.scheme} weights of shape {shape_text(elements.shape)} need {wanted}."
    ) + " Blocks of another size need the model's config.json in the same folder." * is_guess


def _scheme(layout: Layout, weight: Weight) -> str:
    """As `dtype` names it."""
    if layout.scheme != "fp8":
        return layout.scheme
    kinds = {"tensor": PER_TENSOR, "row": PER_ROW}
    shape = weight.stored.shape
    return "fp8_" + next((k for k in kinds if Tiling.of(shape, kinds[k]) == weight.tiling), "block")


def _unexplained(tensor: Tensor, companion: str, *others: str) -> Tensor:
    leaves = (name.rpartition(".")[2] for name in (companion, *others))
    scheme = next(filter(None, map(_KNOWN_BY_NAME.get, leaves)), None)
    why = (
        f"is quantised{f' with {scheme}' if scheme else ''}: its stored values are no weights until"
        f" {companion} is applied, in a way that bf16 does not know. {_READABLE}."
    )
    if tensor.element.fmt:
        why += f" For the stored values alone: {typed(f'{tensor.label}@{tensor.element.name}')}"
    return unscaled(tensor, why)


def _missing_scale(tensor: Tensor, config: Config, seen: Iterable[Layout]) -> Tensor | None:
    """Without any sign that it had one, a narrow tensor is what it seems."""
    fitting = list(_layouts_of(tensor))
    is_packed = any(layout.stored for _, layout in fitting)
    if not fitting or not _WEIGHT.search(tensor.name) or not (config.place or seen or is_packed):
        return None
    likely = [entry for entry in fitting if entry[1] in seen] or fitting
    likely = [entry for entry in likely if entry[1].stored] or likely
    names = " or ".join(dict.fromkeys(name + layout.scale for name, layout in likely))
    why = f"is quantised, but its scale {names} is missing. {_ONE_SHARD}"
    return unscaled(tensor, why)


def _companions(names: Iterable[str]) -> dict[str, list[str]]:
    """The names of the scales and the like, by the module or the weight that they belong to."""
    found: dict[str, list[str]] = {}
    for name in names:
        module, _, leaf = name.rpartition(".")
        if _COMPANION.search(leaf) and not _OF_ACTIVATIONS.search(leaf):
            found.setdefault(module, []).append(name)
    return found


def dequantised(source: Source, config: Config, note: Callable[[str], None]) -> Source:
    """The weights under their plain names. One that cannot be had is there as `unscaled`."""
    tensors = {tensor.name: tensor for tensor in source.tensors}
    # By the name of the stored tensor.
    weights: dict[str, Tensor] = {}
    scales, seen = set[str](), set[Layout]()
    for stored in filter(is_narrow, source.tensors):
        if config.unknown_scheme:
            weights[stored.name] = unscaled(stored, unknown_scheme(config))
            continue
        for name, layout in _layouts_of(stored):
            weight = _weight(stored, name, layout, tensors, config)
            if isinstance(weight, Weight) and name != stored.name and name in tensors:
                weight = f"stands for {name}, which the checkpoint also holds."
            if isinstance(weight, str):
                weights.setdefault(stored.name, replace(unscaled(stored, weight), name=name))
            elif weight:
                weights[stored.name] = weight.tensor(name, _scheme(layout, weight))
                seen.add(layout)
            if weight:
                scales |= {name + layout.scale, name + (layout.tensor_scale or layout.scale)}
            if isinstance(weight, Weight):
                break
    rest = [tensor for tensor in source.tensors if tensor.name not in scales]
    companions = _companions([*(tensor.name for tensor in rest), *config.elsewhere])
    for tensor in rest:
        beside = companions.get(tensor.name) or companions.get(tensor.name.rpartition(".")[0], [])
        read = weights.get(tensor.name, tensor)
        if read.quantised:
            beside = [n for n in beside if n.startswith(read.name) or n.endswith("pre_quant_scale")]
        owner = _SCALE_OF_WEIGHT.fullmatch(tensor.name)
        if read.element.name == UNSCALED:
            continue
        if owner and not config.is_dense:
            # Even a wide weight: it may be stored values that another tool has merely widened.
            if wide := tensors.get(owner[1]):
                weights.setdefault(wide.name, _unexplained(wide, tensor.name))
            elif owner[1] + "_packed" not in tensors:
                why = f"is the scale of {owner[1]}, which is missing. {_ONE_SHARD}"
                weights[tensor.name] = unscaled(tensor, why)
        elif beside and is_narrow(tensor) and tensor.name not in beside:
            why = f"is quantised, but {beside[0]} lies in another shard, so give its folder."
            refusal = (
                _unexplained(tensor, *beside) if beside[0] in tensors else unscaled(tensor, why)
            )
            weights[tensor.name] = replace(refusal, name=read.name)
        elif read is tensor and (refused := _missing_scale(tensor, config, seen)):
            weights[tensor.name] = refused
    if not weights:
        return source
    unused = [t.name for t in rest if t.name not in weights and _is_of_activations(t.name)]
    if all(weight.quantised for weight in weights.values()):
        schemes = joined(sorted({weight.dtype for weight in weights.values()}))
        left_out = f", and left out {counted(len(unused), 'scale')} of activations" * bool(unused)
        note(f"applied the scales of {counted(len(weights), f'{schemes} weight')}{left_out}.")
    scales.update(unused)
    kept = {t.name: weights.get(t.name, t) for t in rest if t.name not in scales}
    shards = {kept[name].name: shard for name, shard in source.shards.items() if name in kept}
    return replace(source, tensors=list(kept.values()), shards=shards)


def _is_of_activations(name: str) -> bool:
    leaf = name.rpartition(".")[2]
    return bool(_COMPANION.search(leaf) and _OF_ACTIVATIONS.search(leaf))


def refuse_unscaled(source: Source) -> None:
    for tensor in source.tensors:
        if tensor.element.name == UNSCALED and tensor.refusal:
            raise InputError(tensor.refusal)
