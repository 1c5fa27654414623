"""ComfyUI's markers, which give a layer's format in a tensor of JSON or in the file's metadata."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from bf16cli.errors import InputError
from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.files.quantisation_signs import MARKER, MARKERS_KEY
from bf16cli.files.quantised.layouts import LAYOUTS
from bf16cli.files.request import is_shape
from bf16cli.tensors.tensor import Source, Tensor
from bf16cli.text import quoted

# A marker holds a few settings, in under a hundred bytes.
_MAX_MARKER = 1 << 16
_FORMATS = {name for layout in LAYOUTS for name in layout.marked_as}
# These settings leave the meaning of the stored values as it is. Any other that is set may not.
_HARMLESS = {
    *("format", "full_precision_matrix_mult", "orig_dtype", "orig_shape"),
    # The shape of the scales confirms the first. The second counts only beside "convrot".
    *("group_size", "convrot_groupsize"),
}


@fast_dataclass
class Marker:
    format: str
    # What it asks for that bf16 cannot do, if anything.
    unknown_scheme: str | None = None
    # The weight's shape before it was padded, which only some writers record.
    shape: tuple[int, ...] | None = None


def _json_object(text: str | bytes, place: str) -> dict[str, Any]:
    try:
        entries = json.loads(text)
    except (ValueError, RecursionError):
        entries = None
    if not isinstance(entries, dict):
        raise InputError(f"{place} is damaged: it should tell in JSON how weights are quantised.")
    return entries


def _parsed(entry: object) -> Marker:
    settings = entry if isinstance(entry, dict) else {"format": entry}
    name, shape = str(settings.get("format")), settings.get("orig_shape")
    scheme = f"ComfyUI's format {quoted(name)}"
    if unknown := [key for key, value in settings.items() if value and key not in _HARMLESS]:
        return Marker(name, f"{scheme} and its setting {quoted(unknown[0])}")
    if name not in _FORMATS:
        return Marker(name, scheme)
    return Marker(name, shape=tuple(shape) if isinstance(shape, list) and is_shape(shape) else None)


def _in_tensor(tensor: Tensor) -> Marker:
    is_text = tensor.element.name == "uint8" and tensor.count <= _MAX_MARKER
    text = tensor.read(0, tensor.count).tobytes() if is_text else b""
    return _parsed(_json_object(text, tensor.label))


def _in_metadata(source: Source, place: str) -> Iterator[tuple[str, Marker]]:
    if MARKERS_KEY not in source.metadata:
        return
    place = f"The metadata {MARKERS_KEY} of {place}"
    layers = _json_object(source.metadata[MARKERS_KEY], place).get("layers")
    if not isinstance(layers, dict):
        raise InputError(f"{place} is damaged: it has no object of layers.")
    for module, entry in layers.items():
        yield module, _parsed(entry)


def markers_of(source: Source, place: str) -> Mapping[str, Marker]:
    """By the name of their module. Either kind may stand alone."""
    markers = dict(_in_metadata(source, place))
    for tensor in source.tensors:
        module, _, leaf = tensor.name.rpartition(".")
        if leaf != MARKER:
            continue
        marker = _in_tensor(tensor)
        other = markers.get(module, marker)
        if other.format != marker.format:
            raise InputError(
                f"{tensor.label} gives the format {quoted(marker.format)}, but the file's metadata"
                f" gives {quoted(other.format)}."
            )
        markers[module] = other if other.unknown_scheme else marker
    return markers


def marker_for(name: str, markers: Mapping[str, Marker]) -> Marker | None:
    """The marker of a weight. The metadata may leave out a prefix such as model.diffusion_model."""
    *path, leaf = name.split(".")
    if leaf != "weight":
        return None
    modules = (".".join(path[first:]) for first in range(len(path) or 1))
    return next((markers[module] for module in modules if module in markers), None)
