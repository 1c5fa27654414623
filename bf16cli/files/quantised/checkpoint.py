"""Finds each quantised weight of a checkpoint, and applies its scales or says why it cannot."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from bf16cli.errors import InputError
from bf16cli.files.quantisation_signs import (
    MARKER,
    MARKERS_KEY,
    SCALE_OF_WEIGHT,
    WEIGHT_NAME,
    is_named_as_a_model,
    is_narrow,
)
from bf16cli.files.quantised.arrangement import recent_results
from bf16cli.files.quantised.assumptions import assumptions
from bf16cli.files.quantised.bitsandbytes import fitted_4_bits
from bf16cli.files.quantised.config import Config, config_for
from bf16cli.files.quantised.contradictions import (
    contradictions,
    unchecked_list,
    without_quantised_weights,
)
from bf16cli.files.quantised.fitting import fitted, without_block_axis
from bf16cli.files.quantised.integer_fitting import fitted_integers
from bf16cli.files.quantised.layouts import LAYOUTS, SCALED_FP8, Layout
from bf16cli.files.quantised.markers import Marker, marker_for, markers_of
from bf16cli.files.quantised.neighbours import Neighbours, activation_scales, module_of
from bf16cli.files.quantised.weights import ONE_SHARD, Misfit, Weight
from bf16cli.files.request import ReadRequest
from bf16cli.tensors.tensor import UNSCALED, Source, Tensor, unscaled
from bf16cli.text import counted, joined, typed

_KNOWN_BY_NAME = {
    "absmax": "bitsandbytes",
    "SCB": "bitsandbytes",
    "_weight_qdata": "torchao",
    "weights_scaling_factor": "TensorRT-LLM",
}
# These layouts are read only with their config.
_NEEDING_A_CONFIG = {
    "qzeros": "GPTQ or AWQ",
    "biases": "MLX",
    "weight_scale": "compressed-tensors",
}
_READABLE = "Dequantise it with its own library"
# Models have vectors of these names too.
_COMMON_NAMES = ("scale", "scales", "biases")
# ModelOpt puts its config under this key of the metadata when it exports a single file.
_CONFIG_KEY = "quantization_config"


def _unknown_scheme(scheme: str) -> str:
    return f"is quantised with {scheme}, a scheme that bf16 does not know. {_READABLE}."


def _unexplained(tensor: Tensor, config: Config, neighbour: str, *others: str) -> Tensor:
    """Refuses a tensor for what stands beside it, which no layout explains."""
    leaves = [name.rpartition(".")[2] for name in (tensor.name, neighbour, *others)]
    scheme = next(filter(None, map(_NEEDING_A_CONFIG.get, leaves)), None)
    if scheme and tensor.element.name in ("int8", "int32", "uint32") and not config.place:
        return unscaled(
            tensor,
            f"is stored beside {neighbour}, as by {scheme}, and only the model's config.json tells"
            " how. Give the file by its path, with that in the same folder.",
        )
    if scheme := next(filter(None, map(_KNOWN_BY_NAME.get, leaves)), None):
        why = f"is quantised with {scheme}, and bf16 does not know how to apply {neighbour}."
    else:
        why = (
            f"is stored as {tensor.element.name} beside {neighbour}, which may scale it in a way"
            " that bf16 does not know."
        )
    why += f" {_READABLE}."
    if tensor.element.fmt:
        why += f" For the stored values alone: {typed(f'{tensor.label}@{tensor.element.name}')}"
    return unscaled(tensor, why)


class _Checkpoint:
    """Sorts the stored tensors into weights, their scales, and those that need no scale."""

    def __init__(self, source: Source, config: Config, place: str) -> None:
        self.config, self.markers = config, markers_of(source, place)
        self.is_modelopt_export = "modelopt" in source.metadata.get(_CONFIG_KEY, "")
        leaves = {tensor.name: tensor.name.rpartition(".")[2] for tensor in source.tensors}
        self.is_scaled_fp8 = SCALED_FP8 in leaves.values()
        self.tensors = {
            t.name: t for t in source.tensors if leaves[t.name] not in (MARKER, SCALED_FP8)
        }
        # What takes a stored tensor's place, by that one's name: its weight, or a refusal.
        self.weights: dict[str, Tensor] = {}
        # The weights that can be read, by their plain names.
        self.readable: dict[str, Weight] = {}
        self.scales: set[str] = set()
        self._cache = recent_results()
        for stored in self.tensors.values():
            self._try_layouts(stored)
        self.layouts_seen = {weight.layout for weight in self.readable.values()}
        rest = [tensor for tensor in self.tensors.values() if tensor.name not in self.scales]
        others = [tensor for tensor in rest if tensor.name not in self.weights]
        self.of_activations = set(activation_scales(others, self.weights.values()))
        self._attach_activation_scales()
        self.rest = [tensor for tensor in rest if tensor.name not in self.of_activations]
        unused = {t.name: t for t in others if t.name not in self.of_activations}
        self.neighbours = Neighbours({**unused, **dict.fromkeys(config.elsewhere)})
        self._refuse_what_is_unexplained(unused.values())

    def _attach_activation_scales(self) -> None:
        """Each goes to a weight of its layer. One of the cache goes to any of its attention's."""
        owners = {module_of(module_of(name)): name for name in self.weights}
        owners |= {module_of(name): name for name in self.weights}
        for scale in map(self.tensors.__getitem__, sorted(self.of_activations)):
            weight = self.weights.get(owner := owners.get(module_of(scale.name), ""))
            if weight and (how := weight.quantised) and "zero" not in scale.name.rpartition(".")[2]:
                how = replace(how, activation_scales=(*how.activation_scales, scale))
                self.weights[owner] = replace(weight, quantised=how)

    def _refuse_what_is_unexplained(self, unused: Iterable[Tensor]) -> None:
        """A tensor that no layout has used may still change what its neighbour's values mean."""
        for tensor in self.rest:
            self._refuse_if_in_doubt(tensor)
        refused = {module_of(name) for name, weight in self.weights.items() if weight.refusal}
        for tensor in unused:
            if module_of(tensor.name) not in refused:
                self._refuse_unused_scale(tensor)
                self._refuse_stray_part(tensor)

    def _is_announced(self, layout: Layout, module: str) -> bool:
        if layout.needs == SCALED_FP8:
            return self.is_scaled_fp8
        return layout.needs is None or layout.needs == self.config.method_of(module)

    def _marker_of(self, stored: Tensor) -> Marker | None:
        return marker_for(stored.name, self.markers) if self.markers else None

    def _layouts_of(self, stored: Tensor) -> Iterator[tuple[str, Layout]]:
        """Each layout that its name, type and marker fit, with the stem of its weight's names."""
        marker = self._marker_of(stored)
        for layout in LAYOUTS:
            is_meant = marker.format in layout.marked_as if marker else not layout.is_tiled
            is_of_type = stored.element.name in layout.stored_types
            is_named = is_meant and is_of_type and stored.name.endswith(layout.stored)
            if is_named and self._is_announced(layout, module_of(stored.name)):
                yield stored.name.removesuffix(layout.stored), layout

    def _doubt_about_order(self, stored: Tensor, layout: Layout) -> str | None:
        is_expert = self.config.method == "fbgemm_fp8" and len(stored.shape) > 2
        if is_expert and not layout.scales_columns:
            return f"holds experts of fbgemm_fp8, whose scales lie along another axis. {_READABLE}."
        if self.is_modelopt_export and layout.scheme == "nvfp4":
            return (
                "is nvfp4 in a single-file export of ModelOpt, which does not record whether its"
                " scales are tiled. Export it again without the options for ComfyUI."
            )
        if self.markers and layout.may_be_tiled:
            return (
                f"is {layout.scheme} in a file for ComfyUI, but no marker names its layer, so the"
                " order of its scales is unknown."
            )
        return None

    def _try_layouts(self, stored: Tensor) -> None:
        """The first layout that fits wins. If none does, the first complaint is the refusal."""
        marker = self._marker_of(stored)
        if marker and marker.unknown_scheme:
            self.weights[stored.name] = unscaled(stored, _unknown_scheme(marker.unknown_scheme))
            return
        # bitsandbytes may keep its bytes in a wide type.
        if not is_narrow(stored) and f"{stored.name}.quant_map" not in self.tensors:
            return
        if self.config.unknown_scheme:
            why = _unknown_scheme(f"{self.config.unknown_scheme} (says {self.config.place})")
            self.weights[stored.name] = unscaled(stored, why)
            return
        for stem, layout in self._layouts_of(stored):
            name, why = stem + layout.plain, ""
            try:
                if not (weight := self._fitted(stored, stem, layout, marker)):
                    continue
                if name != stored.name and name in self.tensors:
                    why = f"stands for {name}, which the checkpoint also holds."
            except Misfit as misfit:
                weight, why = None, str(misfit)
            self.scales |= {stem + ending for ending in layout.parts}
            if why := self._doubt_about_order(stored, layout) or why:
                self.weights.setdefault(stored.name, replace(unscaled(stored, why), name=name))
            elif weight:
                is_conv1d = layout.transposes_conv1d and self.config.is_conv1d(module_of(name))
                packed = without_block_axis(stored, layout)
                self.weights[stored.name] = weight.tensor(name, packed, self._cache, is_conv1d)
                self.readable[name] = weight
                return

    def _fitted(
        self, stored: Tensor, stem: str, layout: Layout, marker: Marker | None
    ) -> Weight | None:
        tensors, config = self.tensors, self.config
        if layout.integers:
            return fitted_integers(stored, stem, layout, tensors, config.integers, self._cache)
        if layout.state:
            return fitted_4_bits(stored, stem, layout, tensors)
        return fitted(stored, stem, layout, tensors, config, marker.shape if marker else None)

    def _is_no_weight(self, tensor: Tensor) -> bool:
        """Whether it is the scale of a refused weight, or the zero point of a dense one."""
        if named := SCALE_OF_WEIGHT.fullmatch(tensor.name):
            return named[1] in self.weights and bool(self.weights[named[1]].refusal)
        owner = self.tensors.get(tensor.name.removesuffix("_zero_point"))
        return self.config.is_dense and owner is not None and not is_narrow(owner)

    def _refuse_if_in_doubt(self, tensor: Tensor) -> None:
        weight = self.weights.get(tensor.name, tensor)
        if weight.element.name == UNSCALED or not is_narrow(tensor) or self._is_no_weight(tensor):
            return
        if weight.quantised:
            beside = self.neighbours.of_scaled(weight)
        else:
            beside = self.neighbours.of_unscaled(tensor)
        if beside and beside[0] in self.tensors:
            refusal = _unexplained(tensor, self.config, *beside)
            self.weights[tensor.name] = replace(refusal, name=weight.name)
        elif beside:
            why = f"may need {beside[0]}, which lies in another shard, so give its folder."
            self.weights[tensor.name] = replace(unscaled(tensor, why), name=weight.name)
        elif weight is tensor and (missing := self._missing_scales(tensor)):
            why = (
                f"holds {tensor.element.name} in a quantised checkpoint, but its scale"
                f" {' or '.join(missing)} is missing. {ONE_SHARD}"
            )
            self.weights[tensor.name] = unscaled(tensor, why)

    def _refuse_unused_scale(self, scale: Tensor) -> None:
        if self.config.is_dense or not (named := SCALE_OF_WEIGHT.fullmatch(scale.name)):
            return
        others = [name for name in self.neighbours.named_after(named[1]) if name in self.tensors]
        stored = [name for name in others if not SCALE_OF_WEIGHT.fullmatch(name)]
        if owner := named[1] if named[1] in self.tensors else next(iter(stored), None):
            # Even a wide weight: it may be stored values that another tool has merely widened.
            refusal = _unexplained(self.tensors[owner], self.config, scale.name)
            self.weights.setdefault(owner, refusal)
        else:
            why = f"is named as the scale of {named[1]}, which is missing. {ONE_SHARD}"
            self.weights[scale.name] = unscaled(scale, why)

    def _refuse_stray_part(self, part: Tensor) -> None:
        """Refuses what is named after a layer, as a part of a weight that is not there."""
        module, _, leaf = part.name.rpartition(".")
        if part.name in self.weights or (leaf in _COMMON_NAMES and len(part.shape) < 2):
            return
        for layout in LAYOUTS:
            if layout.plain and leaf in layout.parts and self._is_announced(layout, module):
                name = part.name.removesuffix(leaf) + layout.stored
                owner = self.tensors.get(name)
                state = f"{owner.element.name}." if owner else f"missing. {ONE_SHARD}"
                refusal = unscaled(part, f"belongs to a quantised {name}, but that is {state}")
                self.weights[part.name] = refusal
                return

    def _missing_scales(self, tensor: Tensor) -> list[str]:
        """The names that its scale may have. Nothing, if there is no sign that it had one."""
        fitting = list(self._layouts_of(tensor))
        if self._marker_of(tensor):
            return [f"{tensor.name}_scale"]
        is_named_as_packed = any(layout.stored != layout.plain for _, layout in fitting)
        has_sign = self.config.place or self.layouts_seen or is_named_as_packed
        has_sign = has_sign or self.neighbours.has_activation_scale(tensor.name)
        if not has_sign or not WEIGHT_NAME.search(tensor.name):
            return []
        likely = [(n, layout) for n, layout in fitting if layout in self.layouts_seen] or fitting
        likely = [(n, layout) for n, layout in likely if layout.stored != layout.plain] or likely
        return list(dict.fromkeys(name + layout.scale for name, layout in likely))


