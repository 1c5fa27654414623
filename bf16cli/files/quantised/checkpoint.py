"""Finds each quantised weight of a checkpoint, and applies its scales or says why it cannot."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from bf16cli.errors import InputError
from bf16cli.files.dequantising import SCALE_OF_WEIGHT, WEIGHT_NAME, is_named_as_a_model, is_narrow
from bf16cli.files.quantised.config import Config, config_for
from bf16cli.files.quantised.layouts import LAYOUTS, Layout
from bf16cli.files.quantised.weights import Weight, scale_shapes
from bf16cli.files.request import Request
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
_KNOWN_BY_NAME = {"qzeros": "GPTQ or AWQ", "absmax": "bitsandbytes", "SCB": "bitsandbytes"}
_ONE_SHARD = "If this is one shard, give its folder."
_READABLE = "It reads scaled fp8, MX and NVFP4; dequantise this one with its own library"


def _unknown_scheme(config: Config) -> str:
    scheme = f"{config.unknown_scheme} (says {config.place})"
    return f"is quantised with {scheme}, a scheme that bf16 does not know. {_READABLE}."


def _layouts_of(stored: Tensor) -> Iterator[tuple[str, Layout]]:
    """Each layout that its name and type fit, with the plain name of its weight there."""
    for layout in LAYOUTS:
        if stored.name.endswith(layout.stored) and stored.element.name in layout.stored_types:
            yield stored.name.removesuffix(layout.stored), layout


def _elements(stored: Tensor, layout: Layout) -> Tensor | None:
    """The stored values, unpacked and in the shape of the weight, if they can be."""
    if layout.has_block_axis and len(stored.shape) > 1:
        stored = replace(stored, shape=(*stored.shape[:-2], stored.shape[-2] * stored.shape[-1]))
    if layout.packs is None or layout.packs == stored.element.fmt:
        return stored
    is_whole = stored.shape and not stored.shape[-1] * 8 % layout.packs.width
    return unpacked(stored, layout.packs) if is_whole and stored.element.is_integer else None


def _weight(
    stored: Tensor, name: str, layout: Layout, tensors: dict[str, Tensor], config: Config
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
    for block in blocks:
        if scale.shape in shapes[block]:
            tiling = Tiling.of(elements.shape, block)
            return Weight(elements, fmt, tiling, scale, factor, layout.divides_by_tensor_scale)
    wanted = " or ".join(dict.fromkeys(shape_text(usual) for usual, *_ in shapes.values()))
    why = (
        f"has a scale of the wrong shape: {scale.name} is {shape_text(scale.shape)}, and"
        f" {layout.scheme} weights of shape {shape_text(elements.shape)} need {wanted}."
    )
    if layout.scheme == "fp8" and not config.blocks:
        why += " Blocks of another size need the model's config.json in the same folder."
    return why


def _scheme(layout: Layout, weight: Weight) -> str:
    """As `dtype` names it."""
    if layout.scheme != "fp8":
        return layout.scheme
    for scheme, block in (("fp8_tensor", PER_TENSOR), ("fp8_row", PER_ROW)):
        if Tiling.of(weight.stored.shape, block) == weight.tiling:
            return scheme
    return "fp8_block"


def _unexplained(tensor: Tensor, companion: str, *others: str) -> Tensor:
    """Refuses a tensor for what stands beside it, which no layout explains."""
    leaves = (name.rpartition(".")[2] for name in (companion, *others))
    scheme = next(filter(None, map(_KNOWN_BY_NAME.get, leaves)), None)
    why = (
        f"is quantised{f' with {scheme}' if scheme else ''}: its stored values are no weights until"
        f" {companion} is applied, in a way that bf16 does not know. {_READABLE}."
    )
    if tensor.element.fmt:
        why += f" For the stored values alone: {typed(f'{tensor.label}@{tensor.element.name}')}"
    return unscaled(tensor, why)


def _is_of_activations(name: str) -> bool:
    leaf = name.rpartition(".")[2]
    return bool(_COMPANION.search(leaf) and _OF_ACTIVATIONS.search(leaf))


def _companions(names: Iterable[str]) -> dict[str, list[str]]:
    """The names of the scales and the like, by the module or the weight that they belong to."""
    found: dict[str, list[str]] = {}
    for name in names:
        module, _, leaf = name.rpartition(".")
        if _COMPANION.search(leaf) and not _OF_ACTIVATIONS.search(leaf):
            found.setdefault(module, []).append(name)
    return found


class _Checkpoint:
    """Sorts the stored tensors into weights, their scales, and those that need no scale."""

    def __init__(self, source: Source, config: Config) -> None:
        self.config, self.tensors = config, {tensor.name: tensor for tensor in source.tensors}
        # What takes a stored tensor's place, by that one's name: its weight, or a refusal.
        self.weights: dict[str, Tensor] = {}
        self.scales: set[str] = set()
        self.layouts_seen: set[Layout] = set()
        for stored in filter(is_narrow, source.tensors):
            self._try_layouts(stored)
        self.rest = [tensor for tensor in source.tensors if tensor.name not in self.scales]
        self.companions = _companions([*(t.name for t in self.rest), *config.elsewhere])
        for tensor in self.rest:
            self._refuse_if_in_doubt(tensor)

    def _try_layouts(self, stored: Tensor) -> None:
        """The first layout that fits wins. If none does, the first complaint is the refusal."""
        if self.config.unknown_scheme:
            self.weights[stored.name] = unscaled(stored, _unknown_scheme(self.config))
            return
        for name, layout in _layouts_of(stored):
            found = _weight(stored, name, layout, self.tensors, self.config)
            if found is None:
                continue
            self.scales |= {name + end for end in (layout.scale, layout.tensor_scale) if end}
            if isinstance(found, Weight) and name != stored.name and name in self.tensors:
                found = f"stands for {name}, which the checkpoint also holds."
            if isinstance(found, Weight):
                self.weights[stored.name] = found.tensor(name, _scheme(layout, found))
                self.layouts_seen.add(layout)
                return
            self.weights.setdefault(stored.name, replace(unscaled(stored, found), name=name))

    def _unused_beside(self, tensor: Tensor, weight: Tensor) -> list[str]:
        """The scales and the like that may belong to a tensor, but that no layout has used."""
        module = tensor.name.rpartition(".")[0]
        names = self.companions.get(tensor.name) or self.companions.get(module, [])
        if not weight.quantised:
            return names
        return [n for n in names if n.startswith(weight.name) or n.endswith("pre_quant_scale")]

    def _refuse_if_in_doubt(self, tensor: Tensor) -> None:
        weight = self.weights.get(tensor.name, tensor)
        if weight.element.name == UNSCALED:
            return
        beside = self._unused_beside(tensor, weight)
        if (scale := SCALE_OF_WEIGHT.fullmatch(tensor.name)) and not self.config.is_dense:
            self._refuse_unused_scale(tensor, owner=scale[1])
        elif beside and is_narrow(tensor) and tensor.name not in beside:
            if beside[0] in self.tensors:
                refusal = _unexplained(tensor, *beside)
            else:
                why = f"is quantised, but {beside[0]} lies in another shard, so give its folder."
                refusal = unscaled(tensor, why)
            self.weights[tensor.name] = replace(refusal, name=weight.name)
        elif weight is tensor and (missing := self._missing_scales(tensor)):
            why = f"is quantised, but its scale {' or '.join(missing)} is missing. {_ONE_SHARD}"
            self.weights[tensor.name] = unscaled(tensor, why)

    def _refuse_unused_scale(self, scale: Tensor, owner: str) -> None:
        if owner in self.tensors:
            # Even a wide weight: it may be stored values that another tool has merely widened.
            self.weights.setdefault(owner, _unexplained(self.tensors[owner], scale.name))
        elif owner + "_packed" not in self.tensors:
            why = f"is the scale of {owner}, which is missing. {_ONE_SHARD}"
            self.weights[scale.name] = unscaled(scale, why)

    def _missing_scales(self, tensor: Tensor) -> list[str]:
        """The names that its scale may have. Nothing, if there is no sign that it had one."""
        fitting = list(_layouts_of(tensor))
        is_named_as_packed = any(layout.stored for _, layout in fitting)
        has_sign = self.config.place or self.layouts_seen or is_named_as_packed
        if not has_sign or not WEIGHT_NAME.search(tensor.name):
            return []
        likely = [(n, layout) for n, layout in fitting if layout in self.layouts_seen] or fitting
        likely = [(n, layout) for n, layout in likely if layout.stored] or likely
        return list(dict.fromkeys(name + layout.scale for name, layout in likely))


def dequantised(source: Source, path: Path | None, request: Request) -> Source:
    """The weights under their plain names. One that cannot be had is there as `unscaled`."""
    config = config_for(source, path) if path else Config()
    wants_all = request.name is None
    if wants_all and config.unknown_scheme and path and is_named_as_a_model(path):
        raise InputError(f"{request.place} {_unknown_scheme(config)}")
    checkpoint = _Checkpoint(source, config)
    if not (weights := checkpoint.weights):
        return source
    kept = {
        tensor.name: weights.get(tensor.name, tensor)
        for tensor in checkpoint.rest
        if tensor.name in weights or not _is_of_activations(tensor.name)
    }
    if wants_all and all(weight.quantised for weight in weights.values()):
        schemes = joined(sorted({weight.dtype for weight in weights.values()}))
        note = f"applied the scales of {counted(len(weights), f'{schemes} weight')}"
        if unused := len(checkpoint.rest) - len(kept):
            note += f", and left out {counted(unused, 'scale')} of activations"
        request.note(f"{note}.")
    shards = {kept[name].name: shard for name, shard in source.shards.items() if name in kept}
    return replace(source, tensors=list(kept.values()), shards=shards)
