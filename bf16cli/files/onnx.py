"""The constants of an ONNX model, through the onnx package. External data is read in chunks."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from bf16cli.errors import InputError
from bf16cli.files.disk import DiskFile
from bf16cli.files.extras import library, reporting_damage
from bf16cli.files.request import Request
from bf16cli.files.sharded import path_beside
from bf16cli.formats.arrays import Array
from bf16cli.tensors.packing import unpacking
from bf16cli.tensors.tensor import (
    MAX_RANK,
    MAX_TENSORS,
    Quantised,
    Source,
    Tensor,
    computed_from,
    element_named,
    unreadable,
    unscaled,
)
from bf16cli.tensors.views import in_memory
from bf16cli.text import shape_text

_KIND = "an ONNX model"
# Protobuf's own limit. Larger models keep their weights in external files.
_MAX_MODEL = 2 << 30
_LINEAR = ("DequantizeLinear", "QuantizeLinear")


def _graphs(graph: Any) -> Iterator[Any]:
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _graphs(attribute.g)


def _constants(graph: Any) -> Iterator[tuple[str, Any]]:
    yield from ((proto.name, proto) for proto in graph.initializer)
    for node in (node for node in graph.node if node.op_type == "Constant"):
        yield from ((node.output[0], a.t) for a in node.attribute if a.HasField("t"))


def _tensor(
    onnx: Any, proto: Any, name: str, label: str, open_beside: Callable[[str], DiskFile]
) -> Tensor:
    shape = tuple(proto.dims)
    if len(shape) > MAX_RANK or min(shape, default=0) < 0:
        raise InputError(f"{label} is damaged: it has the shape {shape_text(shape[:MAX_RANK])}.")
    dtype = onnx.helper.tensor_dtype_to_np_dtype(proto.data_type).name
    element = element_named(dtype)
    if element is None:
        why = f"{label} holds {dtype}, which bf16 cannot read."
        return unreadable(name, label, shape, dtype, why)
    if proto.data_location != onnx.TensorProto.EXTERNAL:
        return replace(in_memory(name, onnx.numpy_helper.to_array(proto), element), label=label)
    where = {entry.key: entry.value for entry in proto.external_data}
    file, offset = open_beside(where["location"]), int(where.get("offset", 0))
    needed = -(-math.prod(shape) * element.width // 8)
    if int(where.get("length", needed)) != needed or not 0 <= offset <= file.size - needed:
        raise InputError(
            f"{label} needs {needed:,} bytes at offset {offset:,} of {file.path}, which is"
            " truncated or belongs to another model."
        )
    read = file.reader(offset, element.storage)
    read = unpacking(read, element.width) if element.width < 8 else read
    return Tensor(name, label, shape, element, read, is_forkable=True)


def _dequantised(node: Any, tensors: Mapping[str, Tensor]) -> Tensor:
    """(x - zero point) * scale, with one scale for the tensor, for each slice or for each block."""
    stored, *others = (tensors.get(name) for name in node.input if name)
    assert stored
    parts = [part for part in others if part and not part.refusal]
    if stored.refusal or not parts or len(parts) < len(others):
        return unscaled(stored, f"is quantised {stored.dtype}, whose scale bf16 cannot apply here.")
    settings = {attribute.name: attribute.i for attribute in node.attribute}
    shape, axis, block = (
        stored.shape or (1,),
        settings.get("axis", 1),
        settings.get("block_size", 0),
    )
    axis %= len(shape)
    length, inner = shape[axis], math.prod(shape[axis + 1 :])
    blocks = -(-length // block) if block > 0 else length
    wanted = (*shape[:axis], blocks, *shape[axis + 1 :]) if block > 0 else (length,)
    if wrong := next((p for p in parts if p.count != 1 and p.shape != wanted), None):
        found = f"{wrong.name} is {shape_text(wrong.shape)}, not {shape_text(wanted)}"
        return unscaled(stored, f"has a scale of the wrong shape: {found}.")

    def values(start: int, stop: int) -> Array:
        outer, within = np.divmod(np.arange(start, stop), inner)
        outer, along = np.divmod(outer, length)
        places = (outer * blocks + along // block) * inner + within if block > 0 else along
        first, last = int(places.min()), int(places.max())
        scale, *zero = (
            p.values(0, 1) if p.count == 1 else p.values(first, last + 1)[places - first]
            for p in parts
        )
        weights: Array = (stored.values(start, stop) - sum(zero)) * scale
        return weights.astype(np.float32, copy=False)

    bits = sum(part.stored_bits for part in (stored, *parts))
    return computed_from(stored, values, quantised=Quantised(f"scaled {stored.dtype}", bits))


def _is_narrow(tensor: Tensor) -> bool:
    """Whether it is stored as quantised weights are. Exporters keep masks as uint8."""
    if tensor.refusal:
        return "int" in tensor.dtype
    if tensor.element.storage.itemsize > 1 or tensor.dtype == "bool" or tensor.count < 2:
        return False
    return tensor.dtype != "uint8" or any(part.max() > 1 for part in tensor.chunks())


def _weight(tensor: Tensor, users: list[Any], tensors: Mapping[str, Tensor]) -> Tensor:
    """A narrow constant has a meaning only if all its users dequantise it in one way."""
    linear = [n for n in users if n.op_type == "DequantizeLinear" and n.input[0] == tensor.name]
    ways = {(*node.input, *sorted((a.name, a.i) for a in node.attribute)) for node in linear}
    if len(ways) > 1:
        why = f"is dequantised in {len(ways)} different ways, and so is no one weight"
    elif len(linear) < len(users) and _is_narrow(tensor):
        user = next(node for node in users if node not in linear)
        why = f"holds {tensor.dtype} for {user.op_type}, where bf16 cannot tell what scales it"
    else:
        return _dequantised(linear[0], tensors) if linear else tensor
    return unscaled(tensor, f"{why}. Use the model's float export.")


def _with_scales_applied(nodes: list[Any], tensors: dict[str, Tensor]) -> list[Tensor]:
    users: dict[str, list[Any]] = {}
    for node in nodes:
        for name in node.input:
            users.setdefault(name, []).append(node)
    scales = {name for node in nodes if node.op_type in _LINEAR for name in node.input[1:]}
    return [
        _weight(tensor, users.get(name) or users.get(name.rpartition("#")[0] or name, []), tensors)
        for name, tensor in tensors.items()
        if name not in scales
    ]


def read(blob: DiskFile, request: Request, open_file: Callable[[Path], DiskFile]) -> Source:
    onnx, files = library("onnx", request.place, _KIND), dict[str, DiskFile]()
    if blob.size > _MAX_MODEL:
        raise InputError(f"{request.place} has over 2 GiB, which no ONNX model file can.")

    def open_beside(location: str) -> DiskFile:
        if location not in files:
            files[location] = open_file(path_beside(blob.path, location, "data file"))
        return files[location]

    tensors: dict[str, Tensor] = {}
    with reporting_damage(request.place, _KIND):
        with blob.opened() as file:
            model = onnx.load(file, format="protobuf", load_external_data=False)
        graphs = list(_graphs(model.graph))
        for name, proto in (constant for graph in graphs for constant in _constants(graph)):
            if len(tensors) >= MAX_TENSORS:
                raise InputError(f"{request.place} has over {MAX_TENSORS:,} tensors, the limit.")
            # The two branches of an If may use one name.
            name += f"#{len(tensors)}" * (name in tensors)
            tensors[name] = _tensor(onnx, proto, name, f"{request.path}:{name}", open_beside)
        for sparse in (sparse for graph in graphs for sparse in graph.sparse_initializer):
            name, label = sparse.values.name, f"{request.path}:{sparse.values.name}"
            why = f"{label} is sparse, which bf16 cannot read."
            tensors[name] = unreadable(name, label, tuple(sparse.dims), "sparse", why)
        nodes = [node for graph in graphs for node in graph.node]
        left_out = ("graph", *(entry.key for entry in model.metadata_props))
        return Source(_with_scales_applied(nodes, tensors), is_checkpoint=True, left_out=left_out)