def _with_faults(source: Source, faults: tuple[str, ...], request: ReadRequest) -> Source:
    if not faults:
        return source
    request.note(f"its library would not load these weights as they are. {' '.join(faults)}")
    return replace(source, config_faults=faults)


def dequantised(source: Source, path: Path | None, request: ReadRequest) -> Source:
    """The weights under their plain names. One that cannot be had is there as `unscaled`."""
    config = config_for(source, path) if path else Config()
    wants_all = request.name is None
    if wants_all and config.unknown_scheme and path and is_named_as_a_model(path):
        scheme = f"{config.unknown_scheme} (says {config.place})"
        raise InputError(f"{request.place} {_unknown_scheme(scheme)}")
    checkpoint = _Checkpoint(source, config, request.place)
    weights = checkpoint.weights
    if not weights and not checkpoint.markers:
        is_wide = wants_all and not any(map(is_narrow, source.tensors))
        return _with_faults(source, without_quantised_weights(config, path) * is_wide, request)
    kept = {tensor.name: weights.get(tensor.name, tensor) for tensor in checkpoint.rest}
    if weights and all(weight.quantised for weight in weights.values()):
        schemes = joined(sorted({weight.dtype for weight in weights.values()}))
        note = f"applied the scales of {counted(len(weights), f'{schemes} weight')}"
        if unused := len(checkpoint.of_activations):
            note += f", and left out {counted(unused, 'scale')} of activations"
        if wants_all:
            request.note(f"{note}.")
        for assumption in assumptions(config, checkpoint.readable):
            request.note(assumption)
    # A file for ComfyUI describes itself, whatever config lies beside it.
    is_judged = wants_all and not checkpoint.markers and not checkpoint.is_scaled_fp8
    if is_judged:
        for doubt in unchecked_list(config, checkpoint.readable, checkpoint.tensors):
            request.note(doubt)
        faults = contradictions(config, checkpoint.readable, checkpoint.tensors)
        source = _with_faults(source, faults, request)
    return replace(
        source,
        tensors=list(kept.values()),
        # These would tell a loader that the weights are still quantised.
        metadata={k: v for k, v in source.metadata.items() if k not in (MARKERS_KEY, _CONFIG_KEY)},
        shards={kept[name].name: shard for name, shard in source.shards.items() if name in kept},
        # Its count of parameters may include the scales, or count packed bytes.
        index_metadata={},
        left_out=(*source.left_out, *sorted(checkpoint.of_activations)),
    )
